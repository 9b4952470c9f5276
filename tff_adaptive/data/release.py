"""The one mechanism through which anything is learned from the data before training."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from tff_adaptive.keys import derive_key

# Returns a total with Gaussian noise of a standard deviation, drawn with a key.
AddNoise = Callable[[np.ndarray, float, np.ndarray], np.ndarray]


@dataclasses.dataclass
class _Budget:
    """The sum of `stddev**-2` that all the parts of one release may still spend."""

    left: float


@dataclasses.dataclass(frozen=True)
class Release:
    """A Gaussian mechanism, for sums to which each unit adds a vector of norm at most 1.

    Releases with standard deviations `s_i` compose exactly to one with `(sum s_i^-2)^-1/2`, even
    where each sum, and its share, is chosen from the results before it (Smith and Thakurta 2022).
    So parts whose shares add up to 1 cost what the whole does.

    Attributes:
        stddev: 0 gives exact results. Infinity gives only zeros, so every vote takes its default.
        delta: The probability with which a name that one unit alone holds may come out.
        silos: Each unit's silo, if each silo adds noise of its own before the totals are added.
    """

    stddev: float = 0.0
    delta: float = 0.0
    secret: bytes = dataclasses.field(default=b"", repr=False)
    add_noise: AddNoise | None = None
    silos: np.ndarray | None = None
    purpose: tuple[str, ...] = ("schema",)
    budget: _Budget | None = None

    def __post_init__(self) -> None:
        if self.budget is None and self.stddev:
            object.__setattr__(self, "budget", _Budget(self.stddev**-2))

    @property
    def deviation(self) -> float:
        """The standard deviation of the noise on a total."""
        return self.stddev * math.sqrt(1 if self.silos is None else self.silos.max() + 1)

    def part(self, name: str, share: float, of_delta: float = 1.0) -> "Release":
        """Returns a release with shares of this one's budget and delta, and noise of its own."""
        stddev = self.stddev and (self.stddev / math.sqrt(share) if share else math.inf)
        purpose = (*self.purpose, name)
        return dataclasses.replace(
            self, stddev=stddev, delta=self.delta * of_delta, purpose=purpose
        )

    def rest(self, name: str, of_delta: float) -> "Release":
        """Returns a release with all the budget that the parts so far have left."""
        share = self.budget.left * self.stddev**2 if self.budget and self.budget.left > 0 else 0
        return self.part(name, share, of_delta)

    def noised(self, total: np.ndarray) -> np.ndarray:
        """Returns a total with noise, and charges that to the budget."""
        return self._noised(total, self.deviation)

    def _noised(self, total: np.ndarray, deviation: float) -> np.ndarray:
        total = np.asarray(total, np.float64)
        if deviation in (0, math.inf):
            return np.zeros_like(total) if deviation else total
        assert self.budget is not None and self.add_noise is not None
        self.budget.left -= self.stddev**-2
        if self.budget.left < -1e-9 * self.stddev**-2 - 1e-12:
            raise AssertionError(f"{self.purpose} would spend more than the release is charged.")
        # Runs with one seed share draws only where they add them at one scale to the same sums.
        sums = hashlib.sha256(total.tobytes()).hexdigest()
        key = derive_key(self.secret, *self.purpose, repr(float(deviation)), sums)
        return self.add_noise(total, deviation, key) if total.size else total

    def vote(self, units: np.ndarray, answers: np.ndarray, options: int) -> np.ndarray:
        """Returns how many units give each answer. A unit's rows share its one vote.

        `units` and `answers` have a number for each row. A negative answer abstains.
        """
        given = answers >= 0
        units, answers = units[given].astype(np.int64), answers[given]
        size = int(units.max(initial=0)) + 1
        counts = np.bincount(units * options + answers, minlength=size * options)
        counts = counts.reshape(size, options)
        return self.noised((counts / counts.sum(axis=1, keepdims=True).clip(1)).sum(axis=0))

    def count(self, holds: np.ndarray) -> float:
        """Returns how many units hold something, from a boolean or a fraction for each."""
        return float(self.noised(np.array([np.clip(holds, 0, 1).sum()]))[0])

    def names(
        self, columns: Sequence[tuple[np.ndarray, np.ndarray]], per_unit: int
    ) -> list[np.ndarray]:
        """Returns the names that enough units hold in each column, with the commonest first.

        This is the weighted Gaussian mechanism for private set union (Gopi et al. 2020): a unit
        spreads a vector of norm 1 evenly over its names, and a name comes out if its noised total
        passes a threshold. A silo gives only the names that pass among its own units.

        Args:
            columns: For each, a unit and a name for every row. Names are positions in a sorted
                list, or negative for none.
            per_unit: A unit gives at most this many names in a column: its own commonest.
        """
        pairs = [commonest(*column, per_unit if self.stddev else None) for column in columns]
        sizes = np.bincount(np.concatenate([units for units, _ in pairs]))
        # Where one unit replaces another, each may hold names alone. So each gets half of delta.
        least = threshold(self.stddev, per_unit * len(columns), self.delta / 2)
        candidates, totals = [], []
        for units, codes in pairs:
            width = int(codes.max(initial=0)) + 1
            silos = 0 if self.silos is None else self.silos[units].astype(np.int64)
            held, inverse = np.unique(silos * width + codes, return_inverse=True)
            candidates.append(held % width)
            totals.append(np.bincount(inverse, 1 / np.sqrt(sizes[units]), len(held)))
        noised = self._noised(np.concatenate(totals), self.stddev)
        chosen = []
        ends = np.cumsum(list(map(len, totals)))[:-1]
        for codes, total in zip(candidates, np.split(noised, ends), strict=True):
            passed = np.bincount(codes[total > least], total[total > least])
            chosen.append(np.argsort(-passed, kind="stable")[: np.count_nonzero(passed)])
        return chosen


def threshold(stddev: float, most: int, delta: float) -> float:
    """Returns a total that any name of one unit alone passes with probability at most `delta`.

    A unit with `t` names, of at most `most`, adds `1 / sqrt(t)` to each.
    """
    if stddev in (0, math.inf):
        return stddev
    import scipy.special

    names = np.arange(1, most + 1)
    return float(np.max(names**-0.5 - stddev * scipy.special.ndtri(delta / names)))


def commonest(
    units: np.ndarray, codes: np.ndarray, most: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of a unit and a name. Names break ties, so other units play no part."""
    known, width = codes >= 0, int(codes.max(initial=0)) + 1
    pairs, counts = np.unique(
        units[known].astype(np.int64) * width + codes[known], return_counts=True
    )
    units, codes = np.divmod(pairs[np.lexsort((-counts, pairs // width))], width)
    kept = np.arange(len(units)) - np.searchsorted(units, units) < (most or len(units))
    return units[kept], codes[kept]
