"""One client's training, in plain TensorFlow."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.learning import kept, parts
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.feeds import Feed
from tff_adaptive.learning.memory import Memory
from tff_adaptive.learning.parts import Client, Tensors
from tff_adaptive.learning.steppers import build_stepper


class Gradients(NamedTuple):
    """The sum of a round's gradients and their count. It is empty unless the algorithm needs it."""

    totals: Sequence[Any]

    @staticmethod
    def none(algorithm: Algorithm, weights: Tensors) -> "Gradients":
        zeros = [*map(tf.zeros_like, weights), 0.0] if algorithm.needs_mean_gradient else []
        return Gradients(zeros)

    def plus(self, gradient: Sequence[Any]) -> "Gradients":
        if not self.totals:
            return self
        terms = [*parts.dense(gradient, self.totals[:-1]), 1.0]
        return Gradients([a + b for a, b in zip(self.totals, terms, strict=True)])

    def mean(self) -> Tensors:
        return [t / tf.cast(tf.maximum(self.totals[-1], 1), t.dtype) for t in self.totals[:-1]]


class LocalTraining:
    """Make it and call `run` outside `tf.function`."""

    def __init__(
        self, model: Any, algorithm: Algorithm, feed: Feed, weight_by_examples: bool, memory: Memory
    ) -> None:
        self._model, self._algorithm, self._feed = model, algorithm, feed
        self._weight_by_examples, self._memory = weight_by_examples, memory
        self._trainable = tf.nest.flatten(model.trainable_variables)
        self._variables = variables_in_use(model)
        if not self._trainable:
            raise ValueError("The model has no trainable weights.")
        self._stepper = build_stepper(algorithm.client_optimizer, self._trainable)

    def run(self, told: Any, clip_norm: Any, weights: Any, client_input: Any) -> Any:
        """Returns the client's `ClientResult`, its terms of the sums of metrics, and what it keeps.

        `told` is the clients' slot of the process's state, from `Memory.for_clients`.
        """
        used = weights_in_use(self._model, weights)
        return tf.function(self._run, autograph=False)(told, clip_norm, used, client_input)

    def _run(self, told: Any, clip_norm: Any, weights: Any, client_input: Any) -> Any:
        algorithm, sent = self._algorithm, tf.nest.flatten(weights.trainable)
        assign(self._variables, tf.nest.flatten(weights))
        number = client_input["client"] if algorithm.next_client_state else None
        states, _ = self._memory.recall(told, number, sent)

        def view(gradient: Callable[[], Tensors], examples_seen: Any) -> Client:
            elsewhere = functools.partial(gradient_at, self._model, gradient)
            seed = parts.seeds(lambda: self._feed.key(client_input), examples_seen)
            return Client(read(self._trainable), sent, clip_norm, elsewhere, seed, **states)

        def step(state: tuple[Any, ...], batch: Any) -> tuple[Any, ...]:
            examples, optimizer_state, gradients = state
            gradient, count = self._gradient(batch)
            gradients = gradients.plus(gradient)
            if algorithm.gradient_transform or algorithm.client_penalty:
                client = view(lambda: self._gradient(batch)[0], examples + count)
                gradient = parts.step_gradient(algorithm, gradient, client)
            return examples + count, self._stepper.step(optimizer_state, gradient), gradients

        if algorithm.start_weights:
            untrained = view(lambda: self._mean_gradient(client_input), -1)
            assign(self._trainable, parts.start_weights(algorithm, untrained))
        start = 0.0, self._stepper.start(told["clock_offset"]), Gradients.none(algorithm, sent)
        examples, _, gradients = self._feed.fold(client_input, start, step)
        update = [a - b for a, b in zip(sent, self._trainable, strict=True)]
        trained_client = view(lambda: self._mean_gradient(client_input), 0)
        update = parts.transformed_update(algorithm, update, trained_client)
        concluding = dataclasses.replace(trained_client, mean_gradient=gradients.mean())
        second, state = self._memory.conclude(update, concluding, clips=True)

        squares = [tf.cast(tf.nn.l2_loss(part), tf.float32) for part in (*update, *second)]
        finite = tf.math.is_finite(2 * tf.add_n(squares))
        trained = finite & (examples > 0)
        counts = collections.OrderedDict(
            metrics=_zero_unless(finite, self._model.report_local_unfinalized_metrics()),
            optimizer=_zero_unless(trained, self._stepper.report()),
            trained=tf.cast(trained, tf.float32),
            non_finite=tf.cast(~finite, tf.int32),
        )
        if algorithm.client_scalars:
            own = parts.scalars(algorithm, update, trained_client)
            counts["scalars"] = _zero_unless(trained, own)
        weight = tf.where(finite, examples if self._weight_by_examples else 1.0, 0.0)
        update = tf.cond(trained, lambda: update, lambda: list(map(tf.zeros_like, update)))
        update, weight = self._feed.finish(client_input, update, weight, clip_norm)
        message = self._memory.message(weights.trainable, update, _zero_unless(trained, second))
        result = tff.learning.templates.ClientResult(message, weight)
        if not state:
            return result, counts
        # A client that had no examples, or diverged, hands back no row and so keeps its old one.
        return (
            result,
            counts,
            [t[: tf.cast(trained, tf.int32)] for t in kept.as_table(number, state)],
        )

    def _gradient(self, batch: Any) -> tuple[list[Any], tf.Tensor]:
        """Returns the gradient of a batch's loss at the present weights, and the batch's size."""
        with tf.GradientTape() as tape:
            output = self._model.forward_pass(batch, training=True)
        count = output.num_examples
        if count is None:
            count = tf.shape(tf.nest.flatten(output.predictions)[0])[0]
        return tape.gradient(output.loss, self._trainable), tf.cast(count, tf.float32)

    def _mean_gradient(self, client_input: Any) -> Tensors:
        def add(state: tuple[Tensors, tf.Tensor], batch: Any) -> tuple[Tensors, tf.Tensor]:
            gradient, count = self._gradient(batch)
            pairs = zip(state[0], parts.dense(gradient, self._trainable), strict=True)
            return [total + g * tf.cast(count, g.dtype) for total, g in pairs], state[1] + count

        zeros = [tf.zeros(variable.shape, variable.dtype) for variable in self._trainable]
        totals, count = self._feed.fold(client_input, (zeros, 0.0), add)
        return [total / tf.cast(tf.maximum(count, 1), total.dtype) for total in totals]


