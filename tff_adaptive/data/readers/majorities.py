"""Finds columns' roles where no header fixes them, by what most clients' records hold.

These majorities have no noise. So a file is refused where a majority that matters is not clear, and
two files that differ in one client are never read in two ways.
"""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from tff_adaptive.data.cells import Cells, Content
from tff_adaptive.data.readers import columns
from tff_adaptive.data.rows import Names, Request
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed, plain

_UNCLEAR = (0.4, 0.6)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns' names and roles. `rare` is as in `columns.Header`."""

    names: Sequence[str]
    roles: columns.Roles
    inputs: list[int]
    form: columns.Form
    rare: Collection[int] = dataclasses.field(compare=False)


def header(
    source: str,
    names: Sequence[str],
    cells: Sequence[Cells],
    clients: Names | None,
    is_open: bool,
    bar: float = 0.5,
) -> columns.Header:
    """Returns what holds for over a share `bar` of the clients, or else of the rows."""
    rare = {i for i, each in enumerate(cells) if is_open and not _most(each.filled, clients, bar)}
    packed = [i for i, each in enumerate(cells) if _most(each.lengths > 0, clients, bar)]
    return columns.Header(source, names, packed, rare)


def _most(rows: np.ndarray, clients: Names | None, bar: float) -> bool:
    if rows.all() or not rows.any():
        return bool(rows.any())
    count = len(rows) if clients is None else len(clients.values)
    holders = np.count_nonzero(rows if clients is None else np.bincount(clients.codes[rows]))
    return holders > min(bar * count, count - 1)


def layout(
    source: str,
    names: Sequence[str],
    cells: Sequence[Cells],
    clients: Names | None,
    request: Request,
    is_open: bool,
    has_clients: bool,
) -> Layout:
    """Returns the roles. `has_clients` says that the source names them apart from its columns."""

    def at(bar: float) -> Layout:
        found = header(source, names, cells, clients, is_open, bar)
        roles = columns.find_roles(found, request, has_clients=has_clients)
        rest = [i for i in range(len(names)) if i not in roles.taken]
        only = [i for i in rest if i not in found.rare and not columns.is_numbering(names[i])]
        is_x = is_open and [names[i] for i in only] == ["x"] and not found.packed
        may_be_text = is_x and not (request.schema or request.settings.text_column)
        if may_be_text and _most(cells[only[0]].contents >= Content.WORD, clients, bar):
            # LEAF calls a text x, as it does an image.
            others = ["" if name == "text" else name for name in names]
            found = dataclasses.replace(
                found, names=[*others[: only[0]], "text", *others[only[0] + 1 :]]
            )
        _check_flags(found, request)
        return Layout(found.names, roles, *columns.find_inputs(found, rest, request), found.rare)

    if not request.labelled:  # A model's schema names the inputs, however few rows have them.
        return at(0)
    if not is_open and not any(each.lengths.any() for each in cells):
        return at(0.5)
    low, high = map(at, _UNCLEAR)
    if low != high:
        keys = [names[i] for i in sorted({*high.rare} - {*low.rare})] or names
        raise UserError(
            f"About half of the clients in {source} differ from the rest in {listed(keys)}, so it "
            "is not clear what to read. Name the labels and any text with --label_column and "
            "--text_column, and give keys that are not features to --ignore_columns."
        )
    return low


def _check_flags(found: columns.Header, request: Request) -> None:
    """Refuses a flag that one client's spelling of a key would take from everyone's."""
    settings, names = request.settings, found.names
    named = {*(settings.label_column or "").split(","), *settings.ignore_columns}
    named |= {settings.text_column or "", *settings.categorical_columns}
    common = {plain(name): name for i, name in enumerate(names) if i not in found.rare}
    for name in (names[i] for i in found.rare if request.labelled):
        if name and name in named and plain(name) in common and common[plain(name)] not in named:
            raise UserError(
                f"A flag names {name!r}, which few records of {found.source} have. Most have "
                f"{common[plain(name)]!r}. Give the flag that name, or both."
            )
