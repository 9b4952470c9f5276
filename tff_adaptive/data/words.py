"""Tells a table's columns of numbers from its columns of categories, and reads both.

A gap becomes NaN. A category becomes its position among the column's sorted names, which are as
secret as the data: `preprocessing` decides which of them a model may know.
"""

import collections
import contextlib
import decimal
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.examples import Coded, Place
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import as_name, cleaned

Categories = dict[int, tuple[str, ...]]
_LARGEST = float(np.finfo(np.float32).max)
_TRUTHS = ("true", "false", "yes", "no")


def category_name(cell: str, mark: str = "point") -> str:
    """Returns one spelling for a category, such that 7, 7.0 and 007 agree. A gap is empty."""
    text = as_name(cleaned(cell))
    if numerals.is_missing(text):
        return ""
    if text.lower() in _TRUTHS:
        return text.lower()
    if text.isascii() and text.isdecimal():  # A long code has more digits than a float keeps.
        return text.lstrip("0") or "0"
    number = numerals.parse(text, mark)
    if number is None or not np.isfinite(number):
        return text
    return as_name(format(decimal.Decimal(repr(number + 0.0)), "f"))


def as_numbers(cells: Any, mark: str) -> np.ndarray | None:
    """Returns a column that is plainly numbers, with NaN for gaps, or else None."""
    if isinstance(cells, Coded):
        return None
    if hasattr(cells, "chunks"):
        from tff_adaptive.tables import typed

        return typed.plain_numbers(cells, mark)
    if isinstance(cells, list):
        if any(isinstance(cell, str | bytes) for cell in cells):
            return None
        cells = [np.nan if cell is None else cell for cell in cells]
    with contextlib.suppress(ValueError):
        array = np.asarray(cells)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array
    return None


def as_texts(cells: Any, place: Place) -> Coded:
    """Returns a column's distinct cells as text, and the position of each row's among them."""
    if isinstance(cells, Coded):
        return cells
    if hasattr(cells, "chunks"):
        from tff_adaptive.tables import typed

        return Coded(*typed.coded(cells))
    if isinstance(cells, np.ndarray) and cells.ndim == 1 and cells.dtype.kind in "biufSU":
        values, codes = np.unique(cells, return_inverse=True)
        return Coded([as_name(value) for value in values], codes)
    seen: dict[str, int] = {}
    codes = np.empty(len(cells), np.int32)
    for row, cell in enumerate(cells):
        if isinstance(cell, list | tuple | dict | np.ndarray):
            raise UserError(f"{place(row)} is {str(cell)[:40]}. Give one number or word.")
        text = as_name(cell)
        codes[row] = seen.setdefault("" if text in ("<NA>", "NaT") else text, len(seen))
    return Coded(list(seen), codes)


def parsed(texts: Coded, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns each distinct cell's number or NaN, and whether it is neither a number nor a gap."""
    # With nothing to say which style a lone "1,234" has, it is no number.
    numbers = [
        None if not mark and "," in text else numerals.parse(text, mark or "point")
        for text in texts.values
    ]
    values = np.array(numbers, float)
    gaps = np.array([numerals.is_missing(text) for text in texts.values], bool)
    unfit = ~gaps & ~(np.abs(values) <= _LARGEST)
    return np.where(unfit, np.nan, values), unfit


class _Column:
    """What the batches so far have shown of one column."""

    def __init__(self) -> None:
        self.name = ""
        self.is_categorical = False
        self.batches: list[tuple[int, Coded]] = []
        self.numbers = self.words = self.unfit = 0
        self.has_batch_of_numbers = False
        self.first_refusal = ""


class Words:
    """Reads columns batch by batch. Only all the batches together settle what each column is.

    Args:
        declared: `--categorical_columns`.
        of_model: A trained model's categorical columns. All others must then be numbers.
    """

    def __init__(self, declared: Sequence[str], of_model: Collection[str] | None) -> None:
        self._declared, self._of_model = declared, of_model
        self._columns: dict[int, _Column] = collections.defaultdict(_Column)

    @property
    def are_expected(self) -> bool:
        """Whether even columns of numbers may hold categories."""
        return bool(self._declared or self._of_model)

    def categorical(self, names: Sequence[str]) -> set[int]:
        """Returns the positions of the columns that hold categories whatever their cells are."""
        if self._of_model is not None:
            return {i for i, name in enumerate(names) if name in self._of_model}
        found = set()
        with Problems() as problems:
            for name in self._declared:
                with problems.collecting():
                    where = "the list of features"
                    found.add(naming.position(names, name, "categorical_columns", where))
        return found

    def read(
        self, index: int, name: str, cells: Any, start: int, place: Place, mark: str, known: bool
    ) -> np.ndarray:
        """Returns the numbers among `cells`, which are rows from `start` on, and keeps the rest.

        Args:
            mark: The decimal mark, or empty if the source has none of its own.
            known: Whether the column is known to hold categories.
        """
        column = self._columns[index]
        column.name = name
        column.is_categorical |= known
        numbers = None if known else as_numbers(cells, mark)
        if numbers is not None and not (np.abs(numbers.astype(float)) > _LARGEST).any():
            count = np.count_nonzero(numbers == numbers)
            column.numbers += count
            column.has_batch_of_numbers |= count > 0
            return numbers
        texts = as_texts(cells, place)
        values, unfit = parsed(texts, mark)
        names = [category_name(text, mark or "point") for text in texts.values]
        column.batches.append((start, Coded(names, texts.codes)))
        if known:
            return np.full(len(texts.codes), np.nan)
        counts = np.bincount(texts.codes, minlength=len(names))
        numeric = np.array([numerals.is_number(text) for text in texts.values], bool)
        column.numbers += counts[numeric & ~np.isin(names, _TRUTHS)].sum()
        column.words += counts[unfit & ~numeric].sum()
        column.unfit += counts[unfit].sum()
        if counts[unfit].any() and not column.first_refusal:
            row = int(np.argmax(unfit[texts.codes]))
            cell = texts.values[texts.codes[row]]
            column.first_refusal = str(numerals.refusal(place(row), cell, mark or "point"))
        return values[texts.codes]

    def check(self) -> None:
        """Refuses every column that is mostly numbers and holds anything else."""
        mixed = []
        with Problems() as problems:
            for _, column in sorted(self._columns.items()):
                if column.unfit and not self._holds_categories(column):
                    more = f" The column has {column.unfit:,} such cells." * (column.unfit > 1)
                    problems.add(column.first_refusal + more)
                    mixed += [column.name] * bool(column.words)
            if mixed and self._of_model is None:
                flag = naming.as_flag_value([*self._declared, *mixed])
                problems.found[-1] = UserError(
                    f"{problems.found[-1]}\nIf such a column holds categories, give "
                    f"--categorical_columns={flag}"
                )

    def finish(self, x: np.ndarray) -> Categories:
        """Writes the categories' positions into `x`, and returns their names by column."""
        self.check()
        categories = {}
        for index, column in sorted(self._columns.items()):
            if self._holds_categories(column):
                names = sorted({name for _, part in column.batches for name in part.values} - {""})
                position = {name: i for i, name in enumerate(names)} | {"": np.nan}
                for start, (values, codes) in column.batches:
                    table = np.array([position[name] for name in values], np.float32)
                    x[start : start + len(codes), index] = table[codes]
                categories[index] = tuple(names)
        return categories

    def _holds_categories(self, column: _Column) -> bool:
        mostly_words = column.words > column.numbers and not column.has_batch_of_numbers
        return column.is_categorical or (mostly_words and self._of_model is None)
