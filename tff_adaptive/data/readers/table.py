"""Rows with named columns, whichever format they come from."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells, Levels
from tff_adaptive.data.readers import columns, majorities
from tff_adaptive.data.rows import (
    TRAIN,
    Names,
    Place,
    Request,
    Rows,
    chained,
    in_column,
)
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed, plain

_BLOCK_CELLS = 1 << 22


def rows_of(
    names: Sequence[str],
    cells: Sequence[Cells],
    source: str,
    place: Place,
    request: Request,
    *,
    clients: Names | None = None,
    split: np.ndarray | None = None,
    is_open: bool = False,
) -> Rows:
    """Sorts columns by their roles. `clients` and `split` are what the source says beside them."""
    size, settings = len(cells[0]), request.settings
    constants = {n: v for n, v in request.constants.items() if plain(n) not in map(plain, names)}
    names = [*names, *constants]
    cells = [*cells, *(Cells.of([value] * size) for value in constants.values())]
    limits.check(source, "columns", len(names), limits.COLUMNS)

    def ids(column: int, what: str) -> Names:
        return Names.of(cells[column], what, in_column(place, names[column]))

    has_clients = clients is not None
    header = majorities.header(source, names, cells, None, is_open)
    roles = columns.find_roles(header, request, has_clients=has_clients, needs_labels=not is_open)
    if roles.client is not None:
        clients = ids(roles.client, "client id")
    elif settings.client_column == "none" or not request.labelled:
        clients = None
    layout = majorities.layout(source, names, cells, clients, request, is_open, has_clients)
    names, roles, inputs = layout.names, layout.roles, layout.inputs
    rest = [i for i in range(len(names)) if i not in roles.taken]

    told = [naming.split_codes(names[i], cells[i]) for i in roles.splits]
    unsure = [i for i in rest if naming.may_tell_split(names[i]) and not (told or is_open)][:1]
    told += [naming.split_codes(names[i], cells[i]).clip(TRAIN) for i in unsure]
    for codes in told:
        split = codes if split is None else np.where(split == TRAIN, codes, split)
    if split is None and is_open:
        split = np.zeros(size, np.int8)
    spare = [i for i in rest if i not in (*inputs, *unsure)]
    ignored = [i for i in sorted(roles.ignored) if naming.may_name_people(names[i])]
    rows = Rows(
        source,
        place,
        [names[i] for i in inputs],
        [cells[i] for i in inputs],
        is_text=layout.form == "text",
        labels={names[i]: cells[i] for i in roles.labels},
        clients=clients,
        client_column=None if roles.client is None else names[roles.client],
        persons=None if roles.person is None else ids(roles.person, "person's id"),
        split=split,
        unsure_split=names[unsure[0]] if unsure else None,
        spare={names[i]: cells[i] for i in (*spare, *ignored) if i not in layout.rare},
        is_open=is_open,
        notes=_notes(names, roles, () if is_open else spare, is_open),
    )
    if layout.form in ("text", "columns"):
        return rows
    if layout.form == "pixels":
        return dataclasses.replace(rows, names=["pixels"], inputs=[_pixels(rows)], is_packed=True)
    first = rows.inputs[0].parts[0]
    if isinstance(first, list) and any(isinstance(cell, bytes) for cell in first):
        from tff_adaptive.data.readers import pictures

        decoded = pictures.decode(
            rows.inputs[0].objects(), in_column(place, rows.names[0]), request
        )
        return dataclasses.replace(
            rows, names=["images"], inputs=[decoded], is_packed=True, format="pictures"
        )
    return dataclasses.replace(rows, is_packed=True)


def _notes(
    names: Sequence[str], roles: columns.Roles, spare: Sequence[int], is_open: bool
) -> tuple[str, ...]:
    notes = []
    if roles.labels and not is_open:
        own = listed([names[i] for i in roles.labels])
        notes.append(f"Labels come from the column{'s' * (len(roles.labels) > 1)} {own}.")
    if roles.client is not None:
        notes.append(f"Clients come from the column {names[roles.client]!r}.")
    if spare:
        left_out = listed([names[i] or "(no name)" for i in spare])
        notes.append(f"These columns were left out: {left_out}.")
    return tuple(notes)


def _pixels(rows: Rows) -> Cells:
    """Returns columns of pixels as one column of arrays."""
    step, parts = max(1, _BLOCK_CELLS // len(rows.inputs)), []
    if not all(len(each.parts) == 1 for each in rows.inputs):
        return Cells.of(np.stack([np.float32(each.numbers("point")) for each in rows.inputs], 1))
    for start in range(0, len(rows), step):
        some = [each.parts[0][start : start + step] for each in rows.inputs]
        with contextlib.suppress(ValueError, AttributeError):  # Bytes are read faster.
            parts.append(np.array([each.cast("uint8").to_numpy() for each in some]).T.copy())
            continue
        parts.append(np.stack([np.float32(Cells((each,)).numbers("point")) for each in some], 1))
    return Cells(tuple(parts))


class Batches:
    """Collects the rows of a source that gives each batch as a mapping from names to columns.

    `is_open` says that the batches or records have names of their own, and no common header.
    `listed_clients` count even if no batch is theirs.
    """

    def __init__(self, source: str, request: Request, *, is_open: bool) -> None:
        self.source, self.request, self.is_open = source, request, is_open
        self.listed_clients: list[str] = []
        self._columns: dict[str, dict[int, Cells]] = {}
        self._sizes: list[int] = []
        self._places: list[Place] = []
        self._clients: list[Names] = []
        self._splits: list[np.ndarray] = []
        self._bytes = 0

    def add(
        self,
        batch: Mapping[str, Any],
        place: Place,
        *,
        clients: Any = None,
        split: np.ndarray | int | None = None,
    ) -> None:
        """Adds a batch. `clients` is one id for it all, or one for each row."""
        sizes = {name: len(column) for name, column in batch.items()}
        if len(set(sizes.values())) > 1:
            found = ", ".join(f"{size:,} of {name!r}" for name, size in list(sizes.items())[:6])
            raise UserError(f"{place(0)}: there are {found}. Give one of each for every example.")
        size = max(sizes.values(), default=0)
        if not size:
            return
        for name, values in batch.items():
            part = Cells.of(values).parts[0]
            if isinstance(part, np.ndarray) and part[0].size > 255:  # It may be an image.
                part = Levels.if_exact(part) if self._may_be_images(name, part) else part
            self._bytes += getattr(getattr(part, "levels", part), "nbytes", 0)
            self._columns.setdefault(name, {})[len(self._sizes)] = Cells((part,))
        limits.check_memory(place(0), self._bytes)
        limits.check(self.source, "columns", len(self._columns), limits.COLUMNS)
        self._sizes.append(size)
        self._places.append(place)
        if clients is not None:
            clients = np.full(size, clients) if isinstance(clients, str) else clients
            self._clients.append(Names.of(clients, "client id", place))
        if split is not None:
            self._splits.append(np.full(size, split, np.int8))

    def _may_be_images(self, name: str, part: np.ndarray) -> bool:
        is_named = naming.names_images(name) or (part[0].size == 28 * 28 and name == "x")
        return is_named and not self.request.settings.as_table

    def finish(self) -> Rows:
        """Returns the rows of all the batches."""
        if not self._sizes:
            raise UserError(f"{self.source} holds no examples.")
        cells = [
            Cells.joined([own.get(i) or Cells.gaps(size) for i, size in enumerate(self._sizes)])
            for own in self._columns.values()
        ]
        if len(self._clients) not in (0, len(self._sizes)):
            raise UserError(f"Some parts of {self.source} have clients, and others have none.")
        clients = None
        if self._clients:
            clients = Names.joined(self._clients).with_empty(self.listed_clients)
        return rows_of(
            list(self._columns),
            cells,
            self.source,
            chained(self._places, self._sizes),
            self.request,
            clients=clients,
            split=np.concatenate(self._splits) if self._splits else None,
            is_open=self.is_open,
        )
