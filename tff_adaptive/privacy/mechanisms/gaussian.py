"""Noise that is independent from round to round."""

from collections.abc import Sequence
from typing import Any

import dp_accounting
import numpy as np

from tff_adaptive.privacy.accounting import Event, SkellamDpEvent
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.strategies import Objective, Pattern


class Gaussian(Mechanism):
    """The strategy is the identity."""

    title = "Gaussian"
    buffers = 0

    @classmethod
    def optimize(cls, objective: Objective, bands: int | None) -> tuple[float, ...]:
        return ()

    def coefficients(self, rounds: int) -> np.ndarray:
        return np.eye(1, rounds)[0]

    def solve(self, column: np.ndarray) -> np.ndarray:
        return column

    def correlate(self, fresh: Any, buffers: Sequence[Any]) -> tuple[Any, list[Any]]:
        return fresh, []

    def event_without_sampling(self, noise: float, rounds: int, pattern: Pattern) -> Event:
        return dp_accounting.SelfComposedDpEvent(self.event(noise), pattern.participations)


class Skellam(Gaussian):
    """The integer noise that takes the Gaussian's place when clients add it in shares."""

    title = "Skellam"
    references = ("skellam",)

    def event(self, noise_multiplier: float) -> Event:
        return SkellamDpEvent(noise_multiplier)
