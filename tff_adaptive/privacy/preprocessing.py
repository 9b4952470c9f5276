"""The cost of Gaussian releases over all units: columns' means before training, metrics after."""

import functools
import math

import dp_accounting

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import accounting, catalog
from tff_adaptive.privacy.accounting import Accountant, Charge, Event
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.plan_settings import PlanSettings
from tff_adaptive.privacy.settings import PrivacySettings


def charge(plan: PlanSettings, neighbours: Neighbours) -> Charge:
    """Every unit is in the release, so sampling earns no credit. Each silo makes its own."""
    events = _events(plan.preprocessing_noise_multiplier, plan, neighbours)
    return Charge(events, delta=plan.silos_per_unit * plan.preprocessing_delta)


def charge_for_metrics(plan: PlanSettings, neighbours: Neighbours) -> Charge:
    return Charge(_events(plan.metrics_noise_multiplier, plan, neighbours))


def _events(noise: float | None, plan: PlanSettings, neighbours: Neighbours) -> tuple[Event, ...]:
    if noise is None:
        return ()
    return (dp_accounting.GaussianDpEvent(noise / neighbours.distance),) * plan.silos_per_unit


def noise_multiplier_for_share(
    settings: PrivacySettings, share: float, population: int, *, epsilon: float | None = None
) -> float:
    """Returns the `preprocessing_noise_multiplier` that takes `share` of the privacy budget.

    Shares are measured in zCDP's rho, which adds up: the whole budget is the rho of the one
    Gaussian release that would spend all of epsilon.

    Args:
      epsilon: The budget to take a share of, if `settings` give a noise multiplier and no budget.
    """
    budget = settings.deployment_epsilon or settings.budget or epsilon
    if not budget or not 0 < share < 1:
        raise ValueError(f"Expected a budget and a share between 0 and 1: {budget}, {share}.")
    distance = catalog.SAMPLERS[settings.sampling].load().neighbours.distance
    noise = (
        _noise_for_whole_budget(budget, settings.delta_for(population))
        * distance
        / math.sqrt(share)
    )
    if settings.deployment_epsilon and settings.deployment_population:
        noise *= population / settings.deployment_population
    return float(f"{noise:.4g}")


def share_taken(plan: PlanSettings, neighbours: Neighbours, spent: float | None) -> float | None:
    """Returns preprocessing's share of the epsilon `spent`, as `noise_multiplier_for_share` has."""
    if plan.preprocessing_noise_multiplier is None or not spent or math.isinf(spent):
        return None
    noise = plan.preprocessing_noise_multiplier / neighbours.distance / plan.silos_per_unit**0.5
    return min(1.0, (_noise_for_whole_budget(spent, plan.delta) / noise) ** 2)


@functools.lru_cache
def _noise_for_whole_budget(epsilon: float, delta: float) -> float:
    def spent(noise: float) -> float:
        return Accountant(delta).epsilon(Charge((dp_accounting.GaussianDpEvent(noise),)))

    noise = accounting.calibrate(spent, epsilon)
    if noise is None:
        raise UserError(f"No noise reaches --epsilon={epsilon:g} at --delta={delta:g}.")
    return noise
