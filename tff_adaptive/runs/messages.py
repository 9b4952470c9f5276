"""What a run says before its first round and after its last."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_adaptive.privacy.report import format_epsilon, opening_lines
from tff_adaptive.runs import folder
from tff_adaptive.runs.outputs import total_epsilon
from tff_adaptive.runs.setup import Setup
from tff_adaptive.wording import counted, tensorboard_command


def introduction(ready: Setup, path: Path) -> list[str]:
    plan, population, model = ready.schedule.plan, ready.population, ready.start.model
    lines = opening_lines(plan)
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
    trainable = sum(weight.shape.num_elements() for weight in model.trainable_weights)
    gpus = tf.config.list_physical_devices("GPU")
    return [
        *lines,
        f"Data: {len(population.train):,} clients with {len(population.train.y):,} training "
        f"examples of {population.num_classes} classes.",
        *ready.notes,
        f"Training {model.name} ({trainable:,} trainable weights) with "
        f"{ready.config.client.algorithm} on the {'GPU' if gpus else 'CPU'}: "
        f"{counted(plan.rounds, 'round')} of {counted(plan.clients_per_round, 'client')}, "
        f"into {path}",
    ]


def conclusion(summary: Mapping[str, Any], path: Path) -> list[str]:
    accuracy = summary.get("test_accuracy")
    score = "No test data" if accuracy is None else f"Test accuracy {accuracy:.2%}"
    privacy = "without a privacy guarantee"
    if summary["epsilon"] is not None:
        privacy = f"at epsilon {summary['epsilon']}, delta {summary['delta']:g}"
    return [
        f"{score}, {privacy}, after {counted(summary['rounds'], 'round')}.",
        f"The model is {path / folder.MODEL}, and {folder.PRIVACY} beside it states the guarantee.",
        f"Curves: {tensorboard_command(path)}",
    ]
