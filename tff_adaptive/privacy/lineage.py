"""Composes a run with the earlier runs that made its initial model."""

from collections.abc import Mapping, Sequence
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import design
from tff_adaptive.privacy.accounted import AccountedPlan
from tff_adaptive.privacy.accounting import Charge

# Set in an earlier plan whose clients held this run's examples, but divided otherwise. One client
# of this run was then part of many, and that plan's epsilon says nothing of it.
REGROUPED = "regrouped"
# In an earlier plan: how many of its first rounds had the first release's flawed sampler.
OLD_NOISE_ROUNDS = "old_noise_rounds"


def composed_epsilon(
    plan: AccountedPlan, earlier: Sequence[Mapping[str, Any]], rounds: int
) -> tuple[float | None, bool]:
    """See `PrivacyPlan.epsilon_with`."""
    if any(REGROUPED in each for each in earlier):
        return None, False
    try:
        runs = [(_restored(each), each["rounds"]) for each in earlier if _released(each)]
    except (KeyError, TypeError) as error:
        raise UserError(f"An earlier run's privacy plan cannot be read: {error}.") from None
    runs.append((plan, rounds))
    if not all(run.is_private for run, _ in runs):
        return None, True
    if len({run.privacy_unit for run, _ in runs}) > 1:
        return None, False
    alike = len({run.trust.neighbours for run, _ in runs}) == 1
    charges = (run.charge(n) if alike else run.charge_for_replaced_data(n) for run, n in runs)
    return plan.epsilon_of(sum(charges, Charge())), alike


def _released(stored: Mapping[str, Any]) -> bool:
    """Whether a run released anything. Preprocessing comes before the first round."""
    parts = "preprocessing_noise_multiplier", "preprocessing_delta", "metrics_noise_multiplier"
    # A run without noise charges nothing for what its preprocessing learned exactly.
    return bool(stored["rounds"] or any(map(stored.get, parts)) or not stored["noise_multiplier"])


def _restored(stored: Mapping[str, Any]) -> AccountedPlan:
    fields = {name: stored[name] for name in stored.keys() - {OLD_NOISE_ROUNDS}}
    fields["rounds"] = max(stored["rounds"], 1)
    return design.completed(AccountedPlan(**fields))
