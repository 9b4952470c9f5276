"""Step 3 of a round: each client trains the broadcast model on its own data."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.learning import kept, parts
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.feeds import DatasetFeed, Feed
from tff_adaptive.learning.functional import ModelFn, as_model_fn
from tff_adaptive.learning.local_training import LocalTraining
from tff_adaptive.learning.memory import Memory
from tff_adaptive.learning.steppers import ClientOptimizer
from tff_adaptive.learning.traced import FrozenStart

OrderedDict = collections.OrderedDict


def build_client_work(
    model_fn: ModelFn,
    optimizer: ClientOptimizer,
    *,
    steps_per_round: int = 10,
    weight_by_examples: bool = False,
) -> tff.learning.templates.ClientWorkProcess:
    """Returns client work for `tff.learning.templates.compose_learning_process`.

    Every client starts a new optimizer every round, and keeps nothing. As in TFF, an update is the
    broadcast weights minus the trained ones, so that a finalizer treats it as a gradient. Only
    trainable weights are sent. An update whose norm is not finite becomes zero, and is counted in
    the measurement `non_finite_clients`.

    Args:
      model_fn: A function that returns a new `tff.learning.models.VariableModel`, or a
        `tff.learning.models.FunctionalModel`.
      optimizer: A TFF optimizer, or a function that returns a new Keras optimizer.
      steps_per_round: How far AdaBound's bound clock advances each round. 0 restarts the clock
        with the optimizer. It must not be computed from clients' data.
      weight_by_examples: Whether an update's weight is its number of examples, and not 1.
    """
    algorithm = Algorithm(client_optimizer=optimizer)
    work = ClientWork(model_fn, algorithm, DatasetFeed(), steps_per_round, weight_by_examples)

    @tff.federated_computation(
        work.initialize.type_signature.result,
        tff.FederatedType(work.weights_type, tff.CLIENTS),
        tff.FederatedType(work.input_type, tff.CLIENTS),
    )
    def next_round(state: Any, weights: Any, client_input: Any) -> Any:
        return work.next(state, weights, client_input, clip_norm=None)

    return tff.learning.templates.ClientWorkProcess(work.initialize, next_round)


class ClientWork:
    """The clients' part of a round, to be used inside a federated computation.

    Attributes:
      train: One client's computation.
      constraints: The constraint of each trainable weight, or None.
      memory: The algorithm's states.
    """

    def __init__(
        self,
        model_fn: ModelFn,
        algorithm: Algorithm,
        feed: Feed,
        steps_per_round: int,
        weight_by_examples: bool,
    ) -> None:
        if not isinstance(steps_per_round, int | np.integer) or steps_per_round < 0:
            raise ValueError(
                f"steps_per_round must be a whole number from 0, not {steps_per_round}."
            )
        make_model = as_model_fn(model_fn)
        with tf.Graph().as_default():
            model = make_model()
            self.weights_type = tff.learning.models.weights_type_from_model(model)
            self.input_type = feed.input_type(model.input_spec)
            self._finalizers = model.metric_finalizers()
            trainable = tf.nest.flatten(model.trainable_variables)
        self.constraints = [variable.constraint for variable in trainable]
        self._steps_per_round = steps_per_round
        specs = [tf.TensorSpec(v.shape, v.dtype) for v in trainable]
        parts.checked_graphs(algorithm, specs)
        memory = self.memory = Memory(algorithm, specs)
        graph = tff.tensorflow.computation
        first_state = graph(lambda: OrderedDict(clock_offset=0, **memory.initial()))
        self._tell = graph(lambda s: memory.for_clients(s), first_state.type_signature.result)

        @graph(self._tell.type_signature.result, np.float32, self.weights_type, self.input_type)
        def train(told: Any, clip_norm: Any, weights: Any, client_input: Any) -> Any:
            model = about_to_receive(make_model, weights)
            training = LocalTraining(model, algorithm, feed, weight_by_examples, memory)
            return training.run(told, clip_norm, weights, client_input)

        @tff.federated_computation
        def initialize() -> Any:
            return tff.federated_eval(first_state, tff.SERVER)

        self.train, self.initialize = train, initialize

    def next(self, state: Any, weights: Any, client_input: Any, clip_norm: Any) -> Any:
        """Trains every client. `clip_norm` is at the server, or None if nothing is clipped."""
        if clip_norm is None:
            clip_norm = tff.federated_value(np.float32(np.inf), tff.SERVER)
        sent = map(tff.federated_broadcast, (tff.federated_map(self._tell, state), clip_norm))
        result, counts, *rows = tff.federated_map(self.train, (*sent, weights, client_input))
        if rows:
            state = kept.stored(state, *rows)
        graph = tff.tensorflow.computation
        sums = tff.federated_sum(counts)
        measurements = tff.federated_map(graph(lambda sums: self._finalize(sums)), sums)
        new_state = tff.federated_map(graph(lambda state: self._advance(state)), state)
        return tff.templates.MeasuredProcessOutput(new_state, result, measurements)

    def after_sum(self, trained: Any, weights: Any, mean: Any) -> tuple[Any, Any]:
        """Returns the output of `next` and the update for the server, given the aggregator's."""
        return trained, mean

    def _finalize(self, sums: Any) -> OrderedDict[str, Any]:
        def means(totals: Any) -> OrderedDict[str, tf.Tensor]:
            return OrderedDict(
                (name, tf.math.divide_no_nan(total, sums["trained"]))
                for name, total in totals.items()
            )

        train = finalized(self._finalizers, sums["metrics"])
        measurements = OrderedDict(
            train=train, optimizer=means(sums["optimizer"]), non_finite_clients=sums["non_finite"]
        )
        if "scalars" in sums:
            measurements["scalars"] = means(sums["scalars"])
        return measurements

    def _advance(self, state: Any) -> OrderedDict[str, tf.Tensor]:
        later = tf.cast(state["clock_offset"], tf.int64) + self._steps_per_round
        return OrderedDict(state, clock_offset=tf.cast(tf.minimum(later, 2**30), tf.int32))


def finalized(finalizers: Any, sums: Any) -> Any:
    """Returns a model's metrics, from their sums over clients."""
    if callable(finalizers):
        return finalizers(sums)
    return OrderedDict((name, finalize(sums[name])) for name, finalize in finalizers.items())


def about_to_receive(make_model: Callable[[], Any], weights: Any) -> Any:
    """Returns a model whose variables cost little to start, since `weights` will replace them.

    Trainable ones start at zero. Frozen ones start as the broadcast, whose memory they then share.
    """

    def cheaply(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
        start = arguments["initial_value"]
        if isinstance(start, FrozenStart):
            start = tf.nest.flatten(weights.non_trainable)[start.place]
        elif arguments.get("trainable") and callable(start):
            drawn = tf.convert_to_tensor(start(), arguments.get("dtype"))
            start = tf.zeros(drawn.shape, drawn.dtype)
        return create(**arguments | {"initial_value": start})

    with tf.variable_creator_scope(cheaply):
        return make_model()
