"""Excel and OpenDocument workbooks, which Calamine reads. No formula or macro is run."""

import contextlib
import posixpath
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile, warn
from tff_adaptive.tables.grid import Grid
from tff_adaptive.tables.names import cleaned, listed, plain
from tff_adaptive.tables.numerals import as_text

_HEAD_ROWS = 30
_ERROR = re.compile(rb'<(?:\w+:)?c [^>]*\bt="e"')
_FORMULA = re.compile(
    rb"<(?:\w+:)?c( [^>]*|)>\s*<(?:\w+:)?f\b(?:[^>]*/>|[^<]*<[^>]*>)\s*(?:<(?:\w+:)?v>([^<]*))?"
)


def read_grids(
    path: Path, source: str, is_key: Callable[[str], bool], wanted: str | None = None
) -> dict[str, Grid]:
    """Returns the sheet called `wanted`, or else those with a cell near the top that `is_key`."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
            limits.check_expansion(source, path.stat().st_size, size)
            limits.check_memory(source, 2 * size)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = [s for s in book.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            names = [s.name for s in sheets if s.visible == SheetVisibleEnum.Visible]
            if wanted:
                names = [s.name for s in sheets if plain(s.name) == plain(wanted)]
                if not names:
                    raise UserError(
                        f"{source} has no sheet {wanted!r}: {listed(book.sheet_names)}."
                    )
            grids = {name: _grid(book.get_sheet_by_name(name), source, is_key) for name in names}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise DamagedFile(source, error) from None
    filled = {name: grid for name, grid in grids.items() if len(grid.lines)}
    if not filled:
        raise UserError(f"{source} is empty. Copy or save it again.")

    def has_key(grid: Grid) -> bool:
        rows = grid.rows(range(min(len(grid.lines), _HEAD_ROWS)))
        return any(cells[1:] and any(map(is_key, map(cleaned, cells))) for _, cells in rows)

    chosen = {name: grid for name, grid in filled.items() if has_key(grid)} or filled
    if not wanted and (others := [s.name for s in sheets if s.name not in chosen]):
        warn(f"{source}: {len(others)} of {len(sheets)} sheets were left out: {listed(others)}.")
    # Calamine gives such cells as empty ones. Only an .xlsx file shows what they were.
    with contextlib.suppress(zipfile.BadZipFile, KeyError, ElementTree.ParseError):
        _count_lost_values(path, chosen)
    return chosen


def _grid(sheet: Any, source: str, is_key: Callable[[str], bool]) -> Grid:
    rows = [list(map(as_text, row)) for row in sheet.to_python()]
    corner = sheet.start or (0, 0)
    _fill_merged(rows, np.reshape(sheet.merged_cell_ranges or [], (-1, 2, 2)) - corner, is_key)
    columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
    cells = pa.table(columns, list(map(str, range(len(columns)))))
    widths = np.array([len(row) * any(row) for row in rows], np.int32)
    lines = corner[0] + 1 + np.arange(len(rows))
    return Grid(f"{source}, sheet {sheet.name!r}", cells, lines, widths)


def _fill_merged(rows: list[list[str]], ranges: np.ndarray, is_key: Callable[[str], bool]) -> None:
    """Copies each merged cell's value over its range, and makes a header of several rows one."""
    keyed = (i for i, row in enumerate(rows[:_HEAD_ROWS]) if any(map(is_key, map(cleaned, row))))
    first = last = next(keyed, -1)
    for (top, left), (bottom, right) in ranges.astype(int).tolist():
        if not (0 <= top < len(rows) and 0 <= left < len(rows[top])):
            continue
        value = rows[top][left]
        if right > left and sum(map(bool, rows[top])) == 1:  # A title.
            continue
        if top == first:
            last = max(last, min(bottom, len(rows) - 1))
        for row in rows[top : bottom + 1]:
            row[left : right + 1] = [value] * len(row[left : right + 1])
    if last > first:
        columns = zip(*rows[first : last + 1], strict=True)
        names = [" ".join(dict.fromkeys(filter(None, column))) for column in columns]
        rows[first : last + 1] = [*[[""] * len(names)] * (last - first), names]


def _count_lost_values(path: Path, grids: dict[str, Grid]) -> None:
    with zipfile.ZipFile(path) as archive:
        book = archive.read("xl/workbook.xml")
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        # Some libraries save 0 for every formula, and leave it to Excel to work them out.
        unsaved = (b"", b"0") if b'fullCalcOnLoad="1"' in book else (b"",)
        for sheet in ElementTree.fromstring(book).iterfind("{*}sheets/{*}sheet"):
            if grid := grids.get(sheet.get("name", "")):
                target = next(targets[v] for k, v in sheet.items() if k.endswith("}id"))
                xml = archive.read(posixpath.join("/xl", target)[1:])
                if errors := len(_ERROR.findall(xml)):
                    warn(f"{grid.source}: {errors:,} cells with errors such as #N/A are gaps.")
                formulas = _FORMULA.findall(xml)
                if count := sum(v in unsaved and b't="str"' not in of for of, v in formulas):
                    warn(
                        f"{grid.source}: {count:,} formulas have no saved value, and are gaps or "
                        "0. Open the file in a spreadsheet program and save it again."
                    )
