"""Turns a table's columns, as they were read, into a model's inputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.labels import finder
from tff_adaptive.data.population import Population
from tff_adaptive.data.schema import Schema
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import listed
from tff_adaptive.wording import counted


def encode(x: np.ndarray, categories: Mapping[int, Sequence[str]], schema: Schema) -> np.ndarray:
    """Encodes rows. `categories` names the numbers in such columns of `x`."""
    if not schema.is_encoded:
        return np.nan_to_num(x) if has_gaps(x) else x
    limits.check_memory("Encoding the table", 4 * len(x) * len(schema.input_names))
    encoded, start = np.zeros((len(x), len(schema.input_names)), np.float32), 0
    for i, column in enumerate(schema.columns):
        gaps = np.isnan(x[:, i])
        rows = np.flatnonzero(~gaps)
        values = x[rows, i].astype(np.float64)
        if column.is_categorical:
            numbers = _positions(categories[i], schema, i)[values.astype(np.int64)]
            encoded[rows[numbers >= 0], start + numbers[numbers >= 0]] = 1
            start += len(column.categories or ())
        else:
            limit = column.limit or np.finfo(np.float32).max
            scaled = (values - column.centre) / (column.spread or 1)
            encoded[rows, start] = scaled.clip(-limit, limit)
            start += 1
        if schema.marks_gaps:
            encoded[:, start] = gaps
            start += 1
    return encoded


def _positions(names: Sequence[str], schema: Schema, position: int) -> np.ndarray:
    column = schema.columns[position]
    known = column.categories or ()
    if column.kind == "code":
        exact = {name: i for i, name in enumerate(known)}
        return np.array([exact.get(name, -1) for name in names], np.int64)
    return np.array(list(map(finder(known), names)), np.int64)


def encoded(population: Population, schema: Schema) -> Population:
    """Returns the population with the model's inputs. Its targets keep their own units."""
    splits = population.splits
    inputs = {name: encode(each.x, population.categories, schema) for name, each in splits.items()}
    if all(inputs[name] is each.x for name, each in splits.items()):
        return population  # What is cached for it stays valid.
    changed: dict[str, Any] = {
        name: dataclasses.replace(each, x=inputs[name]) for name, each in splits.items()
    }
    names = schema.input_names
    return dataclasses.replace(
        population, **changed, schema=schema, feature_names=names, categories={}
    )


def count_the_unknown(
    x: np.ndarray, categories: Mapping[int, Sequence[str]], schema: Schema
) -> None:
    """Warns of the cells in new data that the model cannot tell from others."""
    for i, names in categories.items():
        unknown = np.flatnonzero(_positions(names, schema, i) < 0)
        if count := np.isin(x[:, i], unknown).sum():
            warn(
                f"In {counted(count, 'row')}, {schema.columns[i].name!r} is a category that the "
                f"model does not know, such as {listed([names[n] for n in unknown], 3)}. It "
                "matches none."
            )
    if not schema.marks_gaps and has_gaps(x):
        warn(f"The data has {counted(np.isnan(x).sum(), 'gap')}, which the model gets as 0.")


def has_gaps(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind == "f" and bool(np.isnan(x.min(initial=0)))
