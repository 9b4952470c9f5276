"""Rows from a workbook's one table, or from its sheets of training and test examples."""

from pathlib import Path

from tff_adaptive.data import naming
from tff_adaptive.data.readers import grids
from tff_adaptive.data.rows import TRAIN, Request, Rows, join
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed
from tff_adaptive.tables.workbooks import read_grids


def read(path: Path, source: str, request: Request) -> Rows:
    """Reads the workbook at `path`, which messages call `source`."""
    sheets = read_grids(path, source, lambda c: grids.is_key(c, request), request.settings.sheet)
    if len(sheets) == 1:
        return grids.read_grid(sheets.popitem()[1], request)
    if None in map(naming.split_named, sheets):
        raise UserError(
            f"{source} has the sheets {listed(list(sheets))}. Choose one with --sheet, or name "
            "them train, test and validation."
        )
    parts = [
        grids.read_grid(grid, request).in_split(naming.split_named(name) or TRAIN)
        for name, grid in sheets.items()
    ]
    return join(parts, source)
