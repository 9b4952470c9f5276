"""Examples from a workbook's one table, or from its sheets of training and test examples."""

import dataclasses
from pathlib import Path

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.examples import Examples, join
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import grids
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed
from tff_adaptive.tables.workbooks import read_grids


def read(path: Path, source: str, inputs: Inputs) -> Examples:
    """Reads the workbook at `path`, which messages call `source`."""
    settings = inputs.settings
    inputs.consulted.add("sheet")
    sheets = read_grids(path, source, lambda c: naming.names_label(c, settings), settings.sheet)
    if len(sheets) == 1:
        return grids.read_grid(sheets.popitem()[1], inputs)
    if None in map(naming.split_named, sheets):
        raise UserError(
            f"{source} has the sheets {listed(list(sheets))}. Choose one with --sheet, or name "
            "them train, test and validation."
        )
    parts = []
    for name, grid in sheets.items():
        part = grids.read_grid(grid, inputs)
        split = np.full(len(part), naming.split_named(name), np.int8)
        parts.append((grid.source, dataclasses.replace(part, split=split)))
    return join(parts)
