"""Runs a frozen feature extractor, and keeps its results within a memory budget. Needs no TFF."""

import dataclasses
import math
import tempfile
import threading
from collections.abc import Hashable
from typing import Any

import numpy as np

from tff_adaptive.runtime.graphs import ALIGNMENT, Graph, Runner, aligned_empty

# Examples in one call: enough to hide the call's cost, and few enough for the processor's cache.
_CHUNK = 128
# One client's features beyond this size go to a temporary file.
_LARGEST_IN_MEMORY = 2**28
# What Python needs to hold an entry, which counts when there are a million small ones.
_ENTRY_BYTES = 512
# Kept features lie in arrays of this size, which NumPy backs with huge pages.
_SLAB = 2**25


def extract(runner: Runner, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the float32 features of `x`, each of `shape`. Their bits depend on `x` alone."""
    features = allocate((len(x), *shape))
    for start in range(0, len(x), _CHUNK):
        rows = x[start : start + _CHUNK]
        (found,) = runner([_padded(rows)])
        features[start : start + _CHUNK] = found[: len(rows)]
    return features


def _padded(rows: np.ndarray) -> np.ndarray:
    """Repeats the last row up to a count of 1, 2, 3, 4, 6, 8, 12 and so on.

    oneDNN generates code for each batch size that it meets, which takes far longer than the batch.
    """
    step = 1 << max(len(rows).bit_length() - 2, 0)
    missing = -len(rows) % step
    return rows.take(np.arange(len(rows) + missing), axis=0, mode="clip") if missing else rows


def allocate(shape: tuple[int, ...]) -> np.ndarray:
    if 4 * math.prod(shape) > _LARGEST_IN_MEMORY:
        with tempfile.TemporaryFile() as file:
            return np.memmap(file, np.float32, "w+", shape=shape)
    return aligned_empty(shape, np.float32)


class FeatureCache:
    """One extractor's features, by key. Many threads may use it at once.

    The first entries that fit in `budget` bytes stay. Every client is equally likely to be sampled
    next, so replacing entries would gain nothing.

    Args:
      graph: From a batch of stored examples to their features.
      shape: Of one example's features.
    """

    def __init__(self, graph: Graph, shape: tuple[int, ...], budget: int) -> None:
        self.graph, self.shape, self.budget = graph, shape, budget
        self.size = 0
        self._runner = Runner(graph)
        self._kept: dict[Hashable, np.ndarray | None] = {}
        self._unused = np.empty(0, np.float32)
        self._lock = threading.Lock()

    def get(self, key: Hashable, x: np.ndarray) -> np.ndarray:
        """Returns the features of `x`. One key must always come with the same examples."""
        features = self.kept(key)
        if features is None:
            features = extract(self._runner, x, self.shape)
            self.keep(key, features)
        return features

    def kept(self, key: Hashable) -> np.ndarray | None:
        return self._kept.get(key)

    def has_room(self, examples: int) -> bool:
        return self.size + self._cost(examples) <= self.budget

    def keep(self, key: Hashable, features: np.ndarray) -> None:
        """Keeps a copy of `features`, if it fits."""
        with self._lock:
            if key in self._kept or not self.has_room(len(features)):
                return
            self._kept[key] = None
            self.size += self._cost(len(features))
            copy = self._place_for(features)
        copy[...] = features  # Without the lock, since new memory is slow to touch.
        copy.flags.writeable = False
        self._kept[key] = copy

    def _place_for(self, features: np.ndarray) -> np.ndarray:
        if features.nbytes > _SLAB // 16:  # It could leave much of a slab empty.
            return allocate(features.shape)
        if features.size > len(self._unused):
            self._unused = allocate((_SLAB // 4,))
        place = self._unused[: features.size].reshape(features.shape)
        self._unused = self._unused[features.size + -features.size % (ALIGNMENT // 4) :]
        return place

    def _cost(self, examples: int) -> int:
        return 4 * examples * math.prod(self.shape) + _ENTRY_BYTES


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
    """Stands for one client's features, so that the worker that trains it can compute them."""

    cache: FeatureCache
    key: Hashable
    x: np.ndarray

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return self.cache.get(self.key, self.x)
