"""Gives a text table's columns their types: numbers, or codes of distinct cells."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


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


def coded(column: pa.ChunkedArray) -> tuple[list[str], np.ndarray]:
    """Returns a column's distinct cells, and the position of each row's cell among them."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
