"""The table of clients, and what personalization did for them."""

import csv
import dataclasses
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive import files
from tff_adaptive.data.population import Clients
from tff_adaptive.evaluation.evaluator import Scores, spread_over_clients
from tff_adaptive.evaluation.personalization import Personalized
from tff_adaptive.evaluation.settings import PersonalizationSettings
from tff_adaptive.tasks.task import Task
from tff_adaptive.text_tables import as_spreadsheet_text
from tff_adaptive.wording import counted

CLIENTS = "clients.csv"
_FLAGS = {"personalized": "personalize_learning_rate", "alone": "alone_learning_rate"}


def write_clients(
    path: Path, task: Task, clients: Clients, scores: Scores, own: Personalized | None
) -> None:
    """Writes a row for each client."""
    columns: dict[str, Any] = {
        "client": map(as_spreadsheet_text, clients.ids.tolist()),
        "examples": clients.sizes,
        task.client_metric: _by_client(task, clients, scores),
    }
    if own is not None:
        columns["training_examples"] = own.training_examples
        for arm, scored in own.scores.items():
            columns[f"{arm}_{task.client_metric}"] = _by_client(task, clients, scored)
    text = io.StringIO()
    csv.writer(text).writerows([columns, *zip(*columns.values(), strict=True)])
    files.write_text(path, text.getvalue(), mode=0o600)


def comparison(
    task: Task,
    clients: Clients,
    scores: Scores,
    own: Personalized,
    settings: PersonalizationSettings,
) -> dict[str, Any]:
    """Returns personalization's entries of `evaluation.json`."""
    before, after = (_by_client(task, clients, s) for s in (scores, own.scores["personalized"]))
    higher_is_better = task.worst_first(np.arange(2))[0] == 0
    gain = np.where(own.training_examples > 0, after - before, 0) * (1 if higher_is_better else -1)
    about: dict[str, Any] = {
        "clients_helped": int((gain > 0).sum()),
        "clients_hurt": int((gain < 0).sum()),
        "clients_without_training_data": int((own.training_examples == 0).sum()),
        "clients_diverged": own.diverged,
        "over_clients": {a: spread_over_clients(task, clients, s) for a, s in own.scores.items()},
        "settings": dataclasses.asdict(settings),
    }
    return {
        f"{arm}_{name}": value
        for arm, scored in own.scores.items()
        for name, value in scored.metrics.items()
        if not name.startswith("baseline_")
    } | {"personalization": about}


def describe(task: Task, report: Mapping[str, Any]) -> list[str]:
    """Returns `comparison`'s entries in a report as lines for a terminal."""
    about = report["personalization"]
    rows = [("global", report[task.metric], report["over_clients"])]
    rows += [(a, report[f"{a}_{task.metric}"], s) for a, s in about["over_clients"].items()]
    lines = [f"{'model':<14}{task.metric:>12}   {task.client_metric} of the worst tenth of clients"]
    for name, pooled, spread in rows:
        worst = _formatted(spread["worst_tenth"], task.client_metric)
        lines.append(f"{name:<14}{_formatted(pooled, task.metric):>12}   {worst}")
    lines.append(
        f"Personalization helps {about['clients_helped']:,} of "
        f"{counted(report['clients'], 'client')}, and hurts {about['clients_hurt']:,}."
    )
    if count := about["clients_without_training_data"]:
        lines.append(f"No training data for {counted(count, 'client')}, scored without training.")
    for arm, count in about["clients_diverged"].items():
        if count:
            lines.append(
                f"Warning: the {arm} model diverged for {counted(count, 'client')}, scored with "
                f"the starting weights. Lower --{_FLAGS[arm]}."
            )
    return [*lines, ""]


def _formatted(value: float | None, metric: str) -> str:
    return "n/a" if value is None else format(value, ".2%" if metric == "accuracy" else ".4g")


def _by_client(task: Task, clients: Clients, scores: Scores) -> np.ndarray:
    return task.by_client(scores.by_example, clients.offsets[:-1])
