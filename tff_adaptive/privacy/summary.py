"""The sampler's and the mechanism's entries in `summary.json` and in `bin/privacy.py --json`."""

from typing import Any

from tff_adaptive.privacy.plan import PrivacyPlan


def as_charged(plan: PrivacyPlan, rounds: int) -> dict[str, Any]:
    """Returns the values for a run of so many rounds. One that does not apply is None."""
    private, limited = plan.is_private, plan.max_participations is not None
    return {
        "mechanism": plan.mechanism if private else None,
        "bands": plan.bands,
        "min_separation": plan.min_separation,
        "max_participations": plan.sampler.pattern(rounds).participations if limited else None,
        "strategy_coefficients": plan.strategy_coefficients(rounds) if private else None,
        "zcdp": plan.zcdp_after(rounds),
        "projected_epsilon": plan.projected_epsilon_after(rounds),
    }
