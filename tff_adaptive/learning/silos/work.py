"""Step 3 of a round when the clients are silos, in the place of `ClientWork`."""

import abc
import collections
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.learning import parts
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.client_work import finalized, skip_initializer
from tff_adaptive.learning.functional import ModelFn, as_model_fn
from tff_adaptive.learning.local_training import assign, read, variables_in_use, weights_in_use
from tff_adaptive.learning.silos.clipping import Tally
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.learning.silos.training import Descent, SampledSums, noised
from tff_adaptive.privacy import draws
from tff_adaptive.privacy.plan import PrivacyPlan

OrderedDict = collections.OrderedDict
graph = tff.tensorflow.computation
Output = tff.templates.MeasuredProcessOutput


def silo_work(model_fn: ModelFn, algorithm: Algorithm, feed: SiloFeed, plan: PrivacyPlan) -> Any:
    kind = _OneSum if plan.trust.silos_share_noise else _LocalSteps
    return kind(model_fn, algorithm, feed, plan)


class _SiloWork(abc.ABC):
    """Has the attributes and methods of `ClientWork`."""

    def __init__(
        self, model_fn: ModelFn, algorithm: Algorithm, feed: SiloFeed, plan: PrivacyPlan
    ) -> None:
        self._algorithm, self._feed, self._plan = algorithm, feed, plan
        self._clip_norm = np.inf if plan.clipping == "none" else float(plan.clip_norm)
        make_model = as_model_fn(model_fn)
        with tf.Graph().as_default():
            model = make_model()
            self.weights_type = tff.learning.models.weights_type_from_model(model)
            self.input_type = tff.to_type(feed.input_fields(model.input_spec))
            self._finalizers = model.metric_finalizers()
            trainable = tf.nest.flatten(model.trainable_variables)
        if not trainable:
            raise ValueError("The model has no trainable weights.")
        self.constraints = [variable.constraint for variable in trainable]
        self._specs = [tf.TensorSpec(variable.shape, variable.dtype) for variable in trainable]
        parts.checked_graphs(algorithm, self._specs)

        @graph
        def first_state() -> Any:
            return self._state_from(tf.function(self._descent()[1].first_state)())

        self.initialize = tff.federated_computation(
            lambda: tff.federated_eval(first_state, tff.SERVER)
        )

        @graph(first_state.type_signature.result, self.weights_type, self.input_type)
        def train(state: Any, weights: Any, silo_input: Any) -> Any:
            with tf.variable_creator_scope(skip_initializer):
                model = make_model()
            sums = SampledSums(model, algorithm, feed, self._clip_norm, draws.for_plan(plan))
            send = self._sender(sums)

            def run(state: Any, weights: Any, silo_input: Any) -> Any:
                assign(variables_in_use(model), tf.nest.flatten(weights))
                rate = self._own("sampling_rate", silo_input)
                of_step = sums.of_silo(silo_input, rate, read(sums.trainable))
                update, tally, scalars, kept = send(state, silo_input, of_step)
                update = tf.nest.pack_sequence_as(weights.trainable, update)
                counts = OrderedDict(
                    metrics=model.report_local_unfinalized_metrics(), tally=tally, silos=1.0
                )
                return tff.learning.templates.ClientResult(update, 1.0), counts | scalars, kept

            used = weights_in_use(model, weights)
            return tf.function(run, autograph=False)(state, used, silo_input)

        self.train = train

    @abc.abstractmethod
    def _state_from(self, saved: list[tf.Tensor]) -> Any:
        """Returns the state before round 1, from that of a new optimizer."""

    @abc.abstractmethod
    def _sender(self, sums: SampledSums) -> Any:
        """Returns what computes a silo's message, its tally, its scalars, and what it keeps."""

    def _descent(self) -> tuple[list[tf.Variable], Descent]:
        """Returns new variables, and what steps them."""
        pairs = zip(self._specs, self.constraints, strict=True)
        variables = [tf.Variable(tf.zeros(s.shape, s.dtype), constraint=c) for s, c in pairs]
        return variables, Descent(variables, self._algorithm, self._clip_norm)

    def _own(self, name: str, silo_input: Any) -> tf.Tensor:
        """Returns what the plan says of this silo."""
        values = tf.constant([getattr(silo, name) for silo in self._plan.silos], tf.float64)
        return tf.gather(values, silo_input["silo"])

    def _measured(self, counts: Any) -> Any:
        def finalize(sums: Any) -> OrderedDict[str, Any]:
            tally = sums["tally"]
            units = OrderedDict(
                sampled=tally.units,
                gradient_norm=tf.math.divide_no_nan(tally.norms, tally.units),
                clipped_fraction=tf.math.divide_no_nan(tally.clipped, tally.units),
                non_finite=tally.non_finite,
            )
            found = OrderedDict(train=finalized(self._finalizers, sums["metrics"]), units=units)
            for group in (name for name in ("optimizer", "scalars") if name in sums):
                found[group] = tf.nest.map_structure(
                    lambda total: tf.math.divide_no_nan(total, sums["silos"]), sums[group]
                )
            return found

        return tff.federated_map(graph(finalize), tff.federated_sum(counts))


