"""From settings to everything that a run needs before its first round."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import graph_hash, user_code
from tff_adaptive.config import defaults, resuming, silo_defaults
from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import model_spec
from tff_adaptive.data.population import Population
from tff_adaptive.data.source import Source
from tff_adaptive.errors import UserError
from tff_adaptive.keras_internals import all_layers
from tff_adaptive.keys import derive_key
from tff_adaptive.learning import recipes
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.composer import build_learning_process, check_random_streams
from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.learning.memory import Memory
from tff_adaptive.learning.settings import BUILT_IN
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.learning.silos.layers import mixing_layer, slow_layer
from tff_adaptive.learning.traced import Trace
from tff_adaptive.models import fingerprint, loading
from tff_adaptive.models.pretrained.model import has_encoder
from tff_adaptive.privacy.accumulated import noise_to_signal
from tff_adaptive.privacy.lineage import REGROUPED
from tff_adaptive.privacy.sharing import Reason
from tff_adaptive.runs import preparation, scopes
from tff_adaptive.runs.features import FrozenFeatures, features_for
from tff_adaptive.runs.planning import Schedule, design_of, make_schedule
from tff_adaptive.runs.traffic import Download
from tff_adaptive.store import lineage
from tff_adaptive.store.folder import Record
from tff_adaptive.store.models import StartingModel, starting_model
from tff_adaptive.tasks import objectives
from tff_adaptive.tasks.task import Task
from tff_adaptive.tasks.wiring import WiredModel


@dataclasses.dataclass(frozen=True)
class Code:
    """What Python callers can give and flags cannot.

    Attributes:
      more_clients: Adds clients to the population, once its schema is settled.
      instrument: Changes the finished algorithm and the feed before the round is composed.
      is_trial: Whether the run is one of a sweep's.
      search: Makes it a trial of private selection. It has the search's `Prepared.as_json`, the
        plan's keywords as `charge`, and for the winner the folder `release`.
    """

    builder: loading.Builder | None = None
    algorithm: Algorithm | None = None
    loss: Any = None
    metrics: Sequence[Any] = ()
    more_clients: Callable[[Population], Population] | None = None
    instrument: Callable[[Population, Algorithm, ArrayFeed], tuple[Algorithm, ArrayFeed]] | None = (
        None
    )
    is_trial: bool = False
    search: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    """A run that is ready to train.

    Attributes:
      population: The data as the model gets it, after `prepared`.
      own_algorithm: The parts that the algorithm brings, without those that the flags choose.
      features: The outputs of the model's frozen feature extractor, if it has one.
      notes: Sentences for the user and the privacy report.
    """

    config: Config
    population: Population
    division: lineage.Division
    start: StartingModel
    loss: objectives.Loss
    metrics: Sequence[objectives.Metric]
    own_algorithm: Algorithm
    memory: Memory
    schedule: Schedule
    process: tff.learning.templates.LearningProcess
    record: Record
    notes: tuple[str, ...]
    features: FrozenFeatures | None
    trace: Trace
    feed: ArrayFeed | SiloFeed
    prepared: preparation.Prepared

    @property
    def secret(self) -> bytes:
        return bytes.fromhex(self.record.secret)

    @property
    def model(self) -> tf.keras.Model:
        return self.start.wired.keras

    @property
    def trained(self) -> WiredModel:
        """The model after its frozen feature extractor, or else all of it."""
        return self.trace.trained

    @property
    def task(self) -> Task:
        return self.start.wired.task

    @property
    def trainable_weights(self) -> int:
        return sum(weight.shape.num_elements() for weight in self.model.trainable_weights)

    @property
    def has_private_aggregator(self) -> bool:
        """Whether updates go through the plan's aggregator, with or without noise."""
        return _other_aggregator(self.config, self.own_algorithm) is None


