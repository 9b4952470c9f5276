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
from tff_adaptive.problems import Problems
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
        separator: None for a worksheet.
    """

    source: str
    cells: pa.Table
    lines: np.ndarray
    separator: str | None = None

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
    grid: Grid, is_key: Callable[[str], bool], is_known: Callable[[str], bool]
) -> TextTable:
    """Returns the table that `grid` holds.

    Args:
        is_key: Whether a cell names the column that the header must have.
        is_known: Whether a cell is a usual name of a column, and so not a value.
    """
    filled = ((i, cells) for i, cells in grid.rows(range(len(grid.lines))) if not _is_blank(cells))
    head = list(itertools.islice(filled, _HEAD_ROWS))
    rows = [cells for _, cells in head]
    widths = [len(cells) for cells in [c for c in rows if not _is_remark(c)] or rows if cells[1:]]
    if not widths:
        raise UserError(
            f"{grid.source} is not a table: no line has two cells. Separate the columns with "
            "commas, semicolons or tabs, and save it as UTF-8."
        )
    width = max(widths, key=lambda width: (widths.count(width), width))
    at, has_header = _first_row(rows, width, is_key, is_known)
    names = [str(column + 1) for column in range(width)]
    header = [cleaned(cell) for cell in rows[at]] if has_header else []
    if has_header:
        names = [header[0].lstrip("# "), *header[1:]]  # NumPy writes its header as a remark.
        if grid.separator == " " and not names[0]:
            del names[0]
        body = [cells for cells in rows[at + 1 :] if not _is_remark(cells)]
        if {len(cells) for cells in body} == {len(names) + 1} and _count_up([c[0] for c in body]):
            names.insert(0, "")  # R writes row numbers with no name above them.
    return _table_below(grid, head[at][0] + has_header, names, header)


def _first_row(
    rows: list[list[str]],
    width: int,
    is_key: Callable[[str], bool],
    is_known: Callable[[str], bool],
) -> tuple[int, bool]:
    """Returns where the table starts, and whether that row is a header."""

    def has_names(i: int) -> bool:
        numbers = [cell for cell in rows[i] if cell.isdecimal() or numerals.is_number(cell)]
        # pandas calls unnamed columns 0, 1, 2.
        if numbers and any(map(is_known, set(rows[i]) - set(numbers))):
            return _count_up(numbers) or len(set(numbers)) == len(numbers) < len(rows[i]) - 1
        return not numbers or (len(numbers) > 4 and _count_up(numbers))

    # Titles and remarks have fewer cells than the table, even where a spreadsheet pads them.
    full = [
        i
        for i, cells in enumerate(rows)
        if len(list(filter(str.strip, cells))) > max(1, width // 2)
        and (len(cells) >= width - 1 or not _is_remark(cells))
    ] or [0]
    headers = list(itertools.takewhile(has_names, full))
    # A title may hold a number, and so look like a record.
    for i in itertools.chain(headers, filter(has_names, full[:20])):
        if any(
            is_key(cleaned(cell)) and not _is_value(rows, i, n) for n, cell in enumerate(rows[i])
        ):
            # Below a row of usual names, a cell such as `y` or `class` is somebody's answer.
            above = (h for h in headers if h < i and len(rows[h]) >= width)
            most = sum(map(is_known, rows[i]))
            return next((h for h in above if sum(map(is_known, rows[h])) >= most), i), True
    if headers:
        return headers[0 if len(headers) == len(full) else -1], True
    # A short row of numbers is a broken record, which must be reported, and not a title.
    numeric = (
        i
        for i, cells in enumerate(rows[: full[0]])
        if cells[1:] and all(numerals.is_number(cell) for cell in cells if cell.strip())
    )
    return next(numeric, full[0]), False


def _is_value(rows: list[list[str]], row: int, column: int) -> bool:
    """Whether a cell below the first row recurs in its column, other than in a repeated header."""
    cell = rows[row][column]
    others = (
        cells for cells in rows if cells != rows[row] and cells[column : column + 1] == [cell]
    )
    return row > 0 and any(len(cells) == len(rows[row]) for cells in others)


def _table_below(grid: Grid, start: int, names: list[str], header: list[str]) -> TextTable:
    limits.check(grid.source, "columns", len(names), limits.COLUMNS)
    # Only a row whose first cell is unusual can be something other than a record.
    again = "".join(f"\\x{{{ord(c):x}}}" for c in (header or [""])[0][:100])
    unusual = rf"(?i)^[\s\pZ\x{{feff}}]*(#|```|\x1a|({_TOTALS}|{again})?[\s\pZ]*$)"
    suspect = pc.match_substring_regex(grid.cells[0], unusual).to_numpy()
    for extra in grid.cells.columns[len(names) :]:
        suspect |= pc.match_substring_regex(extra, r"\S").to_numpy()
    kept, totals = np.arange(len(suspect)) >= start, []
    with Problems() as problems:
        for row, cells in grid.rows(np.flatnonzero(suspect & kept)):
            if (
                _is_blank(cells)
                or (len(cells) < len(names) and _is_remark(cells))
                or list(map(cleaned, cells)) == header  # As in files that were joined by cat.
            ):
                kept[row] = False
            elif len(cells) > len(names):
                problems.add(
                    f"{grid.source}, line {grid.lines[row]} has {len(cells)} cells, but the table "
                    f"has {len(names)} columns. Name the extra column, remove the cells, or put "
                    "quotes around text that contains the separator."
                )
            elif re.fullmatch(_TOTALS, cleaned(cells[0]), re.IGNORECASE):
                totals.append(int(grid.lines[row]))
    body = grid.cells.slice(start) if kept[start:].all() else grid.cells.filter(kept)
    columns = body.columns[: len(names)]
    return TextTable(
        grid.source, names, bool(header), columns, grid.lines[kept], grid.separator, totals
    )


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
