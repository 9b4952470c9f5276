"""Rows from a table of text cells: a CSV or TSV file, or a worksheet."""

import dataclasses
import math
from pathlib import Path

from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells
from tff_adaptive.data.readers.table import rows_of
from tff_adaptive.data.rows import Request, Rows
from tff_adaptive.data.schema import positions
from tff_adaptive.errors import UserError
from tff_adaptive.tables import delimited
from tff_adaptive.tables.grid import Grid, TextTable, find_table
from tff_adaptive.tables.names import cleaned, plain

_KAGGLE_WIDTH = 1 + 28 * 28


def read(path: Path, source: str, request: Request) -> Rows:
    """Reads the text file at `path`, which messages call `source`."""
    return read_grid(delimited.read_grid(path, source), request)


def is_key(cell: str, request: Request) -> bool:
    """Whether a cell names a column that the header must have."""
    settings, schema = request.settings, request.schema if request.trusts_schema else None
    known = (*schema.feature_names, *schema.label_columns, schema.text_column) if schema else ()
    if plain(cell) in {plain(name) for name in known if name and not name.isdecimal()}:
        return True
    if request.wants_text and naming.names_text(cell, settings) and not cell.isdecimal():
        return True
    return naming.names_label(cell, settings)


def _table(grid: Grid, request: Request) -> TextTable:
    settings, every_row = request.settings, not request.labelled
    text = find_table(grid, lambda cell: is_key(cell, request), naming.names_role, every_row)
    if not any(is_key(name, request) for name in text.names):
        text = find_table(
            grid,
            lambda cell: naming.names_text(cell, settings) or naming.names_role(cell),
            naming.names_role,
            every_row,
        )
    # Columns that go by their numbers have no header, even if every cell is a word.
    named = [settings.label_column, settings.text_column]
    if (schema := request.schema) and request.trusts_schema:
        named += [*schema.label_columns, schema.text_column, *schema.feature_names]
    numbers = [name for name in named if name and name.isdecimal()]
    is_usual = any(naming.names_role(n) or is_key(n, request) for n in text.names)
    if text.has_header and numbers and not is_usual:
        return find_table(grid, bool, bool, every_row, has_header=False)
    return text


def read_grid(grid: Grid, request: Request) -> Rows:
    """Finds the table among the cells, and gives its columns their roles."""
    text, schema = _table(grid, request), request.schema
    source, names = text.source, text.names
    if not len(text.lines):
        raise UserError(f"{source} has a header but no examples.")
    size = math.prod(request.image_shape or (schema.shape if schema else ()))
    is_bare = not text.has_header and not request.labelled and len(names) == size
    has_labels = schema and schema.label_columns and set(schema.label_columns) <= set(names)
    if is_bare and schema:
        names = [c.name for c in schema.columns] or [f"pixel{i}" for i in range(size)]
    elif not (text.has_header or request.settings.label_column or request.wants_text or has_labels):
        _check_label_is_first(text, request)
        names = ["label", *names[1:]]
    # The place outlives this call, so it must not keep the cells in memory.
    place = dataclasses.replace(text, columns=[]).place
    rows = rows_of(names, [Cells((column,)) for column in text.columns], source, place, request)
    if text.totals and names[0] not in rows.labels and request.labelled and not request.wants_text:
        # They would pass for examples of a client called Total.
        lines = " and ".join(map(str, text.totals[:10]))
        raise UserError(f"{source}, line {lines} is a row of totals. Remove it.")
    name, why = Path(source).name.lower(), None
    is_kaggle = names == ["label", *positions(_KAGGLE_WIDTH)[1:]] or "1" in rows.labels
    is_kaggle &= rows.is_packed and not text.has_header and len(names) == _KAGGLE_WIDTH
    if is_kaggle and ("emnist" in name or "mnist" not in name):
        why = "a label and 784 pixels with no header is the layout of Kaggle's EMNIST"
    return dataclasses.replace(
        rows, has_header=text.has_header, transposed=why, format=text.separator or "workbook"
    )


def _check_label_is_first(text: TextTable, request: Request) -> None:
    """Only a file of images may leave out both its header and `--label_column`."""
    width = len(text.names)
    if not request.labelled and not request.image_shape:
        raise UserError(
            f"{text.source} has no header, and {width:,} columns where the model takes "
            f"{len(request.schema.columns if request.schema else ()):,}. Add a header."
        )
    if width != _KAGGLE_WIDTH and not request.image_shape:
        raise UserError(
            f"{text.source} has no header. Add one, or give the columns by number, as in "
            f"--label_column={width} --client_column=1."
        )
    # A corner pixel is always background. A file that starts with one has its labels last.
    first, last = (set(map(cleaned, text.columns[end].unique().to_pylist())) for end in (0, -1))
    if any(first <= same and not last <= same for same in ({"0", "0.0"}, {"255", "255.0"})):
        raise UserError(
            f"{text.source} has no header, and its labels seem not to come first. Give "
            f"--label_column=1 or --label_column={width}."
        )
