"""Warns early that noise swamps the updates. It uses public settings and noised results only."""

import math

import numpy as np

from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.round_metrics import RoundMetrics

# Clients pull in different directions, so their mean is well short of the clip norm. The presets,
# which all train well, reach 0.5.
_MOST_NOISE = 0.6
_NEGLIGIBLE = 0.1
_ROUNDS_WATCHED = 10
# From about this noise multiplier on, the multiplier grows in proportion to the sampling rate.
_COHORT_STOPS_HELPING = 2.5


def noise_to_signal(plan: PrivacyPlan, weights: int) -> float:
    """Returns the norm of a whole run's noise, over that of its updates at their largest.

    Updates are largest if every client's has the clip norm, and all point the same way.
    """
    if plan.divisor is None:
        return 0.0
    copies = plan.trust.draws(plan.divisor)
    accumulated = np.linalg.norm(np.cumsum(_response(plan, plan.rounds)))
    noise = plan.update_noise_multiplier * math.sqrt(copies * weights) * accumulated
    return float(noise / (plan.divisor * plan.rounds))


def before_training(plan: PrivacyPlan, weights: int) -> list[str]:
    """Returns a warning, if the settings alone show that the noise is too large."""
    ratio = noise_to_signal(plan, weights)
    if ratio <= _MOST_NOISE:
        return []
    excess = ratio / _MOST_NOISE
    fewer = float(f"{weights / excess**2:.2g}")
    remedies = [
        f"a model with about {max(fewer, 1):,.0f} trainable weights or fewer",
        "a larger --epsilon",
    ]
    room = plan.clients_per_round < plan.population
    if room and (plan.noise_multiplier < _COHORT_STOPS_HELPING or plan.trust.noise_is_local):
        remedies.insert(0, "a larger --clients_per_round")
        cohort = ""
    else:
        cohort = " A larger cohort would need a larger population."
    return [
        f"Warning: noise is likely to swamp the updates. Over the run, its norm on {weights:,} "
        f"weights is {ratio:.2g} times the most that the clipped updates can add up to, and should "
        f"be below {_MOST_NOISE}. Use {', or '.join(remedies)}.{cohort}"
    ]


class NoiseWatch:
    """Notices from the first rounds that the clip norm, and so the noise, is far too large."""

    def __init__(self, plan: PrivacyPlan, weights: int) -> None:
        self._plan, self._weights = plan, weights
        self._rounds: list[RoundMetrics] = []

    def after_round(self, number: int, metrics: RoundMetrics) -> list[str]:
        """Returns a warning or none. It reads only the metrics that the guarantee covers."""
        if number > _ROUNDS_WATCHED or not self._plan.is_private:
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
        variances = scales**2 * np.cumsum(_response(plan, len(norms)) ** 2)
        # The squared norm of pure noise is chi-squared. Any excess comes from the updates.
        excess = np.mean((norms * plan.divisor) ** 2 / (self._weights * variances)) - 1
        return bool(excess < 2 * math.sqrt(2 / self._weights / len(norms)))


def _response(plan: PrivacyPlan, rounds: int) -> np.ndarray:
    """Returns the first column of the strategy's inverse: how one draw enters later rounds."""
    return plan.noise.solve(np.eye(1, rounds)[0])
