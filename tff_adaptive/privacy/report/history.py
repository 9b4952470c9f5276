"""What privacy.md says about earlier runs and earlier versions."""

from collections.abc import Mapping, Sequence
from typing import Any

from tff_adaptive.privacy import catalog
from tff_adaptive.privacy.accounting import format_epsilon
from tff_adaptive.privacy.lineage import OLD_NOISE_ROUNDS, REGROUPED
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report.text import escaped
from tff_adaptive.wording import counted


def warm_start(
    plan: PrivacyPlan,
    rounds: int,
    model: str | None,
    earlier: Sequence[Mapping[str, Any]],
    from_elsewhere: bool,
) -> list[str]:
    start = f"Training started from {escaped(model) if model else 'an earlier model'}"
    if not earlier:
        text = (
            f"{start}. The guarantee covers this run alone: it holds for the final model only if "
            "that one was made without these clients' data."
        )
        return [text] if model else []
    if any(REGROUPED in each for each in earlier):
        return [
            f"**{start}, which was trained on the same examples, divided otherwise into clients.** "
            "The earlier epsilon is not for these clients, so the final model has no guarantee."
        ]
    total, alike = plan.epsilon_with(earlier, rounds)
    if total is None and not alike:
        return [
            f"**{start}, which had another unit of privacy.** The two epsilons do not add up, so "
            "the final model has no guarantee."
        ]
    if total is None:
        return [
            f"**{start}, which was trained without privacy.** If it was trained on these clients, "
            "the final model has no guarantee and is not safe to share."
        ]
    text = (
        f"{start}. Composed with the {counted(len(earlier), 'earlier private run')} that made it, "
        f"taken to be on the same clients, the final model has **epsilon {format_epsilon(total)}** "
        f"at delta {plan.delta:g}. This is the epsilon to quote."
    )
    if not plan.trusts_server:
        text += " Any epsilon against the server is for this run alone."
    if not alike:
        text += (
            " The runs define neighbours differently, so this total is for replacing one client's "
            "data. It takes no credit for sampling, and does not hide whether a client took part."
        )
    if from_elsewhere:
        text += (
            " The first of those runs started from a model with no known history, and the total "
            "holds only if that one was made without these clients' data."
        )
    return [text]


def old_noise(this_run: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]]) -> list[str]:
    places = []
    for position, run in enumerate([*earlier, this_run], 1):
        count = min(run.get(OLD_NOISE_ROUNDS, 0), run["rounds"])
        if count and run["noise_multiplier"] and not _in_shares(run):
            name = "this run" if run is this_run else f"earlier run {position}"
            places.append(f"{'round 1' if count == 1 else f'rounds 1 to {count}'} of {name}")
    if not places:
        return []
    return [
        f"**Caveat: version 1's noise was used in {', and in '.join(places)}.** Its floating-point "
        "Gaussian sampler had a hard edge and a visible grid, from which someone who sees the "
        "exact result of such a round may tell whether a client took part. Epsilon is stated as "
        "if that noise had been exactly Gaussian. All other rounds have the corrected noise. To "
        "remove this caveat, train again from the start."
    ]


def _in_shares(run: Mapping[str, Any]) -> bool:
    """Such noise is Skellam's, whose sampler was sound."""
    return catalog.TRUSTS[run["noise_at"]].load().noise_in_shares
