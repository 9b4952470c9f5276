"""JSON: LEAF's layout, a list of examples, one example to a line, or named arrays."""

import itertools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.readers.table import Batches
from tff_adaptive.data.rows import (
    Place,
    Request,
    Rows,
    numbered,
)
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import as_name, listed, plain
from tff_adaptive.tables.text import json_values
from tff_adaptive.targets import Target

_BATCH_ROWS = 2048
_WRAPPERS = re.compile("data|dataset|examples|records|rows|items|samples|results|clients")
_SHAPES = (
    'Give LEAF\'s {"users": [...], "user_data": {ID: {"x": [...], "y": [...]}}}, or a list of '
    'examples such as {"client": ..., "label": ..., "x": [...]}.'
)


def read(path: Path, source: str, request: Request) -> Rows:
    """Reads the JSON or JSON Lines file at `path`, which messages call `source`."""
    batches = Batches(source, request, is_open=True)
    values = json_values(path, source)
    first = next(values)
    second = next(values, None)
    if second is None and not request.labelled and _is_one_record(first[1], source):
        _add_records(batches, [(f"{source}, example 1", first[1])], None)
    elif second is None:
        _add_document(batches, first[1], source, None)
    else:
        _add_records(batches, itertools.chain([first, second], values), None)
    return batches.finish()


def _is_one_record(value: Any, source: str) -> bool:
    if not isinstance(value, dict):
        return False
    is_lines = {".jsonl", ".ndjson"} & {*Path(source.lower()).suffixes}
    return bool(is_lines) or not any(isinstance(item, list | dict) for item in value.values())


def _add_document(batches: Batches, value: Any, where: str, split: int | None) -> None:
    if isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], dict) and "userdata" in _by_name(value[0]):
            return _add_document(batches, value[0], where, split)
        rows = ((f"{where}, example {i + 1}", record) for i, record in enumerate(value))
        return _add_records(batches, rows, split)
    if not isinstance(value, dict):
        raise UserError(f"{where} holds no examples. {_SHAPES}")
    named = _by_name(value)
    nested = {key: item for key, item in value.items() if item and isinstance(item, list | dict)}
    tables = [key for key, item in nested.items() if _holds_objects(item)]
    if "userdata" in named:
        _check_leaf(named, where)
        _add_clients(batches, named["userdata"], where, split)
    elif _are_splits(nested):
        for key, item in nested.items():
            if naming.split_named(key) is not None:
                _add_document(batches, item, f"{where}, {key!r}", naming.split_named(key))
    elif isinstance(named.get("columns"), list) and isinstance(named.get("data"), list):
        batches.is_open = False
        _add_rows(batches, named["columns"], named["data"], where, split)
    elif len(tables) == 1 and _WRAPPERS.fullmatch(plain(tables[0])):
        _add_document(batches, value[tables[0]], where, split)
    elif nested and (len(tables) == len(nested) or all(map(_holds_arrays, nested.values()))):
        _add_clients(batches, value, where, split)
    elif len(nested) > batches.request.labelled:
        batches.is_open = False
        _add_columns(batches, nested, where, split)
    else:
        raise UserError(f"{where} has the keys {listed(list(value))}. {_SHAPES}")


def _by_name(value: dict[str, Any]) -> dict[str, Any]:
    return {plain(key): item for key, item in value.items()}


def _are_splits(nested: dict[str, Any]) -> bool:
    """Whether the keys name splits. One of many clients may be called Val."""
    told = [naming.split_named(key) is not None for key in nested]
    others = [item for item, is_split in zip(nested.values(), told, strict=True) if not is_split]
    return any(told) and sum(told) >= sum(_holds_objects(o) or _holds_arrays(o) for o in others)


def _holds_objects(value: list | dict) -> bool:
    items = value.values() if isinstance(value, dict) else value
    return any(isinstance(item, dict) for item in items)


def _holds_arrays(value: list | dict) -> bool:
    """Whether this is one client's `{"x": [...], "y": [...]}`, and not a column of pandas's."""
    return isinstance(value, dict) and any(
        isinstance(item, list) and not key.isdecimal() for key, item in value.items()
    )


