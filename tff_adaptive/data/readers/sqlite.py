"""TFF's SQLite databases of `tf.train.Example`s, read without TensorFlow."""

import collections
import contextlib
import functools
import sqlite3
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

from tff_adaptive.data import naming
from tff_adaptive.data.readers.table import Batches
from tff_adaptive.data.rows import (
    Request,
    Rows,
    numbered,
)
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile
from tff_adaptive.tables.names import listed

_BATCH_ROWS = 1024
# The wire format of tf.train.Example. Packed floats are declared as bytes, which NumPy takes whole.
_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "Ints" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature"
  field { name: "strings" number: 1 type_name: ".Bytes" }
  field { name: "floats" number: 2 type_name: ".Bytes" }
  field { name: "ints" number: 3 type_name: ".Ints" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: ".Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 label: 3 type_name: ".Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: ".Features" } }
"""


def read(path: Path, source: str, request: Request) -> Rows:
    """Reads the database at `path`, which messages call `source`."""
    _check_length(path, source)
    try:
        address = f"{path.resolve().as_uri()}?mode=ro"
        with contextlib.closing(sqlite3.connect(address, uri=True)) as database:
            return _read(database, source, request)
    except (sqlite3.DatabaseError, message.DecodeError) as error:
        raise DamagedFile(source, error) from None


def _check_length(path: Path, source: str) -> None:
    with path.open("rb") as file:
        header = file.read(100)
    if len(header) < 100 or not header.startswith(b"SQLite format 3\0"):
        raise DamagedFile(source, "it has no SQLite header")
    page = int.from_bytes(header[16:18], "big")
    expected = (65536 if page == 1 else page) * int.from_bytes(header[28:32], "big")
    if header[24:28] == header[92:96] and path.stat().st_size < expected:
        raise DamagedFile(source, f"it has {path.stat().st_size:,} of {expected:,} bytes")


def _read(database: sqlite3.Connection, source: str, request: Request) -> Rows:
    tables = [r[0] for r in database.execute("SELECT name FROM sqlite_master WHERE type='table'")]
    columns = {row[1] for row in database.execute("PRAGMA table_info(examples)")}
    if (
        "examples" not in tables
        or {"split_name", "client_id", "serialized_example_proto"} - columns
    ):
        raise UserError(
            f"{source} is SQLite, but lacks TFF's table examples(split_name, client_id, "
            f"serialized_example_proto). It has {listed(tables)}: export one as CSV."
        )
    names = [row[0] for row in database.execute("SELECT DISTINCT split_name FROM examples")]
    splits = _choose_splits(names, source, request.settings.classes)
    # One pass in the order of storage is much faster than following an index.
    wanted = " OR ".join(["split_name IS ?"] * len(splits)) or "0"
    cursor = database.execute(
        "SELECT rowid, split_name, client_id, CAST(serialized_example_proto AS BLOB) "
        f"FROM examples NOT INDEXED WHERE {wanted}",
        list(splits),
    )
    batches = Batches(source, request, is_open=True)
    counts: collections.Counter = collections.Counter()
    while rows := cursor.fetchmany(_BATCH_ROWS):
        numbers, split_names, clients, protos = zip(*rows, strict=True)
        counts.update(zip(split_names, map(str, clients), strict=True))
        parsed = [_features(proto or b"") for proto in protos]
        keys = sorted({key for features in parsed for key in features})
        if not keys:
            raise DamagedFile(source, f"row {numbers[0]} has no features")
        batches.add(
            {key: [features.get(key) for features in parsed] for key in keys},
            numbered(f"{source}, row ", np.array(numbers)),
            clients=list(clients),
            split=np.array([splits[name] for name in split_names]),
        )
    columns = {row[1] for row in database.execute("PRAGMA table_info(client_metadata)")}
    if columns >= {"split_name", "client_id", "num_examples"}:
        query = "SELECT split_name, client_id, num_examples FROM client_metadata"
        for name, client, count in database.execute(query):
            if name in splits and count not in (None, found := counts[name, str(client)]):
                raise DamagedFile(source, f"{client!r} has {found} of {count} examples in {name}")
    return batches.finish()


def _choose_splits(names: list[Any], source: str, classes: str) -> dict[Any, int]:
    """Picks one family of splits. EMNIST's has `all_train` and `digits_only_train`, for one."""
    families: dict[str, dict[Any, int]] = {}
    for name in names:
        split, family = naming.split_in(str(name))
        if split is None and len(names) > 1:
            raise UserError(
                f"{source} has the split {name!r}. Splits must be named train, test or validation."
            )
        families.setdefault(family, {})[name] = split or 0
    if classes == "digits" and "digits_only" in families:
        return families["digits_only"]
    if "all" in families or len(families) <= 1:
        return families.get("all") or next(iter(families.values()), {})
    raise UserError(f"{source} holds several data sets: {listed(names)}. Keep one.")


@functools.cache
def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _features(proto: bytes) -> dict[str, Any]:
    features = {}
    for entry in _example_class().FromString(proto).features.entries:
        feature = entry.value
        if packed := b"".join(feature.floats.value):
            if len(packed) % 4:
                raise message.DecodeError("a list of floats ends in mid-number")
            values: Any = np.frombuffer(packed, "<f4")
        else:
            values = list(feature.ints.value or feature.strings.value)
        if entry.key == "image" and len(values) == 32 * 32 * 3:
            values = np.reshape(values, (32, 32, 3))  # TFF's CIFAR-100 does not store its shape.
        features[entry.key] = values[0] if len(values) == 1 else values
    return features
