"""Finds each column's centre and spread privately, with no range given.

A noisy binary search finds the median, and a second one the distance from it within which two
thirds of the other values lie. Each step asks on which side of a guess the values are, so the units
agree, and the answer stands out from the noise, until the guess is close. The mean and the standard
deviation of the values near the median then refine both, as far as the noise allows.

In each step a unit's values in a column share one vote between -1 and 1, and the columns' votes
form a vector of norm at most 1.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy.special

from tff_adaptive.data.release import Release

# The searches seldom go astray if their budget makes a unanimous vote this many times its noise.
_CLEAR = 16
_SHARES_FOR_SEARCHES, _MEDIANS_PART = (0.35, 0.75), 0.62
# The check counts the values within this factor of the distance, and wants this many deviations.
_CHECK_SHARE, _BAND, _SURE = 0.25, 3, 3.5
_MEDIAN_STEPS, _DISTANCE_STEPS, _FEWEST_STEPS = 40, 16, 8
# The prior probability of a negative median, and of the true value beyond each end of an interval.
_NEGATIVE, _TAIL = 0.15, 0.1
# Half of the prior on a number's size lies within this many decades of the typical one.
_TYPICAL, _DECADES = 16, 1.3
# With u between -1 and 1, these times (1 - u², u, u²) have a norm of at most 1.
_MOMENT_GAINS = np.array([1.0, 0.9, 0.43])


@dataclasses.dataclass(frozen=True)
class Scale:
    """A column's values lie about `spread` from `centre`."""

    centre: float = 0.0
    spread: float = 1.0


class _Column:
    """Sorted values, with weights that add up to 1 for each unit that has any."""

    def __init__(self, values: np.ndarray, owners: np.ndarray) -> None:
        known = np.flatnonzero(np.isfinite(values))
        known = known[np.argsort(values[known], kind="stable")]
        self._values = values[known].astype(np.float64)
        self._weights = 1 / np.bincount(owners[known])[owners[known]]
        self._totals = np.r_[0, np.cumsum(self._weights)]

    def below(self, point: float) -> float:
        return self._totals[np.searchsorted(self._values, point)]

    def above(self, point: float) -> float:
        return self._totals[-1] - self._totals[np.searchsorted(self._values, point, "right")]

    def beyond(self, centre: float, distance: float) -> float:
        return self.below(centre - distance) + self.above(centre + distance)

    def moments(self, centre: float, reach: float) -> np.ndarray:
        u = ((self._values - centre) / reach).clip(-1, 1)
        return _MOMENT_GAINS * (np.stack([1 - u**2, u, u**2]) @ self._weights)


def clarity_of(columns: int, deviation: float, units: int) -> float:
    """Returns a unanimous vote over its noise, if it had one column's whole share of a release."""
    return max(units / math.sqrt(columns) / max(deviation, 1e-9), 1e-9)


def estimate(
    columns: Sequence[np.ndarray],
    owners: np.ndarray,
    release: Release,
    units: int,
    strict: bool = False,
) -> list[Scale | None]:
    """Returns each column's scale, or None if the noise hides it.

    Args:
      columns: Values, with NaN for gaps.
      owners: The unit of each value.
      units: The size of the population.
      strict: Whether to pay for a check that enough values lie about a spread from the median.
    """
    of_check, strict = release.part("check", _CHECK_SHARE), strict and release.deviation > 0
    release = release.part("scales", 1 - _CHECK_SHARE * strict)
    each = [_Column(values, owners) for values in columns]
    gain = len(each) ** -0.5
    clarity = clarity_of(len(each), release.deviation, units)
    searches = float(np.clip((_CLEAR / clarity) ** 2, *_SHARES_FOR_SEARCHES))

    def search(
        name: str, share: float, most: int, vote: Callable[[int, float], float], prior: "_Prior"
    ) -> list[np.ndarray]:
        steps = int(np.clip(share * clarity**2, _FEWEST_STEPS, most))

        def probability_of_more(step: int, guesses: np.ndarray) -> np.ndarray:
            part = release.part(f"{name} {step}", share / steps)
            votes = part.noised(gain * np.array([vote(*pair) for pair in enumerate(guesses)]))
            return scipy.special.ndtr(votes / max(part.deviation, 1e-9))

        return _bisect(probability_of_more, prior, len(each), steps)

    def side(i: int, guess: float) -> float:
        return each[i].above(guess) - each[i].below(guess)

    share = searches * _MEDIANS_PART
    low, median, high = search("median", share, _MEDIAN_STEPS, side, _any_number)
    # Most of a sparse column's values are at its median, and say nothing of the spread.
    at_zero = (np.minimum(low / high, high / low) < 0.1) | (np.abs(median) < 1e-20)
    median = np.where(at_zero, 0, median)
    same = np.where(at_zero, 0, np.maximum((high - low) / 2, np.abs(median) * 2.0**-22))

    def further(i: int, guess: float) -> float:
        """A value further away than the guess counts 1, and a nearer one -1/2."""
        others = each[i].beyond(median[i], same[i])
        return 1.5 * each[i].beyond(median[i], same[i] + guess) - 0.5 * others

    def likely_distance(quantile: np.ndarray) -> np.ndarray:
        if strict and at_zero.all():
            return _magnitude(quantile, _TYPICAL, _DECADES)
        return _magnitude(quantile, np.where(at_zero, 1.2, np.abs(median) / 3), decades=0.5)

    if at_zero.all():  # Few units may have another value.
        searches = max(searches, (1 + share) / 2)

    distance = search("distance", searches - share, _DISTANCE_STEPS, further, likely_distance)[1]
    distance += same

    is_sure = np.ones(len(each), bool)
    if strict:
        bands = zip(each, median, distance, strict=True)
        counts = [c.beyond(at, away / _BAND) - c.beyond(at, away * _BAND) for c, at, away in bands]
        is_sure = of_check.noised(gain * np.array(counts)) > _SURE * of_check.deviation

    reach = float(np.clip(math.sqrt(clarity) / 4, 1.5, 6))
    part = release.part("moments", 1 - searches)
    sums = np.array([c.moments(*at) for c, *at in zip(each, median, reach * distance, strict=True)])
    sums = part.noised(gain * sums) / gain / _MOMENT_GAINS
    return [
        _refined(Scale(median[i], distance[i]), reach, sums[i], part.deviation / gain, units)
        if is_sure[i]
        else None
        for i in range(len(each))
    ]


