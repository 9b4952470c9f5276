"""Small data sets, and writers of the formats that take more than a line."""

import collections
import contextlib
import sqlite3
import struct
import types

import numpy as np
import pytest

from tff_adaptive.data.load import load_population
from tff_adaptive.data.settings import DataSettings


@pytest.fixture(autouse=True)
def no_real_emnist(monkeypatch, tmp_path):
    """Keeps every test away from the real address and from the user's caches."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TFF_ADAPTIVE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TFF_ADAPTIVE_EMNIST_URL", "unset")
    monkeypatch.setenv("TFF_ADAPTIVE_SHAKESPEARE_URL", "unset")
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(autouse=True)
def map_small_files(monkeypatch):
    monkeypatch.setattr("tff_adaptive.data.readers.npz._SMALLEST_MAPPED", 1000)


@pytest.fixture(scope="session")
def load():
    return lambda path, **flags: load_population(DataSettings(data=str(path), **flags))


@pytest.fixture(scope="session")
def writers():
    """24 images on white by four writers, whose rows are interleaved. The last 8 are tests."""
    images = np.full((24, 28, 28), 255, np.uint8)
    images[:, 4:24, 9:17] = np.random.default_rng(0).integers(0, 256, (24, 20, 8))
    return types.SimpleNamespace(
        images=images,
        labels=np.arange(24) % 5,
        ids=np.array(["f10", "007", "7", "Zoë"] * 6),
        is_test=np.arange(24) >= 16,
    )


@pytest.fixture(scope="session")
def held():
    """Returns what each client holds as a sorted list of (label, input bytes)."""

    def contents(clients):
        return {
            name: sorted((int(y), x.tobytes()) for x, y in zip(*clients.examples(i), strict=True))
            for i, name in enumerate(clients.ids.tolist())
        }

    return contents


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _example(image, label):
    pixels = _field(2, _field(1, (image.astype("<f4") / 255).tobytes()))
    features = {b"pixels": pixels, b"label": _field(3, _field(1, _varint(int(label))))}
    entries = (_field(1, _field(1, key) + _field(2, value)) for key, value in features.items())
    return _field(1, b"".join(entries))


@pytest.fixture(scope="session")
def write_sqlite():
    """Writes TFF's database from rows of (split, client, image, label)."""

    def write(path, rows):
        rows = [(split, str(client), _example(x, y)) for split, client, x, y in rows]
        counts = collections.Counter((client, split) for split, client, _ in rows)
        with contextlib.closing(sqlite3.connect(path)) as database, database:
            database.executescript(
                "PRAGMA synchronous=OFF;"
                "CREATE TABLE examples(split_name TEXT, client_id TEXT,"
                " serialized_example_proto BLOB);"
                "CREATE TABLE client_metadata(client_id TEXT, split_name TEXT, num_examples INT);"
            )
            database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
            database.executemany(
                "INSERT INTO client_metadata VALUES (?, ?, ?)", [(*k, n) for k, n in counts.items()]
            )
        return path

    return write


@pytest.fixture(scope="session")
def idx_bytes():
    def encode(array):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        return header + array.astype(np.uint8).tobytes()

    return encode
