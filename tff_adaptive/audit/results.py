"""From what a run with canaries showed to the content of `audit.json`."""

import math
from typing import Any

import numpy as np
from scipy import stats

from tff_adaptive.audit.run import Observations
from tff_adaptive.audit.statistics.attack import CONFIDENCE, Finding, attack
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.store import layout

# How rarely a sound run may fail each direct check.
_FALSE_ALARM = 1e-6
# A coarse grid cuts the tails of clients' own noise after it has done its work.
_LEAST_VARIANCE = 0.8


def examine(
    plan: PrivacyPlan, seen: Observations, rng: np.random.Generator
) -> tuple[dict[str, Any], Finding, Finding]:
    """Returns the results, and the findings from every round and from the final model."""
    canaries, dimension = len(seen.keys), seen.releases.shape[1]
    schedule, rate = seen.schedule, plan.sampler.participation_probability
    opportunities = max(schedule.opportunities, 1)
    reports = max(plan.clients_per_round * plan.report_chance, 1)
    reporting = min(reports, plan.quorum or reports) / plan.clients_per_round
    claim = plan.epsilon_after(plan.rounds)
    if seen.silo is not None:
        rate = plan.silos[seen.silo].sampling_rate
        claim = plan.epsilon_of_silo(seen.silo, plan.rounds)
    every_round = attack(
        seen.releases,
        seen.keys,
        rng,
        delta=plan.delta,
        rate=1.0 if schedule.scripted else rate * reporting,
        measured_rate=None if schedule.scripted else seen.reported / opportunities,
        turns=schedule.turns,
    )
    final_model = attack(seen.final_change[None], seen.keys, rng, delta=plan.delta)

    energy, numbers = seen.noise_energy, seen.releases.size
    failed = {
        "lower_bound": claim is not None and every_round.lower_bound > claim,
        "final_model_lower_bound": claim is not None and final_model.lower_bound > claim,
        # A fixed-size cohort's count varies less than the binomial, so this serves for both.
        "sampling_rate": stats.binom.sf(seen.sampled - 1, opportunities, rate) < _FALSE_ALARM,
        "participation": not schedule.limits_kept,
        "clipping": seen.overlong > 0,
        # Updates only add to the length that the noise alone would give.
        "noise": energy is not None
        and stats.chi2.cdf(energy / _LEAST_VARIANCE, numbers) < _FALSE_ALARM,
    }
    results = {
        "format_version": layout.FORMAT_VERSION,
        "claimed_epsilon": claim if claim is not None and math.isfinite(claim) else None,
        **_of_finding(every_round),
        "final_model": _of_finding(final_model),
        "failed_checks": [name for name, fails in failed.items() if fails],
        "delta": plan.delta,
        "confidence": CONFIDENCE,
        "canaries": canaries,
        "scored_canaries": len(every_round.scores),
        "canary_reports": seen.reported,
        "absent_canaries": len(every_round.absent_scores),
        "population": plan.population,
        "clients_per_round": plan.clients_per_round,
        "rounds": plan.rounds,
        "noise_multiplier": plan.noise_multiplier,
        "trainable_weights": dimension,
        "mechanism": plan.mechanism if plan.is_private else None,
        "sampling": plan.sampling,
        "sampling_rate": rate,
        "measured_sampling_rate": seen.sampled / opportunities,
        "energy_over_noise": None if energy is None else energy / numbers,
    }
    if seen.silo is not None:
        silo = plan.silos[seen.silo]
        results |= {"noise_multiplier": silo.noise_multiplier, "silo_units": silo.units}
        results["steps"] = len(seen.releases)
    return results, every_round, final_model


def _of_finding(finding: Finding) -> dict[str, Any]:
    return {
        "estimated_epsilon": finding.estimate,
        "estimated_epsilon_range": list(finding.estimate_range),
        "epsilon_lower_bound": _rounded_down(finding.lower_bound),
        "largest_possible_lower_bound": _rounded_down(finding.largest_bound),
        "flagged_canaries": finding.flagged,
        "false_positive_rate": finding.false_rate,
    }


def _rounded_down(epsilon: float) -> float:
    return math.floor(epsilon * 100) / 100