def _frozen_in_use(model: Any) -> dict[int, tf.Variable]:
    """By position. A traced model leaves out those of its frozen feature extractor."""
    if hasattr(model, "frozen_in_use"):
        return model.frozen_in_use
    return dict(enumerate(tf.nest.flatten(model.non_trainable_variables)))


def variables_in_use(model: Any) -> list[tf.Variable]:
    """Returns the variables that training reads, the trainable ones first."""
    return [*tf.nest.flatten(model.trainable_variables), *_frozen_in_use(model).values()]


def weights_in_use(model: Any, weights: Any) -> Any:
    """Returns the broadcast weights with only those that `variables_in_use` take."""
    frozen = tf.nest.flatten(weights.non_trainable)
    return weights._replace(non_trainable=[frozen[place] for place in _frozen_in_use(model)])


def gradient_at(model: Any, gradient: Callable[[], Tensors], weights: Sequence[Any]) -> Tensors:
    """Returns `gradient()` at other weights, and leaves the model and its metrics as found."""
    trainable = tf.nest.flatten(model.trainable_variables)
    variables = [*variables_in_use(model), *model.local_variables]
    before = read(variables)
    assign(trainable, weights)
    found = parts.dense(gradient(), trainable)
    with tf.control_dependencies(found):
        assign(variables, before)
    return list(map(tf.stop_gradient, found))


def read(variables: Sequence[tf.Variable]) -> Tensors:
    return [tf.convert_to_tensor(variable) for variable in variables]


def assign(variables: Sequence[tf.Variable], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _zero_unless(condition: tf.Tensor, structure: Any) -> Any:
    return tf.nest.map_structure(lambda x: tf.where(condition, x, tf.zeros_like(x)), structure)
