"""Sends clients' data to the nodes that need it, where it stays for later rounds.

A client's arrays are mostly views of the population's. Those go into Ray's object store once, and
a block names the bytes that it wants. Ray copies an object to a node when a block there first uses
it, and the node's workers share that copy.

The worker that first trains a client computes its frozen features, and sends them to the driver's
cache. From then on they travel as its data does.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import ray

from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.runtime.features import Features
from tff_adaptive.runtime.graphs import Graph
from tff_adaptive.runtime.ray.worker import Extraction, Part

if TYPE_CHECKING:
    from tff_adaptive.runtime.values import Arguments

# An object of its own costs more than sending this much again.
_SMALLEST_OBJECT = 2**15
# With a population of at most so many cohorts, a run soon samples most of it anyway.
_COHORTS_SENT_WHOLE = 100
_LARGEST_BUDGET = 2**31
_SAMPLED_CLIENTS = 32


class Store:
    """Keeps up to `budget` bytes of clients' data in the cluster, evicting the least recently used.

    An array goes whole if it fits and holds few cohorts. Otherwise each client's rows go when that
    client is first sampled, and the rest of a memory-mapped file is never read.
    """

    def __init__(self, budget: int | None = None) -> None:
        self._budget = _default_budget() if budget is None else budget
        # By address and length. Holding the bytes keeps their address from being used again.
        self._objects = collections.OrderedDict[range, tuple[np.ndarray, Any]]()
        self._size = 0
        self._lasting: dict[range, np.ndarray] = {}

    def begin_round(self, arguments: "Arguments") -> None:
        """Finds the arrays that outlast the round, and stores those that should go whole."""
        loaders = [each.load for each, _ in arguments.clients if isinstance(each, Cohort)]
        self._lasting = {_span(array): array for load in loaders for array in _arrays_in(load)}
        if not self._lasting:
            return
        count = min(arguments.cohort_size, _SAMPLED_CLIENTS)
        used = collections.Counter[range | None]()
        for position in range(count):
            for value in arguments.of_client(position):
                array = value.x if isinstance(value, Features) else value
                used[self._owner(array)] += array.nbytes * arguments.cohort_size // count
        room = self._budget
        for span, array in self._lasting.items():
            if span in self._objects or len(span) <= min(room, _COHORTS_SENT_WHOLE * used[span]):
                room -= len(span)
                self._object(array)

    def pack(
        self, clients: Sequence[Sequence[Any]], number_of: Callable[[Graph], int]
    ) -> tuple[list[list[Any]], list[Any], list[Features]]:
        """Returns the clients' arguments with stand-ins for the stored and the missing ones.

        With them come the `Part`s' sources, and the features that the worker will send back.
        """
        sources: dict[Any, int] = {}
        awaited: list[Features] = []

        def part(array: np.ndarray, stored: np.ndarray) -> Part:
            source = sources.setdefault(self._object(stored), len(sources))
            return Part(source, _span(array).start - _span(stored).start, array.shape, array.dtype)

        def stand_in(value: Any) -> Any:
            if isinstance(value, Features):
                cache, kept = value.cache, value.cache.kept(value.key)
                if kept is not None:
                    return part(kept, kept) if kept.nbytes >= _SMALLEST_OBJECT else kept
                if send_back := cache.has_room(len(value.x)):
                    awaited.append(value)
                return Extraction(number_of(cache.graph), stand_in(value.x), cache.shape, send_back)
            owner = self._owner(value)
            if owner is not None and owner in self._objects:
                return part(value, self._lasting[owner])
            if owner is not None and value.nbytes >= _SMALLEST_OBJECT:
                return part(value, value)
            return value

        return [list(map(stand_in, values)) for values in clients], list(sources), awaited

    def _owner(self, array: np.ndarray) -> range | None:
        """Returns the span of the lasting array that `array` is a view of."""
        if not _is_plain(array):
            return None
        inner = _span(array)
        owners = (s for s in self._lasting if s.start <= inner.start and inner.stop <= s.stop)
        return next(owners, None)

    def _object(self, array: np.ndarray) -> Any:
        span = _span(array)
        if span not in self._objects:
            while self._objects and self._size + len(span) > self._budget:
                self._size -= len(self._objects.popitem(last=False)[0])
            self._objects[span] = array, ray.put(np.asarray(array).reshape(-1).view(np.uint8))
            self._size += len(span)
        self._objects.move_to_end(span)
        return self._objects[span][1]


def _default_budget() -> int:
    """Leaves most of the smallest node's store to the weights and the sums."""
    stores = [node["Resources"].get("object_store_memory", 0) for node in ray.nodes()]
    return int(min([_LARGEST_BUDGET, *(size / 2 for size in stores if size)]))


def _arrays_in(holder: Any) -> Iterator[np.ndarray]:
    if isinstance(holder, np.ndarray) and _is_plain(holder):
        yield holder
    elif dataclasses.is_dataclass(holder):
        for field in dataclasses.fields(holder):
            yield from _arrays_in(getattr(holder, field.name))


def _is_plain(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.flags.c_contiguous and array.size > 0


def _span(array: np.ndarray) -> range:
    start = array.__array_interface__["data"][0]
    return range(start, start + array.nbytes)
