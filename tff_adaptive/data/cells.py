"""One column's cells as a reader found them, and what each cell is when it is read alone.

No result here depends on another row, or on the type in which a batch of rows was stored.
"""

import contextlib
import dataclasses
import enum
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import cleaned

# A cell that is a list becomes one text, with this before each item.
ITEM = "\x1f"
LARGEST = float(np.finfo(np.float32).max)
_LARGEST_COUNT, _FEWEST_SPACES = 20, 3


class Content(enum.IntEnum):
    """What a cell holds. A count is a small whole number, and prose is several words."""

    GAP = -1
    COUNT = 0
    NUMBER = 1
    DATE = 2
    WORD = 3
    PROSE = 4


class Coded(NamedTuple):
    """A column whose row `i` is `values[codes[i]]`."""

    values: Sequence[Any]
    codes: np.ndarray


class Picture(np.ndarray):
    """Images that were decoded from files of 8 bits, and so have a scale of their own."""


@dataclasses.dataclass(frozen=True)
class Levels:
    """Stands for an array of floats that are all multiples of 1/255, in a quarter of the space."""

    levels: np.ndarray
    dtype = np.dtype(np.float32)

    @staticmethod
    def if_exact(x: np.ndarray) -> "np.ndarray | Levels":
        if x.dtype.kind != "f" or not (x.min() >= 0 and x.max() <= 1):
            return x
        levels = np.rint(x * 255)
        return Levels(levels.astype(np.uint8)) if np.abs(x * 255 - levels).max() < 1e-4 else x

    @property
    def shape(self) -> tuple[int, ...]:
        return self.levels.shape

    @property
    def ndim(self) -> int:
        return self.levels.ndim

    def __len__(self) -> int:
        return len(self.levels)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.levels[rows] / np.float32(255)


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """A column in parts, end to end.

    A part is an array of numbers, dates or equally shaped arrays; an Arrow array of strings; or a
    list of anything else.
    """

    parts: tuple[Any, ...]

    @staticmethod
    def of(values: Any) -> "Cells":
        return values if isinstance(values, Cells) else Cells((_part(values),))

    @staticmethod
    def gaps(count: int) -> "Cells":
        return Cells((np.broadcast_to(np.nan, count),))

    @staticmethod
    def joined(columns: Sequence["Cells"]) -> "Cells":
        return Cells(tuple(part for column in columns for part in column.parts if len(part)))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """How many numbers each cell has if it is an array, 1 for an encoded image, or else 0."""
        return np.concatenate([_lengths(part) for part in self.parts])

    @functools.cached_property
    def filled(self) -> np.ndarray:
        """Whether each cell is there at all."""
        return np.concatenate([_filled(part) for part in self.parts])

    def at(self, mask: np.ndarray) -> "Cells":
        """Returns the cells that a mask picks."""
        if mask.all():
            return self
        return Cells.of([cell for cell, kept in zip(self.objects(), mask, strict=True) if kept])

    def objects(self) -> list[Any]:
        """Returns the cells as Python's values."""
        return [cell for part in self.parts for cell in _objects(part)]

    def blocks(self, place: Callable[[int], str]) -> Iterator[tuple[int, Any]]:
        """Yields the parts of a column of arrays as arrays, each with its first row."""
        start = 0
        for part in self.parts:
            if not isinstance(part, np.ndarray | Levels):
                part = numerals.stacked(_objects(part), lambda row, at=start: place(at + row))  # type: ignore[misc]
            yield start, part
            start += len(part)

    @functools.cached_property
    def texts(self) -> Coded:
        """The distinct cells, as a CSV file would have them."""
        seen: dict[str, int] = {}
        codes = []
        for part in self.parts:
            values, own = _coded(part)
            table = np.array([seen.setdefault(value, len(seen)) for value in values], np.int32)
            codes.append(table[own])
        return Coded(list(seen), np.concatenate(codes))

    def numbers(self, mark: str) -> np.ndarray:
        """Returns numbers, amounts and percentages, with NaN for any other cell."""
        found = np.concatenate([_numbers(part, mark) for part in self.parts])
        return np.where(np.abs(found) <= LARGEST, found, np.nan)

    def days(self, order: str) -> np.ndarray:
        """Returns dates in days since 1970, with NaN for any other cell."""
        from tff_adaptive.tables import dates

        return self._judged(lambda cells: dates.days(cells, order == "day"))

    @functools.cached_property
    def contents(self) -> np.ndarray:
        """Each cell's `Content`."""
        found = np.concatenate([_contents(part) for part in self.parts])
        return found.astype(np.int8)

    def marks(self) -> np.ndarray:
        """Returns 0 where only a decimal point fits, 1 a comma, 2 both with other values, or -1."""

        def judge(cells: Any) -> np.ndarray:
            point, comma = (numerals.amounts(cells, mark) for mark in ("point", "comma"))
            return _answers(numerals.mark_evidence(cells), np.abs(point - comma) > 0)

        return np.concatenate([_marks(part, judge) for part in self.parts])

    def date_orders(self) -> np.ndarray:
        """Returns 0 where only the day can be first, 1 the month, 2 either with effect, or -1."""
        from tff_adaptive.tables import dates

        def judge(cells: Any) -> np.ndarray:
            doubtful = np.abs(dates.days(cells, True) - dates.days(cells, False)) > 0
            return _answers(dates.order_evidence(cells), doubtful)

        return self._judged(judge)

    def _judged(self, judge: Callable[[Any], np.ndarray]) -> np.ndarray:
        return judge(_strings(self.texts.values))[self.texts.codes]


