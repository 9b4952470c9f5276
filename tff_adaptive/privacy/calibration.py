"""Chooses a plan's limits on participation, and its noise. Each function returns a new plan."""

import dataclasses
import math
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import abandonment, accounting, preprocessing, search
from tff_adaptive.privacy.accounted import AccountedPlan
from tff_adaptive.privacy.silos import Silo


def with_limits(plan: AccountedPlan) -> AccountedPlan:
    """Fills in the sampler's limits and secure aggregation's, and checks that they can be met."""
    # A copy made with other sizes chooses anew what the original chose for itself.
    limits: dict[str, Any] = {name: None for name, _ in plan.defaults_used if plan.chose(name)}
    plan = dataclasses.replace(plan, **limits)
    defaults = plan.sampler.defaults()
    used = {name: value for name, value in defaults.items() if getattr(plan, name) is None}
    limits = {n: None for n in ("min_separation", "max_participations") if n not in defaults}
    if plan.max_dropout_fraction is None:
        fraction = plan.turnout.least_dropout_fraction(plan.max_colluding_fraction)
        limits["max_dropout_fraction"] = 0.0 if plan.silo_units else fraction
    limits.update(used, defaults_used=tuple(used.items()))
    plan = dataclasses.replace(plan, **limits)
    plan.sampler.check(plan.rounds)
    if plan.secure_aggregation and plan.largest_cohort < 2:
        raise UserError(
            "--secure_aggregation cannot hide a lone client. Let at least 2 report in a round."
        )
    return plan


def with_noise(plan: AccountedPlan) -> AccountedPlan:
    """Puts a noise multiplier in the place of the budget, or checks the one that was given."""
    if (budget := plan.budget) is not None:
        if plan.metrics_share and plan.metrics_noise_multiplier is None:
            plan = dataclasses.replace(plan, metrics_noise_multiplier=_noise_for_metrics(plan))
        if plan.silo_units and plan.trust.noise_is_local:
            return _with_own_noise_for_each_silo(plan, budget)
        return dataclasses.replace(plan, epsilon=None, noise_multiplier=noise_for(plan, budget))
    if plan.is_private:
        plan.charge(plan.rounds)  # Refuses a strategy whose sensitivity is not known.
        # A simulation of a deployment has little noise, and may have no guarantee of its own.
        may_fail = plan.trust.failure_probability and plan.deployment_population is None
        if may_fail and plan.epsilon_after(plan.rounds) == math.inf:
            raise _abandons_too_often(plan)
    return plan


def _noise_for_metrics(plan: AccountedPlan) -> float:
    """In a search, their share is of one trial's rho."""
    share = plan.metrics_share / plan.silos_per_unit
    if plan.search is None:
        return preprocessing.noise_multiplier_for_share(plan, share, plan.units)
    rho = share * accounting.SearchDpEvent(*plan.search).rho
    return float(f"{plan.trust.neighbours.distance / math.sqrt(2 * rho):.4g}")


def _with_own_noise_for_each_silo(plan: AccountedPlan, budget: float) -> AccountedPlan:
    """A silo that samples at a lower rate reaches the same epsilon with less noise."""
    by_rate: dict[float, float] = {}
    silos, noise = plan.trust.silos(1.0), 1.0
    for silo in sorted(silos, key=lambda silo: silo.sampling_rate):
        if silo.sampling_rate not in by_rate:
            noise = by_rate[silo.sampling_rate] = noise_for(plan, budget, noise, silo)
    least = min(by_rate.values())
    ratios = tuple(by_rate[silo.sampling_rate] / least for silo in silos)
    found = dataclasses.replace(
        plan, epsilon=None, noise_multiplier=least, silo_noise_ratios=ratios
    )
    if found.epsilon_of(found.charge(found.rounds)) <= budget:
        return found
    # A person in silos of different sizes is accounted for less tightly.
    return dataclasses.replace(found, noise_multiplier=noise_for(found, budget, least))


def noise_for(
    plan: AccountedPlan, budget: float, guess: float = 1.0, silo: Silo | None = None
) -> float:
    """Returns the least noise multiplier that keeps the rounds, or one silo's, within `budget`."""
    bound = None if plan.search is None else accounting.SearchDpEvent(*plan.search)
    if bound is not None:  # Only the rounds and the metrics are inside a trial.
        plan = dataclasses.replace(
            plan, search=None, preprocessing_noise_multiplier=None, preprocessing_delta=0.0
        )

    def charge(noise: float) -> accounting.Charge:
        if silo is None:
            return plan.charge(plan.rounds, noise)
        return plan.charge_in_silo(dataclasses.replace(silo, noise_multiplier=noise), plan.rounds)

    failure = plan.trust.failure_probability * plan.rounds
    if accounting.failure_delta(budget, failure) > 0.9 * plan.delta:
        raise _abandons_too_often(plan)
    if (spent := plan.epsilon_of(plan.charge(0))) >= budget:
        if plan.metrics_share:
            raise UserError(
                f"--metrics_share={plan.metrics_share:g} and preprocessing leave nothing of "
                f"--epsilon={budget:g} for the rounds. Lower their shares."
            )
        raise UserError(
            f"Preprocessing alone spends epsilon {spent:g} of --epsilon={budget:g}. Give it "
            "more noise, or raise --epsilon."
        )
    if bound is None:
        noise = accounting.calibrate(lambda noise: plan.epsilon_of(charge(noise)), budget, guess)
    else:
        noise = accounting.calibrate(lambda noise: search.load(bound, charge(noise)), 1.0, guess)
    if noise is None:
        raise UserError(
            f"No noise reaches --epsilon={budget:g} at --delta={plan.delta:g} with these "
            "settings. Raise one of them."
        )
    return noise


def _abandons_too_often(plan: AccountedPlan) -> UserError:
    probability = plan.trust.failure_probability
    if probability < 2 * abandonment.PROTOCOL_FAILURE:
        advice = "Lower --epsilon (or raise --noise_multiplier), or raise --delta."
    elif 2 * plan.turnout.too_few_probability(plan.minimum_survivors) >= probability:
        other = "use --sampling=fixed" if plan.everyone_reports else "lose fewer clients"
        advice = f"Raise --clients_per_round, or {other}."
    elif plan.quorum is not None:
        advice = "Raise --quorum towards the number sampled, or raise --max_dropout_fraction."
    else:
        advice = "Raise --clients_per_round or --max_dropout_fraction, or lose fewer clients."
    return UserError(
        f"--secure_aggregation may abandon a round, when fewer than {plan.minimum_survivors} "
        f"clients report or over {plan.max_dropout_fraction:.0%} of those who start are lost. "
        f"That shows in the model, and its probability (up to "
        f"{min(1, probability * plan.rounds):.2g} in {plan.rounds} rounds), times "
        f"1 + e^epsilon, uses up --delta={plan.delta:g}. {advice}"
    )
