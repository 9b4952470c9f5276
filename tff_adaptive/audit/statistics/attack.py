"""The attack on canaries, and what its success says of epsilon (after Andrew et al. 2023).

It is told no more of who took part when than the guarantee allows an adversary to know.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import dp_accounting
import numpy as np
from scipy import optimize

from tff_adaptive.audit.statistics.bound import false_rate_bound, refuted_epsilon
from tff_adaptive.audit.statistics.cosines import View
from tff_adaptive.audit.statistics.turns import Turns
from tff_adaptive.privacy.accounting import Accountant, Charge

CONFIDENCE = 0.95
ABSENT_CANARIES = 200_000
# The thresholds on offer let through these shares of the absent canaries; the last, none.
_FALSE_RATES = (0.2, 0.02, 0.002, 0.0002, 0.0)
# The canaries that choose among them share a run with those that are scored, so each threshold
# pays its own part of the error: a fifth for its false rate, and the rest for the count.
_RATE_ERROR = 0.2 * (1 - CONFIDENCE) / len(_FALSE_RATES)
_COUNT_ERROR = 0.8 * (1 - CONFIDENCE) / len(_FALSE_RATES)
_FAINTEST = 1e-3


@dataclasses.dataclass(frozen=True, eq=False)
class Finding:
    """How well one adversary tells the canaries that took part from those that did not.

    Attributes:
      estimate_range: The estimate, with the fitted signal two standard errors down and up.
      largest_bound: What `lower_bound` would be if every canary beat all the absent ones.
      flagged: How many of `scores` are above `threshold`.
      false_rate: A bound on the probability that an absent canary is.
      scores: Of the canaries that took part, less those that tuned the attack.
      scores_are_cosines: If not, they are log-likelihood ratios.
    """

    estimate: float
    estimate_range: tuple[float, float]
    lower_bound: float
    largest_bound: float
    threshold: float
    flagged: int
    false_rate: float
    scores: np.ndarray
    absent_scores: np.ndarray
    scores_are_cosines: bool


class _Evidence(NamedTuple):
    """A row for each canary, and a column for each turn that it may have used.

    An entry of `values` is normal with the variance in `variances`. Its mean is the signal times
    that variance if the canary used the turn, and otherwise 0.
    """

    values: np.ndarray
    variances: np.ndarray

    def rows(self, which: slice) -> "_Evidence":
        return _Evidence(self.values[which], self.variances[which])

    @property
    def strongest(self) -> float:
        """The largest signal that any one entry suggests. Faint turns count as a hundredth."""
        return float((self.values / np.maximum(self.variances, 0.01)).max())


def attack(
    releases: np.ndarray,
    keys: Sequence[np.ndarray],
    rng: np.random.Generator,
    *,
    delta: float,
    rate: float = 1.0,
    measured_rate: float | None = None,
    turns: Turns | None = None,
    absent: int = ABSENT_CANARIES,
) -> Finding:
    """Looks for the canaries with these keys in the rows of `releases`.

    Args:
      rate: The probability that a canary uses a turn, as public settings give it.
      measured_rate: How often they really did. It enters the estimate, and not the bound.
      turns: The canaries' turns. By default, each release is a turn of every canary.
      absent: How many canaries that took no part to compare with.
    """
    view = View(releases)
    by_cosine = view.count == 1 and turns is None

    def evidence_in(cosines: np.ndarray, groups: np.ndarray | None = None) -> _Evidence:
        if turns is None:
            return _Evidence(cosines, np.broadcast_to(1.0, cosines.shape))
        if groups is None:  # Absent canaries get their groups as the others did.
            groups = rng.integers(len(turns.filters), size=len(cosines))
        return _Evidence(*turns.matched(cosines, groups))

    def score(rows: _Evidence) -> np.ndarray:
        if by_cosine:  # The likelihood ratio rises with the cosine, so they flag alike.
            return rows.values[:, 0] / math.sqrt(view.dimension)
        return _log_ratio(rows, signal, rate)

    evidence = evidence_in(view.cosines(keys), turns.groups if turns else None)
    tuning = len(keys) // 4
    signal = max(_fitted_signal(evidence.rows(slice(tuning)), rate), _FAINTEST)
    tuning_scores, scores = np.split(score(evidence), [tuning])
    blocks = view.absent_cosines(absent, rng)
    absent_scores = np.sort(np.concatenate([score(evidence_in(block)) for block in blocks]))
    ranks = [max(1, round(share * absent)) for share in _FALSE_RATES]
    # Scores that are equal but for float32's rounding must not pass one another.
    margin = 1e-6 * np.abs(absent_scores).max()
    offers = [(absent_scores[-r] + margin, false_rate_bound(r, absent, _RATE_ERROR)) for r in ranks]

    def bound(flagged: int, false_rate: float) -> float:
        return refuted_epsilon(flagged, len(scores), false_rate, delta, _COUNT_ERROR)

    def promise(offer: tuple[float, float]) -> float:
        # Less two standard deviations, or a few lucky canaries would win it for a strict threshold.
        flagged = np.count_nonzero(tuning_scores > offer[0])
        likely = max(flagged - 2 * math.sqrt(flagged * (1 - flagged / len(tuning_scores))), 0)
        return bound(int(likely * len(scores) / len(tuning_scores)), offer[1])

    threshold, false_rate = max(offers, key=promise)
    flagged = int(np.count_nonzero(scores > threshold))
    low, estimate, high = _estimates(
        evidence, rate if measured_rate is None else measured_rate, delta
    )
    return Finding(
        estimate=estimate,
        estimate_range=(low, high),
        lower_bound=bound(flagged, false_rate),
        largest_bound=bound(len(scores), offers[-1][1]),
        threshold=float(threshold),
        flagged=flagged,
        false_rate=false_rate,
        scores=scores,
        absent_scores=absent_scores,
        scores_are_cosines=by_cosine,
    )


def _log_ratio(evidence: _Evidence, signal: float, rate: float) -> np.ndarray:
    """Each row's log-likelihood ratio of using each turn with probability `rate` to using none."""
    present = math.log(rate) + signal * (evidence.values - signal * evidence.variances / 2)
    return (present if rate >= 1 else np.logaddexp(math.log1p(-rate), present)).sum(axis=1)


