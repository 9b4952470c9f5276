"""A finished model's metrics: pooled, by client, and as its task breaks them down."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.data.population import Clients, Population
from tff_adaptive.data.preprocessing import encoding
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation import by_client
from tff_adaptive.evaluation.evaluator import Evaluator, on_arrays, spread_over_clients
from tff_adaptive.evaluation.personalization import Personalized, personalize
from tff_adaptive.evaluation.settings import PersonalizationSettings
from tff_adaptive.models import loading
from tff_adaptive.models.fresh import fresh_weights
from tff_adaptive.models.settings import AUTO
from tff_adaptive.problems import warn
from tff_adaptive.store import layout, logs
from tff_adaptive.store.models import trained_model
from tff_adaptive.store.record import read_record
from tff_adaptive.tasks.objectives import loss_for
from tff_adaptive.tasks.task import Task
from tff_adaptive.tasks.wiring import WiredModel


def assess(
    file: Path,
    spec: str,
    population: Population,
    split: str,
    out: Path,
    personal: PersonalizationSettings,
) -> tuple[dict[str, Any], list[str]]:
    """Scores a Keras file on a split, and writes the report, clients' rows and plots to `out`.

    `spec` is a `--model` value that builds the layers, if the file's own will not do. Returns the
    report, and the same as lines for a terminal.
    """
    schema = population.schema
    population = encoding.encoded(population, schema)
    clients = _split(population, split)
    model, builder = trained_model(file, schema, spec)
    task, shape = model.task, model.input_shape
    scores = Evaluator(model, loss_for(task, None, shape))(clients.x, clients.y)

    report = {
        "split": split,
        "examples": len(clients.y),
        "clients": len(clients),
        **logs.plain(scores.metrics),
        "over_clients": logs.plain(spread_over_clients(task, clients, scores)),
        **task.details(clients.y, scores.by_example),
        **task.generate(on_arrays(model), shape),
    }
    own = None
    if personal.personalize:
        train, record = population.train, read_record(file)
        own = _personalized(
            model, record.model if record else AUTO, builder, train, clients, personal
        )
        report |= logs.plain(by_client.comparison(task, clients, scores, own, personal))
    out.mkdir(0o700, parents=True, exist_ok=True)
    by_client.write_clients(out / by_client.CLIENTS, task, clients, scores, own)
    plots = task.plot(clients.y, scores.by_example, out)
    layout.write_json(out / "evaluation.json", report, mode=0o600)
    written = f"Wrote {', '.join(['evaluation.json', by_client.CLIENTS, *plots])} in {out}"
    return report, [*_describe(task, report), written]


def _personalized(
    model: WiredModel,
    spec: str,
    builder: loading.Builder | None,
    train: Clients,
    scored: Clients,
    settings: PersonalizationSettings,
) -> Personalized:
    task, shape = model.task, model.input_shape

    def build() -> Any:
        function = builder or loading.find_builder(spec, task, shape)
        return function(shape, len(task.names))

    fresh = fresh_weights(model, build)
    if fresh is None:
        warn("No client trains alone: the model could not be built anew. Name it with --model.")
    return personalize(model, loss_for(task, None, shape), fresh, train, scored, settings)


def _describe(task: Task, report: Mapping[str, Any]) -> list[str]:
    form = ".2%" if task.client_metric == "accuracy" else ".4g"
    spread = {k: "n/a" if v is None else format(v, form) for k, v in report["over_clients"].items()}
    return [
        f"On {report['examples']:,} examples ({report['split']} split): "
        f"{task.describe_scores(report)}.",
        f"The {task.client_metric} of {report['clients']:,} clients: mean {spread['mean']}, "
        f"standard deviation {spread['stddev']}, median {spread['median']}, worst tenth "
        f"{spread['worst_tenth']}.",
        "",
        *task.describe_details(report),
        "",
        *(by_client.describe(task, report) if "personalization" in report else ()),
        "These metrics have no noise: no guarantee covers them.",
    ]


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
