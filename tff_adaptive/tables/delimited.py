"""CSV and TSV. Arrow splits the text, once its separator and its quotation marks are settled."""

import functools
import itertools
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
from tff_adaptive.problems import warn
from tff_adaptive.tables.grid import Grid
from tff_adaptive.tables.text import read_text

_SAMPLE_CHARACTERS, _SAMPLE_LINES = 1 << 20, 1000
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
# Arrow reads a block once for each column, which is three times as fast if it fits in the cache.
_BLOCK_BYTES = 1 << 21


def read_grid(path: Path, source: str, separator: str | None = None) -> Grid:
    """Reads the file at `path`, which messages call `source`, finding its separator if need be."""
    text = read_text(path, source)
    if (zero := text.find("\0")) >= 0:
        raise UserError(
            f"{source}, line {_line(text, zero)} has a zero byte, so it is not a text file."
        )
    sample = re.sub(rf"(?<![^\n\t;|, ]){_QUOTED}(?![^\n\t;|, ])", "_", text[:_SAMPLE_CHARACTERS])
    head = list(filter(str.strip, sample.split("\n")))[:_SAMPLE_LINES]
    if not head:
        raise UserError(f"{source} is empty. Copy or save it again.")
    separator = separator or _separator([line for line in head if line[0] != "#"] or head)
    if separator == " ":  # Columns may be aligned with any number of spaces.
        text = re.sub(r"(?m)^ | $", "", re.sub(r"[ \t]+", " ", text))
    width = statistics.mode(_count(line, separator) + 1 for line in head)
    data = (_well_quoted(text, separator, width, source) if '"' in text else text).encode()
    del text
    try:
        cells, widths = _split(data, separator, width, source)
    except pa.ArrowInvalid:
        raise UserError(
            f"{source} has a row of over {limits.LINE_BYTES:,} bytes. Check that it is a table, "
            "and that its quotation marks are closed."
        ) from None
    heights = np.ones(len(cells), np.int64)
    for column in cells.columns if b'"' in data else ():
        heights += pc.count_substring(column, "\n").to_numpy()
    lines = np.cumsum(heights) - heights + 1
    widths[np.isin(lines, _empty_lines(data))] = 0
    unsplit = functools.partial(read_grid, path, source, "\x1f")
    return Grid(source, cells, lines, widths, separator, unsplit)


def _separator(lines: list[str]) -> str:
    """Returns the character that the longest run of lines holds.

    The true separator is in the header and in every row. Whatever the cells hold, a character
    that the header lacks has a shorter run.
    """

    def fit(separator: str) -> tuple[int, int]:
        counts = [_count(line, separator) for line in lines]
        usual = statistics.mode(list(filter(None, counts)) or [1])
        # Most text has spaces, so they separate only where their number is steady.
        holds = [count == usual if separator == " " else count > 0 for count in counts]
        runs = [len(list(run)) for held, run in itertools.groupby(holds) if held]
        return max(runs, default=0), counts.count(usual) * (separator != " ")

    best = max("\t;|, ", key=fit)
    return best if any(fit(best)) else ","


def _count(line: str, separator: str) -> int:
    return len(line.split()) - 1 if separator == " " else line.count(separator)


def _well_quoted(text: str, separator: str, width: int, source: str) -> str:
    """Returns `text` with quotes around each cell whose first quotation mark is part of its text.

    Arrow would drop such a mark, or take the rows up to the next one for a part of the cell.
    """
    doubtful = "\t\n" if separator == "\t" else "\n"
    cell = rf'(?:"(?:[^"{doubtful}]|"")*"| *(?:[^ "{separator}\n][^{separator}\n]*)?)'
    tidy = rf"^(?:{cell}[{separator}\n])*{cell}$"
    if pc.match_substring_regex(pa.scalar(text, pa.large_string()), tidy).as_py():
        return text
    pad, ends = " *" * (separator != " "), separator + r"\n"
    opening = re.compile(rf'(?<![^{ends}]){pad}(?:({_QUOTED}){pad}(?![^{ends}])|")')
    rest, at, merged = re.compile(f"[^{ends}]*"), 0, []
    pieces: list[str] = []
    while match := opening.search(text, at):
        start, end, quoted = *match.span(), match[1]
        if quoted and separator in quoted and ("\n" in quoted or separator == "\t"):
            first, last = text.rfind("\n", 0, start) + 1, text.find("\n", end) % (len(text) + 1)
            spanned = text[first:last].split("\n")
            if spanned[0].count(separator) == spanned[-1].count(separator) == width - 1:
                # Most programs write tabs without quoting, and few cells hold a tab.
                if separator == "\t":
                    quoted = None
                else:
                    merged.append(start)
        if not quoted:
            written = rest.match(text, start)[0]  # type: ignore[index]
            if written.count('"') == 1 and separator in ",;|":
                raise UserError(
                    f"{source}, line {_line(text, start)}: a quotation mark is never closed. "
                    "Close or remove it."
                )
            quoted, end = '"' + written.replace('"', '""') + '"', start + len(written)
        pieces += text[at:start], quoted
        at = end
    if merged:
        warn(
            f"{source} has {len(merged):,} quoted cells whose lines look like rows, the first on "
            f"line {_line(text, merged[0])}. If they are rows, remove the quotation marks."
        )
    return "".join([*pieces, text[at:]])


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _empty_lines(data: bytes) -> np.ndarray:
    starts = [match.start() for match in re.finditer(rb"\n[ \x1a]*(?![^\n])", b"\n" + data)]
    between = [data.count(b"\n", *span) for span in itertools.pairwise([0, *starts])]
    return np.cumsum(between) + 1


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


def _split(data: bytes, separator: str, width: int, source: str) -> tuple[pa.Table, np.ndarray]:
    """Returns every row, as wide as the widest, and each one's own width, mostly `width`."""
    limits.check(source, "columns", width, limits.COLUMNS)
    cells, others = _rows_of_width(data, separator, width)
    widths = np.full(len(cells) + len(others), width, np.int32)
    if not others:
        return cells, widths
    # Arrow wants rows of one width, so titles and short rows are filled up and put back.
    widths[[row.number - 1 for row in others]] = [row.actual_columns for row in others]
    widest, moved = max(width, int(widths.max())), widths != width
    limits.check(source, "columns", widest, limits.COLUMNS)
    limits.check_memory(source, 4 * widest * len(widths))
    text = "".join(row.text + separator * (widest - row.actual_columns) + "\n" for row in others)
    filled, _ = _rows_of_width(text.encode(), separator, widest)
    for column in range(width, widest):
        cells = cells.append_column(str(column), pa.repeat("", len(cells)))
    order = np.where(moved, len(cells) + np.cumsum(moved), np.cumsum(~moved)) - 1
    return pa.concat_tables([cells, filled]).take(order), widths
