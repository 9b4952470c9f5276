"""Warns early that noise swamps the updates. It uses public settings and noised results only."""

import math

import numpy as np

from tff_adaptive.config import silo_defaults
from tff_adaptive.privacy.accumulated import noise_to_signal, response
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.round_metrics import RoundMetrics

# Clients pull in different directions, so their mean is well short of the clip norm. The presets,
# which all train well, reach 0.5.
_MOST_NOISE = 0.6
_NEGLIGIBLE = 0.1
# `additive` takes steps that shrink with its noise on all weights together, from about the first.
# Advice aims at the second.
NOISY_TABLE, QUIET_TABLE = 0.15, 0.1
_ROUNDS_WATCHED = 10
# From about this noise multiplier on, the multiplier grows in proportion to the sampling rate.
_COHORT_STOPS_HELPING = 2.5
# A larger budget protects too little to be advised.
_LARGEST_EPSILON = 20


def before_training(plan: PrivacyPlan, weights: int, is_additive: bool = False) -> list[str]:
    """Returns a warning, if the settings alone show that the noise is too large."""
    ratio = noise_to_signal(plan, weights)
    if ratio <= _MOST_NOISE:
        return []
    excess = ratio / _MOST_NOISE
    fewer = float(f"{weights / excess**2:.2g}")
    smaller = f"a model with about {max(fewer, 1):,.0f} trainable weights or fewer"
    if is_additive:
        excess = ratio * math.sqrt(weights) / QUIET_TABLE
        smaller = "fewer columns (--ignore_columns)"
    return [
        f"Warning: noise is likely to swamp the updates. Over the run, its norm on {weights:,} "
        f"weights is {ratio:.2g} times the most that the clipped updates can add up to, and should "
        f"be below {_MOST_NOISE}. Use {', or '.join([*remedies(plan, excess), smaller])}."
    ]


def remedies(plan: PrivacyPlan, excess: float) -> list[str]:
    """Returns changes of the settings or the population that divide the noise by about `excess`."""
    found = []
    if not plan.silos and plan.population <= silo_defaults.FEW_CLIENTS:
        found.append(silo_defaults.ADVICE)
    if plan.trust.noise_is_local:
        found.append("--noise_at=distributed with --secure_aggregation")
    room = plan.clients_per_round < plan.population
    if room and (plan.noise_multiplier < _COHORT_STOPS_HELPING or plan.trust.noise_is_local):
        found.append("a larger --clients_per_round")
    # The noise's variance is inversely proportional to zCDP's rho.
    log = -math.log(plan.delta)
    spent = plan.epsilon_after(plan.rounds) or 0.0
    rho = (excess * (math.sqrt(log + spent) - math.sqrt(log))) ** 2
    if (epsilon := rho + 2 * math.sqrt(rho * log)) <= _LARGEST_EPSILON:
        found.append(f"--epsilon={math.ceil(epsilon)}")
    units = float(f"{plan.units * excess:.2g}")
    return [*found, f"about {units:,.0f} {'units' if plan.silos else 'clients'}"]


class NoiseWatch:
    """Notices from the first rounds that the clip norm, and so the noise, is far too large."""

    def __init__(self, plan: PrivacyPlan, weights: int) -> None:
        self._plan, self._weights = plan, weights
        self._rounds: list[RoundMetrics] = []

    def after_round(self, number: int, metrics: RoundMetrics) -> list[str]:
        """Returns a warning or none. It reads only the metrics that the guarantee covers."""
        if number > _ROUNDS_WATCHED or not self._plan.is_private or self._plan.silos:
            return []
        self._rounds.append(metrics)
        if len(self._rounds) < _ROUNDS_WATCHED:
            return []
        if not _NEGLIGIBLE < noise_to_signal(self._plan, self._weights) <= _MOST_NOISE:
            return []
        if self._plan.clipping == "adaptive":
            sign = "hardly any update was clipped" * self._few_are_clipped()
        else:
            sign = "the mean updates could not be told from pure noise" * self._means_are_noise()
        return [
            f"Warning: noise may be swamping the updates: in the first {number} rounds, {sign}. "
            "Noise grows with the clip norm, so try a lower --clip_norm. If that does not help, "
            "use a larger --clients_per_round, a smaller model or a larger --epsilon."
        ] * bool(sign)

    def _few_are_clipped(self) -> bool:
        clipped = np.array([each.noised_clipped_fraction for each in self._rounds], float)
        return bool(clipped.mean() < (1 - self._plan.clip_quantile) / 5)

    def _means_are_noise(self) -> bool:
        plan = self._plan
        if plan.trust.noise_is_local:  # Its total depends on how many reported.
            return False
        norms, scales = np.array([(r.noised_mean_norm, r.noise_stddev) for r in self._rounds]).T
        variances = scales**2 * np.cumsum(response(plan, len(norms)) ** 2)
        # The squared norm of pure noise is chi-squared. Any excess comes from the updates.
        excess = np.mean((norms * plan.divisor) ** 2 / (self._weights * variances)) - 1
        return bool(excess < 2 * math.sqrt(2 / self._weights / len(norms)))
