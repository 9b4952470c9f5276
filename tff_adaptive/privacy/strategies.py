"""The sensitivity and the error of a strategy for correlated noise.

A strategy `S` is a lower-triangular Toeplitz matrix, given by the coefficients of its first column.
Round `t` gets the noise `(S^-1 Z)[t]`, where `Z` is independent standard normal noise. The whole
run is then as private as one Gaussian release of `S x + Z`, where `x` holds the rounds' sums.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from scipy import signal

from tff_adaptive.errors import UserError


class Pattern(NamedTuple):
    """A client takes part at most `participations` times, at least `separation` rounds apart."""

    separation: int
    participations: int

    def column_sum(self, coefficients: np.ndarray) -> np.ndarray:
        """Adds the columns 0, `separation`, 2 `separation` and so on of a Toeplitz matrix."""
        rounds = len(coefficients)
        width = min(self.separation, rounds)
        sums = np.pad(coefficients, (0, -rounds % width)).reshape(-1, width).cumsum(axis=0)
        sums[self.participations :] -= sums[: -self.participations].copy()
        return sums.ravel()[:rounds]


def sensitivity(coefficients: np.ndarray, pattern: Pattern) -> float:
    """Returns the most that one client can move `S x`, in clip norms.

    There is a coefficient for each round. The worst client takes part as early and as often as it
    may, with the same update each time. That holds only for the coefficients accepted here.
    """
    if not (np.all(coefficients >= 0) and np.all(np.diff(coefficients) <= 0)):
        raise UserError(
            "The strategy's coefficients must be non-negative and non-increasing: the sensitivity "
            "of any other strategy is not known."
        )
    return float(np.linalg.norm(pattern.column_sum(coefficients)))


@dataclasses.dataclass(frozen=True)
class Objective:
    """What a strategy is optimised for: the noise in the model's weights, averaged over the rounds.

    The server's optimizer turns the rounds' sums into weights by a Toeplitz matrix `A`, the prefix
    sums of its momentum. The noise in the weights is therefore `A S^-1 Z`.
    """

    rounds: int
    momentum: float
    pattern: Pattern

    @functools.cached_property
    def workload(self) -> np.ndarray:
        """The first column of `A`."""
        return signal.lfilter([1], [1, -self.momentum], np.ones(self.rounds))

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """The fraction of the rows of `A S^-1` in which each entry of its first column appears."""
        return np.arange(self.rounds, 0, -1) / self.rounds

    def variance(self, response: np.ndarray) -> float:
        """The mean variance of a weight, where `response` is the first column of `A S^-1`."""
        return float(self.weights @ response**2)