def set_up(
    config: Config, source: Source | preparation.Prepared, code: Code, record: Record | None
) -> Setup:
    """Builds the model, the plan and the round. With a `record`, checks that they are its run's.

    For real sites, `source` is already prepared, and has no rows.
    """
    secret = _secret(config, record)
    own = code.algorithm or recipes.named_algorithm(config.client)
    if own.aggregator is not None:
        if config.data.has_silos:
            raise UserError("Silos take no algorithm that has its own aggregator.")
        config = config.without_private_aggregator()
    if code.is_trial or code.search:
        config = config.with_defaults(train_alone=False)
    if code.search and (own.aggregator or own.personal_weights):
        raise UserError("--private_selection takes no own aggregator and no personal_weights.")
    if isinstance(source, preparation.Prepared):
        prepared = source
    elif record is None and code.search:
        prepared = preparation.resumed(source, code.search)
        prepared = dataclasses.replace(prepared, charge=code.search["charge"])
    elif record is None:
        with silo_defaults.advised(config, source.outline):
            prepared = preparation.prepare(config, source, secret)
    else:
        prepared = preparation.resumed(source, record.preprocessing)
        resuming.check_fingerprints(record, {"data": prepared.raw.sha256}, config)
    raw, schema, population = prepared.raw, prepared.schema, prepared.applied()
    if code.more_clients is not None:
        population = code.more_clients(population)
    has_categories = any(column.is_categorical for column in schema.columns)
    spec = model_spec(config, schema.form == "table", has_categories)
    chosen = dataclasses.replace(config.model, model=spec)
    with loading.seeded(derive_key(secret, "initial weights")):
        start = starting_model(chosen, schema, code.builder)

    model, task, shape = start.wired.keras, start.wired.task, population.input_shape
    _check_weight_types(model, config, own)
    if record is None:
        loading.check_stock_training(model)
    loss = objectives.loss_for(task, code.loss or config.model.loss, shape)
    wanted = [m for m in (*config.model.metrics, *code.metrics) if m not in objectives.ACCURACY]
    metrics = [objectives.metric_for(task, metric, shape) for metric in wanted]
    with user_code.blaming("The model or its loss fails in training"):
        trace = Trace(start.wired, loss, lambda part: config.data.has_silos and mixing_layer(part))
    memory = Memory(own, [tf.TensorSpec(w.shape, w.dtype) for w in model.trainable_weights])
    download, uploaded = Download.of(model, config, memory.bytes_broadcast), memory.numbers_uploaded
    schedule = make_schedule(config, population, uploaded, download, record, prepared.charge)
    if record is None:
        weights = sum(weight.shape.num_elements() for weight in model.trainable_weights)
        rounds, noise = schedule.plan.rounds, noise_to_signal(schedule.plan, weights=1)
        if config.data.has_silos:
            steps = rounds * config.client.steps_per_round
            is_personal = own.personal_weights is not None
            config = silo_defaults.for_model(config, start.spec, weights, steps, noise, is_personal)
        else:
            assert isinstance(source, Source)  # Real sites are silos.
            config = defaults.for_model(config, start.spec, source.outline, weights, rounds, noise)
        # Only the clip norm changes in the plan, and the accounting is remembered.
        schedule = make_schedule(config, population, uploaded, download, record, prepared.charge)
    plan = schedule.plan
    memory.check_size(plan)

    with contextlib.ExitStack() as stack:
        if config.client.algorithm not in BUILT_IN:
            stack.enter_context(user_code.blaming(f"--algorithm={config.client.algorithm} failed"))
        feed = _feed(config, population, own, trace)
        process = _process(config, population, code, own, trace, feed, schedule)
        fingerprints = {"algorithm": scopes.algorithm_sha256(own, model)}
    fingerprints |= {
        "data": raw.sha256,
        "model": trace.sha256(),
        "devices": schedule.fleet.fingerprint(),
    }
    if config.model.initial_model is not None:
        fingerprints["initial_model"] = fingerprint.weights_sha256(model.get_weights())
    flags = config.flags()
    graphs = list(graph_hash.graphs_of(process.next))
    division = lineage.Division(raw, config.data)

    if record is not None:
        found = dict(fingerprints)
        if "model_outline" in record.fingerprints:
            found["model_outline"] = fingerprint.outline_sha256(
                model, shape, code.loss if callable(code.loss) else task.loss
            )
            if config.model.loss is not None:
                raise UserError("--loss cannot be used to resume a run that began without it.")
        resuming.check_fingerprints(record, found, config)
        record = dataclasses.replace(record, flags=flags, fingerprints=fingerprints)
    else:
        if plan.is_private:
            check_random_streams(graphs)
        scope = scopes.scope(flags, plan, fingerprints | prepared.fingerprint(), model, graphs)
        earlier = start.lineage.plans_on(division, config.model.starts_from_these_clients)
        reasons = _not_safe_because(config, raw, code, start.lineage)
        if plan.real_sites:  # Their noise owes nothing to the server's seed.
            reasons = [reason for reason in reasons if reason is not Reason.SEED]
        record = Record(
            flags=flags,
            secret=secret.hex(),
            scope=scope,
            noise_scope=scope,
            first_weights=fingerprint.weights_sha256(model.get_weights()),
            fingerprints=fingerprints,
            noise_multiplier=plan.noise_multiplier,
            design=design_of(plan),
            preprocessing=prepared.as_json(),
            rounds_calibrated=plan.rounds,
            budget=config.privacy.budget,
            earlier_plans=earlier,
            not_safe_because=[reason.name for reason in reasons],
        )
    notes = (*population.notes, *prepared.notes, *start.notes, *_notes(model, own, graphs, record))
    if plan.silos and (slow := slow_layer(trace.trained.keras)) is not None:
        notes += (
            f"Because of {slow.name}, the model runs on one unit at a time, which is slower.",
        )
    features = features_for(trace, population, config.runtime)
    return Setup(
        config=config,
        population=population,
        division=division,
        start=start,
        loss=loss,
        metrics=metrics,
        own_algorithm=own,
        memory=memory,
        schedule=schedule,
        process=process,
        record=record,
        notes=notes,
        features=features,
        trace=trace,
        feed=feed,
        prepared=prepared,
    )


