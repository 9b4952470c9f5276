"""How much noise a whole run puts on the weights."""

import math

import numpy as np

from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.silos import Silo


def noise_to_signal(plan: PrivacyPlan, weights: int) -> float:
    """Returns the norm of a whole run's noise, over that of its updates at their largest.

    Updates are largest if every client's has the clip norm, and all point the same way.
    """
    if plan.divisor is None:
        return 0.0
    if plan.silos:  # Shared noise is as large for every silo as it is for them all.
        steps = plan.rounds * plan.steps_per_round
        each = [noise_in_silo(silo, steps) * silo.units / plan.units for silo in plan.silos]
        return math.sqrt(weights) * (each[0] if plan.trust.silos_share_noise else math.hypot(*each))
    copies = plan.trust.draws(plan.divisor)
    accumulated = np.linalg.norm(np.cumsum(response(plan, plan.rounds)))
    noise = plan.update_noise_multiplier * math.sqrt(copies * weights) * accumulated
    return float(noise / (plan.divisor * plan.rounds))


def noise_in_silo(silo: Silo, steps: int) -> float:
    """Returns the noise on a silo's own mean gradient, averaged over its steps, in clip norms."""
    return silo.noise_multiplier / (silo.expected_batch * math.sqrt(steps))


def response(plan: PrivacyPlan, rounds: int) -> np.ndarray:
    """Returns the first column of the strategy's inverse: how one draw enters later rounds."""
    return plan.noise.solve(np.eye(1, rounds)[0])
