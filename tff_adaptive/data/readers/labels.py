"""Reads labels as `--task` wants them: a class, numbers, or a set of labels for each example.

An example without a label gets an empty name or NaN, and is left out later.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tff_adaptive.data import words
from tff_adaptive.data.examples import LABEL_SEPARATOR, Coded, Names, Place
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import as_name, cleaned

Labels = tuple[Names | np.ndarray, tuple[str, ...] | None]
_BETWEEN_LABELS = re.compile(r"[|;,]")


def none(count: int) -> Labels:
    """Stands in for the labels of data that is only predicted for."""
    return np.zeros((count, 1), np.float32), ()


def classes(cells: Any, place: Place) -> Labels:
    """Returns each example's class, and the classes' names if the labels are one-hot."""
    if isinstance(cells, np.ndarray) and cells.ndim == 2 and cells.shape[1] > 1:
        numeric = cells.dtype.kind in "biuf"
        if numeric and ((cells == 1).sum(1) == 1).all() and np.count_nonzero(cells) == len(cells):
            names = tuple(map(str, range(cells.shape[1])))
            return Names.of(cells.argmax(axis=1), "label", place), names
        raise UserError(
            f"{place(0)}: the labels have shape {cells.shape}, and are not one-hot. Give one "
            "number or name for each example, or --task=multilabel or --task=regression."
        )
    return Names.of(cells, "label", place, optional=True), None


def targets(
    columns: Mapping[str, Any], task: str, at: Callable[[str], Place], mark: str = ""
) -> Labels:
    """Returns a row of numbers for each example and their names, or each one's set of labels."""
    found: dict[str, np.ndarray] = {}
    with Problems() as problems:
        for name, cells in columns.items():
            packed = _holds_lists(cells)
            if task == "multilabel" and len(columns) == 1 and not (packed and _are_numbers(cells)):
                return _label_sets(cells, at(name)), None
            with problems.collecting():
                if packed:
                    block = numerals.stacked(cells, at(name)).reshape(len(cells), -1)
                    names = [f"{name}[{i}]" for i in range(block.shape[1])]
                    if len(columns) == 1:
                        names = [name] if len(names) == 1 else list(map(str, range(len(names))))
                    parts = dict(zip(names, block.T, strict=True))
                else:
                    parts = {name: cells}
                found |= {key: _numbers(part, task, at(name), mark) for key, part in parts.items()}
    return np.stack(list(found.values()), axis=1), tuple(found)


def _holds_lists(cells: Any) -> bool:
    if isinstance(cells, np.ndarray) and cells.ndim > 1:
        return True
    is_plain = isinstance(cells, list | np.ndarray)
    return is_plain and any(isinstance(cell, list | tuple | np.ndarray) for cell in cells[:100])


def _are_numbers(cells: Any) -> bool:
    firsts = (np.ravel(cell)[0] for cell in cells if cell is not None and np.size(cell))
    return not isinstance(next(firsts, ""), str | bytes)


def _numbers(cells: Any, task: str, place: Place, mark: str) -> np.ndarray:
    values = words.as_numbers(cells, mark)
    if values is None:
        texts = words.as_texts(cells, place)
        values, unfit = (each[texts.codes] for each in words.parsed(texts, mark))
    else:
        unfit = np.abs(values.astype(float)) > np.finfo(np.float32).max
    wanted = "a finite number"
    if task == "multilabel":
        unfit, wanted = unfit | ~(np.isin(values, (0, 1)) | (values != values)), "0 or 1"
    if unfit.any():
        row, texts = int(np.argmax(unfit)), words.as_texts(cells, place)
        raise UserError(
            f"{place(row)}: the label is {texts.values[texts.codes[row]][:40]!r}, and "
            f"--task={task} needs {wanted}. Correct it, or check --label_column and --task."
        )
    return values.astype(np.float32)


def _label_sets(cells: Any, place: Place) -> Names:
    """Reads cells such as `jazz|blues`, or lists of names. An empty one has no label at all."""
    if isinstance(cells, list | np.ndarray):
        sets = list(map(_label_set, cells))
        values, codes = np.unique(sets, return_inverse=True)
        return Names(values, codes)
    texts: Coded = words.as_texts(cells, place)
    values, codes = np.unique(list(map(_label_set, texts.values)), return_inverse=True)
    return Names(values, codes[texts.codes])


def _label_set(cell: Any) -> str:
    if not isinstance(cell, list | tuple | np.ndarray):
        text = cleaned(as_name(cell))
        if cell is None or (text and text.lower() != "none" and numerals.is_missing(text)):
            return ""
        # A list that pandas wrote into a CSV file keeps its brackets and quotes.
        listed = text.startswith("[") and text.endswith("]")
        parts = _BETWEEN_LABELS.split(text[1:-1] if listed else text)
        cell = [part.strip().strip("'\"") if listed else part for part in parts]
    return LABEL_SEPARATOR + LABEL_SEPARATOR.join(sorted(set(map(as_name, cell)) - {""}))
