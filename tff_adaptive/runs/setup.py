"""From settings to everything that a run needs before its first round."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_adaptive.datasets.population import Population
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.evaluator import cross_entropy
from tff_adaptive.keys import derive_key
from tff_adaptive.learning.traced import Trace
from tff_adaptive.models import fingerprint, loading
from tff_adaptive.runs import resuming
from tff_adaptive.runs.config import Config, for_hashing
from tff_adaptive.runs.folder import Record
from tff_adaptive.runs.planning import Schedule, make_schedule
from tff_adaptive.runs.starting_model import StartingModel, starting_model
from tff_adaptive.settings import Role


@dataclasses.dataclass(frozen=True)
class Code:
    """What Python callers can give and flags cannot."""

    builder: loading.Builder | None = None
    loss: Callable[[Any, Any], Any] = cross_entropy
    metrics: Sequence[tf.keras.metrics.Metric] = ()


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is ready to train. `notes` are sentences for the user and the privacy report."""

    config: Config
    population: Population
    code: Code
    start: StartingModel
    trace: Trace
    schedule: Schedule
    record: Record
    notes: tuple[str, ...]

    @property
    def secret(self) -> bytes:
        return bytes.fromhex(self.record.secret)


def set_up(config: Config, population: Population, code: Code, record: Record | None) -> Setup:
    """Builds the model and the plan. With a `record`, checks that they are that run's."""
    if record is not None:
        resuming.check_fingerprints(record, {"data": population.sha256}, config)
        secret = bytes.fromhex(record.secret)
    elif config.run.seed is not None:
        secret = resuming.seed_secret(config.run.seed)
    else:
        secret = secrets.token_bytes(32)

    with loading.seeded(derive_key(secret, "initial weights")):
        start = starting_model(config.model, population, code.builder)
    model, shape = start.model, population.input_shape
    _check_weight_types(model, config)
    trace = Trace(model, shape, code.loss)
    trainable = sum(weight.shape.num_elements() for weight in model.trainable_weights)
    model_bytes = sum(weight.shape.num_elements() * weight.dtype.size for weight in model.weights)
    schedule = make_schedule(config, population, trainable, model_bytes, record)
    fingerprints = {
        "data": population.sha256,
        "model": fingerprint.definition_sha256(model, shape, code.loss),
        "devices": schedule.fleet.fingerprint(),
    }
    if config.model.initial_model is not None:
        fingerprints["initial_model"] = fingerprint.weights_sha256(model.get_weights())
    plan = schedule.plan
    flags = config.flags() | {"clients_per_round": plan.clients_per_round}
    if record is not None:
        resuming.check_fingerprints(record, fingerprints, config)
        record = dataclasses.replace(record, flags=flags)
    else:
        # A run that cannot repeat would put a seed's noise on other updates each time.
        salt = "" if trace.is_repeatable else secrets.token_hex(16)
        record = Record(
            flags=flags,
            secret=secret.hex(),
            seeded=config.run.seed is not None,
            scope=_scope(flags, schedule, fingerprints, model) + salt,
            fingerprints=fingerprints,
            noise_multiplier=plan.noise_multiplier,
            rounds_calibrated=plan.rounds,
            budget=config.privacy.budget,
            earlier_plans=start.plans_on(population),
        )
    notes = (*population.notes, *start.notes, *_model_notes(trace))
    return Setup(config, population, code, start, trace, schedule, record, notes)


def _check_weight_types(model: tf.keras.Model, config: Config) -> None:
    """TFF's SGD keeps its momentum as a float32, and cannot multiply any other type by it."""
    server = config.server
    others = [weight for weight in model.trainable_weights if weight.dtype != tf.float32]
    if others and server.server_momentum and server.server_optimizer in ("sgd", "momentum"):
        raise UserError(
            f"--server_momentum={server.server_momentum} needs float32 weights, and "
            f"{others[0].name} is {others[0].dtype.name}. Change that layer's dtype, or use "
            "--server_momentum=0 or --server_optimizer=adam."
        )


def _scope(
    flags: dict[str, Any], schedule: Schedule, fingerprints: dict[str, str], model: tf.keras.Model
) -> str:
    """Hashes whatever makes one run's rounds differ from another's."""
    shaping = for_hashing(flags, Role.FILE, Role.LENGTH, Role.BUDGET, Role.OUTPUT)
    shaping["noise_multiplier"] = schedule.plan.noise_multiplier
    if flags["server_schedule"] == "cosine":
        shaping["rounds"] = schedule.plan.rounds
    weights = fingerprint.weights_sha256(model.get_weights())
    text = json.dumps([shaping, fingerprints, weights], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _model_notes(trace: Trace) -> list[str]:
    notes = []
    layers = trace.model.submodules
    if any(isinstance(layer, tf.keras.layers.BatchNormalization) for layer in layers):
        notes.append(
            "Batch normalisation keeps its stored statistics, since clients' own would escape the "
            "guarantee. To normalise while training from scratch, use GroupNormalization."
        )
    if not trace.is_repeatable:
        notes.append(
            "The model draws from tf.random directly, so a seed or a resume does not repeat it "
            "exactly. Keras's own random layers do repeat."
        )
    return notes
