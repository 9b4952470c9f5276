"""A larger deployment whose noised mean has the same noise as the simulated run's.

Its epsilon is a projection. It is no guarantee for the model that the simulation trains.
"""

import dataclasses
import math
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import calibration, design
from tff_adaptive.privacy.accounted import AccountedPlan
from tff_adaptive.privacy.settings import NO_DEPLOYMENT, NOISE_RANGE


def with_noise_of_deployment(plan: AccountedPlan) -> AccountedPlan:
    """Calibrates the deployment, and gives the run the matching noise, its bands and strategy."""
    plan = calibration.with_limits(plan)
    deployment = _deployment(plan, epsilon=plan.deployment_epsilon)
    most = plan.sampler.most_bands
    if plan.bands is None and (deployment.bands or 0) > most:
        deployment = _deployment(plan, epsilon=plan.deployment_epsilon, bands=most)
    noise = deployment.noise_multiplier * _noise_ratio(plan, deployment)
    if not NOISE_RANGE[0] <= noise <= NOISE_RANGE[1]:
        raise UserError(
            f"--deployment_cohort={plan.deployment_cohort} would give this run the noise "
            f"multiplier {noise:.3g}. Bring --clients_per_round closer to it."
        )
    chosen: dict[str, Any] = {"bands": deployment.bands, "strategy": deployment.strategy}
    return dataclasses.replace(plan, noise_multiplier=noise, deployment_epsilon=None, **chosen)


def matching_deployment(plan: AccountedPlan) -> AccountedPlan:
    """Returns the deployment's plan, for the noise and the strategy that `plan` has."""
    ratio = _noise_ratio(plan, _deployment(plan, noise_multiplier=NOISE_RANGE[1]))
    return _deployment(plan, noise_multiplier=float(f"{plan.noise_multiplier / ratio:.12g}"))


def _noise_ratio(plan: AccountedPlan, deployment: AccountedPlan) -> float:
    """The run's noise multiplier over the deployment's, for equal noise on their means."""
    assert plan.divisor is not None and deployment.divisor is not None
    draws = deployment.trust.draws(deployment.divisor) / plan.trust.draws(plan.divisor)
    return plan.divisor / deployment.divisor * math.sqrt(draws)


def _deployment(plan: AccountedPlan, **changes: Any) -> AccountedPlan:
    population, cohort = plan.deployment_population, plan.deployment_cohort
    assert population is not None and cohort is not None
    larger: dict[str, Any] = {"population": population, "clients_per_round": cohort}
    if plan.quorum is not None:
        larger["quorum"] = max(1, round(plan.quorum * cohort / plan.clients_per_round))
    if plan.preprocessing_noise_multiplier is not None:
        scale = population / plan.population  # Preprocessing takes means over the population.
        larger["preprocessing_noise_multiplier"] = plan.preprocessing_noise_multiplier * scale
    changes = {"epsilon": None, "noise_multiplier": None, **larger, **NO_DEPLOYMENT, **changes}
    try:
        return design.completed(dataclasses.replace(plan, **changes))
    except UserError as error:
        raise UserError(f"The deployment cannot be planned. {error}") from None
