"""The model that a run starts from, and what its weights have already cost in privacy."""

import collections
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.datasets import ordering, partition
from tff_adaptive.datasets.population import Clients, Population
from tff_adaptive.errors import UserError
from tff_adaptive.models import loading, storage, warm_start
from tff_adaptive.models.origin import read_origin
from tff_adaptive.models.settings import AUTO, ModelSettings
from tff_adaptive.privacy.plan import REGROUPED
from tff_adaptive.runs import folder

# The hash of one example, and the name of the client that held it.
Mark = tuple[int, str]
_MARKS = 200
# Tables of few distinct rows share some by chance.
_CHANCE_SHARE = 0.05
_REGROUPED_NOTE = (
    "The initial model was trained on these examples under another division into clients, so no "
    "epsilon covers both runs. To compose them, give the data flags of the earlier run."
)


@dataclasses.dataclass(frozen=True)
class StartingModel:
    """A built model.

    Attributes:
      spec: A `--model` value that rebuilds its layers, or "auto" if only a Keras file can.
      plans: Every run of ours that went into its weights.
      earlier_ids: The clients of those runs, or None if they are not known.
      earlier_marks: A few of their examples, by which to know them under other clients' names.
      regrouped: Whether this run's clients hold those examples, but are not those clients.
      from_elsewhere: Whether the weights go back to a Keras file that no run of ours wrote.
    """

    model: tf.keras.Model
    spec: str
    plans: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    earlier_ids: frozenset[str] | None = frozenset()
    earlier_marks: tuple[Mark, ...] = ()
    regrouped: bool = False
    from_elsewhere: bool = False
    notes: tuple[str, ...] = ()

    def plans_on(self, population: Population) -> list[dict[str, Any]]:
        """Returns the plans to compose with: all, unless no client can have been in them."""
        if self.regrouped:
            return [plan | {REGROUPED: True} for plan in self.plans]
        ids = self.earlier_ids
        return [] if ids is not None and ids.isdisjoint(population.train.ids) else self.plans

    def clients_with(self, population: Population) -> dict[str, Any] | None:
        """Returns what a later run needs to know of everyone trained on, if that is known."""
        if self.earlier_ids is None:
            return None
        ids = self.earlier_ids.union(population.train.ids.tolist())
        marks = {*self.earlier_marks, *_marks(population.train)}
        return {"ids": sorted(ids), "marks": sorted(marks)}


def starting_model(
    settings: ModelSettings, population: Population, builder: loading.Builder | None
) -> StartingModel:
    """Builds `--model` (or `builder`) and loads `--initial_model` into it."""
    shape, classes, spec = population.input_shape, population.num_classes, settings.model
    if settings.initial_model is None:
        builder = builder or loading.find_builder(spec, shape)
        return StartingModel(loading.build(builder, spec, shape, classes), spec)

    path = model_file(Path(settings.initial_model), "initial_model")
    origin = read_origin(path) or {}
    if spec != AUTO:
        builder = builder or loading.find_builder(spec, shape)
    source = load_model(path, builder, (shape, classes))
    new_head = tuple(origin.get("class_names", population.class_names)) != population.class_names
    if builder is not None:
        model = loading.build(builder, spec, shape, classes)
        new_head = warm_start.copy_weights(source, model, new_head)
    else:

        def adapted(*_: Any) -> tf.keras.Model:
            fits = not new_head and source(tf.zeros((1, *shape))).shape[-1] == classes
            return source if fits else warm_start.with_new_head(source, classes)

        model = loading.build(adapted, f"auto, from {path},", shape, classes)
        new_head, spec = model is not source, origin.get("model", AUTO)

    ids_file = path.parent / folder.CLIENT_IDS
    # The list is of the folder's own model, and not of another file that was put beside it.
    listed = origin and path.name == folder.MODEL and ids_file.exists()
    earlier = folder.read_json(ids_file) if listed else {"ids": None if origin else []}
    marks = tuple((key, name) for key, name in earlier.get("marks", ()))
    regrouped = _have_moved(marks, population)
    notes = ("The initial model's last layer starts anew, as the classes differ.",) * new_head
    return StartingModel(
        model,
        spec,
        plans=origin.get("privacy_plans", []),
        earlier_ids=None if earlier["ids"] is None else frozenset(earlier["ids"]),
        earlier_marks=marks,
        regrouped=regrouped,
        from_elsewhere=origin.get("from_elsewhere", not origin),
        notes=notes + (_REGROUPED_NOTE,) * regrouped,
    )


def _marks(clients: Clients) -> list[Mark]:
    step = -(-len(clients) // _MARKS)
    hashes = ordering.row_hashes(clients.x[clients.offsets[:-1:step]])
    return list(zip(hashes.tolist(), clients.ids[::step].tolist(), strict=True))


def _have_moved(marks: tuple[Mark, ...], population: Population) -> bool:
    """Whether marked examples have other holders now. Only real clients' names can be trusted."""
    if not population.simulated_clients:
        marks = tuple(mark for mark in marks if mark[1].startswith(partition.PREFIX))
    if not marks:
        return False
    clients, holders = population.train, collections.defaultdict(list)
    hashes = ordering.row_hashes(clients.x)
    for row in np.flatnonzero(np.isin(hashes, np.array([key for key, _ in marks], np.uint64))):
        holder = np.searchsorted(clients.offsets, row, "right") - 1
        holders[int(hashes[row])].append(clients.ids[holder])
    moved = sum(len(holders[key]) == 1 and holders[key] != [name] for key, name in marks)
    return moved > _CHANCE_SHARE * len(marks)


def model_file(path: Path, flag: str) -> Path:
    """Returns the Keras file that `path` is, or that a run's folder holds."""
    file = path / folder.MODEL if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"--{flag}={path}: there is no file {file}.")
    return file


def load_model(
    path: Path,
    builder: loading.Builder | None = None,
    sizes: tuple[tuple[int, ...], int] | None = None,
) -> tf.keras.Model:
    """Reads a Keras file. Where Keras alone cannot, the function that built the model does.

    That is `builder`, or the one that the file's run was given. `sizes` are its arguments, for a
    file that does not state them.
    """
    origin = read_origin(path)
    if origin:
        folder.check_version(origin.get("format_version"), path)
        sizes = tuple(origin["input_shape"]), len(origin["class_names"])
    try:
        return storage.load(path, builder)
    except UserError:
        spec = origin["model"] if origin else AUTO
        if sizes is None or (builder is None and ":" not in spec):
            raise
    if builder is None:
        # A lone model file can come from anyone, so the code that it names is not run unasked.
        if not (path.parent / folder.FLAGS).exists():
            raise UserError(f"{path} has custom layers. Add --model={spec}, which builds them.")
        builder = loading.find_builder(spec, sizes[0])
    model = loading.build(builder, spec, *sizes)
    storage.load_weights(model, path)
    return model
