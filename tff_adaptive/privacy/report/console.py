"""The guarantee in a few lines, for the terminal."""

from tff_adaptive.privacy.accounting import format_epsilon
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report import silos
from tff_adaptive.privacy.settings import CLIP_NORM_RANGE
from tff_adaptive.wording import counted


def opening_lines(plan: PrivacyPlan) -> list[str]:
    """Returns what a run says before it starts."""
    if not plan.is_private:
        return ["Privacy: off. No noise is added, and there is no guarantee.", clipping_line(plan)]
    rounds, rho = plan.rounds, plan.zcdp_after(plan.rounds)
    noise = silos.noise_multipliers(plan) if plan.silos else f"{plan.noise_multiplier:.12g}"
    lines = [
        f"Privacy: epsilon {format_epsilon(plan.epsilon_after(rounds))} at delta {plan.delta:g} "
        f"after {counted(rounds, 'round')} ({plan.accountant_used.upper()} accountant"
        f"{'' if rho is None else f'; zCDP rho {rho}'}); noise multiplier "
        f"{noise}, {plan.trust.who_adds_noise}.",
        clipping_line(plan),
    ]
    if plan.strategy is not None or plan.bands or plan.min_separation:
        lines.append(f"Noise: {noise_name(plan)}. Sampling: {plan.sampler.summary(rounds)}.")
    if plan.trust.neighbours is Neighbours.ZEROED:
        lines.append("The guarantee hides a client's data, but not whether the client took part.")
    if plan.silos:
        lines += [line.replace("**", "") for line in silos.other_adversaries(plan, rounds)]
    elif plan.trust.noise_in_shares:
        against = format_epsilon(plan.epsilon_against_server(rounds, keyed=True))
        lines.append(f"Against the server, which sees who takes part: epsilon {against}.")
    return lines + projection_lines(plan, rounds) + delta_warning(plan)


def sampling_line(plan: PrivacyPlan) -> str:
    if plan.silos:
        return silos.sampling_line(plan)
    return (
        f"Each round samples {plan.clients_per_round} of {plan.population} clients (--sampling="
        f"{plan.sampling}, rate {plan.sampling_rate:.4g}). Neighbouring populations differ by "
        f"{plan.trust.neighbours.value}."
    )


def noise_name(plan: PrivacyPlan) -> str:
    bands = f", with {counted(plan.bands or 1, 'band')}" if plan.noise.has_bands else ""
    return plan.noise.title + bands


def clipping_line(plan: PrivacyPlan) -> str:
    limit = f", up to {plan.max_clip_norm:g}" * (plan.max_clip_norm < CLIP_NORM_RANGE[1])
    return {
        "none": "Clipping: off.",
        "fixed": f"Clipping: on, fixed at norm {plan.clip_norm:g}.",
        "adaptive": f"Clipping: on, adaptive, from norm {plan.clip_norm:g} towards the "
        f"{plan.clip_quantile:g} quantile of update norms{limit}.",
    }[plan.clipping]


def projection_lines(plan: PrivacyPlan, rounds: int) -> list[str]:
    deployment = plan.deployment
    if deployment is None:
        return []
    return [
        f"Projection: a deployment that samples {deployment.clients_per_round} of "
        f"{deployment.population} clients has the same noise on its mean update at noise "
        f"multiplier {deployment.noise_multiplier:.4g} ({deployment.sampler.summary(rounds)}). "
        f"Its projected epsilon is {format_epsilon(deployment.epsilon_after(rounds))}. That is "
        "not a guarantee for this run's model."
    ]


def delta_warning(plan: PrivacyPlan) -> list[str]:
    warnings = []
    sizes = {"1/N": plan.units, "1/N of the deployment": plan.deployment_population}
    for name, size in sizes.items():
        if size and plan.delta >= 1 / size:
            warnings.append(
                f"Warning: delta {plan.delta:g} is not below {name} = {1 / size:.3g}, so it would "
                "allow publishing some people's data outright. Lower --delta."
            )
    return warnings[:1]