def _fitted_signal(evidence: _Evidence, rate: float) -> float:
    """Returns the likeliest shift of a cosine in a turn that its canary used."""

    def misfit(signal: float) -> float:
        return -float(_log_ratio(evidence, signal, rate).sum())

    # A mixture's likelihood can have several peaks, so a grid picks the one to climb.
    grid = [0.0, *np.geomspace(_FAINTEST, max(evidence.strongest, 1.0), 30)]
    best = int(np.argmin([misfit(signal) for signal in grid]))
    around = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    return float(optimize.minimize_scalar(misfit, bounds=around, method="bounded").x)


def _estimates(evidence: _Evidence, rate: float, delta: float) -> list[float]:
    """Returns the epsilon of the sampled Gaussian mechanism that fits best: low, likeliest, high.

    Fitting one Gaussian to each canary's largest cosine would instead measure how far the law of
    a maximum is from Gaussian, and find an epsilon where nothing leaks.
    """
    if not rate:
        return [0.0] * 3
    signal, step = _fitted_signal(evidence, rate), 1e-3
    below, at, above = (_log_ratio(evidence, signal + s, rate) for s in (-step, 0, step))
    # The sandwich formula, by canary, which does not take a canary's rounds to be independent.
    slopes, curvature = (above - below) / (2 * step), (above - 2 * at + below).sum() / step**2
    error = float(np.linalg.norm(slopes) / max(-curvature, 1e-12))
    strongest = max(signal, evidence.strongest)
    signals = signal - 2 * error, signal, min(signal + 2 * error, strongest)
    return [_epsilon(each, rate, evidence.values.shape[1], delta) for each in signals]


def _epsilon(signal: float, rate: float, turns: int, delta: float) -> float:
    if signal < _FAINTEST:
        return 0.0
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(1 / signal))
    return Accountant(delta).epsilon(Charge((dp_accounting.SelfComposedDpEvent(step, turns),)))
