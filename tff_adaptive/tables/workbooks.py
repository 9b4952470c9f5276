"""Excel and OpenDocument workbooks, which Calamine reads. No formula or macro is run."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
            grids = {name: _grid(book.get_sheet_by_name(name), source) for name in names}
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
    return chosen


def _grid(sheet: Any, source: str) -> Grid:
    rows = sheet.to_python()
    columns = [pa.array(map(as_text, column), pa.string()) for column in zip(*rows, strict=True)]
    cells = pa.table(columns, list(map(str, range(len(columns)))))
    first = (sheet.start or (0, 0))[0] + 1
    widths = np.array([len(row) * any(cell != "" for cell in row) for row in rows], np.int32)
    return Grid(f"{source}, sheet {sheet.name!r}", cells, first + np.arange(len(rows)), widths)
