"""Features that take long to compute, kept on disk from one run to the next.

Each example's features are encrypted with a key that only the example itself gives. So the file
shows nothing to someone without the data, other than whether a guessed example was in it.
"""

import collections
import concurrent.futures
import contextlib
import hashlib
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tff_adaptive.problems import warn
from tff_adaptive.runtime.features import allocate
from tff_adaptive.runtime.graphs import Graph, Runner

_NONCE = 12


class StoredFeatures:
    """One extractor's features, by example.

    Args:
      file: Where they are kept, if anywhere. Its name must identify the extractor.
      batch: Every call of `graph` has this many examples, of one `group`. So the bits of an
        example's features depend on that example alone.
      group: Gives a number for each example. Those with equal numbers can share a call.
    """

    def __init__(
        self,
        graph: Graph,
        shape: tuple[int, ...],
        file: Path | None,
        batch: int,
        group: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._graph, self._shape, self._file = graph, shape, file
        self._batch, self._group = batch, group

    def of(
        self, x: np.ndarray, threads: int, progress: Callable[[Iterator[int], int], Iterator[int]]
    ) -> np.ndarray:
        """Returns the features of `x`. `progress` is shown the sizes of the batches to compute."""
        features = allocate((len(x), *self._shape))
        rows_of = collections.defaultdict(list)
        for i, example in enumerate(x):
            rows_of[hashlib.sha256(example.tobytes()).digest()].append(i)
        with self._opened() as table:
            missing = []
            for key, rows in rows_of.items():
                if (found := self._read(table, key)) is None:
                    missing.append(key)
                else:
                    features[rows] = found

            def computed() -> Iterator[int]:
                firsts = np.array([rows_of[key][0] for key in missing])
                for places, values in self._batches(x, firsts, threads):
                    for place, value in zip(places, values, strict=False):
                        features[rows_of[missing[place]]] = value
                    self._write(table, [missing[place] for place in places], values)
                    yield len(places)

            if missing:
                collections.deque(progress(computed(), len(missing)), 0)
        return features

    def _batches(
        self, x: np.ndarray, rows: np.ndarray, threads: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        runner, groups = Runner(self._graph), self._group(x)[rows]
        members = (np.flatnonzero(groups == group) for group in np.unique(groups))
        size = self._batch
        batches = [each[i : i + size] for each in members for i in range(0, len(each), size)]
        pool = concurrent.futures.ThreadPoolExecutor(threads)
        try:
            results = pool.map(lambda b: runner([x[np.resize(rows[b], size)]])[0], batches)
            yield from zip(batches, results, strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection | None]:
        """One process at a time has the file, so a sweep's trials compute nothing twice."""
        with contextlib.ExitStack() as stack:
            table = None
            try:
                if self._file is not None:
                    self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
                    stack.enter_context(filelock.FileLock(self._file.with_suffix(".lock")))
                    self._file.touch(0o600)
                    table = stack.enter_context(contextlib.closing(sqlite3.connect(self._file)))
                    table.execute("PRAGMA synchronous = OFF")  # A damaged entry is made again.
                    table.execute("CREATE TABLE IF NOT EXISTS features (name PRIMARY KEY, sealed)")
            except (OSError, sqlite3.Error) as error:
                self._give_up(error)
            yield table

    def _read(self, table: sqlite3.Connection | None, key: bytes) -> np.ndarray | None:
        if table is not None and self._file is not None:
            with contextlib.suppress(sqlite3.Error, InvalidTag, ValueError, TypeError):
                query = "SELECT sealed FROM features WHERE name = ?"
                for (sealed,) in table.execute(query, [_name(key)]):
                    plain = AESGCM(key).decrypt(sealed[:_NONCE], sealed[_NONCE:], None)
                    return np.frombuffer(plain, np.float32).reshape(self._shape)
        return None

    def _write(
        self, table: sqlite3.Connection | None, keys: list[bytes], values: np.ndarray
    ) -> None:
        if table is None or self._file is None:
            return
        entries = []
        for key, value in zip(keys, values, strict=False):
            nonce = secrets.token_bytes(_NONCE)
            entries.append((_name(key), nonce + AESGCM(key).encrypt(nonce, value.tobytes(), None)))
        try:
            with table:
                table.executemany("REPLACE INTO features VALUES (?, ?)", entries)
        except sqlite3.Error as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        warn(
            f"Features cannot be kept in {self._file} ({error}), so later runs compute them again."
        )
        self._file = None


def _name(key: bytes) -> bytes:
    return hashlib.sha256(b"name" + key).digest()[:16]