def _answers(evidence: np.ndarray, doubtful: np.ndarray) -> np.ndarray:
    return np.select([evidence > 0, evidence < 0, doubtful], [0, 1, 2], -1).astype(np.int8)


def _part(values: Any) -> Any:
    if isinstance(values, Levels) or hasattr(values, "null_count"):
        return values
    if not isinstance(values, list | tuple):
        values = values if isinstance(values, np.ndarray) else np.asarray(values)
        if values.dtype.kind in "biufM":
            return values
        values = values.tolist()
    types = set(map(type, values))
    if all(issubclass(each, numbers.Real) and each is not bool for each in types - {type(None)}):
        array = np.array([np.nan if value is None else value for value in values])
        # A float would round a long id.
        if array.dtype.kind in "iu" or (array.dtype.kind == "f" and not (abs(array) > 1e15).any()):
            return array
    if any(issubclass(each, list | tuple | np.ndarray) for each in types):
        with contextlib.suppress(ValueError):
            array = np.asarray(values)
            if array.dtype.kind in "biuf" and array.size:
                return array
        return list(values)
    if bytes in types and any(map(_is_packed, values)):
        return list(values)
    return _strings(list(map(_as_text, values)))


def _is_packed(cell: Any) -> bool:
    if isinstance(cell, bytes):
        return b"\0" in cell or cell.decode(errors="ignore").encode() != cell
    if not isinstance(cell, list | tuple | np.ndarray) or not len(cell):
        return False
    # A list of words may hold a number, and a list of numbers a gap or a word.
    some = [item for item in cell[:: max(1, len(cell) // 8)] if item is not None]
    return 2 * sum(map(_is_numeric, some)) > len(some)


def _is_numeric(item: Any) -> bool:
    if isinstance(item, list | tuple | np.ndarray):
        return _is_packed(item)
    return isinstance(item, numbers.Real) or (isinstance(item, str) and numerals.is_number(item))


def _lengths(part: Any) -> np.ndarray:
    if isinstance(part, list):
        return np.array([_is_packed(cell) and np.array(cell, object).size for cell in part], int)
    shape = getattr(part, "shape", ())[1:]
    return np.full(len(part), math.prod(shape) if shape else 0, np.int32)


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | tuple | np.ndarray):
        return ITEM + ITEM.join(map(_as_text, cell))
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    text = cell if isinstance(cell, str) else numerals.as_text(cell)
    if not isinstance(cell, str) and text in ("nan", "<NA>", "NaT", "None"):
        return ""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _strings(texts: Sequence[str]) -> Any:
    import pyarrow

    return pyarrow.chunked_array([pyarrow.array(texts, pyarrow.string())])


def _objects(part: Any) -> list[Any]:
    if isinstance(part, np.ndarray | Levels):
        return part[:].tolist()
    return part if isinstance(part, list) else part.to_pylist()


def _is_typed(part: Any, kinds: str) -> bool:
    return isinstance(part, np.ndarray) and part.ndim == 1 and part.dtype.kind in kinds


def _filled(part: Any) -> np.ndarray:
    if getattr(part, "ndim", 1) > 1:
        return np.ones(len(part), bool)
    if isinstance(part, np.ndarray):
        return part == part
    if isinstance(part, list):
        return np.array([_is_packed(cell) or _as_text(cell) != "" for cell in part])
    import pyarrow.compute

    return pyarrow.compute.not_equal(part, "").to_numpy()


def _coded(part: Any) -> Coded:
    if isinstance(part, np.ndarray) and part.shape[1:] == (1,):
        part = part[:, 0]
    if _is_typed(part, "biufM"):
        values, codes = np.unique(part, return_inverse=True)
        return Coded(list(map(_as_text, values)), codes)
    if isinstance(part, list | np.ndarray | Levels):
        cells = (c[0] if isinstance(c, list) and len(c) == 1 else c for c in _objects(part))
        part = _strings(list(map(_as_text, cells)))
    from tff_adaptive.tables import typed

    return Coded(*typed.coded(part))


def _plain(part: Any, mark: str = "point") -> np.ndarray | None:
    """Returns a part whose cells are all plainly numbers or empty, which is far quicker."""
    if _is_typed(part, "biuf"):
        return part.astype(np.float64)
    if not hasattr(part, "null_count"):
        return None
    from tff_adaptive.tables import typed

    return typed.plain_numbers(part, mark)


def _numbers(part: Any, mark: str) -> np.ndarray:
    if (plain := _plain(part, mark)) is not None:
        return plain
    values, codes = _coded(part)
    return _amounts(values, mark)[codes]


def _amounts(texts: Sequence[str], mark: str) -> np.ndarray:
    found = np.array(numerals.amounts(_strings(texts), mark))
    for i in np.flatnonzero(np.isnan(found)).tolist():
        found[i] = numerals.TRUTHS.get(cleaned(texts[i]).lower(), np.nan)
    return found


def _marks(part: Any, judge: Callable[[Any], np.ndarray]) -> np.ndarray:
    if _is_typed(part, "biuf"):
        return np.where(np.abs(np.modf(part)[0]) > 0, 0, -1).astype(np.int8)
    if hasattr(part, "null_count"):
        return judge(part)
    values, codes = _coded(part)
    return judge(_strings(values))[codes]


def _of_numbers(values: np.ndarray) -> np.ndarray:
    is_count = (values >= 0) & (values <= _LARGEST_COUNT) & (np.floor(values) == values)
    return np.select(
        [np.isnan(values), is_count, np.abs(values) <= LARGEST],
        [Content.GAP, Content.COUNT, Content.NUMBER],
        Content.WORD,
    )


def _contents(part: Any) -> np.ndarray:
    if (plain := _plain(part)) is not None:
        return _of_numbers(plain)
    from tff_adaptive.tables import dates

    values, codes = _coded(part)
    found = _of_numbers(_amounts(values, "point"))
    rest = np.flatnonzero(found == Content.GAP)
    days = dates.days(_strings([values[i] for i in rest]), False)
    for i, day in zip(rest.tolist(), days.tolist(), strict=True):
        if day == day:
            found[i] = Content.DATE
        elif not numerals.is_missing(values[i]):
            spaces = values[i].strip().count(" ") + values[i].count(ITEM)
            found[i] = Content.PROSE if spaces >= _FEWEST_SPACES else Content.WORD
    return found[codes]
