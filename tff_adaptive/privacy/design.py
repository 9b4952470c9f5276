"""Chooses the bands and the strategy of correlated noise, by their expected error."""

import dataclasses
import functools
import math
from typing import Any

from tff_adaptive.privacy import calibration
from tff_adaptive.privacy.accounted import AccountedPlan
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.mechanisms.gaussian import Gaussian
from tff_adaptive.privacy.settings import DEFAULT_EPSILON, NO_DEPLOYMENT
from tff_adaptive.privacy.strategies import Objective

# Each band but the first keeps a float64 copy of the model, so more are used only on request.
_BANDS_TRIED = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)
# Fewer bands are preferred if their error is within this factor of the least.
_NEARLY_AS_GOOD = 1.005
# The search stops at bands whose error is this many times the least so far.
_CLEARLY_WORSE = 1.1
# A longer run gets the strategy of a run this long, which bounds the time to optimise it.
_LONGEST_HORIZON = 100_000


def expected_error(plan: AccountedPlan) -> float:
    """The standard deviation of the noise in one weight, as a root mean square over the rounds.

    It is in clip norms, for a server learning rate of 1.
    """
    assert plan.divisor is not None
    objective = Objective(plan.rounds, plan.server_momentum, plan.sampler.pattern(plan.rounds))
    variance = objective.variance(plan.noise.solve(objective.workload))
    draws = plan.trust.draws(plan.divisor)
    return plan.update_noise_multiplier * math.sqrt(variance * draws) / plan.divisor


def completed(plan: AccountedPlan) -> AccountedPlan:
    """Returns the plan with its limits, bands, strategy and noise, where they were left out."""
    return calibration.with_noise(_with_strategy(calibration.with_limits(plan)))


def _with_strategy(plan: AccountedPlan) -> AccountedPlan:
    mechanism, bands = plan.trust.mechanism_type(), plan.bands
    if mechanism.has_bands and bands is None:
        bands = len(plan.strategy) if plan.strategy else best_bands(plan)
    has_bands = mechanism.has_bands or plan.sampler.has_bands
    plan = dataclasses.replace(plan, bands=bands or 1 if has_bands else None)
    plan.sampler.check(plan.rounds)
    if issubclass(mechanism, Gaussian):
        return dataclasses.replace(plan, strategy=None)
    if plan.strategy is None:
        return dataclasses.replace(plan, strategy=best_strategy(plan, mechanism))
    return plan


def best_strategy(plan: AccountedPlan, mechanism: type[Mechanism]) -> tuple[float, ...]:
    rounds = min(plan.rounds, _LONGEST_HORIZON)
    objective = Objective(rounds, plan.server_momentum, plan.sampler.strategy_pattern(rounds))
    return _optimized(mechanism, objective, plan.bands)


def best_bands(plan: AccountedPlan) -> int:
    """Returns the bands with the least expected error at the plan's budget."""

    def bare(**changes: Any) -> AccountedPlan:
        changes |= NO_DEPLOYMENT | {"secure_aggregation": False}
        return _with_strategy(dataclasses.replace(plan, **changes))

    budget = plan.budget
    if budget is None:  # The noise was given, so compare at what it would spend in one band.
        spent = bare(bands=1).epsilon_after(plan.rounds) or math.inf
        budget = spent if math.isfinite(spent) else DEFAULT_EPSILON
    most = int(min(plan.sampler.most_bands, plan.rounds, _BANDS_TRIED[-1]))
    candidates = {min(each, most) for each in _BANDS_TRIED}
    if plan.sampler.has_bands:  # A last turn that is cut short costs as much as a whole one.
        candidates = {math.ceil(plan.rounds / math.ceil(plan.rounds / b)) for b in candidates}
    errors: dict[int, float] = {}
    noise = 1.0
    # Calibrating is the slow part. So begin with the most bands, which long runs usually want, and
    # start each search from the last one's answer.
    for bands in sorted(candidates, reverse=True):
        draft = bare(bands=bands, epsilon=None, noise_multiplier=noise)
        noise = calibration.noise_for(draft, budget, guess=noise)
        errors[bands] = expected_error(dataclasses.replace(draft, noise_multiplier=noise))
        if errors[bands] > _CLEARLY_WORSE * min(errors.values()):
            break
    return min(b for b, error in errors.items() if error <= _NEARLY_AS_GOOD * min(errors.values()))


@functools.lru_cache(maxsize=64)
def _optimized(
    mechanism: type[Mechanism], objective: Objective, bands: int | None
) -> tuple[float, ...]:
    return mechanism.optimize(objective, bands)
