"""The guarantee in words: the first lines of a run, and its privacy.md."""

import importlib.metadata
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tff_adaptive.privacy.plan import OLD_NOISE_ROUNDS, REGROUPED, PrivacyPlan
from tff_adaptive.wording import counted

_REFERENCES = {
    "base": "McMahan, Ramage, Talwar and Zhang. Learning differentially private recurrent "
    "language models. ICLR 2018.",
    "pld": "Doroshenko, Ghazi, Kamath, Kumar and Manurangsi. Connect the dots: tighter discrete "
    "approximations of privacy loss distributions. PETS 2022.",
    "rdp": "Mironov. Rényi differential privacy. CSF 2017.",
    "sampled_rdp": "Mironov, Talwar and Zhang. Rényi differential privacy of the sampled Gaussian "
    "mechanism. 2019.",
    "fixed": "Wang, Balle and Kasiviswanathan. Subsampled Rényi differential privacy and "
    "analytical moments accountant. AISTATS 2019.",
    "adaptive": "Andrew, Thakkar, McMahan and Ramaswamy. Differentially private learning with "
    "adaptive clipping. NeurIPS 2021.",
    "skellam": "Agarwal, Kairouz and Liu. The Skellam mechanism for differentially private "
    "federated learning. NeurIPS 2021.",
    "any_mechanism": "Zhu and Wang. Poisson subsampled Rényi differential privacy. ICML 2019.",
    "masks": "Bonawitz et al. Practical secure aggregation for privacy-preserving machine "
    "learning. CCS 2017.",
    "sparse_masks": "Bell, Bonawitz, Gascón, Lepoint and Raykova. Secure single-server "
    "aggregation with (poly)logarithmic overhead. CCS 2020.",
}

_NOT_COVERED = """\
## What is not covered

- Training loss, update norms, the exact share of updates clipped, cohort sizes, byte counts, and
  any evaluation on clients' data. They have no noise, and exist only because this is a simulation.
- The checkpoints, which hold the secret from which the cohorts and the noise follow.
- The search for hyperparameters, a choice of when to stop that was made on those figures, and any
  other run on the same clients that is not named here.
- Flaws of floating-point sampling, and attacks on the pseudorandom generator (Philox).

## Which files are safe to share

| files | safe to share |
|---|---|
| `model.keras`, `privacy.md` | {model_is_safe} |
| `flags.txt` | yes, if its settings and paths are no secret; it holds no seed |
| `summary.json`, `metrics.jsonl`, `tensorboard/`, `evaluation/`, `participation.*` | no: figures \
without noise, and a hash of the data |
| `checkpoints/` | never: the secret in them undoes the guarantee |"""


def opening_lines(plan: PrivacyPlan) -> list[str]:
    """Returns what a run says before it starts."""
    if not plan.is_private:
        return ["Privacy: off. No noise is added, and there is no guarantee.", _clipping_line(plan)]
    place = {
        "server": "added by the server",
        "distributed": "added in shares by the clients",
        "client": "added in full by each client",
    }[plan.noise_at]
    lines = [
        f"Privacy: epsilon {format_epsilon(plan.epsilon_after(plan.rounds))} at delta "
        f"{plan.delta:g} after {counted(plan.rounds, 'round')} "
        f"({plan.accountant_used.upper()} accountant); "
        f"noise multiplier {plan.noise_multiplier}, {place}.",
        _clipping_line(plan),
    ]
    if plan.noise_at == "distributed":
        against = format_epsilon(plan.epsilon_against_server(plan.rounds, keyed=True))
        lines.append(f"Against the server, which sees who takes part: epsilon {against}.")
    return lines + _delta_warning(plan)


def sampling_line(plan: PrivacyPlan) -> str:
    return (
        f"Sampling: {plan.sampling}, {plan.clients_per_round} of {plan.population} clients a round "
        f"(rate {plan.sampling_rate:.4g}); neighbours differ by {_neighbours(plan)}."
    )


