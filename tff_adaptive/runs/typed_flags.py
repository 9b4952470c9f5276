"""No flag that a user types is ignored in silence. Flag files and presets do not count as typed."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from tff_adaptive.errors import UserError
from tff_adaptive.runs.config import AGGREGATOR_FLAGS, FLAGS
from tff_adaptive.user_code import FROM_PYTHON

if TYPE_CHECKING:
    from tff_adaptive.runs.setup import Setup

# The flags that each field of an `Algorithm` takes the place of.
_REPLACED = {
    "client_optimizer": (
        "client_optimizer",
        "client_learning_rate",
        "client_momentum",
        "final_learning_rate",
        "gamma",
    ),
    "server_optimizer": (
        "server_optimizer",
        "server_learning_rate",
        "server_momentum",
        "server_schedule",
    ),
    "aggregator": (*AGGREGATOR_FLAGS, "client_weighting"),
}


def without_effect(flags: Mapping[str, Any]) -> dict[str, str]:
    """Returns why each flag has no effect with the others, for those that have none."""
    unmet = ((name, need) for name, declared in FLAGS.items() for need in declared.needs)
    return {name: need.words for name, need in unmet if not need.is_met(flags)}


def check(
    ready: "Setup", typed: Mapping[str, Any], more: Mapping[str, str] | None = None
) -> list[str]:
    """Returns a warning for each typed flag without effect. `more` adds the caller's reasons."""
    if ready.own_algorithm.aggregator is not None:
        for name in ("epsilon", "noise_multiplier", "deployment_epsilon"):
            if typed.get(name):
                raise UserError(
                    f"--{name}={typed[name]} cannot be promised: the algorithm has its own "
                    "aggregator, in place of the private one. Leave out one or the other."
                )
    reasons = without_effect(ready.config.flags()) | dict(ready.population.unused_flags)
    reasons |= ready.prepared.unused_flags
    if ready.config.data.data == FROM_PYTHON:
        read = set(ready.config.data_flags) - {"task"}
        reasons |= dict.fromkeys(read, "on a Population, which is read already")
    if ready.config.client.algorithm == FROM_PYTHON:
        reasons["algorithm_args"] = "on an Algorithm, which is built already"
    for field, names in _REPLACED.items():
        if getattr(ready.own_algorithm, field) is not None:
            reasons |= dict.fromkeys(names, f"as the algorithm has its own {field}")
    if ready.features is None:
        reasons["feature_cache_mb"] = "as the model has no frozen feature extractor"
    if not ready.model.non_trainable_weights:
        reasons["frozen_weights"] = "as the model has no frozen weights"
    reasons |= more or {}
    return warnings([name for name, value in typed.items() if value is not None], reasons)


def warnings(typed: Collection[str], reasons: Mapping[str, str]) -> list[str]:
    return [
        f"Warning: --{name} has no effect {reasons[name]}." for name in typed if name in reasons
    ]