def _refined(
    rough: Scale, reach: float, sums: np.ndarray, noise: float, units: int
) -> Scale | None:
    """Moves a scale towards the moments of values cut off at `reach` spreads from its centre."""
    near, total, squares = sums[0], sums[1], max(sums[2], 0)
    if near <= np.clip(units / 4, noise, 3.5 * noise):  # The searches went astray.
        return None
    # The rough scale counts as so many units, which outweigh the noise.
    trusted = 4 * noise * reach**2
    expected = 1.0 if rough.centre else 0.25  # A column of 0 and 1 has no larger variance.
    mean_square = (squares + trusted * expected / reach**2) / (near + squares + trusted)
    count = min(near / (1 - mean_square), units)
    mean = reach * total / (count + (2 * noise * reach) ** 2 / count)
    deviation = math.sqrt(max(reach**2 * mean_square - mean**2, 0.1))
    return Scale(float(rough.centre + rough.spread * mean), float(rough.spread * deviation))


# The quantile function of a prior, for each column.
_Prior = Callable[[np.ndarray], np.ndarray]


def _magnitude(quantile: np.ndarray, typical: np.ndarray | float, decades: float) -> np.ndarray:
    """A prior whose logarithm is Cauchy, so that a few steps reach any size."""
    return typical * 10 ** np.clip(decades * np.tan(np.pi * (quantile - 0.5)), -30, 30)


def _any_number(quantile: np.ndarray) -> np.ndarray:
    signed = (quantile - _NEGATIVE) / np.where(quantile < _NEGATIVE, _NEGATIVE, 1 - _NEGATIVE)
    return np.copysign(_magnitude(np.abs(signed), _TYPICAL, _DECADES), signed)


def _bisect(
    probability_of_more: Callable[[int, np.ndarray], np.ndarray],
    prior: _Prior,
    columns: int,
    steps: int,
) -> list[np.ndarray]:
    """Returns the posterior's median between the ends of a credible interval, for each column.

    This is probabilistic bisection (Horstein 1963), which recovers from a wrong answer: each guess
    is the posterior's median, and the answer reweighs the two halves.
    """
    edges = np.tile([0.0, 1.0], (columns, 1))
    below = edges.copy()

    def quantiles(level: float) -> np.ndarray:
        return np.array([np.interp(level, *pair) for pair in zip(below, edges, strict=True)])

    for step in range(steps):
        middle = quantiles(0.5)
        more = probability_of_more(step, prior(middle)).clip(1e-6, 1 - 1e-6)[:, None]
        edges, below = np.sort(np.c_[edges, middle]), np.sort(np.c_[below, np.full(columns, 0.5)])
        below = np.where(below < 0.5, 2 * below * (1 - more), 1 - 2 * (1 - below) * more)
    return [prior(quantiles(level)) for level in (_TAIL, 0.5, 1 - _TAIL)]
