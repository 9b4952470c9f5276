"""The one composer: a model, an algorithm and a privacy plan become a `LearningProcess`.

TFF's own composer takes only datasets, hands the aggregator nothing but updates, and tells clients
nothing of the clip norm. This one has the same four slots, state and metrics without those limits.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import graph_hash, user_code
from tff_adaptive.aggregation.private import build_private_aggregator
from tff_adaptive.errors import UserError
from tff_adaptive.learning import downloads, memory, recipes
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.client_work import ClientWork
from tff_adaptive.learning.constraints import constrained
from tff_adaptive.learning.feeds import DatasetFeed
from tff_adaptive.learning.functional import ModelFn, as_model_fn
from tff_adaptive.learning.settings import ClientSettings, ServerSettings
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.learning.silos.work import silo_work
from tff_adaptive.privacy.plan import PrivacyPlan

OrderedDict = collections.OrderedDict
templates = tff.learning.templates


def build_learning_process(
    model_fn: ModelFn,
    algorithm: Algorithm,
    *,
    plan: PrivacyPlan | None = None,
    steps_per_round: int = 10,
    download_bits: int = 0,
    _feed: Any = None,
) -> tff.learning.templates.LearningProcess:
    """Returns the round that `bin/train.py` runs, for a model and a loop of your own.

    Its `next` has the type `<state@SERVER, {dataset}@CLIENTS> -> <state@SERVER, metrics@SERVER>`,
    and runs on stock TFF. With `PrivacyPlan.for_silos`, a client's input is not a dataset but
    `dict(silo=its place in the plan, units=each row's unit, x=rows, y=labels)`.

    Args:
      model_fn: A function that returns a new `VariableModel`, or a `FunctionalModel`.
      algorithm: An optimizer that it leaves out is the one that the flags default to.
      plan: Makes the process private, provided that the plan samples every round's clients, and
        that the model carries nothing from one client to the next (see docs/privacy.md).
        Without a plan or an aggregator, the server takes the unweighted mean of the updates.
      steps_per_round: How far the bound clock advances each round, if clients use AdaBound.
      download_bits: Clients train from weights that are rounded to so many bits. 0 is no rounding.
    """
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"algorithm must be a tff_adaptive.Algorithm, not {algorithm!r}.")
    if plan is not None and algorithm.aggregator is not None:
        raise ValueError("Give `plan` or `aggregator`, not both: a plan has its own aggregator.")
    server = ServerSettings("sgd") if plan is not None and plan.silos else ServerSettings()
    algorithm = recipes.completed(algorithm, ClientSettings(), server, rounds=1)
    if plan is not None and plan.silos:
        feed = _feed or SiloFeed()
        memory.check(algorithm, plan, clients_are_numbered=True)
        work = silo_work(model_fn, algorithm, feed, plan)
    else:
        feed = _feed or DatasetFeed()
        memory.check(algorithm, plan, feed.is_numbered)
        weighted = isinstance(algorithm.aggregator, tff.aggregators.WeightedAggregationFactory)
        work = ClientWork(model_fn, algorithm, feed, steps_per_round, weighted)
    distributor = downloads.build_distributor(work.weights_type, download_bits)
    message_type = work.memory.message_type(work.weights_type.trainable)
    aggregator = _Aggregator.of(algorithm, plan, message_type, feed.has_keys)
    with user_code.blaming("The server optimizer failed"):
        finalizer = templates.build_apply_optimizer_finalizer(
            constrained(algorithm.server_optimizer, work.constraints),
            work.weights_type,
            tf.autograph.experimental.do_not_convert(templates.reject_non_finite_update),
        )

    @tff.tensorflow.computation
    def initial_weights() -> Any:
        return tff.learning.models.ModelWeights.from_model(as_model_fn(model_fn)())

    @tff.federated_computation
    def initialize() -> Any:
        states = (slot.initialize() for slot in (distributor, work, aggregator.process, finalizer))
        weights = tff.federated_eval(initial_weights, tff.SERVER)
        return tff.federated_zip(templates.LearningAlgorithmState(weights, *states))

    @tff.federated_computation(
        initialize.type_signature.result, tff.FederatedType(work.input_type, tff.CLIENTS)
    )
    def next_round(state: Any, client_data: Any) -> Any:
        sent = distributor.next(state.distributor, state.global_model_weights)
        clips = plan is not None and plan.clipping != "none"
        clip_norm = state.aggregator.clip_norm if clips else None
        trained = work.next(state.client_work, sent.result, client_data, clip_norm)
        mean = aggregator.next(state.aggregator, trained.result, client_data)
        first = mean.result[0] if algorithm.second_sum else mean.result
        trained, update = work.after_sum(trained, state.global_model_weights, first)
        if algorithm.next_server_state:
            trained = _with_next_server_state(trained, update, mean, work.memory, algorithm, plan)
        stepped = finalizer.next(state.finalizer, state.global_model_weights, update)

        slots = OrderedDict(
            distributor=sent, client_work=trained, aggregator=mean, finalizer=stepped
        )
        states = (output.state for output in slots.values())
        metrics = OrderedDict((name, output.measurements) for name, output in slots.items())
        metrics["mean_norm"] = tff.federated_map(tff.tensorflow.computation(_norm), first)
        return templates.LearningProcessOutput(
            tff.federated_zip(templates.LearningAlgorithmState(stepped.result, *states)),
            tff.federated_zip(metrics),
        )

    if plan is not None and plan.is_private and _feed is None:
        check_random_streams(graph_hash.graphs_of(next_round))
    return _with_accessors(initialize, next_round, finalizer)


def check_random_streams(graphs: Iterable[Any]) -> None:
    """Refuses a private round in which clients would draw from one known stream."""
    if any(map(graph_hash.has_seeded_stream, graphs)):
        raise UserError(
            "The model or the algorithm calls tf.random with a fixed seed. Clients would share "
            "that known stream, so one client's data would change the others' updates, which "
            "the guarantee forbids. Leave out the seed."
        )


def _with_next_server_state(
    trained: Any,
    update: Any,
    mean: Any,
    states: memory.Memory,
    algorithm: Algorithm,
    plan: PrivacyPlan | None,
) -> Any:
    def step(state: Any, update: Any, means: Any, measured: Any) -> Any:
        fraction: Any = 1.0
        if plan is not None and not plan.silos:
            # How many reported is secret, so a private run has a public divisor in its place.
            count = plan.divisor or measured["unprotected"]["clients"]
            fraction = count / plan.population
        second = means[1] if algorithm.second_sum else []
        return states.after_round(state, update, second, tf.cast(fraction, tf.float32))

    given = trained.state, update, mean.result, mean.measurements
    state = tff.federated_map(tff.tensorflow.computation(step), given)
    return tff.templates.MeasuredProcessOutput(state, trained.result, trained.measurements)


def _norm(update: Any) -> tf.Tensor:
    return tf.linalg.global_norm([tf.cast(part, tf.float32) for part in tf.nest.flatten(update)])


@dataclasses.dataclass(frozen=True)
class _Aggregator:
    """A process that takes, beside the updates, their weights, clients' keys, or nothing."""

    process: tff.templates.AggregationProcess
    keyed: bool = False

    @staticmethod
    def of(
        algorithm: Algorithm, plan: PrivacyPlan | None, update_type: tff.Type, keyed: bool
    ) -> "_Aggregator":
        if plan is not None:
            return _Aggregator(
                build_private_aggregator(plan).create(update_type, keyed=keyed), keyed
            )
        given = algorithm.aggregator or tff.aggregators.MeanFactory(no_nan_division=True)
        if isinstance(given, tff.aggregators.WeightedAggregationFactory):
            return _Aggregator(given.create(update_type, tff.TensorType(np.float32)))
        if not isinstance(given, tff.aggregators.UnweightedAggregationFactory):
            raise TypeError(f"The aggregator must be a TFF aggregation factory, not {given!r}.")
        return _Aggregator(given.create(update_type))

    def next(self, state: Any, result: Any, client_data: Any) -> Any:
        if self.keyed:
            return self.process.next(state, result.update, client_data.ticket)
        weights = (result.update_weight,) if self.process.is_weighted else ()
        return self.process.next(state, result.update, *weights)


def _with_accessors(
    initialize: tff.Computation, next_round: tff.Computation, finalizer: Any
) -> tff.learning.templates.LearningProcess:
    state_type = initialize.type_signature.result.member

    @tff.tensorflow.computation(state_type)
    def get_weights(state: Any) -> Any:
        return state.global_model_weights

    @tff.tensorflow.computation(state_type, state_type.global_model_weights)
    def set_weights(state: Any, model_weights: Any) -> Any:
        return state._replace(global_model_weights=model_weights)

    @tff.tensorflow.computation(state_type)
    def get_hparams(state: Any) -> OrderedDict[str, Any]:
        server = finalizer.get_hparams(state.finalizer)
        return OrderedDict(client_work=OrderedDict(), finalizer=server)

    @tff.tensorflow.computation(state_type, get_hparams.type_signature.result)
    def set_hparams(state: Any, hparams: Any) -> Any:
        server = finalizer.set_hparams(state.finalizer, hparams["finalizer"])
        return state._replace(finalizer=server)

    return templates.LearningProcess(
        initialize,
        next_round,
        get_weights,
        set_weights,
        get_hparams_fn=get_hparams,
        set_hparams_fn=set_hparams,
    )