def _secret(config: Config, record: Record | None) -> bytes:
    if record is not None:
        return bytes.fromhex(record.secret)
    if config.run.seed is not None:
        return resuming.seed_secret(config.run.seed)
    return secrets.token_bytes(32)


def _other_aggregator(config: Config, own: Algorithm) -> Any:
    if own.aggregator is None and config.client.client_weighting == "examples":
        return recipes.weighted_mean(config.privacy)
    return own.aggregator


def _feed(
    config: Config, population: Population, own: Algorithm, trace: Trace
) -> ArrayFeed | SiloFeed:
    client = config.client
    dtype = population.train.x.dtype if trace.extractor is None else np.dtype(np.float32)
    if config.data.has_silos:  # A row of text may give several windows.
        has_one_row = not config.data.person_column and population.task != "next_token"
        return SiloFeed.of(trace, dtype, has_one_row)
    feed = ArrayFeed(dtype, client.batch_size, client.client_epochs, client.max_client_examples)
    return dataclasses.replace(feed, is_numbered=own.next_client_state is not None)


def _process(
    config: Config,
    population: Population,
    code: Code,
    own: Algorithm,
    trace: Trace,
    feed: Any,
    schedule: Schedule,
) -> tff.learning.templates.LearningProcess:
    client = config.client
    algorithm = recipes.completed(own, client, config.server, schedule.plan.rounds)
    algorithm = dataclasses.replace(algorithm, aggregator=_other_aggregator(config, own))
    if code.instrument is not None:
        if algorithm.second_sum and not schedule.plan.silos:
            raise UserError(
                f"The audit's canaries cannot stand for the second sum of --algorithm="
                f"{client.algorithm}. It has the same clip and noise as any other, so audit fedavg."
            )
        algorithm, feed = code.instrument(population, algorithm, feed)
    return build_learning_process(
        trace.model_fn,
        algorithm,
        plan=schedule.plan if algorithm.aggregator is None else None,
        steps_per_round=client.steps_per_round if client.bound_clock == "global" else 0,
        download_bits=config.server.download_bits,
        _feed=feed,
    )


def _not_safe_because(
    config: Config, population: Population, code: Code, start: lineage.Lineage
) -> list[Reason]:
    """Returns the reasons that are known before training. `outputs` adds those from epsilon."""
    is_unknown = start.from_elsewhere and not start.plans
    holds = {
        Reason.SEED: config.run.seed is not None and not code.is_trial,
        Reason.TRIAL: code.is_trial,
        Reason.CANDIDATE: code.search is not None,
        Reason.SIMULATED_CLIENTS: population.simulated_clients,
        Reason.EXACT_SCHEMA: population.schema.basis == "exact"
        and config.privacy.is_private
        and not population.simulated_clients,
        Reason.UNSAFE_START: not start.is_safe,
        Reason.UNKNOWN_START: is_unknown and config.model.starts_from_these_clients,
    }
    return [reason for reason, applies in holds.items() if applies]


def _check_weight_types(model: tf.keras.Model, config: Config, own: Algorithm) -> None:
    """TFF's SGD keeps its momentum as a float32, and cannot multiply any other type by it."""
    server = config.server
    others = [weight for weight in model.trainable_weights if weight.dtype != tf.float32]
    has_momentum = server.server_momentum and server.server_optimizer in ("sgd", "momentum")
    if others and has_momentum and own.server_optimizer is None:
        raise UserError(
            f"--server_momentum={server.server_momentum} needs float32 weights, and "
            f"{others[0].name} is {others[0].dtype.name}. Change that layer's dtype, or use "
            "--server_momentum=0 or --server_optimizer=adam."
        )


def _notes(model: tf.keras.Model, own: Algorithm, graphs: list[Any], record: Record) -> list[str]:
    notes = []
    if any(REGROUPED in plan for plan in record.earlier_plans):
        notes.append(lineage.REGROUPED_NOTE)
    if own.aggregator is not None:
        notes.append(
            "The algorithm has its own aggregator, so this run claims no privacy. Its uploads are "
            "counted as float32."
        )
    if any(isinstance(layer, tf.keras.layers.BatchNormalization) for layer in all_layers(model)):
        notes.append(
            "Batch normalisation keeps its stored statistics, since clients' own would escape the "
            "guarantee. To normalise while training from scratch, use GroupNormalization."
        )
    if has_encoder(model):
        notes.append(
            "The model contains a pretrained encoder. The encoder's own training data is outside "
            "the guarantee, which assumes that it was not made from these units' private data."
        )
    if not scopes.is_repeatable(graphs):
        notes.append(
            "The model or the algorithm draws from tf.random or calls Python, so a seed or a "
            "resume does not repeat it exactly. Keras's own random layers do repeat."
        )
    if record.noise_multiplier and any(map(graph_hash.calls_python, graphs)):
        notes.append(
            "The model or its loss calls a Python function. The guarantee holds "
            "only if that function keeps nothing from one call to the next, since it could pass "
            "one client's data into another's update."
        )
    return notes