def privacy_report(
    plan: PrivacyPlan,
    rounds_run: int,
    *,
    seeded: bool,
    simulated_clients: bool,
    notes: Sequence[str] = (),
    initial_model: str | None = None,
    earlier_plans: Sequence[Mapping[str, Any]] = (),
    from_elsewhere: bool = False,
    masks_skipped: bool = False,
    old_noise_rounds: int = 0,
) -> str:
    """Returns privacy.md. `notes` are sentences of plain text, each made a condition.

    `earlier_plans` come from `PrivacyPlan.describe`, for the runs that made `initial_model`.
    `from_elsewhere` says that those runs in turn began from a model with no known history.
    `old_noise_rounds` is how many of this run's first rounds had version 1's Gaussian noise.
    """
    if not plan.is_private:
        parts = [
            "**This run has no privacy guarantee.** No noise was added (`--noise_multiplier=0`), "
            "so the model and every other file of the run may reveal clients' data.",
            _clipping_line(plan),
            *_secure_aggregation(plan, masks_skipped),
            *map(_escaped, notes),
        ]
        return "\n\n".join(["# Privacy", *parts]) + "\n"

    conditions = [
        "The population's size, the label set, the input shape, and the inputs' polarity and "
        "scale are treated as public. Those that no flag gave were read from the data without "
        "noise.",
        *_delta_warning(plan),
    ]
    if not plan.everyone_reports or plan.quorum is not None:
        conditions.append(
            "Devices' availability and speed, and their rounded means over the population, are "
            "public, and do not depend on clients' data."
        )
    if seeded:
        conditions.append(
            "The run was given a seed, from which the cohorts and the noise follow. The "
            "guarantee holds only while that seed stays secret and cannot be guessed."
        )
    if simulated_clients:
        conditions.append(
            "The clients are simulated, by splitting a data set. The guarantee is for each of "
            "those parts, and not for a person whose examples fall in several."
        )
    conditions += map(_escaped, notes)
    doubtful = initial_model is not None
    if earlier_plans:
        doubtful = from_elsewhere or plan.epsilon_with(earlier_plans, rounds_run)[0] is None
    parts = [
        "# Privacy",
        _guarantee(plan, rounds_run),
        *_warm_start(plan, rounds_run, initial_model, earlier_plans, from_elsewhere),
        *_old_noise(
            plan.describe(rounds_run) | {OLD_NOISE_ROUNDS: old_noise_rounds}, earlier_plans
        ),
        _table(plan, rounds_run),
        "## Mechanism",
        *_mechanism(plan, rounds_run),
        *_secure_aggregation(plan, masks_skipped),
        "## Conditions",
        "\n".join(f"- {condition}" for condition in conditions),
        _NOT_COVERED.format(model_is_safe="only if the earlier model is" if doubtful else "yes"),
        "## References",
        "\n".join(f"- {_REFERENCES[name]}" for name in _cited(plan)),
    ]
    return "\n\n".join(parts) + "\n"


def format_epsilon(epsilon: float | None) -> str:
    """Writes every decimal that the plan kept, because dropping one could round down."""
    if epsilon is None or math.isinf(epsilon):
        return "unbounded"
    return f"{epsilon:.4f}".rstrip("0").rstrip(".")


def _clipping_line(plan: PrivacyPlan) -> str:
    return {
        "none": "Clipping: off.",
        "fixed": f"Clipping: on, fixed at norm {plan.clip_norm:g}.",
        "adaptive": f"Clipping: on, adaptive, from norm {plan.clip_norm:g} towards the "
        f"{plan.clip_quantile:g} quantile of update norms.",
    }[plan.clipping]


def _delta_warning(plan: PrivacyPlan) -> list[str]:
    if plan.delta < 1 / plan.population:
        return []
    return [
        f"Warning: delta {plan.delta:g} is not below 1/N = {1 / plan.population:.3g}, so it would "
        "allow publishing some clients' data outright. Lower --delta."
    ]


