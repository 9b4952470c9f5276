"""Turns each row's label into what a model is trained on, as a schema says.

A row whose label is missing, or is not one that the schema has, is left out and counted aloud.
"""

import decimal
import re
from collections.abc import Callable, Sequence

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.cells import ITEM, Cells, Content
from tff_adaptive.data.rows import MISSING, Names, Place, Rows, in_column, line_up
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import as_name, cleaned, listed
from tff_adaptive.targets import TARGETS, Target

NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"(-?\d+),(\d{1,2}|\d{4,})")
_BETWEEN_LABELS = re.compile(r"[|;,]")


def place(rows: Rows) -> Place:
    return in_column(rows.place, next(iter(rows.labels)))


def whole_number(text: str) -> int | None:
    if not NUMBER.fullmatch(text):
        return None
    number = decimal.Decimal(text)
    return int(number) if number == int(number) else None


def _cells(rows: Rows) -> Cells:
    return next(iter(rows.labels.values()))


def _width(cells: Cells) -> int:
    """Returns how many numbers each label has, or 0 if the labels are names or sets of them."""
    lengths = np.unique(cells.lengths[cells.filled]) if cells.lengths.any() else [0]
    if len(lengths) == 1:
        return int(lengths[0])
    for items in (text.split(ITEM)[1:] for text in cells.texts.values):
        if len(set(items)) < len(items) or any(whole_number(i) is None for i in _numerals(items)):
            raise UserError(
                f"Some labels have {lengths[0]} numbers, and others {lengths[-1]}. Give all as "
                "many, or give each example a list of different names or whole numbers."
            )
    return 0


def _numerals(texts: Sequence[str]) -> list[str]:
    return list(filter(NUMBER.fullmatch, texts))


def are_columns(rows: Rows, task: str) -> bool:
    """Whether each output has a column or an array's position of its own, and so a public name."""
    return TARGETS[task] is Target.NUMBERS or len(rows.labels) > 1 or _width(_cells(rows)) > 1


def column_names(rows: Rows, task: str) -> tuple[str, ...]:
    """Returns the names of such outputs."""
    found: list[str] = []
    for name, cells in rows.labels.items():
        width = _width(cells)
        several = [f"{name}[{i}]" if len(rows.labels) > 1 else str(i) for i in range(width)]
        found += several if width > 1 else [name]
    if rows.class_names and TARGETS[task] is not Target.CLASS:
        if len(rows.class_names) != len(found):
            raise UserError(
                f"{rows.source} has {len(found):,} targets and the {len(rows.class_names):,} names "
                f"{listed(list(rows.class_names.values()))}. Give one for each."
            )
        return tuple(rows.class_names.values())
    return tuple(found)


def _numbers(rows: Rows, mark: str) -> np.ndarray:
    """Returns a row of numbers for each example, with NaN for what is none."""
    found = []
    for name, cells in rows.labels.items():
        if width := _width(cells):
            own, given = np.full((len(cells), width), np.nan), np.flatnonzero(cells.filled)
            at = in_column(rows.place, name)
            for start, part in cells.at(cells.filled).blocks(lambda i: at(given[i])):  # noqa: B023
                own[given[start : start + len(part)]] = part[:].reshape(len(part), -1)
            found.append(own)
        else:
            found.append(cells.numbers(mark)[:, None])
    with np.errstate(over="ignore"):
        values = np.concatenate(found, axis=1).astype(np.float32)
    return np.where(np.isfinite(values), values, np.nan)


def _sorted(texts: Sequence[str], codes: np.ndarray) -> Names:
    values, inverse = np.unique(np.array(texts, str), return_inverse=True)
    return Names(values, inverse[codes])


def _name(cell: str) -> str:
    text = as_name(cleaned(cell))
    if match := _DECIMAL_COMMA.fullmatch(text):
        text = as_name(f"{match[1]}.{match[2]}")
    return "" if text in MISSING or ITEM in text else text[: limits.NAME_LENGTH]


def names(rows: Rows) -> Names:
    """Returns each row's one label, which is empty where it has none."""
    if _width(_cells(rows)) > 1:
        hot = _numbers(rows, "point")
        is_hot = ((hot == 1).sum(axis=1) == 1) & (np.count_nonzero(hot, axis=1) == 1)
        if 2 * is_hot.sum() < _cells(rows).filled.sum():
            raise UserError(
                f"{place(rows)(0)}: the labels have shape {hot.shape}, and are not one-hot. Give "
                "one number or name for each example, or --task=multilabel or --task=regression."
            )
        texts = [*map(str, range(hot.shape[1])), ""]
        codes = np.where(is_hot, hot.argmax(axis=1), -1)
    else:
        cells, codes = _cells(rows).texts
        texts = list(map(_name, cells))
    return _sorted([rows.class_names.get(text, text) for text in texts], codes)


def sets(rows: Rows) -> tuple[np.ndarray, Names]:
    """Returns a row and a name for each label that a row has, where it may have any number."""
    if are_columns(rows, "multilabel"):
        owners, codes = np.nonzero(_numbers(rows, "point") == 1)
        return owners, _sorted(column_names(rows, "multilabel"), codes)
    cells, codes = _cells(rows).texts
    each = list(map(_label_set, cells))
    sizes = np.array(list(map(len, each)))
    owners = np.repeat(np.arange(len(codes)), sizes[codes])
    ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
    items = (np.cumsum(sizes) - sizes)[codes][owners] + ranks
    return owners, _sorted([name for own in each for name in own], items)


