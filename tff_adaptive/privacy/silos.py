"""Silos: clients that hold many units of privacy. What is public about each, and its noise."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Silo:
    """One silo's part in a plan. All of it is public.

    Attributes:
      sampling_rate: The probability that each of its units is in a step.
      noise_multiplier: The standard deviation of a step's noise, over the most that one of its
        units adds to what is noised.
      weight: What it multiplies its message by.
    """

    units: int
    sampling_rate: float
    noise_multiplier: float
    weight: float

    @property
    def expected_batch(self) -> float:
        return self.sampling_rate * self.units


def with_own_noise(units: Sequence[int], batch_size: int, noises: Sequence[float]) -> list[Silo]:
    """Each silo's update counts by its units. The weights' mean is 1."""
    return [
        Silo(size, _rate(size, batch_size), noise, size * len(units) / sum(units))
        for size, noise in zip(units, noises, strict=True)
    ]


def with_shared_noise(units: Sequence[int], batch_size: int, noise: float) -> list[Silo]:
    """A small silo samples at a higher rate, and scales its sum down by as much.

    Every unit then counts alike in the mean, and has about the same epsilon.
    """
    rates = [_rate(size, batch_size) for size in units]
    lowest = min(rates)
    return [
        Silo(size, rate, noise * (rate / lowest), lowest / rate)
        for size, rate in zip(units, rates, strict=True)
    ]


def _rate(units: int, batch_size: int) -> float:
    return min(1.0, batch_size / units) if batch_size else 1.0
