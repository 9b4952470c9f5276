"""Frozen features that the processes of one sweep compute once between them.

They lie in an anonymous file in memory, which ends with the last process that has it open. Each
entry is a header and then the features. Entries are only appended, under a lock on the file.
"""

import contextlib
import fcntl
import hashlib
import os
import struct
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np

from tff_adaptive.files import memory_file
from tff_adaptive.runtime.features import FeatureCache, allocate
from tff_adaptive.runtime.graphs import Graph

# A hash of the key, and the number of examples. It is written last, so a killed writer leaves none.
_HEADER = struct.Struct("32sq")


class SharedFeatureCache(FeatureCache):
    """Each process adds at most its own `budget`, and reads what any has added.

    Args:
      link: The stem of each process's link to the file. It must identify data and extractor.
      processes: How many run at once. One that replaces another brings no new budget.
    """

    def __init__(
        self, graph: Graph, shape: tuple[int, ...], budget: int, link: Path, processes: int
    ) -> None:
        super().__init__(graph, shape, budget)
        self._joint_budget = budget * processes
        self._file = _open(link)
        weakref.finalize(self, os.close, self._file)
        self._places: dict[bytes, tuple[int, int]] = {}
        self._end = 0

    def kept(self, key: Hashable) -> np.ndarray | None:
        name = _name(key)
        if name not in self._places:
            with self._up_to_date():
                if name not in self._places:
                    return None
        start, examples = self._places[name]
        features = allocate((examples, *self.shape))
        os.preadv(self._file, [features.data], start)
        return features

    def has_room(self, examples: int) -> bool:
        joint_size = self._end + len(self._places) * (self._cost(0) - _HEADER.size)
        return (
            super().has_room(examples) and joint_size + self._cost(examples) <= self._joint_budget
        )

    def keep(self, key: Hashable, features: np.ndarray) -> None:
        with self._up_to_date():
            fits = self.has_room(len(features)) and 0 < features.nbytes < 2**30  # For one write.
            if fits and _name(key) not in self._places:
                self.size += self._cost(len(features))
                start = self._end + _HEADER.size
                # Zeros for the next header, where a killed writer may have left its features.
                parts = [np.ascontiguousarray(features).data, memoryview(bytes(_HEADER.size))]
                if os.pwritev(self._file, parts, start) == features.nbytes + _HEADER.size:
                    os.pwrite(self._file, _HEADER.pack(_name(key), len(features)), self._end)

    @contextlib.contextmanager
    def _up_to_date(self) -> Iterator[None]:
        """Locks the file, and reads the headers that are new."""
        with self._lock:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                while any(header := os.pread(self._file, _HEADER.size, self._end)):
                    name, examples = _HEADER.unpack(header)
                    self._places[name] = self._end + _HEADER.size, examples
                    self._end += _HEADER.size + 4 * examples * int(np.prod(self.shape))
                yield
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)


def _name(key: Hashable) -> bytes:
    return hashlib.sha256(repr(key).encode()).digest()


def _open(link: Path) -> int:
    """Opens the file that a living process has under this name, or else a new one."""
    with open(link.with_name("lock"), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        found = (_follow(each, link.name) for each in link.parent.glob(f"{link.name}.*"))
        file = next((each for each in found if each is not None), None)
        if file is None:
            file = memory_file(link.name)
        own = link.with_suffix(f".{os.getpid()}-{file}")
        own.unlink(missing_ok=True)
        own.symlink_to(f"/proc/{os.getpid()}/fd/{file}")
        return file


def _follow(link: Path, name: str) -> int | None:
    """A link outlives its descriptor, whose number may since stand for anything else."""
    with contextlib.suppress(OSError):
        place = os.open(link, os.O_PATH)
        try:
            if os.readlink(f"/proc/self/fd/{place}") == f"/memfd:{name} (deleted)":
                return os.open(f"/proc/self/fd/{place}", os.O_RDWR)
        finally:
            os.close(place)
    return None
