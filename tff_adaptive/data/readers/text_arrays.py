"""Text among named arrays: strings, or the token numbers that `dataset.py convert` saves."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import naming
from tff_adaptive.data.examples import Examples, Names
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import texts
from tff_adaptive.errors import UserError
from tff_adaptive.tokens import MARKS

_LAYOUT = {"tokens", "vocabulary", "labels", "client_ids"}
Get = Callable[[str], Any]


def read(names: Sequence[str], get: Get, source: str, inputs: Inputs) -> Examples | None:
    """Returns the examples, or None if the arrays are not text."""
    if set(names) >= _LAYOUT:
        examples = _read_tokens(names, get, source, inputs)
    else:
        columns = _columns_of_text(names, get, inputs)
        if not columns:
            return None
        examples = _read_strings(columns, source, inputs)
    if "class_names" in names and isinstance(examples.labels, Names):
        return dataclasses.replace(examples, class_names=tuple(map(str, get("class_names"))))
    return examples


def _are_strings(value: Any) -> bool:
    if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) != 1:
        return False
    return any(isinstance(cell, str | bytes) for cell in itertools.islice(value, 100))


def _columns_of_text(names: Sequence[str], get: Get, inputs: Inputs) -> dict[str, Any]:
    """Returns every column if one is the text. `x` may be a mapping of columns or a data frame."""
    if not (inputs.labelled or inputs.vocabulary):
        return {}
    names = [name for name in names if name != "class_names"]
    x: Any = get("x") if "x" in names else None
    if isinstance(x, Mapping) or hasattr(x, "columns"):
        own = {str(name): x[name] for name in x}
        columns = own | {name: get(name) for name in names if name != "x"}
        if not any(map(_are_strings, own.values())):
            return {}
        first_row = [
            next(iter(np.ravel(np.asarray(column, object))), None) for column in columns.values()
        ]
        return columns if texts.holds_text(list(columns), first_row, inputs) else {}
    found = [name for name in names if name == "x" or texts.names_text(name, inputs.settings)]
    return {name: get(name) for name in names} if any(_are_strings(get(n)) for n in found) else {}


def _read_strings(given: Mapping[str, Any], source: str, inputs: Inputs) -> Examples:
    names = list(given)
    columns = [np.atleast_1d(np.asarray(column, object)).tolist() for column in given.values()]
    _check_lengths(names, columns, source)
    rows = texts.TextRows(names, [column[0] for column in columns], source, inputs)
    rows.add(columns.__getitem__, lambda row: f"{source}, example {row + 1}")
    return rows.finish()


def _read_tokens(names: Sequence[str], get: Get, source: str, inputs: Inputs) -> Examples:
    x, y, vocabulary = get("tokens"), get("labels"), tuple(map(str, np.ravel(get("vocabulary"))))
    task = "next_token" if y.ndim > 1 else "classification"
    if task != inputs.settings.task:
        raise UserError(f"{source} holds text that was prepared for --task={task}. Add that flag.")
    if vocabulary[: len(MARKS)] != MARKS:
        raise UserError(f"{source}: 'vocabulary' must begin with {', '.join(MARKS)}.")
    limits.check(source, "tokens in its vocabulary", len(vocabulary), limits.CLASSES)
    if inputs.vocabulary not in ((), vocabulary):
        raise UserError(
            f"{source} has another vocabulary than the model or the files before it. Convert the "
            "text again with the same --vocabulary."
        )
    for name, array in [("tokens", x), ("labels", y)][: 1 + (task == "next_token")]:
        fits = array.ndim == 2 and array.size and array.shape == x.shape
        if not (
            fits and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < len(vocabulary)
        ):
            raise UserError(
                f"{source}: {name!r} must have a row of whole numbers from 0 to "
                f"{len(vocabulary) - 1} for each example, all of one length."
            )
    flags = [name for name in ("is_test", "is_validation") if name in names]
    columns = ["tokens", "labels", "client_ids", *flags]
    _check_lengths(columns, [np.atleast_1d(get(name)) for name in columns], source)

    def place(row: int) -> str:
        return f"{source}, example {row + 1}"

    split = np.zeros(len(x), np.int8)
    for name in flags:
        split = np.maximum(
            split, naming.split_codes(name, Names.of(get(name), "split", place), place)
        )
    clients = None
    if inputs.settings.client_column != "none":
        clients = Names.of(get("client_ids"), "client id", place)
    inputs.vocabulary = vocabulary
    inputs.add_tokens(x.astype(np.int32, copy=False), place)
    if task == "next_token":
        return Examples(y.astype(np.int32, copy=False), place, clients, split, vocabulary)
    return Examples(Names.of(y, "label", place), place, clients, split)


def _check_lengths(names: Sequence[str], columns: Sequence[Any], source: str) -> None:
    for name, column in zip(names, columns, strict=True):
        if len(column) != len(columns[0]):
            raise UserError(
                f"{source} has {len(columns[0]):,} rows of {names[0]!r} but {len(column):,} of "
                f"{name!r}. Give one for each example."
            )
