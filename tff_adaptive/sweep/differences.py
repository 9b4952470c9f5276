"""Which differences between methods are larger than the seeds' own spread."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from scipy import special

from tff_adaptive.sweep.measures import Measure
from tff_adaptive.sweep.standings import Outcome, Standing

LEVEL = 0.05
METHOD = f"Welch's t-test at level {LEVEL}, with Holm's correction over a condition's pairs"


@dataclasses.dataclass(frozen=True)
class Entry:
    """A method's test results under one condition.

    Attributes:
      behind: How far its mean is below the best.
      p_value: Of that difference, corrected. None for the best, or if either has only one run.
    """

    method: str
    outcome: Outcome
    behind: float
    p_value: float | None

    @property
    def is_worse(self) -> bool:
        return self.p_value is not None and self.p_value < LEVEL


def by_condition(standings: Sequence[Standing], measure: Measure) -> dict[str, list[Entry]]:
    """Returns the methods that have a result in `measure`, each compared with the best."""
    found: dict[str, list[tuple[str, Outcome]]] = {}
    for standing in standings:
        for outcome in standing.reported:
            if outcome.measure == measure and _values(outcome):
                found.setdefault(standing.condition, []).append((standing.label(outcome), outcome))
    return {condition: _compared(methods) for condition, methods in found.items()}


def _values(outcome: Outcome) -> list[float]:
    found = (run.summary.get(outcome.measure.test) for run in outcome.finished)
    return [value for value in found if value is not None]


def _compared(methods: Sequence[tuple[str, Outcome]]) -> list[Entry]:
    samples = [_values(outcome) for _, outcome in methods]
    means = [float(np.mean(sample)) for sample in samples]
    repeated = [place for place, sample in enumerate(samples) if len(sample) > 1]
    # The best is known only afterwards, so every pair counts towards the correction.
    raw = {(a, b): welch(samples[a], samples[b]) for a, b in itertools.combinations(repeated, 2)}
    corrected, largest = {}, 0.0
    for rank, pair in enumerate(sorted(raw, key=raw.__getitem__)):
        largest = corrected[frozenset(pair)] = min(1.0, max(largest, (len(raw) - rank) * raw[pair]))
    best = int(np.argmax(means))
    return [
        Entry(name, outcome, means[best] - means[place], corrected.get(frozenset((best, place))))
        for place, (name, outcome) in enumerate(methods)
    ]


def welch(first: Sequence[float], second: Sequence[float]) -> float:
    """Returns the two-sided p-value for equal means. Runs may have no spread at all."""
    variances = np.array([np.var(sample, ddof=1) / len(sample) for sample in (first, second)])
    gap = abs(np.mean(first) - np.mean(second))
    if variances.sum() < 1e-24:
        return float(gap < 1e-12)
    freedom = variances.sum() ** 2 / (variances**2 / [len(first) - 1, len(second) - 1]).sum()
    return float(2 * special.stdtr(freedom, -gap / np.sqrt(variances.sum())))