def _neighbours(plan: PrivacyPlan) -> str:
    if plan.noise_at == "client":
        return "replacing one client's data"
    if plan.sampling == "fixed":
        return "replacing one client"
    return (
        "replacing one client with a placeholder that never reports, which is accounted as adding "
        "or removing one client"
    )


def _guarantee(plan: PrivacyPlan, rounds: int) -> str:
    epsilon = format_epsilon(plan.epsilon_after(rounds))
    text = (
        f"After {counted(rounds, 'round')}, the training satisfies "
        f"**differential privacy with epsilon "
        f"{epsilon} and delta {plan.delta:g}**. The unit is one client with all its examples, and "
        f"neighbouring populations have the same size and differ by {_neighbours(plan)}. "
    )
    if plan.noise_at == "client":
        return text + (
            "The privacy is local: it holds against a server that sees every update and who sent "
            "it, and so for the model too. It does not hide whether a client took part."
        )
    text += "It holds against anyone who sees the model after every round, but not the cohorts."
    if plan.noise_at == "server":
        return text + " The server is trusted to add the noise and to keep the cohorts secret."
    against = format_epsilon(plan.epsilon_against_server(rounds, keyed=True))
    return text + (
        f"\n\n**Against the server**, which is honest but curious and sees the cohorts, the "
        f"guarantee is **epsilon {against}** at the same delta. There neighbours replace one "
        "client's data, the sensitivity is twice the clip norm, sampling earns no credit, and only "
        "the noise of the fewest honest survivors allowed is counted "
        f"({math.floor(100 * plan.honest_noise_share(keyed=True))}% of the variance)."
    )


def _warm_start(
    plan: PrivacyPlan,
    rounds: int,
    model: str | None,
    earlier: Sequence[Mapping[str, Any]],
    from_elsewhere: bool,
) -> list[str]:
    start = f"Training started from {_escaped(model) if model else 'an earlier model'}"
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
    if total is None:
        return [
            f"**{start}, which was trained without privacy.** If it was trained on these clients, "
            "the final model has no guarantee and is not safe to share."
        ]
    relation = (
        ""
        if alike
        else " The runs define neighbours differently, so this total is for replacing one "
        "client's data and takes no credit for sampling."
    )
    if from_elsewhere:
        relation += (
            " The first of those runs started from a model with no known history, and the total "
            "holds only if that one was made without these clients' data."
        )
    return [
        f"{start}. Composed with the {len(earlier)} earlier private run(s) that made it, taken to "
        f"be on the same clients, the final model has **epsilon {format_epsilon(total)}** at delta "
        f"{plan.delta:g}. This is the figure to quote.{relation}"
    ]


def _old_noise(this_run: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]]) -> list[str]:
    places = []
    for position, run in enumerate([*earlier, this_run], 1):
        count = min(run.get(OLD_NOISE_ROUNDS, 0), run["rounds"])
        if count and run["noise_multiplier"] and run["noise_at"] != "distributed":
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


