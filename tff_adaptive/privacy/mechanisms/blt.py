"""Buffered linear Toeplitz (BLT) noise (Dvijotham et al. 2024; McMahan et al. 2024)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import optimize, signal

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.strategies import Objective

_BUFFERS = 4


class BufferedLinearToeplitz(Mechanism):
    """The strategy is each buffer's decay, followed by each buffer's scale.

    The coefficients are `c[0] = 1` and `c[i] = sum(scale * decay ** (i - 1))`. Each buffer holds an
    exponentially decaying sum of all earlier noise, so memory does not grow with the run.
    """

    title = "buffered linear Toeplitz (BLT) Gaussian"
    references = ("blt", "blt_in_practice")

    def __init__(self, strategy: Sequence[float]) -> None:
        super().__init__(strategy)
        self.buffers = len(self.strategy) // 2
        if not self.buffers or len(self.strategy) % 2 or not all(0 <= x <= 1 for x in strategy):
            raise UserError(
                f"strategy={self.strategy} must list the decays and then as many scales, each "
                "from 0 to 1."
            )
        self._decay, self._scale = np.reshape(self.strategy, (2, -1))

    @classmethod
    def optimize(cls, objective: Objective, bands: int | None) -> tuple[float, ...]:
        def log_error(gaps: np.ndarray) -> float:
            mechanism = cls(_from_gaps(gaps))
            moved = objective.pattern.column_sum(mechanism.coefficients(objective.rounds))
            variance = objective.variance(mechanism.solve(objective.workload))
            return math.log(variance * (moved @ moved))

        # The error has local minima, so start once from each time scale that matters.
        count = 2 * _BUFFERS
        memories = {objective.rounds, min(objective.pattern.separation, objective.rounds)}
        searches = [
            optimize.minimize(
                log_error,
                np.full(count, math.log(memory + 1) / count),
                method="L-BFGS-B",
                bounds=[(1e-4, 4)] * count,
                options={"maxiter": 200, "eps": 1e-6, "ftol": 1e-8},
            )
            for memory in sorted(memories)
        ]
        best = min(searches, key=lambda found: found.fun)
        return tuple(round(each, 10) for each in _from_gaps(best.x))

    def coefficients(self, rounds: int) -> np.ndarray:
        column = np.eye(1, rounds)[0]
        for decay, scale in zip(self._decay, self._scale, strict=True):
            column[1:] += scale * decay ** np.arange(rounds - 1)
        return column

    def solve(self, column: np.ndarray) -> np.ndarray:
        # The inverse is a BLT too, and these eigenvalues are its decays. First-order filters in
        # series stay accurate where one filter of high order would not.
        roots = np.sqrt(self._scale)
        inverse = np.linalg.eigvalsh(np.diag(self._decay) - np.outer(roots, roots))
        for zero, pole in zip(np.sort(self._decay), inverse, strict=True):
            column = signal.lfilter([1, -zero], [1, -pole], column)
        return column

    def correlate(self, fresh: Any, buffers: Sequence[Any]) -> tuple[Any, list[Any]]:
        noise = fresh
        for scale, buffer in zip(self._scale.tolist(), buffers, strict=True):
            noise = noise - scale * buffer
        decays = zip(self._decay.tolist(), buffers, strict=True)
        return noise, [decay * buffer + noise for decay, buffer in decays]


def _from_gaps(gaps: np.ndarray) -> list[float]:
    """Returns a strategy whose decays interlace with those of its inverse.

    Then every scale is positive and their sum is below 1, so the coefficients are non-increasing.
    `gaps` are the steps between successive values of `-log(1 - decay)`.
    """
    remainders = np.exp(-np.cumsum(gaps))  # One minus each decay, which keeps them apart near 1.
    inverse, own = remainders[0::2], remainders[1::2]
    apart = own[None, :] - own[:, None]
    np.fill_diagonal(apart, 1)
    scale = np.prod((inverse[None, :] - own[:, None]) / apart, axis=1)
    return [*(1 - own).tolist(), *scale.tolist()]