def _label_set(cell: str) -> list[str]:
    """Reads a cell such as `jazz|blues`, or a list of names."""
    text = cleaned(as_name(cell))
    if cell.startswith(ITEM):
        parts = cell.split(ITEM)
    elif text.startswith("[") and text.endswith("]"):  # As pandas writes a list into a CSV file.
        parts = [part.strip().strip("'\"") for part in _BETWEEN_LABELS.split(text[1:-1])]
    else:
        parts = [] if _is_unlabelled(text) else _BETWEEN_LABELS.split(text)
    return sorted({as_name(part)[: limits.NAME_LENGTH] for part in parts} - {""})


def _is_unlabelled(text: str) -> bool:
    """An empty set of labels is written as nothing, and an unknown one as NA."""
    return bool(text.strip()) and text.lower() != "none" and numerals.is_missing(text)


def finder(known: Sequence[str]) -> Callable[[str], int]:
    """Returns what gives a name's position, or -1.

    A name that is not there as it is written may differ in case or in leading zeros, which
    spreadsheets drop, if it then fits only one.
    """

    def loose(name: str) -> str:
        if name.isdecimal():
            return name.lstrip("0")
        return name.casefold() if len(name) > 1 else name  # EMNIST's A and a are meant to differ.

    exact = {name: i for i, name in enumerate(known)}
    near: dict[str, int] = {}
    for i, name in enumerate(known):
        near[loose(name)] = -1 if loose(name) in near else i
    return lambda name: exact.get(name, near.get(loose(name), -1)) if name else -1


def class_numbers(rows: Rows, schema: Schema) -> np.ndarray:
    """Returns each row's position among the classes, or -1."""
    held, find, by_position = names(rows), finder(schema.classes), schema.numbered_labels
    by_position &= all(whole_number(n) in (None, i) for i, n in enumerate(schema.classes))

    def position(text: str) -> int:
        found, number = find(text), whole_number(text)
        if found >= 0 or number is None:
            return found
        return number if by_position and 0 <= number < len(schema.classes) else find(str(number))

    return np.array(list(map(position, held.values.tolist())), np.int32)[held.codes]


def read(rows: Rows, schema: Schema, *, quiet: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row's class number or targets, and whether it has any that can be used.

    `quiet` is for flags that ask for some classes only.
    """
    cells, mark = _cells(rows), schema.decimal_mark
    if schema.predicts is Target.CLASS:
        y, held = class_numbers(rows, schema), names(rows)
        usable = y >= 0
        blank = np.array(list(map(numerals.is_missing, held.values.tolist())))[held.codes] & ~usable
        wanted = f"one of the classes {listed(schema.classes)} (see --class_names)"
    elif are_columns(rows, schema.task) and not (
        rows.class_names and schema.predicts is Target.LABEL_SET
    ):
        y = _numbers(rows, mark)[:, _target_order(rows, schema)]
        fit = ~np.isnan(y) if schema.predicts is Target.NUMBERS else np.isin(y, (0, 1))
        usable, blank = fit.all(axis=1), np.zeros(len(y), bool)
        for each in rows.labels.values():
            blank |= ~each.filled if _width(each) else each.contents == Content.GAP
        wanted = "a finite number" if schema.predicts is Target.NUMBERS else "0 or 1"
        wanted += f", as --task={schema.task} needs"
    else:
        y, wanted = _multi_hot(rows, schema), ""
        texts = cells.texts if not _width(cells) else Cells.gaps(len(y)).texts
        blank = np.array(list(map(_is_unlabelled, texts.values)))[texts.codes]
        usable = ~blank
    if blank.all():
        raise UserError(f"No example of {rows.source} has a label. Check --label_column.")
    # The counts are private, so they stay out of the notes.
    if blank.any():
        warn(
            f"{np.count_nonzero(blank):,} of the {len(y):,} examples have no label, and were left "
            f"out. The first is {place(rows)(int(np.argmax(blank)))}."
        )
    if (unfit := ~usable & ~blank).any() and not (quiet and usable.any()):
        row = int(np.argmax(unfit))
        found = ", ".join(
            repr(c.texts.values[c.texts.codes[row]][:40]) for c in rows.labels.values()
        )
        message = f"{place(rows)(row)}: the label is {found}, and not {wanted}."
        if not usable.any():
            raise UserError(f"{message} No example has one that is. Check --label_column.")
        warn(f"{message} {np.count_nonzero(unfit):,} of the {len(y):,} examples were so left out.")
    return y, usable


def _target_order(rows: Rows, schema: Schema) -> list[int]:
    own = column_names(rows, schema.task)
    found = line_up(own, schema.classes)
    if None not in found:
        return [i for i in found if i is not None]
    if len(own) == len(found) and set(found) == {None}:  # They were given other names.
        return list(range(len(own)))
    raise UserError(
        f"{rows.source} has the targets {listed(own)}, and the schema {listed(schema.classes)}. "
        "See --label_column."
    )


def _multi_hot(rows: Rows, schema: Schema) -> np.ndarray:
    (owners, held), find = sets(rows), finder(schema.classes)
    limits.check_memory(rows.source, 4 * len(schema.classes) * len(rows))
    known = np.array(list(map(find, held.values.tolist())), int)
    y, codes = np.zeros((len(rows), len(schema.classes)), np.float32), known[held.codes]
    y[owners[codes >= 0], codes[codes >= 0]] = 1
    if (codes < 0).any():
        warn(
            f"The labels {listed(held.values[known < 0].tolist(), 5)} are not among the model's "
            f"(see --class_names), and were left out {np.count_nonzero(codes < 0):,} times."
        )
    return y