class _LocalSteps(_SiloWork):
    """Each silo noises every step itself, and keeps its optimizer from round to round.

    A TFF process has no state at the clients, so its own has a row for each silo's optimizer. That
    holds nothing but what follows from noised gradients.
    """

    def _state_from(self, saved: list[tf.Tensor]) -> Any:
        return OrderedDict(optimizers=[tf.repeat(t[None], len(self._plan.silos), 0) for t in saved])

    def _sender(self, sums: SampledSums) -> Any:
        plan, descent = self._plan, Descent(sums.trainable, self._algorithm, self._clip_norm)

        def send(state: Any, silo_input: Any, of_step: Any) -> Any:
            silo, (secret, model_key) = silo_input["silo"], self._feed.keys(silo_input)
            secrets, keys = (
                tf.random.stateless_uniform(shape, key, None, None, tf.int64, alg="philox")
                for key, shape in [
                    (secret, [plan.steps_per_round, 2, 2]),
                    (model_key, [plan.steps_per_round + 1, 2]),
                ]
            )
            stddev = self._own("noise_multiplier", silo_input) * self._clip_norm
            batch = tf.cast(self._own("expected_batch", silo_input), tf.float32)

            def gradient(number: tf.Tensor, tally: Tally) -> Any:
                sampling_key, noise_key = tf.unstack(tf.gather(secrets, number))
                found, tally = of_step(sampling_key, tf.gather(keys, number), tally)
                if plan.is_private:
                    found = noised(found, stddev, noise_key, draws.for_plan(plan))
                return [tf.cast(part, tf.float32) / batch for part in found], tally

            saved = [tf.gather(table, silo) for table in state["optimizers"]]
            update, saved, scalars, tally = descent.run(
                saved, plan.steps_per_round, keys[-1], gradient, Tally()
            )
            weight = self._own("weight", silo_input)
            update = [part * tf.cast(weight, part.dtype) for part in update]
            return update, tally, scalars, [each[None] for each in (silo, *saved)]

        return send

    def next(self, state: Any, weights: Any, client_input: Any, clip_norm: Any) -> Any:
        sent = tff.federated_broadcast(state), weights, client_input
        result, counts, kept = tff.federated_map(self.train, sent)

        def store(state: Any, rows: Any) -> Any:
            pairs = zip(state["optimizers"], rows[1:], strict=True)
            places = rows[0][:, None]
            return OrderedDict(
                optimizers=[tf.tensor_scatter_nd_update(a, places, b) for a, b in pairs]
            )

        state = tff.federated_map(graph(store), (state, _stacked(kept)))
        return Output(state, result, self._measured(counts))

    def after_sum(self, trained: Any, weights: Any, mean: Any) -> tuple[Any, Any]:
        return trained, mean


class _OneSum(_SiloWork):
    """Each silo sends one sum of clipped gradients. The optimizer steps after the shared noise."""

    def _state_from(self, saved: list[tf.Tensor]) -> Any:
        return OrderedDict(optimizer=saved, rounds=tf.constant(0, tf.int64))

    def _sender(self, sums: SampledSums) -> Any:
        def send(state: Any, silo_input: Any, of_step: Any) -> Any:
            found, tally = of_step(*self._feed.keys(silo_input), Tally())
            weight, pairs = self._own("weight", silo_input), zip(found, self._specs, strict=True)
            return [tf.cast(part * weight, spec.dtype) for part, spec in pairs], tally, {}, ()

        return send

    def next(self, state: Any, weights: Any, client_input: Any, clip_norm: Any) -> Any:
        sent = tff.federated_broadcast(state), weights, client_input
        result, counts, _ = tff.federated_map(self.train, sent)
        return Output(state, result, self._measured(counts))

    def after_sum(self, trained: Any, weights: Any, mean: Any) -> tuple[Any, Any]:
        def step(state: Any, measurements: Any, weights: Any, mean: Any) -> Any:
            variables, descent = self._descent()

            def run(state: Any, weights: Any, mean: Any) -> Any:
                assign(variables, weights)
                # What follows the noise needs no secret, so the round's number is its key.
                key = tf.stack([state["rounds"] * 2**32, 0])
                return descent.run(state["optimizer"], 1, key, lambda _, same: (mean, same), ())

            flat = tf.nest.flatten(weights), tf.nest.flatten(mean)
            update, saved, scalars, _ = tf.function(run, autograph=False)(state, *flat)
            state = OrderedDict(optimizer=saved, rounds=state["rounds"] + 1)
            return state, measurements | scalars, tf.nest.pack_sequence_as(mean, update)

        given = trained.state, trained.measurements, weights.trainable, mean
        state, measurements, update = tff.federated_map(graph(step), given)
        return Output(state, trained.result, measurements), update


def _stacked(rows: Any) -> Any:
    """Joins the clients' tensors along their first axis, at the server."""
    members = list(rows.type_signature.member)
    joined = tff.to_type([tff.TensorType(t.dtype, [None, *t.shape[1:]]) for t in members])

    def join(first: Any, second: Any) -> list[tf.Tensor]:
        return [tf.concat(pair, 0) for pair in zip(first, second, strict=True)]

    nothing = graph(lambda: [tf.zeros([0, *t.shape[1:]], t.dtype) for t in members])
    accumulate, merge = graph(join, joined, rows.type_signature.member), graph(join, joined, joined)
    return tff.federated_aggregate(rows, nothing(), accumulate, merge, graph(lambda x: x, joined))
