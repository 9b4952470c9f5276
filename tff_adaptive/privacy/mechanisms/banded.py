"""Banded Toeplitz noise (Choquette-Choo et al. 2023; McKenna 2024)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, signal

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.strategies import Objective


class Banded(Mechanism):
    """The strategy is the non-zero coefficients of `S`. The buffers hold the last rounds' noise."""

    title = "banded Toeplitz Gaussian"
    references = ("banded", "toeplitz")
    has_bands = True

    def __init__(self, strategy: Sequence[float]) -> None:
        super().__init__(strategy)
        if self.strategy[:1] != (1.0,):
            raise UserError(f"strategy={self.strategy} must begin with the coefficient 1.")
        self.buffers = len(self.strategy) - 1

    @classmethod
    def optimize(cls, objective: Objective, bands: int | None) -> tuple[float, ...]:
        assert bands is not None
        lags = np.arange(1, min(bands, objective.rounds))
        if not lags.size:
            return (1.0,)
        # The unknowns are the logarithms of successive ratios, so bounds keep the coefficients
        # positive and non-increasing. The search starts at the square root of the prefix sums.
        found = optimize.minimize(
            _log_error,
            np.log1p(-0.5 / lags),
            args=(objective,),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-20, 0)] * lags.size,
            options={"maxiter": 300, "ftol": 1e-8},
        )
        return tuple(float(f"{each:.6g}") for each in _from_log_ratios(found.x))

    def coefficients(self, rounds: int) -> np.ndarray:
        return np.pad(self.strategy, (0, max(0, rounds - len(self.strategy))))[:rounds]

    def solve(self, column: np.ndarray) -> np.ndarray:
        return signal.lfilter([1], self.strategy, column)

    def correlate(self, fresh: Any, buffers: Sequence[Any]) -> tuple[Any, list[Any]]:
        noise = fresh
        for coefficient, earlier in zip(self.strategy[1:], buffers, strict=True):
            noise = noise - coefficient * earlier
        return noise, [noise, *buffers][: self.buffers]


def _from_log_ratios(log_ratios: np.ndarray) -> np.ndarray:
    return np.exp(np.concatenate([[0], np.cumsum(log_ratios)]))


def _log_error(log_ratios: np.ndarray, objective: Objective) -> tuple[float, np.ndarray]:
    """Returns the logarithm of the variance times the squared sensitivity, and its gradient."""
    band, rounds = _from_log_ratios(log_ratios), objective.rounds
    response = signal.lfilter([1], band, objective.workload)
    variance = objective.variance(response)
    moved = objective.pattern.column_sum(np.pad(band, (0, rounds - band.size)))
    squared_sensitivity = moved @ moved

    # The transpose of a Toeplitz matrix is the same matrix with time reversed.
    adjoint = signal.lfilter([1], band, (objective.weights * response)[::-1])[::-1]
    of_variance = np.correlate(np.pad(adjoint, (0, band.size - 1)), response, "valid")
    of_sensitivity = objective.pattern.column_sum(moved[::-1])[::-1][: band.size]
    gradient = 2 * (of_sensitivity / squared_sensitivity - of_variance / variance)
    by_log_ratio = np.cumsum((gradient * band)[:0:-1])[::-1].copy()
    return np.log(variance * squared_sensitivity), by_log_ratio
