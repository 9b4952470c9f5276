"""CSV and TSV. CleverCSV finds the separator, and Arrow splits the text."""

import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.tables.grid import Grid
from tff_adaptive.tables.text import read_text

_SAMPLE_CHARACTERS, _SAMPLE_LINES = 1 << 13, 100
# Arrow reads a block once for each column, which is three times as fast if it fits in the cache.
_BLOCK_BYTES = 1 << 21


def read_grid(path: Path, source: str) -> Grid:
    """Reads the file at `path`, which messages call `source`."""
    text = read_text(path, source)
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise UserError(f"{source}, line {line} has a zero byte, so it is not a text file.")
    head = list(filter(str.strip, text[: 1 << 20].split("\n")))[:_SAMPLE_LINES]
    if not head:
        raise UserError(f"{source} is empty. Copy or save it again.")
    separator = _separator("\n".join(head)[:_SAMPLE_CHARACTERS])
    if separator == " ":  # Columns may be aligned with any number of spaces.
        text = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", text))
    elif '"' in text:  # Arrow takes a quotation mark after a space for part of the text.
        text = re.sub(rf'([{separator}\n]) +"(?!"[^{separator}\n])', r'\1"', text)
    data = text.encode()
    del text
    width = statistics.mode(line.count(separator) + 1 for line in head)
    try:
        cells = _split(data, separator, width, source)
    except pa.ArrowInvalid:
        raise UserError(
            f"{source} has a row of over {limits.LINE_BYTES:,} bytes. Check that it is a table, "
            "and that its quotation marks are closed."
        ) from None
    return Grid(source, cells, _lines(cells, data, source), separator)


def _separator(sample: str) -> str:
    if set(sample).isdisjoint("\t;| "):
        return ","
    import clevercsv  # Its import takes as long as splitting a million rows.

    dialect = clevercsv.Detector().detect(sample, list("\t;|, "), method="consistency")
    return (dialect and dialect.delimiter) or ","


def _rows_of_width(data: bytes, separator: str, width: int) -> tuple[pa.Table, list[Any]]:
    """Returns the rows that have `width` cells, and Arrow's descriptions of the others."""
    names, others = list(map(str, range(width))), []

    def set_aside(row: Any) -> str:
        others.append(row)
        return "skip"

    starts = range(0, len(data) - _BLOCK_BYTES // 2, _BLOCK_BYTES // 2)
    short_rows = all(data.find(b"\n", at, at + _BLOCK_BYTES // 2) >= 0 for at in starts)
    block = _BLOCK_BYTES if short_rows and b'"' not in data else limits.LINE_BYTES
    cells = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
        csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    return cells, others


def _split(data: bytes, separator: str, width: int, source: str) -> pa.Table:
    """Returns every row, as wide as the widest. Most are expected to have `width` cells."""
    limits.check(source, "columns", width, limits.COLUMNS)
    cells, others = _rows_of_width(data, separator, width)
    if not others:
        return cells
    # Arrow wants rows of one width, so titles and short rows are filled up and put back.
    widest, count = max(width, *(row.actual_columns for row in others)), len(cells) + len(others)
    limits.check(source, "columns", widest, limits.COLUMNS)
    limits.check_memory(source, 4 * widest * count)
    text = "".join(row.text + separator * (widest - row.actual_columns) + "\n" for row in others)
    filled, unclosed = _rows_of_width(text.encode(), separator, widest)
    if unclosed:
        raise _unclosed(source, data.count(b"\n", 0, data.rfind(others[-1].text.encode())) + 1)
    for column in range(width, widest):
        cells = cells.append_column(str(column), pa.repeat("", len(cells)))
    moved = np.zeros(count, bool)
    moved[[row.number - 1 for row in others]] = True
    order = np.where(moved, len(cells) + np.cumsum(moved), np.cumsum(~moved)) - 1
    return pa.concat_tables([cells, filled]).take(order)


def _lines(cells: pa.Table, data: bytes, source: str) -> np.ndarray:
    """Returns each row's first line. Refuses a stray quotation mark, which swallows rows."""
    heights = np.ones(len(cells), np.int64)
    for column in cells.columns if b'"' in data else ():
        breaks, position = pc.count_substring(column, "\n").to_numpy(), 0
        heights += breaks
        for row in np.flatnonzero(breaks):
            # Only a cell that was closed where it ends stands in the file in this form.
            quoted = '"' + column[row].as_py().replace('"', '""') + '"'
            if (position := data.find(quoted.encode(), position)) < 0:
                raise _unclosed(source, heights[:row].sum() + 1)
    return np.cumsum(heights) - heights + 1


def _unclosed(source: str, line: int) -> UserError:
    return UserError(
        f"{source}, line {line}: a quotation mark is never closed. Close or remove it."
    )
