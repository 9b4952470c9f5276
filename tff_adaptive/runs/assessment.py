"""A finished model's accuracy: pooled, by client and by class."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.datasets.population import Clients, Population, model_input
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation import scoring
from tff_adaptive.evaluation.confusion_plot import save_confusion_plot
from tff_adaptive.evaluation.evaluator import Evaluator
from tff_adaptive.models import loading
from tff_adaptive.models.origin import read_origin
from tff_adaptive.models.settings import AUTO
from tff_adaptive.runs import folder, logs
from tff_adaptive.runs.starting_model import load_model

# Beyond this a picture has less than a pixel to a cell, and the matrix outgrows memory.
_MOST_CLASSES_DRAWN = 1000


def assess(file: Path, spec: str, population: Population, split: str, out: Path) -> dict[str, Any]:
    """Scores a Keras file on a split, and writes `evaluation.json` and `confusion.png` to `out`.

    `spec` is a `--model` value that builds the layers, if the file's own will not do.
    """
    shape = population.input_shape
    origin = read_origin(file) or {}
    if tuple(origin.get("input_shape", shape)) != shape:
        raise UserError(
            f"The model takes examples of shape {tuple(origin['input_shape'])}, and --data has "
            f"{shape}. See --image_shape."
        )
    names = tuple(origin.get("class_names", population.class_names))
    clients = _renumbered(_split(population, split), population.class_names, names)
    builder = None if spec == AUTO else loading.find_builder(spec, shape)
    model = load_model(file, builder, (shape, len(names)))
    scores = Evaluator(model, shape)(clients.x, clients.y, model_input)

    counts = np.bincount(clients.y, minlength=len(names))
    right = np.bincount(clients.y, scores.predictions == clients.y, len(names))
    report = {
        "split": split,
        "examples": len(clients.y),
        "clients": len(clients),
        **logs.plain(scores.figures),
        "over_clients": scoring.spread_over_clients(clients, scores.predictions),
        "by_class": [
            {"class": name, "examples": int(count), "accuracy": hits / count if count else None}
            for name, count, hits in zip(names, counts, right.tolist(), strict=True)
        ],
    }
    out.mkdir(parents=True, exist_ok=True)
    if len(names) <= _MOST_CLASSES_DRAWN:
        matrix = scoring.confusion_matrix(clients.y, scores.predictions, len(names))
        save_confusion_plot(matrix, names, out / "confusion.png")
    folder.write_json(out / "evaluation.json", report)
    return report


def describe(report: Mapping[str, Any]) -> str:
    """Returns a report as text for a terminal."""
    spread = report["over_clients"]
    width = max(len("class"), *(len(row["class"]) for row in report["by_class"]))
    lines = [
        f"Accuracy: {report['accuracy']:.2%} on {report['examples']:,} examples "
        f"({report['split']} split).",
        f"Over {report['clients']:,} clients: mean {spread['mean']:.2%}, standard deviation "
        f"{spread['stddev']:.2%}, median {spread['median']:.2%}, worst tenth "
        f"{spread['worst_tenth']:.2%}.",
        "",
        f"{'class':<{width}}  examples  accuracy",
    ]
    for row in report["by_class"]:
        accuracy = "n/a" if row["accuracy"] is None else f"{row['accuracy']:.2%}"
        lines.append(f"{row['class']:<{width}}  {row['examples']:>8,}  {accuracy:>8}")
    return "\n".join([*lines, "", "These figures have no noise: no guarantee covers them."])


def _split(population: Population, name: str) -> Clients:
    if name == "all":
        return _joined(list(population.splits.values()))
    if name not in population.splits or not len(population.splits[name]):
        raise UserError(f"--split={name} has no examples in this data. Try --split=all.")
    return population.splits[name]


def _joined(splits: list[Clients]) -> Clients:
    owners = np.concatenate([np.repeat(split.ids, split.sizes) for split in splits])
    order = np.argsort(owners, kind="stable")
    ids, sizes = np.unique(owners, return_counts=True)
    x, y = (np.concatenate([getattr(split, name) for split in splits])[order] for name in "xy")
    return Clients(x, y, np.concatenate([[0], np.cumsum(sizes)]), ids)


def _renumbered(clients: Clients, names: tuple[str, ...], wanted: tuple[str, ...]) -> Clients:
    """Matches classes by name, since other data may number them differently or lack some."""
    number = {name: position for position, name in enumerate(wanted)}
    unknown = [names[label] for label in np.unique(clients.y) if names[label] not in number]
    if unknown:
        raise UserError(
            f"--data has {len(unknown)} classes that the model was not trained on, such as "
            f"{unknown[0]!r}. The model's are {', '.join(wanted[:10])}"
            f"{', ...' if len(wanted) > 10 else ''}. See --classes."
        )
    table = np.array([number.get(name, -1) for name in names], np.int32)
    return dataclasses.replace(clients, y=table[clients.y])
