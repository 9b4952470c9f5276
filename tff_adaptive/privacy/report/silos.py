"""What the terminal and privacy.md say of a plan for silos."""

from collections.abc import Sequence
from typing import Any

from tff_adaptive.privacy.accounting import format_epsilon
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report.text import escaped
from tff_adaptive.privacy.trust.silos import NoiseInShares
from tff_adaptive.wording import counted

Names = Sequence[str] | None
# More silos are only numbered in the report, in case the column of silos really names people.
_MOST_NAMED = 30


def unit(plan: PrivacyPlan) -> str:
    """Completes "The unit of privacy is ..."."""
    if plan.privacy_unit == "example":
        return "one row of a silo's data"
    return f"one person with all their rows, as the column {plan.privacy_unit} names them"


def as_charged(plan: PrivacyPlan, rounds: int, names: Names = None) -> list[dict[str, Any]]:
    """Returns each silo's entry in `summary.json`. Without `names`, they are numbered from 1."""
    return [
        {
            "name": str(index + 1) if names is None else names[index],
            "units": silo.units,
            "sampling_rate": silo.sampling_rate,
            "steps": rounds * plan.steps_per_round,
            "noise_multiplier": silo.noise_multiplier,
            "epsilon": plan.epsilon_of_silo(index, rounds),
        }
        for index, silo in enumerate(plan.silos)
    ]


def sampling_line(plan: PrivacyPlan) -> str:
    rates = _range([silo.sampling_rate for silo in plan.silos])
    return (
        f"The unit of privacy is {unit(plan)}: {plan.units:,} in "
        f"{counted(plan.population, 'silo')}. A round is {counted(plan.steps_per_round, 'step')} "
        f"in each, at sampling rate {rates}."
    )


def noise_multipliers(plan: PrivacyPlan) -> str:
    return _range([silo.noise_multiplier for silo in plan.silos])


def _range(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.4g}" for value in (min(values), max(values))))


def other_adversaries(plan: PrivacyPlan, rounds: int) -> list[str]:
    """With noise in shares, returns the guarantees against those who know some of them."""
    trust = plan.trust
    if not isinstance(trust, NoiseInShares):
        return []
    of_server, of_silo = (
        format_epsilon(plan.epsilon_of(plan.charge(0) + trust.charge_with_shares(shares, rounds)))
        for shares in (trust.honest_silos, trust.honest_silos - 1)
    )
    follows = "" if plan.real_sites else ", which follows the protocol"
    return [
        f"**Against the server**{follows}, the guarantee is **epsilon "
        f"{of_server}**: only the shares of the {trust.honest_silos} honest silos that a sum must "
        f"hold are counted. **Against another silo**, which also knows its own share, it is "
        f"**epsilon {of_silo}**."
    ]


def table(plan: PrivacyPlan, rounds: int, names: Names) -> str:
    lines = ["| silo | units | sampling rate | steps | noise multiplier | epsilon |"]
    lines.append("|---|---:|---:|---:|---:|---:|")
    for row in as_charged(plan, rounds, names if plan.population <= _MOST_NAMED else None):
        lines.append(
            f"| {escaped(row['name'])} | {row['units']} | {row['sampling_rate']:.6g} | "
            f"{row['steps']} | {row['noise_multiplier']:.12g} | {format_epsilon(row['epsilon'])} |"
        )
    return "\n".join(lines)


def paragraphs(plan: PrivacyPlan) -> list[str]:
    parts = [
        "In a step, a silo takes each of its units independently at its sampling rate, and keeps "
        "that sample secret. It computes each unit's gradient from that unit's rows alone, clips "
        f"it to norm {plan.clip_norm:g}, and sums. A gradient whose norm is not finite becomes "
        f"zero. {plan.trust.method}",
        "Every silo takes part in every round, and is charged for its own steps at its own rate. "
        "The epsilon above is the largest over all units.",
    ]
    if plan.trust.silos_share_noise and len({silo.weight for silo in plan.silos}) > 1:
        parts.append(
            "A silo that samples at a higher rate scales its sum down by as much, so the one "
            "noise is a larger multiple of what its units add."
        )
    if plan.trust.server_adds_noise and (plan.compression_bits or plan.secure_aggregation):
        parts.append(
            "A silo rounds its sum to a public grid. That can lengthen a unit's part, so a bound "
            "on its rounded length scales the noise."
        )
    if (held := plan.silos_per_unit) > 1:
        cost = (
            f"is in the sum if any of them samples the person, with {held} times the sensitivity"
            if plan.trust.silos_share_noise
            else f"is charged for the {held} dearest"
        )
        parts.append(f"A person may be in {held} silos, and so {cost}.")
    return parts


def conditions(plan: PrivacyPlan) -> list[str]:
    held = counted(plan.max_silos_per_unit, "silo")
    return [
        "The silos' names and their numbers of units are public. The guarantee does not hide what "
        "is true of a silo as a whole. A placeholder keeps its unit's id and position, from which "
        "a public hash may hold it out for testing, and so out of that number.",
        "A person with several rows is protected only as well as a group of that many. To protect "
        "all their rows, name them with --privacy_unit=COLUMN."
        if plan.privacy_unit == "example"
        else f"No person has rows in more than {held}, or under two names.",
    ]
