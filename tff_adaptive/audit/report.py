"""An audit in plain words: what it found, and what that does and does not prove."""

import textwrap
from collections.abc import Mapping
from typing import Any

from tff_adaptive.audit.schedule import GROUP_OVER_COHORT
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report import format_epsilon, opening_lines
from tff_adaptive.text_tables import markdown
from tff_adaptive.wording import counted

Results = Mapping[str, Any]
ADVERSARIES = ("every round", "the final model")
# Beyond these, the attack is weak enough for the reader to be told.
_CROWDED_ENERGY, _WEIGHTS_PER_ROUND, _FEW_WEIGHTS = 1.2, 10, 1000


def introduction(plan: PrivacyPlan, canaries: int) -> str:
    line = (
        f"Auditing {plan.rounds} rounds of {plan.clients_per_round} clients, sampled from "
        f"{plan.population - canaries:,} real ones and {canaries:,} canaries."
    )
    if plan.silos:
        line = (
            f"Auditing {counted(plan.rounds * plan.steps_per_round, 'step')}, with {canaries:,} "
            f"canary records in the smallest of {counted(plan.population, 'silo')}."
        )
    return "\n".join([*opening_lines(plan), line])


def in_words(plan: PrivacyPlan, results: Results) -> str:
    """Returns Markdown that also reads well on a terminal."""
    canaries = results["canaries"]
    method = (
        f"{canaries:,} canaries joined {plan.population - canaries:,} real clients, and the claim "
        "is for that larger population. Each sent its own random direction whenever it took part."
    )
    if plan.silos:
        method = (
            f"{canaries:,} canary records joined the {results['silo_units'] - canaries:,} real "
            "units of the smallest silo, and the claim is for that silo, so enlarged. Each had its "
            "own random direction as its gradient whenever it was sampled. The adversary who sees "
            "every round is shown the noised gradient of each step."
        )
    method += (
        " A quarter of the canaries tuned the attack and chose its threshold; the other "
        f"{results['scored_canaries']:,} were scored against {results['absent_canaries']:,} "
        f"directions that took no part. {_schedule(plan)}"
    )
    meaning = (
        "The lower bound is evidence: at 95% confidence, this run's epsilon is no smaller. The "
        "estimate is not: it is the epsilon of the Gaussian mechanism that best fits the cosines, "
        "and sampling error can put it above a true claim. Neither can show that a run is "
        "private, since a better attack may exist."
    )
    limits = [textwrap.fill(f"- {s}", 96, subsequent_indent="  ") for s in _limits(plan, results)]
    verdict, method, meaning = (
        textwrap.fill(text, 96) for text in (_verdict(plan, results), method, meaning)
    )
    return "\n\n".join([verdict, _table(results), method, meaning, "\n".join(limits)]).strip()


def _schedule(plan: PrivacyPlan) -> str:
    """Says when canaries took part, and what the adversary knows of that."""
    separation, cap = plan.sampler.pattern(plan.rounds)
    if not plan.sampler.is_secret:
        return (
            "Canaries followed the worst schedule that the limits allow, and the adversary knows "
            "it: each began as early as the cohorts had room"
            + (f", and returned every {counted(separation, 'round')}." if cap > 1 else ".")
        )
    told = " It is told each canary's group." if separation > 1 else ""
    return "The adversary is not told who was sampled when." + told


def _verdict(plan: PrivacyPlan, results: Results) -> str:
    failed, claim = results["failed_checks"], format_epsilon(results["claimed_epsilon"])
    faults = [
        f"From {adversary}, epsilon is at least {found['epsilon_lower_bound']:g}."
        for adversary, found, check in zip(
            ADVERSARIES,
            (results, results["final_model"]),
            ("lower_bound", "final_model_lower_bound"),
            strict=True,
        )
        if check in failed
    ]
    if "sampling_rate" in failed:
        faults.append(
            f"Canaries were sampled at a rate of {results['measured_sampling_rate']:.3g}, and the "
            f"plan charges for {results['sampling_rate']:.3g}."
        )
    if "participation" in failed:
        faults.append("A client took part sooner or more often than the plan allows.")
    if "clipping" in failed:
        faults.append("A real unit's gradient was longer than the clip norm after clipping.")
    if "noise" in failed:
        faults.append(
            f"The rounds hold at most {results['energy_over_noise']:.1%} of the variance that the "
            "plan's noise should give them."
        )
    if not plan.is_private:
        return " ".join(["This run adds no noise and claims no privacy.", *faults])
    stated = f"the claim of epsilon {claim} at delta {plan.delta:g}"
    if faults:
        return " ".join([f"FAILED: the audit contradicts {stated}.", *faults])
    return f"The audit found nothing against {stated}."


