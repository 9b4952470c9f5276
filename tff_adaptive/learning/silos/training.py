"""A silo's training, in plain TensorFlow.

`SampledSums` alone reads the silo's rows. `Descent` sees nothing but gradients that have had their
noise, so whatever it does or keeps costs no privacy.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.learning import parts
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.local_training import Gradients, assign, gradient_at, read
from tff_adaptive.learning.parts import Client, Tensors
from tff_adaptive.learning.silos import stock
from tff_adaptive.learning.silos.clipping import Rows, Tally, UnitGradients
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.learning.steppers import build_stepper
from tff_adaptive.privacy import normal
from tff_adaptive.privacy.draws import PHILOX, Philox


class SampledSums:
    """Sums the clipped gradients of a Poisson sample of a silo's units, at the model's weights.

    An algorithm's `gradient_transform` is applied to each unit's own gradient, before the clip.
    """

    def __init__(
        self,
        model: Any,
        algorithm: Algorithm,
        feed: SiloFeed,
        clip_norm: float,
        draws: Philox = PHILOX,
    ) -> None:
        self._draws = draws
        self._model, self._feed, self._clip_norm = model, feed, clip_norm
        self._algorithm = Algorithm(gradient_transform=algorithm.gradient_transform)
        self.trainable = tf.nest.flatten(model.trainable_variables)
        transform = self._transformed if algorithm.gradient_transform else None
        fast = None if transform else feed.layerwise or stock.fast_path(model)
        self._gradients = UnitGradients(model, fast, transform)

    def of_silo(
        self, silo_input: Any, rate: tf.Tensor, sent: Tensors, states: Mapping[str, Any]
    ) -> Callable[..., Any]:
        """Returns a function from two keys and a tally to one step's float64 sums and tally.

        `states` are from `Memory.recall`, and follow from noised results alone.
        """
        self._states = states
        rows = Rows.of(silo_input["x"], silo_input["y"], silo_input["units"])
        clip_norm, self._sent = tf.constant(self._clip_norm, tf.float32), sent

        def sums(sampling_key: tf.Tensor, model_key: tf.Tensor, tally: Tally) -> Any:
            def clipped_sum(chosen: tf.Tensor, tally: Tally) -> Any:
                return self._gradients.clipped_sum(rows, chosen, clip_norm, model_key, tally)

            units = tf.shape(rows.sizes) + self._feed.planted(silo_input)
            draws = self._draws.uniform(units, sampling_key)
            chosen = tf.cast(tf.where(draws < rate)[:, 0], tf.int32)
            return self._feed.sum_over(silo_input, chosen, clipped_sum, clip_norm, tally)

        return sums

    def _transformed(self, gradient: Callable[[], Tensors], key: tf.Tensor) -> Tensors:
        client = Client(
            read(self.trainable),
            self._sent,
            tf.constant(self._clip_norm, tf.float32),
            functools.partial(gradient_at, self._model, gradient),
            parts.seeds(lambda: key, 1),
            **self._states,
        )
        return parts.step_gradient(self._algorithm, gradient(), client)


def noised(sums: Tensors, stddev: tf.Tensor, key: tf.Tensor, draws: Philox = PHILOX) -> Tensors:
    """Returns float32 sums with Gaussian noise."""
    vector = tf.concat([tf.reshape(part, [-1]) for part in sums], 0)
    vector = normal.add_noise(vector, stddev, normal.standard_normal(vector.shape, key, draws))
    pieces = tf.split(vector, [part.shape.num_elements() for part in sums])
    return [tf.reshape(piece, part.shape) for piece, part in zip(pieces, sums, strict=True)]


class Descended(NamedTuple):
    """A round's steps: the optimizer's new state, scalars by group, and the silo as trained."""

    update: Tensors
    saved: Tensors
    scalars: Any
    carried: Any
    client: Client


class Descent:
    """Steps `variables` with the algorithm's client optimizer, which lives on between rounds."""

    def __init__(self, variables: Sequence[Any], algorithm: Algorithm, clip_norm: float) -> None:
        self._variables, self._clip_norm = variables, clip_norm
        self._algorithm = dataclasses.replace(algorithm, gradient_transform=None)
        self._stepper = build_stepper(algorithm.client_optimizer, variables)

    def first_state(self) -> Tensors:
        """Returns the state of the optimizer before any step."""
        return self._stepper.saved(self._stepper.start(tf.constant(0)))

    def run(
        self,
        saved: Tensors,
        steps: int,
        key: tf.Tensor,
        gradient: Callable[[tf.Tensor, Any], tuple[Tensors, Any]],
        carried: Any,
        states: Mapping[str, Any],
    ) -> Descended:
        """Takes `steps` steps, with an optimizer that goes on from `saved`.

        `gradient` takes a step's number and `carried`, and returns a noised gradient and the next.
        """
        algorithm, sent = self._algorithm, read(self._variables)

        def view(number: Any) -> Client:
            clip_norm, seeds = tf.constant(self._clip_norm), parts.seeds(lambda: key, number)
            return Client(read(self._variables), sent, clip_norm, _no_gradient, seeds, **states)

        def step(number: tf.Tensor, state: Any, carried: Any, gradients: Gradients) -> Any:
            found, carried = gradient(number, carried)
            found = [tf.cast(g, v.dtype) for g, v in zip(found, self._variables, strict=True)]
            gradients = gradients.plus(found)
            if algorithm.client_penalty:
                found = parts.step_gradient(algorithm, found, view(number + 1))
            return number + 1, self._stepper.step(state, found), carried, gradients

        if algorithm.start_weights:
            assign(self._variables, parts.start_weights(algorithm, view(-1)))
        state = self._stepper.restore(self._stepper.start(tf.constant(0)), saved)
        start = 0, state, carried, Gradients.none(algorithm, sent)
        _, state, carried, gradients = tf.while_loop(
            lambda number, *_: number < steps, step, start, parallel_iterations=1
        )
        update = [a - b for a, b in zip(sent, self._variables, strict=True)]
        client = view(0)
        update = parts.transformed_update(algorithm, update, client)
        scalars = collections.OrderedDict(optimizer=self._stepper.report())
        if algorithm.client_scalars:
            scalars["scalars"] = parts.scalars(algorithm, update, client)
        client = dataclasses.replace(client, mean_gradient=gradients.mean())
        return Descended(update, self._stepper.saved(state), scalars, carried, client)


def _no_gradient(_: Any) -> Tensors:
    raise UserError(
        "In a silo, only gradient_transform may call client.gradient_at, which then sees one "
        "unit's rows. Elsewhere it would give a gradient of the silo's data without noise."
    )