def _table(plan: PrivacyPlan, rounds: int) -> str:
    poisson = plan.sampling == "poisson"
    library = f"dp-accounting {importlib.metadata.version('dp-accounting')}"
    accountant = f"{plan.accountant_used.upper()}, {library}"
    if plan.noise_at == "distributed":
        accountant = (
            "RDP: the Skellam bound of Agarwal et al., amplified by a bound that holds for any "
            f"mechanism, and converted to epsilon by {library}"
        )
    rows = {
        "population": f"{plan.population} clients",
        "sampler": "Poisson" if poisson else "fixed size, without replacement",
        "sampling rate": f"{plan.sampling_rate:.6g} ({plan.clients_per_round} clients asked a "
        f"round{', on average' if poisson else ''})",
        "noise": f"{'Skellam' if plan.noise_at == 'distributed' else 'Gaussian'}, noise "
        f"multiplier {plan.noise_multiplier}",
        "clipping": _clipping_line(plan).removeprefix("Clipping: on, ").rstrip("."),
        "sensitivity charged": "the clip norm" if plan.sensitivity == 1 else "twice the clip norm",
        "rounds run": f"{rounds} of {plan.rounds} planned",
        "accountant": accountant,
    }
    return "\n".join(["| | |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items())])


def _mechanism(plan: PrivacyPlan, rounds: int) -> list[str]:
    noise = {
        "server": "The server adds Gaussian noise to the sum, even in a round with no client.",
        "distributed": "Each of the n clients asked adds 1/n of the variance as Skellam noise, and "
        "the server adds the shares of those who do not report, so the model does not reveal how "
        "many did.",
        "client": "Each client adds Gaussian noise to its own update.",
    }[plan.noise_at]
    parts = [
        "Each update is clipped in Euclidean norm, and one whose norm is not finite becomes zero. "
        f"{noise} The noised sum is divided by the public constant {plan.divisor:g}. Clients are "
        "not weighted by their data and keep nothing between rounds."
    ]
    if plan.clipping == "adaptive":
        parts.append(
            "The clip norm follows a count to which each client adds +1/2 or -1/2, with noise of "
            f"standard deviation {plan.count_noise:.4g}. The updates get noise multiplier "
            f"{plan.update_noise_multiplier:.4g}, so that the two together come to the total above."
        )
    if not plan.everyone_reports:
        parts.append(
            "Clients are drawn from the whole population, and those who are unavailable, fail or "
            "miss a deadline are dropped and not replaced. No credit is taken for them."
        )
    if plan.quorum is not None:
        parts.append(
            f"A round closes at the first {plan.quorum} reports. One client can therefore displace "
            "another, and twice the clip norm is charged at the rate of asking."
        )
    if plan.compression_bits or plan.secure_aggregation:
        parts.append(
            "Updates are rotated and rounded at random after their noise, which costs no privacy."
            if plan.noise_at == "client"
            else "Updates are rotated and rounded at random. Rounding can lengthen one, so a bound "
            "on the rounded norm is enforced and takes the clip norm's place in scaling the noise."
        )
    if spent := plan.abandonment_delta(rounds):
        parts.append(
            "An abandoned round releases noise alone, is charged and is never retried. Delta "
            f"includes {spent:.2g} for the chance that any round is abandoned."
        )
    return parts


def _secure_aggregation(plan: PrivacyPlan, masks_skipped: bool) -> list[str]:
    if not plan.secure_aggregation:
        return []
    text = (
        "The sum uses secure aggregation: the protocol, simulated in one process, against an "
        f"honest but curious server and up to {100 * plan.max_colluding_fraction:g}% of a round's "
        f"clients. A round is abandoned when fewer than {plan.minimum_survivors} clients report, "
        f"or more than {100 * plan.max_dropout_fraction:g}% of those who started are lost."
    )
    if masks_skipped:
        text += (
            " **The masks were skipped in this run.** The sum and the model are the same, but "
            "nothing was hidden from the simulated server."
        )
    return [text]


def _cited(plan: PrivacyPlan) -> list[str]:
    sampler = None if plan.noise_at == "client" else plan.sampling
    skellam, rdp = plan.noise_at == "distributed", plan.accountant_used == "rdp"
    wanted = {
        "base": True,
        "pld": not rdp,
        "rdp": rdp,
        "sampled_rdp": rdp and sampler == "poisson" and not skellam,
        "fixed": sampler == "fixed",
        "adaptive": plan.clipping == "adaptive",
        "skellam": skellam,
        "any_mechanism": skellam and sampler == "poisson",
        "masks": plan.secure_aggregation,
        "sparse_masks": plan.secure_aggregation,
    }
    return [name for name, used in wanted.items() if used]


def _escaped(text: str) -> str:
    """Keeps a user's text, such as a path, from being read as Markdown or HTML."""
    line = " ".join(text.encode("utf-8", "replace").decode().split())
    return re.sub(r"([\\`*_\[\]<>|~$&]|^[#+-])", r"\\\1", line)
