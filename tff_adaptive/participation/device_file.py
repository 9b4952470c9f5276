"""Reads the user's file of devices: a text table, a workbook or JSON."""

import difflib
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems, warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import as_name, cleaned, listed, plain

_ID = "client_id"
_ID_NAMES = ("clientid", "clientids", "client", "id")
_PROBABILITY = (0.0, 1.0, "a number from 0 to 1, or a percentage such as 85%")
_RATE = (1e-6, 1e30, "a positive number, from 1e-6 to 1e30")
_COLUMNS = {
    "availability": _PROBABILITY,
    "daily_swing": _PROBABILITY,
    "peak_hour": (0.0, 24.0, "an hour from 0 to 24, or a time such as 22:30"),
    "examples_per_second": _RATE,
    "upload_mbps": _RATE,
    "download_mbps": _RATE,
    "failure_chance": _PROBABILITY,
}
_KNOWN = {plain(name): name for name in _COLUMNS}
# Each row's place in the file, and its cells.
_Rows = list[tuple[str, Sequence[str]]]


def read_device_file(path: Path, client_ids: Sequence[str]) -> dict[str, np.ndarray]:
    """Returns the file's columns in the order of `client_ids`, with NaN for blank cells."""
    try:
        header, rows, separator = _read(path.expanduser(), str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"--devices={path} cannot be read: {getattr(error, 'strerror', error)}. "
            "Give 'ideal', 'simulated' or the path of a CSV file."
        ) from None
    columns = _find_columns(path, header)
    id_column = columns.pop(_ID)
    totals = {"Total", "TOTAL", "total", "Totals", "Grand Total"}.difference(client_ids)
    rows = [(where, row) for where, row in rows if row[id_column] not in totals]
    cells = {row[i].removesuffix("%"): where for where, row in rows for i in columns.values()}
    advice = "Write it without a thousands separator, or with a fourth decimal."
    mark = numerals.decimal_mark(cells, separator, cells.__getitem__, advice)

    found: dict[str, tuple[str, list[float]]] = {}
    with Problems() as problems:
        for where, row in rows:
            client, values = as_name(row[id_column]), []
            if not client:
                problems.add(f"{where} has no {_ID}. Fill it in or remove the row.")
            elif client in found:
                first = found[client][0].rpartition(", ")[2]
                problems.add(f"{where} repeats client {client!r} of {first}. Keep one row.")
            for name, i in columns.items():
                with problems.collecting():
                    values.append(_value(where, name, row[i], mark))
            found[client] = where, values
        if missing := [client for client in client_ids if as_name(client) not in found]:
            example = f" The file's first is {next(iter(found))!r}." if found else ""
            problems.add(
                f"{path} has no row for {len(missing)} of the {len(client_ids)} clients, such as "
                f"{listed(missing[:3])}. Add a row for each {_ID}.{example}"
            )
    table = np.array([found[as_name(client)][1] for client in client_ids])
    if blank := np.count_nonzero(np.isnan(table)):
        warn(f"{path} lacks {blank:,} of its {table.size:,} values, so those are simulated.")
    return dict(zip(columns, table.reshape(-1, len(columns)).T, strict=True))


def _read(path: Path, source: str) -> tuple[list[str], _Rows, str | None]:
    """Returns the header, the rows and the separator, if the file has one."""
    from tff_adaptive.tables import delimited, grid, text, workbooks

    def is_key(cell: str) -> bool:
        return plain(cell) in _ID_NAMES or plain(cell) in _KNOWN

    with path.open("rb") as file:
        start = file.read(4)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        sheets = workbooks.read_grids(path, source, is_key)
        if len(sheets) > 1:
            raise UserError(f"{source} has the sheets {listed(list(sheets))}. Keep the devices'.")
        (cells,) = sheets.values()
    elif text.is_json(text.beginning(path)):
        return *_json_rows([value for _, value in text.json_values(path, source)], source), None
    else:
        cells = delimited.read_grid(path, source)
    table = grid.find_table(cells, is_key, is_key)
    rows = list(zip(*(map(cleaned, c.to_pylist()) for c in table.columns), strict=True))
    header = table.names if table.has_header else list(rows[0])
    return header, [(table.place(i), row) for i, row in enumerate(rows)], table.separator


def _json_rows(values: list, source: str) -> tuple[list[str], _Rows]:
    """Takes a list of objects, one object to a line, or an object with one for each client."""
    if len(values) == 1 and isinstance(values[0], dict):
        members = values[0]
        if lists := [item for item in members.values() if isinstance(item, list)]:
            values = lists[0] if len(lists) == 1 else []
        elif all(isinstance(item, dict) for item in members.values()):
            values = [{_ID: client, **item} for client, item in members.items()]
    elif len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not values or not all(isinstance(record, dict) for record in values):
        raise UserError(f'{source} must be a list such as [{{"{_ID}": "a", "availability": 1}}].')
    header = list(dict.fromkeys(itertools.chain.from_iterable(values)))
    return header, [
        (f"{source}, device {number}", [numerals.as_text(record.get(name)) for name in header])
        for number, record in enumerate(values, 1)
    ]


def _find_columns(path: Path, header: Sequence[str]) -> dict[str, int]:
    """Returns the position of each column that we know. Others are ignored, unless misspelt."""
    names = list(map(plain, header))
    known = _KNOWN | {next((name for name in _ID_NAMES if name in names), _ID): _ID}
    absent = [name for name in _KNOWN if name not in names]
    columns: dict[str, int] = {}
    with Problems() as problems:
        for i, name in enumerate(names):
            if known.get(name) in columns:
                problems.add(f"{path} has two columns named {known[name]}. Remove one.")
            elif name in known:
                columns[known[name]] = i
            elif close := difflib.get_close_matches(name, absent, n=1, cutoff=0.7):
                problems.add(
                    f"{path} has a column {header[i]!r}. Did you mean {known[close[0]]}? "
                    "Rename it, or remove it."
                )
        if _ID not in columns or len(columns) == 1:
            problems.add(
                f"The first row of {path} is {', '.join(header)[:200]!r}. It must name the column "
                f"{_ID} and at least one of {', '.join(_COLUMNS)}."
            )
    return columns


def _value(where: str, name: str, cell: str, mark: str) -> float:
    if numerals.is_missing(cell):
        return math.nan
    lowest, highest, wanted = _COLUMNS[name]
    value = numerals.parse(cell, mark)
    if cell.endswith("%") and _COLUMNS[name] is _PROBABILITY:
        value = numerals.parse(cell[:-1], mark)
        value = value and value / 100
    elif name == "peak_hour" and (time := re.fullmatch(r"(\d+):([0-5]\d)(:[0-5]\d)?", cell)):
        value = int(time[1]) + int(time[2]) / 60
    if value is None and numerals.is_number(cell):
        wanted = f"written with a decimal {mark}, as the file's other numbers are"
    if value is None or not lowest <= value <= highest:
        raise UserError(f"{where}: {name} is {cell!r}. It must be {wanted}.")
    return value
