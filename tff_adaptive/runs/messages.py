"""What a run says before its first round and after its last."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_adaptive.config import typed_flags
from tff_adaptive.config.config import AGGREGATOR_FLAGS
from tff_adaptive.errors import UserError
from tff_adaptive.learning.settings import short_name
from tff_adaptive.models.settings import ADDITIVE
from tff_adaptive.privacy.report import format_epsilon, opening_lines, sampling_line
from tff_adaptive.privacy.sharing import verdict
from tff_adaptive.runs import diagnosis, noise_check, released_metrics, silo_scores
from tff_adaptive.runs.outputs import not_safe_because, total_epsilon
from tff_adaptive.runs.setup import Setup
from tff_adaptive.store import layout, logs
from tff_adaptive.user_code import FROM_PYTHON
from tff_adaptive.wording import counted, tensorboard_command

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


def unused_flags(
    ready: Setup, typed: Mapping[str, Any], more: Mapping[str, str] | None = None
) -> list[str]:
    """Returns a warning for each typed flag without effect. `more` adds the caller's reasons."""
    if ready.own_algorithm.aggregator is not None:
        for name in ("epsilon", "noise_multiplier", "deployment_epsilon"):
            if typed.get(name):
                raise UserError(
                    f"--{name}={typed[name]} cannot be promised: the algorithm has its own "
                    "aggregator, in place of the private one. Leave out one or the other."
                )
    reasons = typed_flags.without_effect(ready.config.flags()) | dict(ready.population.unused_flags)
    reasons |= ready.prepared.unused_flags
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
    return typed_flags.warnings(
        [name for name, value in typed.items() if value is not None], reasons
    )


def introduction(ready: Setup, path: Path) -> list[str]:
    plan, population, model = ready.schedule.plan, ready.population, ready.model
    lines = opening_lines(plan) + [sampling_line(plan)] * bool(plan.silos)
    if ready.record.earlier_plans and plan.is_private:
        total = format_epsilon(total_epsilon(ready, plan.rounds))
        lines.append(f"With the runs that made --initial_model, epsilon comes to {total}.")
    if plan.rounds < ready.schedule.rounds_asked:
        lines.append(
            f"The budget of epsilon {ready.config.privacy.budget:g} ends at round {plan.rounds} "
            f"of the {ready.schedule.rounds_asked} asked for. Raise --epsilon to go on."
        )
    if ready.config.runtime.skip_masks:
        lines.append("Secure aggregation's masks are skipped. The sum and bytes are unchanged.")
    trainable, client = ready.trainable_weights, "silo" if plan.silos else "client"
    gpus = tf.config.list_physical_devices("GPU")
    held = f"{len(population.train):,} {client}s with {len(population.train.y):,} training examples"
    if plan.real_sites:
        held = f"at the sites {', '.join(population.train.ids)}, with examples"
    return [
        *lines,
        f"Data: {held} {ready.task.describe_targets()}.",
        *ready.notes,
        *ready.schedule.traffic.download.describe(),
        *noise_check.before_training(plan, trainable, ready.start.spec in ADDITIVE),
        f"Training {model.name} ({trainable:,} trainable weights) with "
        f"{short_name(ready.config.client.algorithm)} on the {'GPU' if gpus else 'CPU'}: "
        f"{counted(plan.rounds, 'round')} of {counted(plan.clients_per_round, client)}, "
        f"into {path}",
    ]


def conclusion(ready: Setup, summary: Mapping[str, Any], path: Path) -> list[str]:
    test = {k.removeprefix("test_"): v for k, v in summary.items() if k.startswith("test_")}
    score = f"Test {ready.task.describe_scores(test)}" if test else "No test data"
    if ready.schedule.plan.real_sites:
        score = "Trained on the sites, which keep their exact scores"
    if test and ready.own_algorithm.personal_weights:
        score += f" with each client's own model from {layout.PERSONAL}"
    privacy = "without a privacy guarantee"
    if summary["epsilon"] is not None:
        privacy = f"at epsilon {summary['epsilon']}, delta {summary['delta']:g}"
    return [
        f"{score}, {privacy}, after {counted(summary['rounds'], 'round')}.",
        *released_metrics.sentences(summary),
        *silo_scores.sentences(ready, summary),
        f"The model is {path / layout.MODEL}, and {layout.PRIVACY} beside it states the guarantee.",
        verdict(not_safe_because(ready, summary["rounds"])),
        f"Curves: {tensorboard_command(path)}",
        *diagnosis.explanation(ready, summary, list(logs.read_log(path / layout.METRICS))),
    ]