def _table(results: Results) -> str:
    rows = [
        ("adversary sees", "estimated epsilon", "lower bound", "true positives", "false positives")
    ]
    for adversary, found in zip(ADVERSARIES, (results, results["final_model"]), strict=True):
        low, high = found["estimated_epsilon_range"]
        rows.append(
            (
                adversary,
                f"{_short(found['estimated_epsilon'])} ({_short(low)} to {_short(high)})",
                f"{found['epsilon_lower_bound']:.2f}",
                f"{found['flagged_canaries'] / results['scored_canaries']:.1%}",
                f"{100 * found['false_positive_rate']:.2g}%",
            )
        )
    return markdown(rows, escape=False)


def _short(epsilon: float) -> str:
    return f"{epsilon:.2f}" if epsilon < 100 else f"{epsilon:,.0f}"


def _limits(plan: PrivacyPlan, results: Results) -> list[str]:
    ceiling, weights = results["largest_possible_lower_bound"], results["trainable_weights"]
    limits, releases = [], plan.rounds * plan.steps_per_round
    if (results["claimed_epsilon"] or ceiling) >= ceiling:
        limits.append(f"This audit's lower bound cannot pass {ceiling:g}, however much leaks.")
    if weights < max(_FEW_WEIGHTS, _WEIGHTS_PER_ROUND * releases):
        limits.append(
            f"The model has only {weights:,} trainable weights for {releases} "
            f"{'steps' if plan.silos else 'rounds'}, so random "
            "directions overlap. The bound stays valid but is weak, and the estimate is rough."
        )
    room = plan.largest_cohort * plan.sampler.pattern(plan.rounds).separation
    room = min(room, plan.largest_cohort * plan.rounds)
    if not plan.sampler.is_secret and results["canaries"] > GROUP_OVER_COHORT * room:
        limits.append(
            "The cohorts had no room for some canaries to follow that schedule, and they never "
            f"took part. For a stronger bound, use --canaries={int(GROUP_OVER_COHORT * room)} or "
            "fewer, or larger cohorts."
        )
    if not plan.is_private:
        return limits
    if results["energy_over_noise"] > _CROWDED_ENERGY:
        limits.append(
            f"The rounds have {results['energy_over_noise']:.2f} times the variance of the planned "
            "noise. The rest, mostly other clients' updates, hides canaries from this attack but "
            "not from an adversary who knows those clients, so both values understate the leak."
        )
    if plan.silos and plan.preprocessing_noise_multiplier:
        limits.append(
            "The claim includes the release of the schema and the scales, in which canaries take "
            "no part, so expect values below the claim."
        )
    if plan.silos_per_unit > 1:
        limits.append("The claim is for a person in several silos, and a canary is in one.")
    if plan.trust.noise_is_local and not plan.silos:
        limits.append(
            "The claim is against a server that reads each client's message. The audit sees only "
            "their sum, with everyone's noise, so expect values far below the claim."
        )
    elif plan.sensitivity > 1:
        limits.append(
            "The claim allows for one update being swapped for its opposite. A canary moves the "
            "sum half as far as that, so expect values well below the claim."
        )
    if plan.trust.noise_in_shares:
        limits.append("The separate guarantee against the server is not audited.")
    if (
        plan.clipping == "adaptive"
        and results["canaries"] / plan.population >= 1 - plan.clip_quantile
    ):
        limits.append(
            "Canaries are always clipped, and so many of them drive the adaptive clip norm up "
            "without end. For a run like a real one, lower --canaries or use --clipping=fixed."
        )
    return limits
