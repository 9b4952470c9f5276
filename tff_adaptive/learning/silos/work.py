"""Step 3 of a round when the clients are silos, in the place of `ClientWork`."""

import abc
import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.learning import kept, parts
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.client_work import about_to_receive, finalized
from tff_adaptive.learning.functional import ModelFn, as_model_fn
from tff_adaptive.learning.local_training import assign, read, variables_in_use, weights_in_use
from tff_adaptive.learning.memory import Memory
from tff_adaptive.learning.silos.clipping import Tally
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.learning.silos.training import Descent, SampledSums, noised
from tff_adaptive.privacy import draws
from tff_adaptive.privacy.plan import PrivacyPlan

OrderedDict = collections.OrderedDict
graph = tff.tensorflow.computation
Output = tff.templates.MeasuredProcessOutput


def silo_work(model_fn: ModelFn, algorithm: Algorithm, feed: SiloFeed, plan: PrivacyPlan) -> Any:
    kind = _OneSum if plan.trust.silos_share_noise else LocalSteps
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
        memory = self.memory = Memory(algorithm, self._specs)

        @graph
        def first_state() -> Any:
            return self._state_from(tf.function(self._descent()[1].first_state)())

        self.initialize = tff.federated_computation(
            lambda: tff.federated_eval(first_state, tff.SERVER)
        )

        self._tell = graph(lambda s: memory.for_clients(s), first_state.type_signature.result)

        @graph(self._tell.type_signature.result, self.weights_type, self.input_type)
        def train(state: Any, weights: Any, silo_input: Any) -> Any:
            model = about_to_receive(make_model, weights)
            sums = SampledSums(model, algorithm, feed, self._clip_norm, draws.for_plan(plan))
            send = self._sender(sums)

            def run(state: Any, weights: Any, silo_input: Any) -> Any:
                assign(variables_in_use(model), tf.nest.flatten(weights))
                rate = self._own("sampling_rate", silo_input)
                message, tally, scalars, row = send(state, silo_input, rate)
                update = memory.message(weights.trainable, *message)
                counts = OrderedDict(
                    metrics=model.report_local_unfinalized_metrics(), tally=tally, silos=1.0
                )
                return tff.learning.templates.ClientResult(update, 1.0), counts | scalars, row

            used = weights_in_use(model, weights)
            return tf.function(run, autograph=False)(state, used, silo_input)

        self.train = train

    @abc.abstractmethod
    def _state_from(self, saved: list[tf.Tensor]) -> Any:
        """Returns the state before round 1, from that of a new optimizer."""

    @abc.abstractmethod
    def _sender(self, sums: SampledSums) -> Any:
        """Returns what computes a silo's two sums, its tally, its scalars, and what it keeps."""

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
            if isinstance(tally.watched, Mapping):
                found["watched"] = tally.watched
            for group in (name for name in ("optimizer", "scalars") if name in sums):
                found[group] = tf.nest.map_structure(
                    lambda total: tf.math.divide_no_nan(total, sums["silos"]), sums[group]
                )
            return found

        return tff.federated_map(graph(finalize), tff.federated_sum(counts))


