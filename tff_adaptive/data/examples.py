"""What a reader returns: rows in the file's order, not yet grouped by client."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import as_name

SPLITS = ("train", "test", "validation")
TRAIN, TEST, VALIDATION = range(3)
_MISSING = {"", "nan", "NaN", "<NA>", "N/A", "n/a", "?", "#N/A", "NULL", "null", "\\N"}
# A set of labels is one name, with this before each label.
LABEL_SEPARATOR = "\x1f"

# Says where a row is, for an error message.
Place = Callable[[int], str]


def blocks(array: Any, size: int = 1 << 22) -> Iterator[slice]:
    """Cuts an array's rows into runs of about `size` values, to keep temporaries small."""
    step = max(1, size // max(1, int(np.prod(array.shape[1:]))))
    return (slice(start, start + step) for start in range(0, len(array), step))


class Coded(NamedTuple):
    """A column whose row `i` is `values[codes[i]]`."""

    values: Sequence[Any]
    codes: np.ndarray


@dataclasses.dataclass(frozen=True)
class Names:
    """A column of client ids or labels: row `i` is `values[codes[i]]`, and `values` is sorted."""

    values: np.ndarray
    codes: np.ndarray

    @staticmethod
    def of(column: Any, what: str, place: Place, *, optional: bool = False) -> "Names":
        """Reads a column of text or numbers, such that 7, 7.0 and " 7" agree and "007" differs.

        A missing one is refused, or is empty if it is `optional`.
        """
        if isinstance(column, Coded):
            return Names.coded(*column, what, place, optional)
        if isinstance(column, list | tuple):
            # NumPy would round long ids to floats, or pad every name to the longest.
            column = [v[0] if isinstance(v, list) and len(v) == 1 else v for v in column]
            array = np.fromiter(column, object, len(column))
        else:
            array = np.asarray(column)
        if array.ndim == 2 and array.shape[1] == 1:
            array = array[:, 0]
        if array.ndim != 1 or array.dtype.kind not in "biufSUO":
            raise UserError(
                f"{place(0)}: the {what}s have shape {array.shape} and type {array.dtype}. Give "
                "one number or name for each example."
            )
        if array.dtype.kind == "O":
            for row, value in enumerate(array):
                if isinstance(value, list | dict | np.ndarray):
                    raise UserError(
                        f"{place(row)}: the {what} is {str(value)[:40]}. Give one number or name."
                    )
            seen: dict[str, int] = {}
            codes = [
                seen.setdefault(value if type(value) is str else as_name(value), len(seen))
                for value in array
            ]
            return Names.coded(list(seen), np.array(codes, np.int32), what, place, optional)
        # A client's rows are usually together, so only the first of each run needs sorting.
        starts = np.flatnonzero(np.r_[True, array[1:] != array[:-1]][: len(array)])
        values, inverse = np.unique(array[starts], return_inverse=True)
        runs = np.repeat(inverse.astype(np.int32), np.diff(np.r_[starts, len(array)]))
        return Names.coded(values.tolist(), runs, what, place, optional)

    @staticmethod
    def coded(
        values: Sequence[Any], codes: np.ndarray, what: str, place: Place, optional: bool = False
    ) -> "Names":
        """Like `of`, for a column already given as positions in `values`."""
        texts = [as_name(value) for value in values]
        for code, text in enumerate(texts):
            if text in _MISSING and optional:
                texts[code] = ""
            elif text in _MISSING or len(text) > limits.NAME_LENGTH:
                where = place(int(np.argmax(codes == code)))
                if text in _MISSING:
                    raise UserError(
                        f"{where}: the {what} is missing (found {text!r}). Fill it in or remove "
                        "the example."
                    )
                raise UserError(
                    f"{where}: the {what} {text[:30]!r}... is longer than "
                    f"{limits.NAME_LENGTH} characters. Check that this is the right column."
                )
        distinct, inverse = np.unique(np.array(texts, str), return_inverse=True)
        return Names(distinct, inverse.astype(np.int32)[codes])

    @staticmethod
    def joined(parts: Sequence["Names"]) -> "Names":
        """Puts columns end to end."""
        values, inverse = np.unique(np.concatenate([p.values for p in parts]), return_inverse=True)
        maps = np.split(inverse.astype(np.int32), np.cumsum([len(p.values) for p in parts])[:-1])
        return Names(values, np.concatenate([m[p.codes] for m, p in zip(maps, parts, strict=True)]))


@dataclasses.dataclass(frozen=True)
class Examples:
    """The labels, clients and splits of the rows that a reader has added to its `Inputs`.

    Attributes:
        labels: Classes as they are written, or a row of targets for each example. With targets,
            `class_names` says what a model's outputs stand for.
        place: Where each row's label is.
        split: Each row's position in `SPLITS`, if the source says.
        transposed: Why the images are taken to be stored column by column, if they are.
        client_column: The column or array that the clients come from, if one does.
    """

    labels: Names | np.ndarray
    place: Place
    clients: Names | None = None
    split: np.ndarray | None = None
    class_names: tuple[str, ...] | None = None
    transposed: str | None = None
    notes: tuple[str, ...] = ()
    client_column: str | None = None

    def __len__(self) -> int:
        return len(self.labels.codes if isinstance(self.labels, Names) else self.labels)


def join(parts: Sequence[tuple[str, Examples]]) -> Examples:
    """Puts the examples of several named sources end to end."""
    first_name, first = parts[0]
    if len(parts) == 1:
        return first
    for name, part in parts:
        for differs, what in (
            ((part.clients is None) != (first.clients is None), "whether examples have clients"),
            (part.class_names != first.class_names, "their class names"),
            (type(part.labels) is not type(first.labels), "the form of their labels"),
            (bool(part.transposed) != bool(first.transposed), "the orientation of their images"),
        ):
            if differs:
                raise UserError(f"{first_name} and {name} differ in {what}. Save them alike.")
    each = [part for _, part in parts]
    clients = [part.clients for part in each if part.clients is not None]
    splits = [np.zeros(len(p), np.int8) if p.split is None else p.split for p in each]
    starts = np.cumsum([0, *map(len, each)])
    places = [part.place for part in each]

    def place(row: int) -> str:
        index = int(np.searchsorted(starts, row, "right")) - 1
        return places[index](row - int(starts[index]))

    labels: list[Any] = [part.labels for part in each]
    return dataclasses.replace(
        first,
        place=place,
        labels=Names.joined(labels) if isinstance(first.labels, Names) else np.concatenate(labels),
        clients=Names.joined(clients) if clients else None,
        split=np.concatenate(splits),
        notes=tuple(dict.fromkeys(note for part in each for note in part.notes)),
    )
