"""A run's privacy.md."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tff_adaptive.privacy.accounting import format_epsilon
from tff_adaptive.privacy.lineage import OLD_NOISE_ROUNDS
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report import history, method, references, silos, sites
from tff_adaptive.privacy.report.console import clipping_line, delta_warning, projection_lines
from tff_adaptive.privacy.report.text import escaped
from tff_adaptive.privacy.sharing import Reason, verdict
from tff_adaptive.wording import counted

_NOT_COVERED = """\
## What is not covered

- Training loss, update norms, the exact fraction of updates clipped, cohort sizes, byte counts, and
  any evaluation on clients' data, other than `private_*`. They have no noise, and exist only
  because this is a simulation.
- The checkpoints, which hold the secret from which the cohorts and the noise are derived.
- {search} for hyperparameters, a choice of when to stop that was based on those metrics, and any
  other run on the same clients that is not named here.
- Attacks on the pseudorandom generator (Philox), which is not cryptographic, and on floating-point
  rounding.

## Which files are safe to share

| files | safe to share |
|---|---|
| `model.keras`, `privacy.md` | {model_is_safe} |
| `flags.txt` | yes, if its settings and paths are no secret; it holds no seed |
| {summary}`metrics.jsonl`, `tensorboard/`, `evaluation/`, `participation.*` | no: they \
hold metrics without noise, and a hash of the data |
| `personal_weights.npz`, if there is one | no: each model in it belongs to one client |
| `checkpoints/` | never: the secret in them undoes the guarantee |"""


def privacy_report(
    plan: PrivacyPlan,
    rounds_run: int,
    *,
    not_safe_because: Collection[Reason] = (),
    notes: Sequence[str] = (),
    initial_model: str | None = None,
    earlier_plans: Sequence[Mapping[str, Any]] = (),
    from_elsewhere: bool = False,
    masks_skipped: bool = False,
    old_noise_rounds: int = 0,
    silo_names: Sequence[str] | None = None,
) -> str:
    """Returns privacy.md.

    Args:
      notes: Sentences of plain text, each listed as a condition.
      earlier_plans: From `PrivacyPlan.describe`, for the runs that made `initial_model`.
      from_elsewhere: Whether those runs in turn began from a model with no known history.
      old_noise_rounds: How many of this run's first rounds had the first release's flawed sampler.
    """
    if not plan.is_private:
        parts = [
            "**This run has no privacy guarantee.** No noise was added (`--noise_multiplier=0`), "
            "so the model and every other file of the run may reveal clients' data.",
            verdict({*not_safe_because, Reason.NO_NOISE}),
            clipping_line(plan),
            *method.secure_aggregation(plan, masks_skipped),
            *map(escaped, notes),
        ]
        return "\n\n".join(["# Privacy", *parts]) + "\n"

    safe = "no" if not_safe_because else "yes"
    if plan.deployment and not not_safe_because:
        safe += ", at this run's own epsilon and not the projected one"
    is_release = plan.search is not None and Reason.CANDIDATE not in not_safe_because
    this_run = plan.describe(rounds_run) | {OLD_NOISE_ROUNDS: old_noise_rounds}
    conditions = [*_conditions(plan, not_safe_because), *map(escaped, notes)]
    parts = [
        "# Privacy",
        _guarantee(plan, rounds_run),
        verdict(not_safe_because),
        *plan.trust.against_server(rounds_run),
        *silos.other_adversaries(plan, rounds_run),
        *([silos.table(plan, rounds_run, silo_names)] if plan.silos else []),
        *history.warm_start(plan, rounds_run, initial_model, earlier_plans, from_elsewhere),
        *history.old_noise(this_run, earlier_plans),
        *projection_lines(plan, max(rounds_run, 1)),
        method.table(plan, rounds_run),
        "## Mechanism",
        *method.paragraphs(plan, rounds_run),
        *(sites.paragraphs(plan) if plan.real_sites else []),
        *method.secure_aggregation(plan, masks_skipped),
        "## Conditions",
        "\n".join(f"- {condition}" for condition in conditions),
        (sites.NOT_COVERED if plan.real_sites else _NOT_COVERED).format(
            summary="" if is_release else "`summary.json`, ",
            model_is_safe=safe,
            search="Any other search" if plan.search else "The search",
        ),
        "## References",
        "\n".join(f"- {reference}" for reference in references.cited(plan)),
    ]
    return "\n\n".join(parts) + "\n"


def _guarantee(plan: PrivacyPlan, rounds: int) -> str:
    epsilon = format_epsilon(plan.epsilon_after(rounds))
    unit = escaped(silos.unit(plan)) if plan.silos else plan.trust.unit
    return (
        f"After {counted(rounds, 'round')}, the training satisfies **differential privacy with "
        f"epsilon {epsilon} and delta {plan.delta:g}**. The unit of privacy is {unit}. "
        "Neighbouring populations have the same size, and differ by "
        f"{plan.trust.neighbours.value}. {_search(plan) or plan.trust.adversary()}"
    )


def _search(plan: PrivacyPlan) -> str:
    if plan.search is None:
        return ""
    mean, rho, order = plan.search
    return (
        "**This epsilon covers the whole search for the settings** (Papernot and Steinke 2022): a "
        f"Poisson number of trials, {mean:g} on average and at least one, each with settings drawn "
        "at random and a validation score with noise. Each trial, its score included, has a Renyi "
        f"divergence of at most {rho:.6g} times the order, up to order {order:g}. The guarantee "
        "holds for the best trial's model, settings and score. The other trials, their number and "
        "the winner's place among them must stay secret, so **whoever ran the search is trusted**."
    )


def _conditions(plan: PrivacyPlan, reasons: Collection[Reason]) -> list[str]:
    conditions = [
        "The population's size and the settings are treated as public. So is the data's structure: "
        "its header, its arrays' names, the shape of one example, its encoding and separator.",
        *(silos.conditions(plan) if plan.silos else []),
        *delta_warning(plan),
    ]
    if not plan.everyone_reports or plan.quorum is not None:
        conditions.append(
            "Devices' availability and speed, and their rounded means over the population, are "
            "public, and do not depend on clients' data."
        )
    if Reason.SEED in reasons or Reason.TRIAL in reasons:
        conditions.append(
            "The run was given a seed, from which the cohorts and the noise are derived. The "
            "guarantee holds only while that seed stays secret and cannot be guessed."
        )
    if Reason.SIMULATED_CLIENTS in reasons and not plan.silos:
        conditions.append(
            "The clients are simulated, by splitting a data set. The guarantee is for each of "
            "those parts, and not for a person whose examples fall in several."
        )
    return conditions
