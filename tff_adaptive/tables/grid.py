"""Finds the table in a grid of text cells: below any title, and without blank rows or remarks."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems, warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import cleaned

_HEAD_ROWS = 100
_TOTALS = r"(grand |sub)?totals?:?"


@dataclasses.dataclass(frozen=True)
class Grid:
    """All the cells of a text file or a worksheet.

    Attributes:
        cells: Columns of strings. Short rows are filled with empty ones.
        lines: The line of the file, or the row of the sheet, on which each row starts.
        widths: How many cells each row was written with. An empty line has 0, and `,,` has 3.
        separator: None for a worksheet.
        unsplit: Reads a text file again as one column, whose cells need no quotes around a comma.
    """

    source: str
    cells: pa.Table
    lines: np.ndarray
    widths: np.ndarray
    separator: str | None = None
    unsplit: Callable[[], "Grid"] | None = None

    def rows(self, indices: Sequence[int] | np.ndarray) -> Iterator[tuple[int, list[str]]]:
        """Yields rows by their index, less the empty cells at their ends."""
        for start in range(0, len(indices), _HEAD_ROWS):
            some = np.asarray(indices[start : start + _HEAD_ROWS])
            part = self.cells.slice(some[0], some[-1] + 1 - some[0]).take(some - some[0])
            rows = zip(*(column.to_pylist() for column in part.columns), strict=True)
            for index, cells in zip(some.tolist(), map(list, rows), strict=True):
                while cells and not cleaned(cells[-1]):
                    cells.pop()
                yield index, cells


@dataclasses.dataclass(frozen=True)
class TextTable:
    """Named columns of text, with one row for each record.

    Attributes:
        names: The header's cells. Without a header they are 1, 2, 3 and so on.
        totals: The lines that start with a word such as "Total".
    """

    source: str
    names: list[str]
    has_header: bool
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    separator: str | None
    totals: list[int]

    def place(self, row: int) -> str:
        """Says where a row is, for an error message."""
        return f"{self.source}, {'line' if self.separator else 'row'} {self.lines[row]}"


def find_table(
    grid: Grid,
    is_key: Callable[[str], bool],
    is_known: Callable[[str], bool],
    every_row: bool = False,
    has_header: bool | None = None,
) -> TextTable:
    """Returns the table that `grid` holds. Below the header, each row is kept or not on its own.

    Args:
        is_key: Whether a cell names the column that the header must have.
        is_known: Whether a cell is a usual name of a column, and so not a value.
        every_row: Keeps all but empty lines: also rows of gaps, remarks and repeated headers.
        has_header: None to judge by the cells.
    """
    filled = ((i, cells) for i, cells in grid.rows(range(len(grid.lines))) if not _is_blank(cells))
    head = list(itertools.islice(filled, _HEAD_ROWS))
    if not head:
        raise UserError(f"{grid.source} has only empty cells. Copy or save it again.")
    rows = [cells for _, cells in head]
    if grid.widths[head[0][0]] == 1 and is_key(cleaned(rows[0][0])):
        # A lone name heads one column. A word after a space is prose, and no other header.
        below = (cell for cells in rows[1:] for cell in cells if cell[:1] != " ")
        if has_header is not False and (grid.separator == " " or not any(map(is_key, below))):
            rows = rows[:1]
    at = None if has_header is False else _header_row(rows, is_key, is_known, bool(has_header))
    if at is None:
        return _without_header(grid, head, every_row)
    if len(rows[at]) == grid.widths[head[at][0]] == 1 < grid.widths.max() and grid.unsplit:
        whole = dataclasses.replace(grid.unsplit(), separator=",", unsplit=None)
        return find_table(whole, is_key, is_known, every_row, True)
    start, header = head[at][0] + 1, [cleaned(cell) for cell in rows[at]]
    # NumPy writes its header as a remark, and R has no name above its row numbers.
    names = [re.sub(r"^#+\s*", "", header[0]), *header[1:]]
    if grid.separator == " " and not names[0]:
        del names[0]
    if _has_row_numbers(grid, start, len(names)):
        names.insert(0, "")
    return _table_below(grid, start, names, header, every_row)


def _header_row(
    rows: list[list[str]],
    is_key: Callable[[str], bool],
    is_known: Callable[[str], bool],
    required: bool,
) -> int | None:
    """Returns which of the first rows is the header, if one is."""

    def has_names(i: int) -> bool:
        numbers = [cell for cell in rows[i] if cell.isdecimal() or numerals.is_number(cell)]
        # pandas calls unnamed columns 0, 1, 2.
        if numbers and any(map(is_known, set(rows[i]) - set(numbers))):
            return _count_up(numbers) or len(set(numbers)) == len(numbers) < len(rows[i]) - 1
        return not numbers or (len(numbers) > 4 and _count_up(numbers))

    def known(i: int) -> int:
        return sum(is_known(cell) or is_key(cell) for cell in map(cleaned, rows[i]))

    def has_value(i: int) -> bool:
        """Whether a cell recurs in its column, other than in a repeated header."""
        others = [cells for cells in rows if cells != rows[i] and len(cells) == len(rows[i])]
        return any(a == b != "" for cells in others for a, b in zip(cells, rows[i], strict=True))

    # Titles and remarks have fewer cells than the table, even where a spreadsheet pads them.
    widths = [len(cells) for cells in [c for c in rows if not _is_remark(c)] or rows if cells[1:]]
    width = max(widths, key=lambda width: (widths.count(width), width), default=1)
    size = [min(len(cells), width) for cells in rows]
    plausible = [i for i, cells in enumerate(rows) if size[i] >= width - 1 or not _is_remark(cells)]
    full = [i for i in plausible if len(list(filter(str.strip, rows[i]))) > width // 2] or [0]
    named = [i for i in plausible if i <= full[:20][-1] and has_names(i)]
    keyed = [i for i in named if any(is_key(cleaned(cell)) for cell in rows[i])]
    if keyed:
        at = max(keyed, key=size.__getitem__)
        rivals = [i for i in full if i < at and size[i] >= size[at]]
        # Below a row as wide, a cell such as `y` or `class` may be somebody's answer.
        if not rivals or not (
            has_value(at) or any(known(i) >= known(at) for i in rivals if i in named)
        ):
            return at
    # Without a key, the header is the first row of names that no wider row of names follows.
    leading = list(itertools.takewhile(has_names, full))
    at = max(leading, key=size.__getitem__, default=full[0])
    return at if required or (leading and (known(at) or not has_value(at))) else None


def _without_header(grid: Grid, head: list[tuple[int, list[str]]], every_row: bool) -> TextTable:
    """Numbers the columns. A title is narrower than the table, and not made of numbers."""
    width = int(np.bincount(grid.widths)[1:].argmax()) + 1
    records = (
        i
        for i, cells in head
        if not _is_remark(cells)
        and (
            (grid.widths[i] >= width and len(cells) >= min(width, 2))
            or all(numerals.is_number(cell) for cell in cells if cell.strip())
        )
    )
    start = next(records, head[0][0])
    if every_row:
        start = int(grid.cells[0][0].as_py().lower().startswith("sep="))
    elif start > head[0][0]:
        warn(f"{grid.source}: what is above line {grid.lines[start]} was left out as a title.")
    while width > 1 and not _filled(grid.cells[width - 1][start:]).any():
        width -= 1
    return _table_below(grid, start, [str(i + 1) for i in range(width)], [], every_row)


def _has_row_numbers(grid: Grid, start: int, named: int) -> bool:
    """Whether the rows have one cell more than the header, and their first cells number them."""
    if grid.cells.num_columns <= named or not _filled(grid.cells[named][start:]).any():
        return False
    numbers = np.sort(
        numerals.amounts(grid.cells[0][start:].filter(grid.widths[start:] > 0), "point")
    )
    return numbers[0] in (0, 1) and bool((np.diff(numbers) == 1).all())


def _table_below(
    grid: Grid, start: int, names: list[str], header: list[str], every_row: bool
) -> TextTable:
    limits.check(grid.source, "columns", len(names), limits.COLUMNS)
    # Only a row whose first cell is unusual can be something other than a record.
    again = "".join(f"\\x{{{ord(c):x}}}" for c in (header or [""])[0][:100])
    unusual = rf"(?i)^[\s\pZ\x{{feff}}]*(#|```|\x1a|({_TOTALS}|{again})?[\s\pZ]*$)"
    suspect = pc.match_substring_regex(grid.cells[0], unusual).to_numpy()
    for extra in grid.cells.columns[len(names) :]:
        suspect |= _filled(extra)
    kept, totals, remarks = (np.arange(len(suspect)) >= start) & (grid.widths > 0), [], []
    with Problems() as problems:
        for row, cells in grid.rows(np.flatnonzero(suspect & kept)):
            # A header recurs in files that were joined by cat.
            if not every_row and (_is_blank(cells) or list(map(cleaned, cells)) == header):
                kept[row] = False
            elif (
                not every_row
                and _is_remark(cells)
                and (grid.widths[row] < len(names) or len(cells) == 1 < len(names))
            ):
                kept[row] = False
                remarks.append(grid.lines[row])
            elif len(cells) > len(names):
                problems.add(
                    f"{grid.source}, line {grid.lines[row]} has {len(cells)} cells, but the table "
                    f"has {len(names)} columns. Name the extra column, remove the cells, or put "
                    "quotes around text that contains the separator."
                )
            elif cells and re.fullmatch(_TOTALS, cleaned(cells[0]), re.IGNORECASE):
                totals.append(int(grid.lines[row]))
    if remarks:
        warn(
            f"{grid.source}: {len(remarks):,} lines that start with # were left out as remarks, "
            f"the first on line {remarks[0]}."
        )
    body = grid.cells.slice(start) if kept[start:].all() else grid.cells.filter(kept)
    columns = body.columns[: len(names)]
    return TextTable(
        grid.source, names, bool(header), columns, grid.lines[kept], grid.separator, totals
    )


def _filled(column: pa.ChunkedArray) -> np.ndarray:
    return pc.match_substring_regex(column, r"\S").to_numpy()


def _is_blank(cells: list[str]) -> bool:
    """Whether a row is empty, or holds only a Markdown fence or Excel's hint at the separator."""
    return not cells or (len(cells) == 1 and cells[0].lower().startswith(("```", "sep=")))


def _is_remark(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(numerals.is_number, cells[1:]))


def _count_up(cells: Sequence[str]) -> bool:
    if not all(cell.strip().isdecimal() and len(cell) < 12 for cell in cells):
        return False
    numbers = list(map(int, cells))
    return numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[0] + len(cells)))
