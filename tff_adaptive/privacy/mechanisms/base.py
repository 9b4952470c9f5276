"""What every noise mechanism provides. None imports TensorFlow, so accounting starts quickly."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import dp_accounting
import numpy as np

from tff_adaptive.privacy import strategies
from tff_adaptive.privacy.accounting import Event
from tff_adaptive.privacy.strategies import Objective, Pattern


class Mechanism(abc.ABC):
    """Gaussian noise, correlated across rounds by a strategy `S` (see `strategies`).

    Args:
      strategy: The numbers that define `S`, as `optimize` returns them.

    Attributes:
      title: Its name in the report.
      references: Keys of `report.references.REFERENCES`.
      has_bands: Whether `--bands` shapes it.
      buffers: How many copies of the model it keeps between rounds.
    """

    title: str
    references: ClassVar[tuple[str, ...]] = ()
    has_bands: ClassVar[bool] = False
    buffers: int

    def __init__(self, strategy: Sequence[float]) -> None:
        self.strategy = tuple(strategy)

    @classmethod
    @abc.abstractmethod
    def optimize(cls, objective: Objective, bands: int | None) -> tuple[float, ...]:
        """Returns the strategy with the least error at a given privacy."""

    @abc.abstractmethod
    def coefficients(self, rounds: int) -> np.ndarray:
        """Returns the first column of `S`, with one entry for each round."""

    @abc.abstractmethod
    def solve(self, column: np.ndarray) -> np.ndarray:
        """Returns `S^-1 column`."""

    @abc.abstractmethod
    def correlate(self, fresh: Any, buffers: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Returns this round's row of `S^-1 Z` and the next buffers, from its row of `Z`.

        The arguments are float64 arrays or tensors of one shape, and the buffers start at zero.
        """

    def event(self, noise_multiplier: float) -> Event:
        """One release whose sensitivity is 1."""
        return dp_accounting.GaussianDpEvent(noise_multiplier)

    def event_without_sampling(self, noise: float, rounds: int, pattern: Pattern) -> Event:
        """A whole run, for an adversary who knows in which rounds the client takes part."""
        return self.event(noise / strategies.sensitivity(self.coefficients(rounds), pattern))
