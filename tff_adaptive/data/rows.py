"""What a reader hands over: cells and arrays in the file's order, with nothing decided from them.

A reader gives columns their roles by their names. What the cells mean is for the schema.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.cells import ITEM, Cells
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import as_name, cleaned, listed, plain

SPLITS = ("train", "test", "validation")
TRAIN, TEST, VALIDATION = range(3)
NO_SPLIT = -1
MISSING = {"", "nan", "NaN", "<NA>", "N/A", "n/a", "?", "#N/A", "NULL", "null", "\\N"}

# Says where a row is, for a message. It can be pickled, as rows go to a cluster's workers.
Place = Callable[[int], str]


def numbered(prefix: str, numbers: Any = range(1, 2**62), suffix: str = "") -> Place:
    """Returns the place that gives each row a number, as in `data.csv, line 7`."""
    return functools.partial(_numbered, prefix, numbers, suffix)


def _numbered(prefix: str, numbers: Any, suffix: str, row: int) -> str:
    return f"{prefix}{numbers[int(row)]}{suffix}"


def chained(places: Sequence[Place], sizes: Sequence[int]) -> Place:
    """Returns the place of rows that were put end to end."""
    return functools.partial(_chained, places, np.cumsum([0, *sizes]))


def _chained(places: Sequence[Place], starts: np.ndarray, row: int) -> str:
    index = int(np.searchsorted(starts, row, "right")) - 1
    return places[index](row - int(starts[index]))


def in_column(place: Place, name: str) -> Place:
    return lambda row: f"{place(row)}, column {name!r}"


def blocks(array: Any, size: int = 1 << 22) -> Iterator[slice]:
    """Cuts an array's rows into runs of about `size` values, to keep temporaries small."""
    step = max(1, size // max(1, int(np.prod(array.shape[1:]))))
    return (slice(start, start + step) for start in range(0, len(array), step))


@dataclasses.dataclass(frozen=True)
class Request:
    """What a reader is asked for.

    Attributes:
        schema: A declared or a trained model's schema, whose columns are looked for first.
        labelled: Whether to read labels, clients and splits. Data to predict for needs none.
        constants: Columns that the file's folders give it, as in `user=7/part.parquet`.
        keeps_ids: Whether, without labels, the columns that look like clients' ids are still read.
        trusts_schema: Whether the schema's names may help to find the sheet and the header. They
            are looked for among cells, so whoever chose them could test guesses.
    """

    settings: DataSettings
    schema: Schema | None = None
    labelled: bool = True
    constants: Mapping[str, str] = dataclasses.field(default_factory=dict)
    keeps_ids: bool = False
    trusts_schema: bool = True

    @property
    def wants_text(self) -> bool:
        return self.schema.form == "text" if self.schema else self.settings.names_text

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        if self.schema:
            return self.schema.shape if self.schema.form == "images" else None
        return self.settings.shape_of_images


@dataclasses.dataclass(frozen=True)
class Names:
    """A column of ids: row `i` is `values[codes[i]]`, and `values` is sorted."""

    values: np.ndarray
    codes: np.ndarray

    @staticmethod
    def of(column: Any, what: str, place: Place) -> "Names":
        """Reads ids such that 7, 7.0 and " 7" agree and "007" differs. Refuses a missing one."""
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "iuSU":
            # A client's rows are usually together, so only the first of each run needs sorting.
            starts = np.flatnonzero(np.r_[True, column[1:] != column[:-1]][: len(column)])
            unique, inverse = np.unique(column[starts], return_inverse=True)
            values, codes = unique.tolist(), np.repeat(inverse, np.diff([*starts, len(column)]))
        else:
            values, codes = Cells.of(column).texts  # type: ignore[assignment]
        texts = [as_name(cleaned(as_name(value))) for value in values]
        texts = [text.removesuffix(",0") if text[:-2].isdecimal() else text for text in texts]
        for code, text in enumerate(texts):
            if text in MISSING or ITEM in text or len(text) > limits.NAME_LENGTH:
                where = place(int(np.argmax(codes == code)))
                if text in MISSING:
                    raise UserError(
                        f"{where}: the {what} is missing (found {text!r}). Fill it in or remove "
                        "the example."
                    )
                raise UserError(
                    f"{where}: the {what} {text[:30]!r}... is not one number or name of up to "
                    f"{limits.NAME_LENGTH} characters. Check that this is the right column."
                )
        distinct, inverse = np.unique(np.array(texts, str), return_inverse=True)
        return Names(distinct, inverse.astype(np.int32)[codes])

    def with_empty(self, ids: Sequence[str]) -> "Names":
        """Adds ids that may have no row. They still count in a population."""
        if not len(ids):
            return self
        more = Names.of(list(ids), "client id", numbered("The client without examples, number "))
        return Names.joined([self, Names(more.values, more.codes[:0])])

    @staticmethod
    def joined(parts: Sequence["Names"]) -> "Names":
        """Puts columns end to end."""
        values, inverse = np.unique(np.concatenate([p.values for p in parts]), return_inverse=True)
        maps = np.split(inverse.astype(np.int32), np.cumsum([len(p.values) for p in parts])[:-1])
        return Names(values, np.concatenate([m[p.codes] for m, p in zip(maps, parts, strict=True)]))


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a source, by the roles of its columns.

    Attributes:
        names, inputs: The columns that may be features or text or, if `is_packed`, the one column
            whose cells are whole inputs.
        feature_names: What the numbers in such a cell are called, if the source says.
        is_text: Whether the one column of `inputs` was taken for the text.
        persons: The column that `--privacy_unit` names.
        split: Each row's position in `SPLITS`, or `NO_SPLIT` where that cannot be read.
        unsure_split: A column among `inputs` that `split` was read from, such as `set`, which
            is a feature unless it turns out to name splits.
        spare: Columns without a role that might name people.
        is_open: Whether the source lacks a header that says which columns and splits there are,
            as JSON records do. Their names then come from the clients, and are not public.
        has_header: Whether the names come from the source, and are not mere positions.
        categorical: The columns that the source itself says hold categories.
        class_names: What the source calls its numbered labels, or its targets.
        vocabulary: What the numbers stand for, if the inputs are tokens already.
        conventional: Whether the source is in our own layout, whose scale and polarity are given.
        transposed: Why the images are taken to be stored column by column, if they are.
        format: `idx`, `mnist`, `pictures`, `workbook`, or a text table's separator.
        files: In data to predict for, the file of each image.
        notes: Sentences that depend on the header and the flags alone.
        is_forgiven: Whether cells that do not fit are coerced however many they are. At a real
            site, a refusal would tell the server on which side of a threshold their count lies.
    """

    source: str
    place: Place
    names: Sequence[str]
    inputs: Sequence[Cells]
    is_packed: bool = False
    feature_names: tuple[str, ...] = ()
    is_text: bool = False
    labels: Mapping[str, Cells] = dataclasses.field(default_factory=dict)
    clients: Names | None = None
    client_column: str | None = None
    persons: Names | None = None
    split: np.ndarray | None = None
    unsure_split: str | None = None
    spare: Mapping[str, Cells] = dataclasses.field(default_factory=dict)
    is_open: bool = False
    has_header: bool = True
    categorical: frozenset[str] = frozenset()
    class_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    vocabulary: tuple[str, ...] = ()
    conventional: bool = False
    transposed: str | None = None
    format: str | None = None
    files: Sequence[str] = ()
    notes: tuple[str, ...] = ()
    is_forgiven: bool = False

    def __len__(self) -> int:
        return len(self.inputs[0])

    def in_split(self, split: int) -> "Rows":
        return dataclasses.replace(self, split=np.full(len(self), split, np.int8))


def by_number(names: Sequence[Any]) -> dict[str, str]:
    """Returns `class_names` for labels that count from 0."""
    return {str(number): str(name) for number, name in enumerate(names)}


def line_up(own: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """Returns where each wanted name is in `own`. An exact name wins over a loose spelling."""
    found: list[int | None] = [None] * len(wanted)
    free = set(range(len(own)))
    for spell in (str, lambda name: " ".join(name.casefold().split()), plain):
        having: dict[str, list[int]] = {}
        wanting: dict[str, list[int]] = {}
        for i in sorted(free):
            having.setdefault(spell(own[i]), []).append(i)
        for i, name in enumerate(wanted):
            wanting.setdefault(spell(name), []).extend([i] * (found[i] is None))
        for name, places in wanting.items():
            matches = having.get(name, [])
            if spell is str or len(matches) == len(places) == 1:
                for i, match in zip(places, matches, strict=False):
                    found[i] = match
                    free.remove(match)
    return found


def join(parts: Sequence[Rows], source: str) -> Rows:
    """Puts the rows of several files or sheets end to end."""
    first = parts[0]
    if len(parts) == 1:
        return first
    traits: dict[str, Callable[[Rows], Any]] = {
        "whether examples have clients": lambda part: part.clients is None,
        "their class names": lambda part: part.class_names,
        "their vocabularies": lambda part: part.vocabulary,
        "the form of their inputs": lambda part: (part.is_packed, part.feature_names),
        "the number of their labels": lambda part: len(part.labels),
        "the orientation of their images": lambda part: bool(part.transposed),
    }
    if any(part.is_open for part in parts):  # One client's file must decide nothing for the rest.
        traits["the keys of their labels, clients, text or arrays"] = _roles
    for part in parts:
        for what, trait in traits.items():
            if trait(part) != trait(first):
                raise UserError(f"{first.source} and {part.source} differ in {what}.")
    names = list(first.names)
    if first.is_open:
        names = list(dict.fromkeys(name for part in parts for name in part.names))
    inputs = [_in_order(part, part.names, part.inputs, names) for part in parts]
    labels = [_in_order(p, [*p.labels], [*p.labels.values()], [*first.labels]) for p in parts]
    splits = [np.zeros(len(p), np.int8) if p.split is None else p.split for p in parts]
    return dataclasses.replace(
        first,
        source=source,
        place=chained([part.place for part in parts], list(map(len, parts))),
        names=names,
        inputs=list(map(Cells.joined, zip(*inputs, strict=True))),
        labels=dict(zip(first.labels, map(Cells.joined, zip(*labels, strict=True)), strict=True)),
        clients=first.clients and Names.joined([p.clients for p in parts if p.clients]),
        persons=first.persons and Names.joined([p.persons for p in parts if p.persons]),
        split=np.concatenate(splits) if any(p.split is not None for p in parts) else None,
        spare={
            name: Cells.joined([p.spare.get(name) or Cells.gaps(len(p)) for p in parts])
            for name in dict.fromkeys(name for part in parts for name in part.spare)
        },
        categorical=frozenset().union(*(part.categorical for part in parts)),
        notes=tuple(dict.fromkeys(note for part in parts for note in part.notes)),
    )


def _roles(part: Rows) -> tuple[Any, ...]:
    whole = tuple(part.names) if part.is_packed or part.is_text else ()
    return part.is_open, tuple(part.labels), part.client_column, whole


def _in_order(
    part: Rows, own: Sequence[str], cells: Sequence[Cells], wanted: Sequence[str]
) -> list[Cells]:
    if len(own) == len(wanted) == 1:
        return list(cells)
    found = line_up(own, wanted)
    odd = [name for name, i in zip(wanted, found, strict=True) if i is None]
    odd += [own[i] for i in set(range(len(own))) - set(found)]
    if odd and not part.is_open:
        raise UserError(
            f"{part.source} and the data before it differ in the columns "
            f"{listed(sorted(odd), 100)}. Give every file the same ones."
        )
    return [Cells.gaps(len(part)) if i is None else cells[i] for i in found]