def _check_leaf(named: dict[str, Any], where: str) -> None:
    data, users = named["userdata"], named.get("users") or []
    if not isinstance(data, dict) or not isinstance(users, list):
        raise UserError(f"{where}: users must be a list and user_data an object. {_SHAPES}")
    counts = named.get("numsamples")
    counts = counts if isinstance(counts, list) and len(counts) == len(users) else []
    clients = {as_name(key): item for key, item in data.items()}
    for user, count in itertools.zip_longest(users, counts):
        own = clients.get(as_name(user))
        if own is None:
            raise UserError(f"{where} lists the user {user!r}, who is not in user_data. Add them.")
        labels = _by_name(own).get("y") if isinstance(own, dict) else None
        if isinstance(labels, list) and isinstance(count, int) and count != len(labels):
            raise UserError(
                f"{where}: num_samples says {count} for the user {user!r}, who has "
                f"{len(labels)} labels. Correct it, or make the file again."
            )


def _add_clients(batches: Batches, clients: dict[str, Any], where: str, split: int | None) -> None:
    for client, own in clients.items():
        here = f"{where}, client {client!r}"
        batches.listed_clients.append(client)
        if isinstance(own, list):
            rows = ((f"{here}, example {i + 1}", record) for i, record in enumerate(own))
            _add_records(batches, rows, split, client)
        elif isinstance(own, dict) and (not own or _holds_arrays(own)):
            columns = {key: item for key, item in own.items() if isinstance(item, list)}
            _add_columns(batches, columns, here, split, client)
        else:
            raise UserError(f"{here} has no lists of inputs and labels. {_SHAPES}")


def _add_columns(
    batches: Batches, given: dict[str, Any], where: str, split: int | None, client: Any = None
) -> None:
    # pandas writes a column as an object from row names to values.
    index = next((list(column) for column in given.values() if isinstance(column, dict)), [])
    columns = {
        name: [column.get(row) for row in index] if isinstance(column, dict) else column
        for name, column in given.items()
    }
    if any(isinstance(column, dict) and len(column) > len(index) for column in given.values()):
        raise UserError(f"{where} has columns of different lengths. {_SHAPES}")
    if client is not None:
        columns = _without_windows(columns, where, batches.request)
    batches.add(columns, numbered(f"{where}, example "), clients=client, split=split)


def _without_windows(columns: dict[str, Any], where: str, request: Request) -> dict[str, Any]:
    """Joins LEAF's sliding windows of text, each with the character that follows, into texts."""
    windows, following, settings = columns.get("x", ()), columns.get("y", ()), request.settings
    pairs = list(zip(windows, following, strict=False))
    if not pairs or not all(type(x) is type(y) is str and len(y) == 1 for x, y in pairs):
        return columns
    if settings.predicts is not Target.NEXT_TOKEN:
        if not settings.label_column and all(len(x) == 80 and not y.isdigit() for x, y in pairs):
            raise UserError(
                f"{where} has windows of text, each with the character that follows. Add "
                "--task=next_token, or --label_column=y if those characters are classes."
            )
        return columns
    texts: list[list[str]] = []
    expected = None
    for window, character in pairs:
        texts += [[window]] * (window != expected)
        texts[-1].append(character)
        expected = window[1:] + character
    return {"x": list(map("".join, texts))}


def _add_rows(batches: Batches, names: list, rows: list, where: str, split: int | None) -> None:
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise UserError(f"{where}, example {number} must be a list of {len(names)} values.")
    _add_columns(batches, {str(n): [r[i] for r in rows] for i, n in enumerate(names)}, where, split)


def _add_records(
    batches: Batches, records: Iterable[tuple[str, Any]], split: int | None, client: Any = None
) -> None:
    records = iter(records)
    while batch := list(itertools.islice(records, _BATCH_ROWS)):
        for where, record in batch:
            if not isinstance(record, dict):
                raise UserError(f"{where} is not an object with named values. {_SHAPES}")
        rows = [_flat(record) for _, record in batch]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        batches.add(columns, _places([where for where, _ in batch]), clients=client, split=split)


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """Spreads `{"features": {"age": 3}}` into columns of their own."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat.update({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[key] = value
    return flat


def _places(places: list[str]) -> Place:
    """Keeps a batch's places as numbers, since a string for every row would outweigh the rows."""
    prefix = places[0].rpartition(" ")[0]
    numbers = np.array([place.rpartition(" ")[2] for place in places], np.int64)
    return numbered(f"{prefix} ", numbers)