class LocalSteps(_SiloWork):
    """Each silo noises every step itself, and keeps its optimizer from round to round.

    What it keeps, and what it sends, follows from noised gradients alone.
    """

    def _state_from(self, saved: list[tf.Tensor]) -> Any:
        return OrderedDict(self.memory.initial([tf.TensorSpec(t.shape, t.dtype) for t in saved]))

    def _sender(self, sums: SampledSums) -> Any:
        plan, descent = self._plan, Descent(sums.trainable, self._algorithm, self._clip_norm)

        def send(state: Any, silo_input: Any, rate: tf.Tensor) -> Any:
            silo, sent = silo_input["silo"], read(sums.trainable)
            states, saved = self.memory.recall(state, silo, sent, descent.first_state())
            of_step = sums.of_silo(silo_input, rate, sent, states)
            gradient, key = self._noised_gradients(of_step, silo_input)
            tally = self._feed.first_tally(sent)
            done = descent.run(saved, plan.steps_per_round, key, gradient, tally, states)
            second, own = self.memory.conclude(done.update, done.client, clips=False)
            weight = self._own("weight", silo_input)
            message = tf.nest.map_structure(
                lambda part: part * tf.cast(weight, part.dtype), (done.update, second)
            )
            return message, done.carried, done.scalars, kept.as_table(silo, [*done.saved, *own])

        return send

    def _noised_gradients(self, of_step: Any, silo_input: Any) -> tuple[Any, tf.Tensor]:
        """Returns what `Descent.run` takes as `gradient`, and a key for the algorithm's parts."""
        plan, (secret, model_key) = self._plan, self._feed.keys(silo_input)
        secrets = draws.PHILOX.words([plan.steps_per_round, 2, 2], secret)
        keys = draws.PHILOX.words([plan.steps_per_round + 1, 2], model_key)
        stddev = self._own("noise_multiplier", silo_input) * self._clip_norm
        batch = tf.cast(self._own("expected_batch", silo_input), tf.float32)

        def gradient(number: tf.Tensor, tally: Tally) -> Any:
            sampling_key, noise_key = tf.unstack(tf.gather(secrets, number))
            found, tally = of_step(sampling_key, tf.gather(keys, number), tally)
            if plan.is_private:
                found = noised(found, stddev, noise_key, draws.for_plan(plan))
            found = [tf.cast(part, tf.float32) / batch for part in found]
            watched = self._feed.after_noise(number, found, tally.watched)
            return found, tally._replace(watched=watched)

        return gradient, keys[-1]

    def next(self, state: Any, weights: Any, client_input: Any, clip_norm: Any) -> Any:
        sent = tff.federated_broadcast(tff.federated_map(self._tell, state)), weights, client_input
        result, counts, rows = tff.federated_map(self.train, sent)
        return Output(kept.stored(state, rows), result, self._measured(counts))

    def after_sum(self, trained: Any, weights: Any, mean: Any) -> tuple[Any, Any]:
        return trained, mean


class _OneSum(_SiloWork):
    """Each silo sends one sum of clipped gradients. The optimizer steps after the shared noise."""

    def _state_from(self, saved: list[tf.Tensor]) -> Any:
        return OrderedDict(
            optimizer=saved, rounds=tf.constant(0, tf.int64), **self.memory.initial()
        )

    def _sender(self, sums: SampledSums) -> Any:
        def send(state: Any, silo_input: Any, rate: tf.Tensor) -> Any:
            sent = read(sums.trainable)
            of_step = sums.of_silo(silo_input, rate, sent, self.memory.recall(state, None, sent)[0])
            found, tally = of_step(*self._feed.keys(silo_input), self._feed.first_tally(sent))
            weight, pairs = self._own("weight", silo_input), zip(found, self._specs, strict=True)
            return ([tf.cast(part * weight, spec.dtype) for part, spec in pairs], []), tally, {}, ()

        return send

    def next(self, state: Any, weights: Any, client_input: Any, clip_norm: Any) -> Any:
        sent = tff.federated_broadcast(tff.federated_map(self._tell, state)), weights, client_input
        result, counts, _ = tff.federated_map(self.train, sent)
        return Output(state, result, self._measured(counts))

    def after_sum(self, trained: Any, weights: Any, mean: Any) -> tuple[Any, Any]:
        def step(state: Any, measurements: Any, weights: Any, mean: Any) -> Any:
            variables, descent = self._descent()

            def run(state: Any, weights: Any, mean: Any) -> Any:
                assign(variables, weights)
                # What follows the noise needs no secret, so the round's number is its key.
                key = tf.stack([state["rounds"] * 2**32, 0])
                states, _ = self.memory.recall(self.memory.for_clients(state), None, weights)
                saved = state["optimizer"]
                return descent.run(saved, 1, key, lambda _, same: (mean, same), (), states)[:3]

            flat = tf.nest.flatten(weights), tf.nest.flatten(mean)
            update, saved, scalars = tf.function(run, autograph=False)(state, *flat)
            state = OrderedDict(state, optimizer=saved, rounds=state["rounds"] + 1)
            if "watched" in measurements:
                scalars["watched"] = self._feed.after_noise(0, flat[1], measurements["watched"])
            return state, measurements | scalars, tf.nest.pack_sequence_as(mean, update)

        given = trained.state, trained.measurements, weights.trainable, mean
        state, measurements, update = tff.federated_map(graph(step), given)
        return Output(state, trained.result, measurements), update
