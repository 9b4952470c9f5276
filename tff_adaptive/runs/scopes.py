"""The hashes that keep two runs with one seed from sharing noise or cohorts.

Noise that is used twice cancels in the difference of two models. So a run's keys mix in a hash of
everything that could make its rounds differ from another run's.
"""

import hashlib
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive
from tff_adaptive import graph_hash
from tff_adaptive.config.config import without
from tff_adaptive.learning import parts
from tff_adaptive.learning.algorithm import PARTS, STATE_PARTS, Algorithm
from tff_adaptive.learning.steppers import build_stepper
from tff_adaptive.models.fingerprint import weights_sha256
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.planning import design_of
from tff_adaptive.settings import Role


def scope(
    flags: Mapping[str, Any],
    plan: PrivacyPlan,
    fingerprints: Mapping[str, str],
    model: tf.keras.Model,
    graphs: Sequence[Any],
) -> str:
    """Hashes the settings, the noise and strategy, the files, the first weights and the round."""
    shaping = without(flags, Role.INCIDENTAL, Role.FILE, Role.LENGTH, Role.BUDGET, Role.OUTPUT)
    shaping |= {"noise_multiplier": plan.noise_multiplier, **design_of(plan)}
    round_hashes = list(map(graph_hash.graph_sha256, graphs))
    # A round that cannot repeat would put a seed's noise on other updates each time.
    salt = "" if is_repeatable(graphs) else secrets.token_hex(16)
    weights = weights_sha256(model.get_weights())
    # Another release may compute the same graph otherwise.
    return _sha256([tff_adaptive.__version__, shaping, fingerprints, weights, round_hashes, salt])


def is_repeatable(graphs: Sequence[Any]) -> bool:
    return all(map(graph_hash.is_repeatable, graphs))


def algorithm_sha256(own: Algorithm, model: tf.keras.Model) -> str:
    """Hashes the parts that an algorithm brings itself, each traced apart from the round.

    A resume checks this and not the whole round, whose other ops may change between releases.
    """
    specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in model.trainable_weights]
    graphs = parts.checked_graphs(own, specs)
    for optimizer in (own.client_optimizer, own.server_optimizer):
        if optimizer is not None:
            graphs += graph_hash.graphs_of(_one_step(optimizer, specs))
    if own.aggregator is not None:
        types = [tff.types.tensorflow_to_type(specs)]
        if isinstance(own.aggregator, tff.aggregators.WeightedAggregationFactory):
            types.append(tff.types.tensorflow_to_type(tf.float32))
        graphs += graph_hash.graphs_of(own.aggregator.create(*types).next)
    fields = (*PARTS, *STATE_PARTS, "client_optimizer", "server_optimizer", "aggregator")
    given = [name for name in fields if getattr(own, name) is not None]
    return _sha256([given, list(map(graph_hash.graph_sha256, graphs))])


def _one_step(optimizer: Any, specs: list[tf.TensorSpec]) -> tff.Computation:
    @tff.tensorflow.computation(tff.types.tensorflow_to_type(specs))
    def step(gradient: Any) -> Any:
        variables = [tf.Variable(tf.zeros(spec.shape, spec.dtype)) for spec in specs]
        stepper = build_stepper(optimizer, variables)

        def run() -> Any:
            stepper.step(stepper.start(tf.constant(0)), gradient)
            return [variable.read_value() for variable in variables]

        return tf.function(run, autograph=False)()

    return step


def _sha256(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
