"""Warns early that noise swamps the updates. It uses public settings and noised results only."""

import math

import numpy as np

from tff_adaptive.privacy.plan import PrivacyPlan

# Clients pull in different directions, so their mean is seldom half as long as the clip norm.
_MOST_NOISE = 0.5
_ROUNDS_WATCHED = 10
# From about this noise multiplier on, the multiplier grows in proportion to the sampling rate.
_COHORT_STOPS_HELPING = 2.5


def noise_to_signal(plan: PrivacyPlan, weights: int) -> float:
    """Returns the norm of a whole run's noise, over that of its updates at their largest.

    Updates are largest if every client's has the clip norm, and all point the same way.
    """
    if plan.divisor is None:
        return 0.0
    copies = plan.divisor if plan.noise_at == "client" else 1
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
    if room and (plan.noise_multiplier < _COHORT_STOPS_HELPING or plan.noise_at == "client"):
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
    """Notices that the first rounds' means look like pure noise, as with a far too large clip."""

    def __init__(self, plan: PrivacyPlan, weights: int) -> None:
        self._plan, self._weights = plan, weights
        self._excess: list[float] = []

    def after_round(self, number: int, mean_norm: float | None, stddev: float | None) -> list[str]:
        """Takes the norm of a round's noised mean and the noise's scale. May return a warning."""
        plan, weights = self._plan, self._weights
        # Clients' own noise adds up to an amount that depends on how many reported.
        if number > _ROUNDS_WATCHED or mean_norm is None or not stddev or plan.noise_at == "client":
            return []
        assert plan.divisor is not None
        noise = stddev * np.linalg.norm(_response(plan, number)) / plan.divisor
        self._excess.append(float(mean_norm**2 / (weights * noise**2) - 1))
        if len(self._excess) < _ROUNDS_WATCHED or before_training(plan, weights):
            return []
        # Pure noise has a chi-squared norm. The excess is the updates' share of the squared norm.
        error = 3 * math.sqrt(2 / weights / _ROUNDS_WATCHED)
        excess = float(np.mean(self._excess))
        if excess > error or (max(excess, 0) + error) * plan.rounds * _MOST_NOISE**2 > 1:
            return []
        return [
            f"Warning: noise swamps the updates: the means of the first {number} rounds cannot be "
            "told from pure noise. Unless the model has nothing left to learn, lower --clip_norm "
            "or raise the clients' learning rate. If that does not help, use a larger "
            "--clients_per_round, a smaller model or a larger --epsilon."
        ]


def _response(plan: PrivacyPlan, rounds: int) -> np.ndarray:
    """Returns the first column of the strategy's inverse: how one draw enters later rounds."""
    return plan._mechanism.solve(np.eye(1, rounds)[0])
