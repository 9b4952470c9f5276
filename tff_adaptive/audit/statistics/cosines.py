"""Canaries' directions, and their cosines with what a run released."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tff_adaptive.keys import generator

# How many numbers are worked on at once. Releases may be on disk, and larger than memory.
_BLOCK = 1 << 24
_ABSENT_BLOCK = 1 << 20
# Directions that the releases span more thinly than this are float32's rounding.
_THINNEST = 1e-6


def direction(key: np.ndarray, dimension: int) -> np.ndarray:
    """Returns the uniformly random unit vector that belongs to `key`."""
    draws = generator(key).standard_normal(dimension)
    return (draws / np.linalg.norm(draws)).astype(np.float32)


class View:
    """What an adversary makes of some releases, which are the rows of an array.

    The releases are turned into the nearest orthogonal vectors. That takes out what they have in
    common, be it the real clients' drift or noise that was used twice. Cosines with those vectors
    are multiplied by the root of the dimension, so an unrelated direction's have variance 1.
    """

    def __init__(self, releases: np.ndarray) -> None:
        self._releases = releases
        self.count, self.dimension = releases.shape
        gram = np.zeros((self.count, self.count))
        for columns in self._column_blocks():
            block = np.asarray(releases[:, columns], np.float64)
            gram += block @ block.T
        inverse = _inverse(np.sqrt(np.diag(gram)))
        values, vectors = np.linalg.eigh(gram * np.outer(inverse, inverse))
        values, vectors = values[values > _THINNEST], vectors[:, values > _THINNEST]
        # From products with the releases to coordinates in an orthonormal basis of their span.
        self._to_basis = inverse[:, None] * vectors / np.sqrt(values)
        lengths = np.linalg.norm(vectors, axis=1)
        self._from_basis = vectors.T * _inverse(lengths * (inverse > 0)) * math.sqrt(self.dimension)

    def cosines(self, keys: Sequence[np.ndarray]) -> np.ndarray:
        """Returns a row for each canary, with a scaled cosine for each release."""
        products = np.zeros((len(keys), self.count))
        step = max(1, _BLOCK // self.dimension)
        for start in range(0, len(keys), step):
            rows = slice(start, start + step)
            directions = np.stack([direction(key, self.dimension) for key in keys[rows]])
            for columns in self._column_blocks():
                block = np.asarray(self._releases[:, columns], np.float64)
                products[rows] += directions[:, columns] @ block.T
        return products @ self._to_basis @ self._from_basis

    def absent_cosines(self, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yields, in blocks, the rows of `count` new canaries that took no part.

        Only a direction's coordinates in the releases' span and the length of the rest matter, so
        only those are drawn. The law is exactly that of `cosines`, in any dimension.
        """
        rank = len(self._from_basis)
        step = max(1, _ABSENT_BLOCK // self.count)
        for start in range(0, count, step):
            inside = rng.standard_normal((min(step, count - start), rank))
            outside = 2 * rng.standard_gamma(max(self.dimension - rank, 0) / 2, len(inside))
            lengths = np.sqrt(np.square(inside).sum(axis=1) + outside)
            yield inside / lengths[:, None] @ self._from_basis

    def _column_blocks(self) -> Iterator[slice]:
        step = max(1, _BLOCK // self.count)
        return (slice(start, start + step) for start in range(0, self.dimension, step))


def _inverse(lengths: np.ndarray) -> np.ndarray:
    """A release of zero, as from an empty round without noise, has cosine 0 with everything."""
    return np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
