"""What follows from public settings before training: devices, traffic, rounds and the plan."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from tff_adaptive.aggregation.encoding import upload_bytes_per_client
from tff_adaptive.config import resuming
from tff_adaptive.config.config import Config
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError
from tff_adaptive.participation.fleet import Fleet, Work
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.settings import NO_DEPLOYMENT
from tff_adaptive.runs.traffic import Download, Traffic
from tff_adaptive.secagg.session import Bounds
from tff_adaptive.store.folder import Record

# For simulated time, when --batch_size=0 leaves no public value.
_NOMINAL_BATCH = 20
_DESIGN = (
    "bands",
    "strategy",
    "preprocessing_noise_multiplier",
    "preprocessing_delta",
    "metrics_noise_multiplier",
    "silo_noise_ratios",
    "search",
    "real_sites",
)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`rounds_asked` is above `plan.rounds` where a resumed run would pass its budget."""

    plan: PrivacyPlan
    fleet: Fleet
    traffic: Traffic
    rounds_asked: int


def mask_bounds(plan: PrivacyPlan) -> Bounds:
    return Bounds(plan.max_dropout_fraction, plan.max_colluding_fraction)


def design_of(plan: PrivacyPlan) -> dict[str, Any]:
    """Returns the keywords that, with the noise multiplier, a resumed run must keep."""
    return {name: getattr(plan, name) for name in _DESIGN if getattr(plan, name)}


def make_schedule(
    config: Config,
    population: Population,
    trainable: int,
    download: Download,
    record: Record | None,
    preprocessing: Mapping[str, Any] | None = None,
) -> Schedule:
    """Plans a run of a model with `trainable` weights. A resumed run keeps its noise.

    Args:
      preprocessing: The plan's keywords that charge for private preprocessing.
    """
    size, quorum = len(population.train), config.participation.quorum
    cohort = config.run.clients_per_round
    sizes: dict[str, Any] = {"population": size, "clients_per_round": cohort, "quorum": quorum}
    if population.num_units is not None:
        sizes["silo_units"] = population.num_units.tolist()
        sizes["privacy_unit"] = config.data.privacy_unit
        sizes |= {name: getattr(config.client, name) for name in ("batch_size", "steps_per_round")}

    def draft(**more: Any) -> PrivacyPlan:
        # Messages' sizes depend on neither the noise nor the rounds, which depend on them.
        noise = (1.0 if config.data.has_silos else 100.0) * config.privacy.is_private
        if config.data.has_silos and not config.run.megabytes:  # Their grid needs the real noise.
            more["compression_bits"] = 0
        return PrivacyPlan.from_settings(
            config.privacy, rounds=1, noise_multiplier=noise, **NO_DEPLOYMENT, **sizes, **more
        )

    update_bytes = upload_bytes_per_client(draft(), trainable)
    examples = config.client.steps_per_round * (config.client.batch_size or _NOMINAL_BATCH)
    work = Work(
        examples=examples, download_bytes=download.trainable_bytes, upload_bytes=update_bytes
    )
    ids = population.train.ids.tolist()
    fleet = Fleet(config.participation, ids, work)
    chances = _coarse_chances(fleet)
    drafted = draft(**chances)
    secure = mask_bounds(drafted) if drafted.secure_aggregation else None
    traffic = Traffic(download, update_bytes, secure)

    rounds = config.run.rounds or _rounds_bought(config, drafted, fleet, traffic)
    if record is not None:
        resuming.check_rounds(record, rounds, config)
    noise, first = (record.noise_multiplier, record.rounds_calibrated) if record else (None, rounds)
    design = record.design if record else preprocessing or {}
    sizes["server_momentum"] = config.server.server_momentum
    plan = PrivacyPlan.from_settings(
        config.privacy, rounds=first, noise_multiplier=noise, **sizes, **chances, **design
    )
    if plan.metrics_share and plan.is_private and not plan.metrics_stddev:
        raise UserError("--metrics_share is a share of --epsilon. Give that to set the noise.")
    if plan.metrics_stddev and plan.metrics_split != "test" and not config.data.validation_fraction:
        raise UserError("--metrics_split=validation needs a --validation_fraction above 0.")
    if rounds > first:
        budget = config.privacy.budget
        affordable = max(plan.rounds_within(budget), first) if budget else rounds
        plan = dataclasses.replace(plan, rounds=min(rounds, affordable))
    if plan.silos:  # The noise takes a few bits of a secure sum of theirs.
        traffic = Traffic(download, upload_bytes_per_client(plan, trainable), secure)
    return Schedule(plan, fleet, traffic, rounds)


def _coarse_chances(fleet: Fleet) -> dict[str, float]:
    """Rounds the fleet's mean probabilities, each the way that keeps it a bound.

    They are published with the model, and set the divisor. Devices follow from clients' names, so
    an exact mean would tell whoever knows the other names which client is the last.
    """
    slack = 1 + 1e-12  # A mean of equal numbers is that number, but for its last bits.
    scale = 10 ** (1 - math.floor(math.log10(max(fleet.report_chance, 1e-9))))
    return {
        "report_chance": math.floor(scale * fleet.report_chance * slack) / scale,
        "dropout_chance": math.ceil(100 * fleet.dropout_chance / slack) / 100,
        "start_chance": math.ceil(100 * fleet.start_chance / slack) / 100,
    }


def _rounds_bought(config: Config, plan: PrivacyPlan, fleet: Fleet, traffic: Traffic) -> int:
    """Counts a round of the expected size, since the real sizes are secret."""
    assert config.run.megabytes is not None
    started = max(1, round(plan.clients_per_round * fleet.start_chance))
    reported = round(started * (1 - fleet.dropout_chance / fleet.start_chance))
    reported = min(reported, plan.quorum or reported)
    cost = sum(traffic.of_round(reported, started - reported, new=started)) / 1e6

    def different_clients(rounds: int) -> float:
        if plan.sampling == "min_separation":  # It passes over recent clients, so this is a bound.
            return min(plan.population, rounds * started)
        return plan.population * (1 - (1 - started / plan.population) ** rounds)

    budget = config.run.megabytes * 1e6
    rounds = traffic.rounds_within(budget, reported, started - reported, different_clients)
    if not 1 <= rounds <= 10**6:
        raise UserError(
            f"--megabytes={config.run.megabytes:g} buys {rounds} rounds, where the first takes "
            f"{cost:.3g} MB. It must buy from one to a million."
        )
    return rounds
