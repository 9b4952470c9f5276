"""A lower bound on epsilon from one run, which holds however the canaries depend on each other.

A canary is *flagged* when its score passes a threshold. Suppose that, whatever the run released, a
direction that played no part in it is flagged with probability at most `a`. Remove one canary,
zero its updates or replace it by another client, and its direction is such a one. So if the run is
(epsilon, delta)-private, then for any event `E` about the other canaries,

    P(this canary is flagged and E) <= e^epsilon * a * P'(E) + delta,

where `P'` is the run without it. Summing over `n` canaries, with `E` that `h - 1` of the others
are flagged, bounds the probability `T(n, h)` that at least `h` of them are:

    T(n, h) <= n / h * (e^epsilon * a * T(n - 1, h - 1) + delta),    T(n, 0) = 1.

A binomial interval would be narrower, but canaries that share one run are not independent trials.
"""

import math

from scipy import optimize, stats


def flagging_probability(
    flagged: int, canaries: int, false_rate: float, epsilon: float, delta: float
) -> float:
    """Bounds the probability that a private run has at least `flagged` of its canaries flagged."""
    each, bound = math.exp(epsilon) * false_rate, 1.0
    for count in range(1, flagged + 1):
        bound = min(1.0, (canaries - flagged + count) / count * (each * bound + delta))
    return bound


def refuted_epsilon(
    flagged: int, canaries: int, false_rate: float, delta: float, error: float
) -> float:
    """Returns the epsilon below which so many are flagged with probability under `error`."""

    def excess(epsilon: float) -> float:
        return flagging_probability(flagged, canaries, false_rate, epsilon, delta) - error

    if excess(0.0) >= 0:
        return 0.0
    return optimize.brentq(excess, 0.0, -math.log(false_rate), xtol=1e-6)


def false_rate_bound(rank: int, absent: int, error: float) -> float:
    """Bounds the probability of passing the `rank`th highest of `absent` independent scores.

    This is the Clopper-Pearson limit, which fails with probability `error`.
    """
    return float(stats.beta.isf(error, rank, absent + 1 - rank))
