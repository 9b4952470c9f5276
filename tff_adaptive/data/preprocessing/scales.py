"""Finds each column's centre and spread privately, with no range given.

Two noised histograms alternate. One of the distances from the present centre, on a logarithmic
grid, gives the spread. One of the values, on an even grid of a few spreads, gives a better centre.
The centre starts at 0, so the first pair finds a column's order of magnitude, and later pairs close
in on values that lie far from 0, such as years. A value beyond a grid counts in its last bin, so
however extreme a client's values are, it adds a vector of norm at most 1.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse

from tff_adaptive.data.release import Release

# Each pair's shares of the budget. Few columns need the last pairs, so these cost little.
_SHARES = ((0.27, 0.2), (0.22, 0.15), (0.06, 0.04), (0.035, 0.025))
_BASE = 4.0
_DISTANCES = _BASE ** np.arange(-24, 33)
_STEPS = np.linspace(-4, 4, 17)
# In standard deviations of the noise: a bin that surely holds values, and one beside such a bin.
_SURE, _LIKELY = 3.7, 1.5
# Bins with less than this share of the fullest, or further from it than this, hold outliers.
_RARE, _FAR = 0.02, 2
# A column is settled once a pair no longer narrows its spread by this factor.
_NARROWING = 2


@dataclasses.dataclass(frozen=True)
class Scale:
    """A column's values lie about `spread` from `centre`."""

    centre: float = 0.0
    spread: float = 1.0


def estimate(
    columns: Sequence[np.ndarray], owners: np.ndarray, weights: Sequence[float], release: Release
) -> list[Scale | None]:
    """Returns each column's scale, or None if the noise hides it.

    Args:
      columns: Values, with NaN for gaps.
      owners: The client of each value.
      weights: The columns' shares of the budget are in these proportions.
    """
    found: list[Scale | None] = [None] * len(columns)
    unsettled = list(range(len(columns)))
    for number, shares in enumerate(_SHARES):
        total = sum(weights[i] for i in unsettled)
        before = list(found)
        for i in unsettled:
            of_spread, of_centre = (
                release.part(f"{what} {number} {i}", share * weights[i] / total)
                for what, share in zip(("spread", "centre"), shares, strict=True)
            )
            found[i] = _refined(found[i], columns[i], owners, of_spread, of_centre)
        unsettled = [i for i in unsettled if _may_narrow(before[i], found[i])]
    return found


def _may_narrow(before: Scale | None, after: Scale | None) -> bool:
    if after is None:
        return False
    if before is None:  # Distances from 0 were the right ones, if the centre is near it.
        return abs(after.centre) > 0.4 * after.spread
    return after.spread * _NARROWING < before.spread


def _refined(
    scale: Scale | None,
    values: np.ndarray,
    owners: np.ndarray,
    of_spread: Release,
    of_centre: Release,
) -> Scale | None:
    centre = scale.centre if scale else 0.0
    offsets = values.astype(np.float64) - centre
    # A value at the centre says nothing of the spread, and most of a sparse column's are there.
    with np.errstate(divide="ignore"):
        logs = np.log(np.where(offsets == 0, np.nan, np.abs(offsets)) / _DISTANCES[0])
    counts = _clear_bins(logs / np.log(_BASE), owners, len(_DISTANCES), of_spread, _FAR)
    if counts is None:
        return scale
    # The mean distance, which noise in a far bin moves less than the root mean square.
    spread = float(np.average(_DISTANCES, weights=counts))
    # Closer in, float32 values no longer differ.
    spread = max(spread, abs(centre) * 2.0**-22)

    positions = (offsets / spread - _STEPS[0]) / (_STEPS[1] - _STEPS[0])
    counts = _clear_bins(positions, owners, len(_STEPS), of_centre, len(_STEPS))
    if counts is not None:
        centre += spread * float(np.average(_STEPS, weights=counts))
    return Scale(centre, spread)


def histogram(positions: np.ndarray, owners: np.ndarray, bins: int) -> np.ndarray:
    """Returns the sum of the clients' histograms, each scaled to norm 1.

    A position between two bins is shared between them, and NaN counts nowhere.
    """
    known = ~np.isnan(positions)
    positions, owners = positions[known].clip(0, bins - 1), owners[known]
    below = np.minimum(positions.astype(np.int64), bins - 2)
    upper = positions - below
    each = scipy.sparse.csr_matrix(
        (np.r_[1 - upper, upper], (np.r_[owners, owners], np.r_[below, below + 1])),
        shape=(owners.max(initial=0) + 1, bins),
    )
    norms = np.sqrt(each.power(2) @ np.ones(bins))
    return each.T @ (1 / np.where(norms > 0, norms, 1))


def _clear_bins(
    positions: np.ndarray, owners: np.ndarray, bins: int, release: Release, reach: int
) -> np.ndarray | None:
    """Returns the noised histogram with 0 wherever noise may be all there is, if anything stays."""
    counts, noise = release.noised(histogram(positions, owners, bins)), release.deviation
    # Values fill neighbouring bins, so a pair of them stands out sooner than one.
    pairs = np.convolve(counts, [1, 1], "valid") / np.sqrt(2)
    peak = int(np.argmax(pairs))
    peak += int(counts[peak + 1] > counts[peak])
    if max(pairs.max(), counts[peak]) <= _SURE * noise:
        return None
    common = counts > _RARE * counts[peak]
    kept = common & (counts > _SURE * noise) & (np.abs(np.arange(bins) - peak) <= reach)
    for side in (range(peak, bins), range(peak, -1, -1)):
        run = itertools.takewhile(lambda i: common[i] and counts[i] > _LIKELY * noise, side)
        kept[list(run)] = True
    return np.where(kept, counts - noise, 0.0)
