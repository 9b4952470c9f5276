"""What a run says before its first round and after its last."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_adaptive.learning.settings import short_name
from tff_adaptive.privacy.report import format_epsilon, opening_lines
from tff_adaptive.runs import folder, noise_check
from tff_adaptive.runs.config import DEFAULT_COHORT
from tff_adaptive.runs.outputs import total_epsilon
from tff_adaptive.runs.setup import Setup
from tff_adaptive.tasks.task import Task
from tff_adaptive.wording import counted, tensorboard_command


def introduction(ready: Setup, path: Path) -> list[str]:
    plan, population, model = ready.schedule.plan, ready.population, ready.model
    lines = opening_lines(plan)
    if ready.record.earlier_plans and plan.is_private:
        total = format_epsilon(total_epsilon(ready, plan.rounds))
        lines.append(f"With the runs that made --initial_model, epsilon comes to {total}.")
    everyone = plan.clients_per_round == plan.population
    if plan.is_private and everyone and ready.config.run.clients_per_round is None:
        lines.append(
            f"Every round takes all {plan.population:,} clients, since the population is no larger "
            f"than the default cohort of {DEFAULT_COHORT}. Sampling then gives no privacy "
            "amplification, so the noise is larger than in a bigger population. Fewer --rounds "
            "lower it. A smaller --clients_per_round saves time, and leaves more noise in the mean."
        )
    if plan.rounds < ready.schedule.rounds_asked:
        lines.append(
            f"The budget of epsilon {ready.config.privacy.budget:g} ends at round {plan.rounds} "
            f"of the {ready.schedule.rounds_asked} asked for. Raise --epsilon to go on."
        )
    if ready.config.runtime.skip_masks:
        lines.append("Secure aggregation's masks are skipped. The sum and bytes are unchanged.")
    trainable = ready.trainable_weights
    gpus = tf.config.list_physical_devices("GPU")
    return [
        *lines,
        f"Data: {len(population.train):,} clients with {len(population.train.y):,} training "
        f"examples {ready.task.describe_targets()}.",
        *ready.notes,
        *ready.schedule.traffic.download.describe(),
        *noise_check.before_training(plan, trainable),
        f"Training {model.name} ({trainable:,} trainable weights) with "
        f"{short_name(ready.config.client.algorithm)} on the {'GPU' if gpus else 'CPU'}: "
        f"{counted(plan.rounds, 'round')} of {counted(plan.clients_per_round, 'client')}, "
        f"into {path}",
    ]


def conclusion(task: Task, summary: Mapping[str, Any], path: Path) -> list[str]:
    test = {k.removeprefix("test_"): v for k, v in summary.items() if k.startswith("test_")}
    score = f"Test {task.describe_scores(test)}" if test else "No test data"
    privacy = "without a privacy guarantee"
    if summary["epsilon"] is not None:
        privacy = f"at epsilon {summary['epsilon']}, delta {summary['delta']:g}"
    return [
        f"{score}, {privacy}, after {counted(summary['rounds'], 'round')}.",
        f"The model is {path / folder.MODEL}, and {folder.PRIVACY} beside it states the guarantee.",
        f"Curves: {tensorboard_command(path)}",
    ]
