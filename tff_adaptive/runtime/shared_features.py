"""Frozen features that the processes of one sweep compute once between them.

They lie in an anonymous file in memory, which ends with the last process that has it open. Each
entry is a header and then the features. Entries are only appended, under a lock on the file.
"""

import contextlib
import fcntl
import hashlib
import math
import mmap
import os
import struct
import weakref
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np

from tff_adaptive import limits
from tff_adaptive.files import memory_file
from tff_adaptive.runtime.features import FeatureCache
from tff_adaptive.runtime.graphs import ALIGNMENT, Graph

# A hash of the key, and the number of examples. It is written last, so a killed writer leaves none.
_HEADER = struct.Struct(f"32sq{ALIGNMENT - 40}x")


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
        self._link = link
        self._file = _open(link, min(budget * processes, limits.memory()) + _HEADER.size)
        weakref.finalize(self, os.close, self._file)
        self._memory = mmap.mmap(self._file, 0, prot=mmap.PROT_READ)
        self._places: dict[bytes, tuple[int, int]] = {}
        self._end = 0

    def get(self, key: Hashable, x: np.ndarray) -> np.ndarray:
        if (features := self.kept(key)) is not None:
            return features
        if not self.has_room(len(x)):
            return super().get(key, x)
        # Trials that began together need the same features at the same moment. One computes them.
        with _locked(self._link.with_name(f"computing-{_name(key)[0]}")):
            return super().get(key, x)

    def kept(self, key: Hashable) -> np.ndarray | None:
        name = _name(key)
        if name not in self._places:
            with self._up_to_date():
                if name not in self._places:
                    return None
        start, examples = self._places[name]
        return np.ndarray((examples, *self.shape), np.float32, self._memory, start)

    def has_room(self, examples: int) -> bool:
        joint_size = self._end + len(self._places) * (self._cost(0) - _HEADER.size)
        room = len(self._memory) - _HEADER.size - joint_size
        return super().has_room(examples) and self._cost(examples) <= room

    def keep(self, key: Hashable, features: np.ndarray) -> None:
        with self._up_to_date():
            fits = self.has_room(len(features)) and 0 < features.nbytes < 2**30  # For one write.
            if fits and _name(key) not in self._places:
                self.size += self._cost(len(features))
                # Zeros for the next header, where a killed writer may have left its features.
                zeros = memoryview(bytes(-features.nbytes % ALIGNMENT + _HEADER.size))
                parts = [np.ascontiguousarray(features).data, zeros]
                written = os.pwritev(self._file, parts, self._end + _HEADER.size)
                if written == features.nbytes + len(zeros):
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
                    size = 4 * examples * math.prod(self.shape)
                    self._end += _HEADER.size + size + -size % ALIGNMENT
                yield
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with open(path, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _name(key: Hashable) -> bytes:
    return hashlib.sha256(repr(key).encode()).digest()


def _open(link: Path, size: int) -> int:
    """Opens the file that a living process has under this name, or else a new one."""
    with _locked(link.with_name("opening")):
        found = (_follow(each, link.name) for each in link.parent.glob(f"{link.name}.*"))
        file = next((each for each in found if each is not None), None)
        if file is None:
            file = memory_file(link.name)
            os.ftruncate(file, size)  # Only what is written takes memory.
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
