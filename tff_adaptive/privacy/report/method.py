"""What privacy.md says about how the guarantee comes about."""

import importlib.metadata

from tff_adaptive.privacy import preprocessing, strategies
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report import silos
from tff_adaptive.privacy.report.console import clipping_line, noise_name


def table(plan: PrivacyPlan, rounds: int) -> str:
    library = f"dp-accounting {importlib.metadata.version('dp-accounting')}"
    accountant = f"{plan.accountant_used.upper()}, {library}"
    if plan.trust.noise_in_shares:
        accountant = (
            "RDP: the Skellam bound of Agarwal et al., with any credit for sampling from a bound "
            f"that holds for every mechanism, converted to epsilon by {library}"
        )
    bound = "the clip norm" if plan.sensitivity == 1 else "twice the clip norm"
    rows = {
        "population": f"{plan.population} clients",
        "sampler": plan.sampler.summary(max(rounds, 1)),
        "sampling rate": f"{plan.sampling_rate:.6g} ({plan.clients_per_round} clients sampled in a "
        f"round{', on average' if plan.sampler.is_poisson else ''})",
        "noise": f"{noise_name(plan)}, noise multiplier {plan.noise_multiplier:.12g}",
        "clipping": clipping_line(plan).removeprefix("Clipping: on, ").rstrip("."),
        "sensitivity of a round": bound,
        "rounds run": f"{rounds} of {plan.rounds} planned",
        "accountant": accountant,
    }
    if plan.silos:  # A table of their own has the rest.
        rows = {name: rows[name] for name in ("clipping", "rounds run", "accountant")}
    if (rho := plan.zcdp_after(rounds)) is not None:
        rows["zCDP"] = f"rho {rho}"
    return "\n".join(["| | |", "|---|---|", *(f"| {k} | {v} |" for k, v in rows.items())])


def paragraphs(plan: PrivacyPlan, rounds: int) -> list[str]:
    if plan.silos:
        return silos.paragraphs(plan) + _preprocessing(plan, rounds) + _metrics(plan)
    parts = [
        "Each update is clipped in Euclidean norm, and one whose norm is not finite becomes zero. "
        f"{plan.trust.method} The noised sum is divided by the public constant "
        f"{plan.divisor:g}. Clients are not weighted by their data. An algorithm's second sum "
        "is part of the update, and what it keeps on a client reaches only that client's updates.",
        *_correlation(plan, rounds),
    ]
    if plan.clipping == "adaptive":
        parts.append(
            "The clip norm follows a count to which each client adds +1/2 or -1/2, with noise of "
            f"standard deviation {plan.count_noise:.4g}. The updates get noise multiplier "
            f"{plan.update_noise_multiplier:.4g}, so that the two together come to the total above."
        )
    parts += _participation(plan)
    if plan.compression_bits or plan.secure_aggregation:
        parts.append(
            "Updates are rotated and rounded at random after their noise, which costs no privacy."
            if plan.trust.noise_is_local
            else "Updates are rotated and rounded at random. Rounding can lengthen one, so a bound "
            "on the rounded norm is enforced and takes the clip norm's place in scaling the noise."
        )
    if spent := plan.abandonment_delta(rounds):
        parts.append(
            "An abandoned round releases noise alone, is charged and is never retried. Delta "
            f"includes {spent:.2g} for the probability that any round is abandoned."
        )
    return parts + _preprocessing(plan, rounds) + _metrics(plan)


def _metrics(plan: PrivacyPlan) -> list[str]:
    if not plan.metrics_stddev:
        return []
    return [
        f"Epsilon also covers the figures named `private_{plan.metrics_split}_*` in "
        "`summary.json`. They follow from one sum, to which each unit adds a vector of norm at "
        f"most 1, with Gaussian noise of standard deviation {plan.metrics_stddev:.4g}."
    ]


def secure_aggregation(plan: PrivacyPlan, masks_skipped: bool) -> list[str]:
    if not plan.secure_aggregation or plan.real_sites:
        return []
    text = (
        "The sum uses secure aggregation, simulated in one process. The protocol withstands an "
        f"honest but curious server colluding with up to {100 * plan.max_colluding_fraction:g}% "
        "of a round's clients."
    )
    if not plan.silos:
        text += (
            f" A round is abandoned when fewer than {plan.minimum_survivors} clients report, or "
            f"more than {100 * plan.max_dropout_fraction:g}% of those who started are lost."
        )
    if masks_skipped:
        text += (
            " **The masks were skipped in this run.** The sum and the model are the same, but "
            "nothing was hidden from the simulated server."
        )
    return [text]


def _correlation(plan: PrivacyPlan, rounds: int) -> list[str]:
    if not (plan.noise.buffers and rounds):
        return []
    coefficients = plan.noise.coefficients(rounds)
    norm = strategies.sensitivity(coefficients, plan.sampler.strategy_pattern(rounds))
    return [
        "The noise is correlated across rounds, so that later noise cancels part of the earlier. "
        "Round t gets row t of S⁻¹Z, scaled by that round's noise multiplier and norm bound. Z is "
        "independent standard normal noise, and the strategy S is a lower-triangular Toeplitz "
        f"matrix whose first column begins {', '.join(f'{c:.4g}' for c in coefficients[:4])}. "
        f"The strategy multiplies the sensitivity of a round by {norm:.4g}."
    ]


def _participation(plan: PrivacyPlan) -> list[str]:
    if not plan.sampler.is_secret:
        return plan.sampler.explanation()
    if plan.trust.noise_is_local:
        return ["Each client is charged as if it took part in every round."]
    parts = plan.sampler.explanation()
    if not plan.everyone_reports:
        parts.append(
            "Clients who are unavailable, fail or miss a deadline are dropped after sampling, and "
            "are not replaced. Epsilon is computed from the sampling rate, so they do not lower it."
        )
    if plan.quorum is not None:
        parts.append(
            f"A round closes at the first {plan.quorum} reports. One client can therefore displace "
            "another, so twice the clip norm is charged, at the full sampling rate."
        )
    return parts


def _preprocessing(plan: PrivacyPlan, rounds: int) -> list[str]:
    noise, delta = plan.preprocessing_noise_multiplier, plan.preprocessing_delta
    sentences = []
    if noise is not None:
        where = f"over all {'units' if plan.silos else 'clients'}"
        if plan.silos and plan.silos_preprocess_apart:
            where = "by each silo over its own units"
        sentences.append(
            f"Epsilon includes private preprocessing: one Gaussian release {where} before round 1, "
            f"with noise multiplier {noise:.4g}."
        )
    if (
        share := preprocessing.share_taken(plan, plan.trust.neighbours, plan.epsilon_after(rounds))
    ) is not None:
        sentences.append(
            f"It took {share:.1%} of the privacy spent, measured in zCDP's rho. On its own it has "
            f"epsilon {plan.epsilon_after(0)}."
        )
    if delta:
        sentences.append(
            f"Delta includes {delta:.2g} for the probability that preprocessing releases a value "
            f"that only one {'unit' if plan.silos else 'client'} has."
        )
    return [" ".join(sentences)] if sentences else []
