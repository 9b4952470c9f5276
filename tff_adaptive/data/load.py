"""Loads the data that `--data` names. Nothing here imports TensorFlow."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import assemble, interchange, settle, splits
from tff_adaptive.data.features import Categories
from tff_adaptive.data.population import Population
from tff_adaptive.data.readers import npz, paths
from tff_adaptive.data.release import Release
from tff_adaptive.data.rows import Request, Rows
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import HOSPITALS, DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.data.units import Units, one_for_each_row
from tff_adaptive.errors import UserError
from tff_adaptive.user_code import FROM_PYTHON

_SAMPLE_CLIENTS = 500
_SAMPLE_NOTE = (
    "This is the embedded sample of 5,000 MNIST digits, meant for trying things out. "
    "--data=emnist downloads federated EMNIST, whose clients are 3,400 real writers."
)
_HOSPITALS_NOTE = "These hospitals and their patients are made up, for trying things out."


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Examples to predict for. `files` names each image's file, if each has one."""

    x: np.ndarray
    categories: Categories
    files: Sequence[str]


def load_population(settings: DataSettings) -> Population:
    """Reads, partitions and splits the data, by its declared or else its exact schema."""
    return Population.read(read, _with_sample_clients(settings))


def load_source(settings: DataSettings, schema: Schema | None = None, data: Any = None) -> Source:
    """Reads the rows that `settings` name, or those of `data` from Python.

    `schema` is that of a trained model, whose columns are looked for first.
    """
    if settings.data == FROM_PYTHON and data is None:
        raise UserError("This run was given its data from Python. Give the same again as --data.")
    reader = functools.partial(read, data=data)
    return interchange.source_of(reader, _with_sample_clients(settings), schema)


def _with_sample_clients(settings: DataSettings) -> DataSettings:
    count = settings.num_clients or (_SAMPLE_CLIENTS if settings.data == "sample" else None)
    return dataclasses.replace(settings, num_clients=count)


def load_inputs(data: Any, settings: DataSettings, schema: Schema) -> Inputs:
    """Reads data to predict for by a trained model's schema: an input for each row, in order."""
    rows = read(Request(settings, schema, labelled=False), data)
    units = Units.of(one_for_each_row(len(rows)), None, DataSettings())
    schema = settle.with_decimal_mark(schema.with_flags(vars(settings)), rows, units, settings)
    with limits.within_memory(rows.source):
        x, categories, _ = assemble.inputs(rows, schema, settings, labelled=False)
    return Inputs(x, categories, rows.files)


def read(request: Request, data: Any = None) -> Rows:
    """Reads a path or a built-in name, which `data` may give, or an object from Python."""
    if not isinstance(data, str | os.PathLike | None):
        return interchange.read_object(data, request)
    name = request.settings.data if data is None else os.fspath(data)
    with limits.within_memory(name):
        if name == "sample":
            with resources.as_file(resources.files(__package__) / "sample.npz") as path:
                rows = npz.read(path, "The sample", request)
            return dataclasses.replace(rows, notes=(_SAMPLE_NOTE,))
        if name == HOSPITALS:
            rows = paths.read(Path(__file__).with_name(HOSPITALS), request)
            return dataclasses.replace(rows, notes=(_HOSPITALS_NOTE, *rows.notes))
        if name == "shakespeare":
            from tff_adaptive.data import shakespeare

            return shakespeare.read(request)
        if name == "emnist":
            from tff_adaptive.data import emnist

            return emnist.read(request)
        return paths.read(Path(name).expanduser(), request)


def for_other_data(source: Source, schema: Schema) -> Schema:
    """Returns a trained model's schema for other data, whose splits are its own."""
    found = splits.settle(schema, source.rows, source.units, source.settings, Release())
    return dataclasses.replace(found, placeholders=False)
