"""A run's frozen features. Runs on one population with one extractor share them."""

import dataclasses
import functools
import hashlib
import os
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import limits
from tff_adaptive.console import Console
from tff_adaptive.data.cache import cache_folder
from tff_adaptive.data.population import Population
from tff_adaptive.learning.feeds import as_float
from tff_adaptive.learning.traced import Trace, function_sha256
from tff_adaptive.models.fingerprint import weights_sha256
from tff_adaptive.models.pretrained.model import has_encoder
from tff_adaptive.models.pretrained.text import padding_of, widths
from tff_adaptive.runtime.features import FeatureCache, Features
from tff_adaptive.runtime.functions import Function
from tff_adaptive.runtime.graphs import Graph
from tff_adaptive.runtime.settings import SHARING, RuntimeSettings
from tff_adaptive.runtime.shared_features import SharedFeatureCache
from tff_adaptive.runtime.stored_features import StoredFeatures

_TEXTS_IN_A_CALL, _IMAGES_IN_A_CALL = 16, 8
# The last extractor's hash and cache. Features are as secret as the data, and go when it does.
_CACHES = weakref.WeakKeyDictionary[Population, tuple[str, FeatureCache]]()


class FrozenFeatures:
    """What the trained part of a model takes in place of a population's examples.

    `extractor` is a concrete function. Its weights are read when features are first needed, which
    is after a checkpoint has been loaded.
    """

    def __init__(self, extractor: Any, population: Population, settings: RuntimeSettings) -> None:
        self._extractor, self._population, self._settings = extractor, population, settings

    def of_client(self, client: int, x: np.ndarray) -> Features | np.ndarray:
        """Returns a training client's features, which are computed from its examples alone."""
        return Features(self.cache, client, x)

    def in_batches(self, key: Hashable, x: np.ndarray) -> Any:
        """Returns what gives the features of a slice of `x`, for evaluation."""
        return _Slices(self.cache, key, x)

    def prepare(self, console: Console) -> None:
        """Does what is needed before the first round. These features come as they are needed."""

    def _sha256(self) -> str:
        by_handle = {id(weight.handle): weight for weight in self._extractor.variables}
        handles = (each for each in self._extractor.captured_inputs if each.dtype == tf.resource)
        weights = [by_handle[id(handle)] for handle in handles]
        return function_sha256(self._extractor, weights) + weights_sha256(weights)

    @functools.cached_property
    def cache(self) -> FeatureCache:
        sha256 = self._sha256()
        known, cache = _CACHES.get(self._population, (None, None))
        if cache is None or known != sha256 or cache.budget != _budget(self._settings):
            made = self._graph(), tuple(self._extractor.output_shapes[1:]), _budget(self._settings)
            if sharing := os.environ.get(SHARING):
                processes, folder = sharing.split(":", 1)
                name = hashlib.sha256((sha256 + self._population.sha256).encode()).hexdigest()
                cache = SharedFeatureCache(*made, Path(folder) / name, int(processes))
            else:
                cache = FeatureCache(*made)
            _CACHES[self._population] = sha256, cache
        return cache

    def _graph(self) -> Graph:
        x = self._population.train.x
        spec = tf.TensorSpec((None, *x.shape[1:]), x.dtype)
        return Function(lambda rows: self._extractor(as_float(rows)), spec).graph()


class EncodedFeatures(FrozenFeatures):
    """A pretrained encoder's features. They are all computed at first, and kept for later runs.

    `pad_id` is the token that pads a text, and None for images.
    """

    def __init__(self, *arguments: Any, pad_id: int | None) -> None:
        super().__init__(*arguments)
        self._pad_id, self._console = pad_id, Console(verbose=False)
        self._known: dict[Hashable, np.ndarray] = {}
        self._lock = threading.Lock()

    def prepare(self, console: Console) -> None:
        self._console = console
        for name, clients in self._population.splits.items():
            self._of((name, len(clients.x)), clients.x, f"Encoding the {name} examples")

    def of_client(self, client: int, x: np.ndarray) -> np.ndarray:
        train = self._population.train
        start, end = train.offsets[client : client + 2]
        return self._of(("train", len(train.x)), train.x)[start:end]

    def in_batches(self, key: Hashable, x: np.ndarray) -> np.ndarray:
        return self._of(key, x)

    def _of(self, key: Hashable, x: np.ndarray, title: str = "Encoding") -> np.ndarray:
        with self._lock:
            if key not in self._known:
                threads = self._settings.workers or limits.cores()
                progress = functools.partial(self._console.counting, title)
                self._known[key] = self._stored.of(x, threads, progress)
            return self._known[key]

    @functools.cached_property
    def _stored(self) -> StoredFeatures:
        name = hashlib.sha256((self._sha256() + str(self._population.train.x.dtype)).encode())
        file = cache_folder() / "features" / f"{name.hexdigest()[:32]}.sqlite"
        kept = None if self._settings.feature_cache_mb == 0 else file
        made = self._graph(), tuple(self._extractor.output_shapes[1:]), kept
        if self._pad_id is None:
            return StoredFeatures(*made, _IMAGES_IN_A_CALL, lambda x: np.zeros(len(x)))
        return StoredFeatures(*made, _TEXTS_IN_A_CALL, lambda x: widths(x, self._pad_id).numpy())


def features_for(
    trace: Trace, population: Population, settings: RuntimeSettings
) -> FrozenFeatures | None:
    """Returns the features of a model's frozen extractor, if it has one."""
    if trace.extractor is None:
        return None
    if has_encoder(trace.model):
        return EncodedFeatures(
            trace.extractor, population, settings, pad_id=padding_of(trace.model)
        )
    return FrozenFeatures(trace.extractor, population, settings)


def cached_bytes() -> int:
    """Returns the size of all the features in this process's own memory."""
    return sum(cache.size for _, cache in _CACHES.values() if type(cache) is FeatureCache)


def _budget(settings: RuntimeSettings) -> int:
    if settings.feature_cache_mb is not None:
        return settings.feature_cache_mb * 10**6
    # A sweep runs a trial on each core, and together they keep to the same quarter.
    cores = limits.cores()
    return limits.memory() // 4 * min(settings.workers or cores, cores) // cores


@dataclasses.dataclass(frozen=True)
class _Slices:
    cache: FeatureCache
    key: Hashable
    x: np.ndarray

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.cache.get((self.key, rows.start, rows.stop), self.x[rows])
