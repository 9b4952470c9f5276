"""Gives a text table's columns their types: numbers, or codes of distinct cells."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_adaptive.tables import numerals
from tff_adaptive.tables.grid import TextTable

_BLOCK_ROWS = 1 << 12


def decimal_mark(table: TextTable, columns: Sequence[int], advice: str) -> str:
    """Returns the style in which these columns write numbers: point or comma."""

    def having(mark: bytes) -> Iterator[int]:
        """Searches the raw text, which is far quicker than searching each cell."""
        for i in columns:
            if any(mark in bytes(chunk.buffers()[2] or b"") for chunk in table.columns[i].chunks):
                yield i

    def marked_cells() -> Iterator[str]:
        for i in sorted({*having(b"."), *having(b",")}):
            for start in range(0, len(table.lines), _BLOCK_ROWS):
                yield from table.columns[i].slice(start, _BLOCK_ROWS).unique().to_pylist()

    def place(cell: str) -> str:
        row, i = next((r, i) for i in columns if (r := table.columns[i].index(cell).as_py()) >= 0)
        return f"{table.place(row)}, column {table.names[i]!r}"

    if table.separator != ";" and not list(having(b",")):
        return "point"
    return numerals.decimal_mark(marked_cells(), table.separator, place, advice)


def plain_numbers(column: pa.ChunkedArray, mark: str) -> np.ndarray | None:
    """Returns a column as float64 if each cell is a plain number or empty, which becomes NaN."""
    if mark == "comma":
        if pc.any(pc.match_substring(column, ".")).as_py():
            return None
        column = pc.replace_substring(column, ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):
        return pc.cast(column, pa.float64()).to_numpy()
    with contextlib.suppress(pa.ArrowInvalid):
        return pc.cast(pc.if_else(pc.equal(column, ""), "nan", column), pa.float64()).to_numpy()
    return None


def numbers(column: pa.ChunkedArray, mark: str) -> np.ndarray:
    """Returns a column as float64, with NaN for each cell that is not a number."""
    if (plain := plain_numbers(column, mark)) is not None:
        return plain
    cells, codes = coded(column)
    return np.array([numerals.parse(cell, mark) for cell in cells], float)[codes]


def coded(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Returns a column's distinct cells, and the position of each row's cell among them."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
