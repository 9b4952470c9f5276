"""A run's terms: how `train` states them, and how a site judges and prices them."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import dp_accounting

from tff_adaptive import hub
from tff_adaptive.config.config import GROUPS, Config
from tff_adaptive.errors import UserError
from tff_adaptive.federation import code, masking
from tff_adaptive.federation.budget import UNBOUNDED, Curve, curve_of
from tff_adaptive.federation.kits import Kit
from tff_adaptive.federation.ledger import METRICS, ROUNDS, SCALES
from tff_adaptive.federation.messages import Reason, Refusal, Terms
from tff_adaptive.federation.outline import Members
from tff_adaptive.federation.settings import (
    GUARANTEES,
    NO_NOISE,
    OWN_NOISE,
    SHARED_NOISE,
    SiteSettings,
)
from tff_adaptive.privacy.accounting import Charge
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.settings import NOISE_RANGE
from tff_adaptive.privacy.trust.silos import InSilos
from tff_adaptive.runs.planning import design_of
from tff_adaptive.settings import Role, declarations

# More would let a request fill a site's memory before the size of its messages is known.
_WIDEST = 2**19
# The settings that a site takes from the server. None names a path or a host, but for code.
SHARED_FLAGS = {"privacy_unit", "task", "clients_per_round"} | {
    declared.name
    for group in ("model", "client", "server", "privacy")
    for declared in declarations(GROUPS[group])
    if declared.role in (Role.SHAPES, Role.OUTPUT) or declared.name in code.NAMING_FUNCTIONS
} - {"initial_model"}


def stated(name: str, config: Config, members: Members, plan: PrivacyPlan) -> Terms:
    flags = {flag: value for flag, value in config.flags().items() if flag in SHARED_FLAGS}
    terms = Terms(
        name=name,
        flags=code.by_content(flags | {"noise_multiplier": plan.noise_multiplier}),
        data_schema=code.schema_to_send(members.schema, config.model.model),
        units=dict(members.units),
        plan={field: v for field, v in plan.describe(1).items() if field != "rounds"},
    )
    return Terms.model_validate_json(terms.model_dump_json())


def guarantee_of(plan: PrivacyPlan) -> str:
    """Returns what a site must accept, and refuses a plan that real sites have no argument for."""
    if plan.secure_aggregation:
        masking.fewest_survivors(plan)
    if not plan.is_private:
        return NO_NOISE
    if plan.trust.server_adds_noise:
        raise UserError(
            "--noise_at=server would have sites send sums without noise. Use client, or "
            "distributed with --secure_aggregation, which is as accurate."
        )
    return OWN_NOISE if plan.trust.noise_is_local else SHARED_NOISE


@dataclasses.dataclass(frozen=True)
class Judged:
    """Terms that a site would accept if its budget can pay.

    Attributes:
      config: With the site's own copies of any code.
      costs: Of all preprocessing, of one round, and of the test metrics, against the server.
    """

    terms: Terms
    config: Config
    members: Members
    plan: PrivacyPlan
    costs: Mapping[str, Curve]

    @staticmethod
    def of(terms: Terms, rounds: int, kit: Kit, settings: SiteSettings) -> "Judged":
        """Raises a `Refusal`, or a `UserError` for settings that cannot run."""
        if strangers := terms.flags.keys() - SHARED_FLAGS:
            raise Refusal(Reason.SETTINGS, f"A site does not take {sorted(strangers)!a:.200}.")
        if kit.name not in terms.units or not terms.units.keys() <= set(kit.sites):
            raise Refusal(Reason.PROTOCOL, "Its sites are not those of this federation.")
        allowed = code.Allowed(settings.allow)
        config = Config.from_flags(allowed.local(terms.flags) | {"rounds": rounds})
        members = Members(allowed.schema(terms.data_schema), terms.units)
        # A model fails on a token that it lacks, which would show that some text has it.
        reader = terms.flags["model"] if hub.names_an_encoder(config.model.model) else None
        if members.schema.form == "text" and (terms.data_schema.get("tokenizer") or None) != reader:
            raise Refusal(Reason.PROTOCOL, "Its tokenizer is not its model's.")
        if math.prod(members.schema.input_shape) + len(members.schema.outputs) > _WIDEST:
            raise UserError(f"Its model would have over {_WIDEST:,} inputs and outputs.")
        # A site calibrates nothing, which could take as long as the server liked.
        if terms.plan.get("noise_multiplier") is None or terms.plan.get("mechanism") != "gaussian":
            raise Refusal(Reason.PROTOCOL, "Its privacy plan is not complete.")
        plan = PrivacyPlan(**terms.plan, rounds=rounds)
        units = tuple(terms.units[name] for name in members.names)
        if not plan.real_sites or plan.silo_units != units:
            raise Refusal(Reason.PROTOCOL, "Its privacy plan is not for these sites.")
        check_unit(plan.privacy_unit, settings)
        _check_guarantee(plan, settings)
        return Judged(terms, config, members, plan, _costs(plan, members.names.index(kit.name)))

    @functools.cached_property
    def digest(self) -> str:
        return self.terms.digest

    @property
    def has_scales(self) -> bool:
        return bool(self.plan.preprocessing_noise_multiplier)

    @property
    def has_metrics(self) -> bool:
        return bool(self.plan.metrics_noise_multiplier)

    @property
    def design(self) -> dict[str, Any]:
        """The plan's keywords that no flag gives."""
        return design_of(self.plan)

    def check_same(self, built: PrivacyPlan) -> None:
        """Refuses a round that was built with another plan than the one that was priced."""
        ours, theirs = built.describe(1), self.plan.describe(1)
        if differing := [field for field in ours if ours[field] != theirs[field]]:
            raise Refusal(Reason.SETTINGS, f"Its flags and its plan differ in {differing}.")


def check_unit(unit: str, settings: SiteSettings) -> None:
    if unit != settings.privacy_unit:
        raise Refusal(
            Reason.UNIT,
            f"It has --privacy_unit={unit!a:.80}, and this site {settings.privacy_unit!a}.",
        )


def _check_guarantee(plan: PrivacyPlan, settings: SiteSettings) -> None:
    needed = guarantee_of(plan)
    if GUARANTEES.index(needed) > GUARANTEES.index(settings.accept):
        raise Refusal(Reason.GUARANTEE, f"It needs --accept={needed}.")
    if needed == SHARED_NOISE and masking.colluding(plan) < settings.colluding_sites:
        raise Refusal(
            Reason.GUARANTEE,
            f"Its shared noise withstands {masking.colluding(plan)} colluding sites, and this site "
            f"has --colluding_sites={settings.colluding_sites}.",
        )


def _costs(plan: PrivacyPlan, place: int) -> dict[str, Curve]:
    if not plan.is_private:
        return dict.fromkeys((SCALES, ROUNDS, METRICS), UNBOUNDED)
    silo = plan.silos[place]
    if not NOISE_RANGE[0] <= silo.noise_multiplier < math.inf:
        raise Refusal(Reason.PROTOCOL, "Its noise multiplier is out of range.")
    trust, held = plan.trust, plan.silos_per_unit
    assert isinstance(trust, InSilos)

    def of_sum(noise: float | None) -> Curve:
        if not noise:
            return UNBOUNDED
        event = dp_accounting.GaussianDpEvent(noise / trust.neighbours.distance)
        return curve_of(Charge((event,) * held))

    return {
        SCALES: of_sum(plan.preprocessing_noise_multiplier),
        ROUNDS: curve_of(trust.charge_among([silo] * held, plan.noise, 1)),
        METRICS: of_sum(plan.metrics_noise_multiplier),
    }
