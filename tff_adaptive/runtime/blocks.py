"""The clients' side of a round, a block of clients at a time. Needs no TFF."""

import dataclasses
import itertools
import math
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.runtime.client_loop import ClientLoop
from tff_adaptive.runtime.graphs import Runner

# A client with more bytes than this takes longer to copy than to give a call of its own.
_SMALL_CLIENT = 2**17
# With fewer in a row, a loop saves too little to be worth building.
_FEWEST_IN_A_CALL = 4
_loops = weakref.WeakKeyDictionary[Runner, ClientLoop]()
_building = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Ring:
    """Where one secure sum takes place. Inputs lie from 0 to `largest`, or wrap if it is None."""

    modulus: int
    largest: int | None

    def admit(self, tensor: np.ndarray) -> np.ndarray:
        vector = tensor.astype(np.int64).ravel()
        if self.largest is None:
            return (vector % self.modulus).astype(np.uint64)
        if vector.size and not 0 <= vector.min() <= vector.max() <= self.largest:
            raise UserError(
                f"A secure sum takes values from 0 to {self.largest}; a client's are not."
            )
        return vector.astype(np.uint64)


@dataclasses.dataclass(frozen=True)
class Task:
    """What every block of a round is given."""

    broadcast: list[np.ndarray]
    zero: list[np.ndarray]
    rings: list[Ring]


@dataclasses.dataclass(frozen=True)
class PartialSums:
    """All that leaves a block: its accumulators, and the sums of its masked vectors."""

    accumulators: list[np.ndarray]
    masked: list[np.ndarray]


def cut(cohort_size: int) -> list[range]:
    """Cuts a cohort into blocks.

    The cut depends on the cohort's size alone, and blocks are merged in order, so floating-point
    sums come out the same however many workers there are. Blocks grow with the square root, so
    that a small cohort still fills every core and a large one returns few partial sums. From
    64 blocks on, they first grow to 32 clients, since merging one costs as much as a small client.
    """
    size = max(1, math.ceil(math.sqrt(cohort_size) / 4), min(cohort_size // 64, 32))
    return [range(start, min(start + size, cohort_size)) for start in range(0, cohort_size, size)]


def run_block(
    work: Runner, task: Task, clients: Iterable[tuple[Sequence[np.ndarray], Any]]
) -> PartialSums:
    """Runs `work` for each client, given as its arguments and its masker (None for no masks)."""
    accumulators, masked = task.zero, list[np.ndarray]()
    loaded = ((list(map(np.asarray, arguments)), masker) for arguments, masker in clients)
    for are_small, group in itertools.groupby(loaded, lambda client: _is_small(client[0])):
        members: Iterable[tuple[list[np.ndarray], Any]] = group  # Large ones load one at a time.
        if are_small and task.zero and not task.rings:
            members = list(members)
            if len(members) >= _FEWEST_IN_A_CALL and (loop := _loop_of(work, task)).suits:
                accumulators = loop(task.broadcast, [each for each, _ in members], accumulators)
                continue
        for arrays, masker in members:
            outputs = work([*task.broadcast, *arrays, *accumulators])
            accumulators, secret = outputs[: len(task.zero)], outputs[len(task.zero) :]
            vectors = [ring.admit(tensor) for ring, tensor in zip(task.rings, secret, strict=True)]
            masked = add_in_rings(task.rings, masked, masker.mask(vectors) if masker else vectors)
    return PartialSums(accumulators, masked)


def _is_small(arrays: Sequence[np.ndarray]) -> bool:
    return sum(array.nbytes for array in arrays) <= _SMALL_CLIENT


def _loop_of(work: Runner, task: Task) -> ClientLoop:
    with _building:
        if work not in _loops:
            _loops[work] = ClientLoop(work.graph, len(task.broadcast))
        return _loops[work]


def add_in_rings(
    rings: Sequence[Ring], totals: Sequence[np.ndarray], vectors: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Adds `vectors` to `totals`, which is empty at first."""
    vectors = [vector.astype(np.uint64, copy=False) for vector in vectors]
    if not totals:
        return vectors
    return [
        (total + vector) % np.uint64(ring.modulus)
        for ring, total, vector in zip(rings, totals, vectors, strict=True)
    ]
