"""Carries out one round's secure-sum intrinsics with the mask protocol."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tff_adaptive.runtime.blocks import Ring
from tff_adaptive.runtime.dataflow import SecureSum
from tff_adaptive.runtime.errors import UnsupportedComputation
from tff_adaptive.runtime.program import Known
from tff_adaptive.secagg.session import Bounds, Session

_LARGEST_MODULUS = 2**62


class SecureSums:
    """The server's view of the secure sums. With `bounds` None the same sums are not masked."""

    def __init__(
        self,
        sums: Sequence[SecureSum],
        known: Known,
        reporting: int,
        dropped: int,
        bounds: Bounds | None,
    ) -> None:
        started = reporting + dropped
        self._sums = sums
        self._sizes = [_size(each) for each in sums]
        self.rings = [_ring(each, int(known[each.parameter]), started) for each in sums]
        self._session = None
        if sums and bounds is not None and reporting:
            # The neighbour graph is random, so it makes no difference which numbers drop out.
            moduli = [ring.modulus for ring in self.rings]
            self._session = Session(started, range(reporting, started), bounds, moduli, self._sizes)

    def masker(self, position: int) -> Any:
        """Returns the protocol's client for a position in the cohort, or None without masks."""
        return self._session.masker(position) if self._session else None

    def totals(self, masked: Sequence[np.ndarray]) -> Known:
        """Returns each sum, from the sum of every reporting client's masked vectors."""
        vectors = self._session.unmask(masked) if self._session else masked
        vectors = vectors or [np.zeros(size) for size in self._sizes]
        return {
            each.total: vector.astype(each.total.type.dtype).reshape(each.total.type.shape)
            for each, vector in zip(self._sums, vectors, strict=True)
        }


def _size(secure_sum: SecureSum) -> int:
    shape = secure_sum.total.type.shape
    if shape is None or None in shape:
        raise UnsupportedComputation("it takes the secure sum of a tensor of unknown shape")
    return math.prod(shape)


def _ring(secure_sum: SecureSum, parameter: int, clients: int) -> Ring:
    if secure_sum.uri == "federated_secure_modular_sum":
        ring, largest_sum = Ring(parameter, None), parameter - 1
    else:
        largest = 2**parameter - 1 if secure_sum.uri.endswith("bitwidth") else parameter
        largest_sum = largest * clients
        ring = Ring(max(2, 2 ** largest_sum.bit_length()), largest)
    dtype = secure_sum.total.type.dtype
    if not 1 <= ring.modulus <= _LARGEST_MODULUS or largest_sum > np.iinfo(dtype).max:
        raise UnsupportedComputation(f"its secure sum of {clients} clients can overflow {dtype}")
    return ring
