"""The keywords of a `PrivacyPlan` that a run works out, beside the flags that it is given."""

import dataclasses
import math
import numbers
from typing import TYPE_CHECKING, Any

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.settings import PrivacySettings
from tff_adaptive.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSizes(Settings):
    """The run (each probability is a mean over the population, and must hold in every round):"""

    # These three have no default: None is refused.
    population: int = setting(None, "How many clients there are.", at_least=1)
    clients_per_round: int = setting(
        None, "How many clients are sampled in a round, on average.", at_least=1
    )
    rounds: int = setting(None, "How many rounds are planned.", at_least=1)
    quorum: int | None = setting(None, "A round closes at this many reports.", at_least=1)
    report_chance: float = setting(
        1.0,
        "A lower bound on the probability that a sampled client reports, the quorum aside.",
        at_least=0,
        at_most=1,
    )
    dropout_chance: float = setting(
        0.0,
        "An upper bound on the probability that it starts, and then fails or misses the deadline.",
        at_least=0,
        at_most=1,
    )
    start_chance: float = setting(
        1.0, "An upper bound on the probability that it starts.", at_least=0, at_most=1
    )
    server_momentum: float = setting(
        0.8,
        "The momentum of the server's optimizer, for which correlated noise is optimised. It does "
        "not affect whether the guarantee holds.",
        at_least=0,
        below=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clients_per_round > self.population:
            raise UserError(
                f"--clients_per_round={self.clients_per_round} is more than the population of "
                f"{self.population}. Sample at most that many."
            )
        if self.start_chance < self.report_chance - 1e-9:
            raise UserError(
                f"--start_chance={self.start_chance:g} is below --report_chance="
                f"{self.report_chance:g}, but a client must start to report. Correct one of them."
            )

    @property
    def sampling_rate(self) -> float:
        """The fraction of the population that a round samples, on average."""
        return self.clients_per_round / self.population

    @property
    def everyone_reports(self) -> bool:
        """Whether no sampled client is ever unavailable, fails or misses a deadline."""
        return self.report_chance == 1 and not self.dropout_chance


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(PrivacySettings, PlanSizes):
    """Every keyword of a `PrivacyPlan`. Those declared here are not flags.

    Attributes:
      strategy: The numbers that define correlated noise, as the mechanism's class describes them.
        By default they are optimised. A resumed run gives those that it began with.
      preprocessing_noise_multiplier: Charges one Gaussian release over all clients before round 1.
        It is the noise's standard deviation over the norm bound on one client's contribution.
      preprocessing_delta: The part of `delta` that preprocessing spends: a bound on the probability
        that it releases anything else, such as a category that only one client has.
      metrics_noise_multiplier: Charges one Gaussian release of metrics over all units. It follows
        from `metrics_share` and the budget. A resumed run gives the one that it began with.
      search: Makes the run a trial of private selection, which is charged for the whole search.
        It has the fields of a `SearchDpEvent`.
      silo_units: Makes the clients silos, each with this public number of units of privacy.
      privacy_unit: For the report: `example`, or the column that names a silo's people.
      batch_size: The units expected in a silo's step. 0 is all of them.
      steps_per_round: A silo's steps in a round.
      silo_noise_ratios: With silos' own noise, each one's multiplier over `noise_multiplier`. They
        are calibrated with it. A resumed run gives those that it began with.
      real_sites: Whether the silos are on their own machines. They then draw from a cryptographic
        generator, and shared noise is charged against the server.
      defaults_used: The sampler's limits that the plan chose itself, with their values.
    """

    if TYPE_CHECKING:  # Optional as an argument, but never None afterwards.
        delta: Any = None

    strategy: tuple[float, ...] | None = None
    preprocessing_noise_multiplier: float | None = None
    preprocessing_delta: float = 0.0
    metrics_noise_multiplier: float | None = None
    search: tuple[float, float, float] | None = None
    silo_units: tuple[int, ...] | None = None
    privacy_unit: str = "client"
    batch_size: int = 0
    steps_per_round: int = 1
    silo_noise_ratios: tuple[float, ...] | None = None
    real_sites: bool = False
    defaults_used: tuple[tuple[str, int], ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.silo_units is not None or self.privacy_unit != "client":
            self._check_silos()
        object.__setattr__(self, "delta", self.delta_for(self.units))
        for name in ("strategy", "search"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        noise, delta = self.preprocessing_noise_multiplier, self.preprocessing_delta
        if noise is not None and not 0 < noise < math.inf:
            raise UserError(f"preprocessing_noise_multiplier={noise} must be finite and above 0.")
        if not 0 <= delta < self.delta:
            raise UserError(f"preprocessing_delta={delta} must be at least 0 and below delta.")
        if (noise or delta) and not (self.trusts_server or self.silo_units):
            raise UserError(
                f"Private preprocessing trusts the server, and --noise_at={self.noise_at} does "
                "not. Give public constants for the preprocessing, or use --noise_at=server."
            )
        if (noise := self.metrics_noise_multiplier) is not None and not 0 < noise < math.inf:
            raise UserError(f"metrics_noise_multiplier={noise} must be finite and above 0.")
        if (noise or self.metrics_share) and not (self.trusts_server or self.silo_units):
            raise UserError(
                f"--metrics_share trusts the server to add noise to clients' scores, and "
                f"--noise_at={self.noise_at} does not. Leave one of them out."
            )

    def _check_silos(self) -> None:
        units, ratios = tuple(self.silo_units or ()), self.silo_noise_ratios
        limits = [
            (self.batch_size, 0),
            (self.steps_per_round, 1),
            *((n, 1) for n in units),
        ]
        if len(units) != self.population or self.privacy_unit == "client":
            raise UserError(
                "A plan for silos needs a privacy_unit, and silo_units for each client."
            )
        if not all(isinstance(n, numbers.Integral) and int(n) >= least for n, least in limits):
            raise UserError(
                "silo_units and steps_per_round must be whole numbers from 1, "
                "and batch_size from 0."
            )
        object.__setattr__(self, "silo_units", tuple(map(int, units)))
        object.__setattr__(self, "silo_noise_ratios", ratios and tuple(ratios))
        self.check_for_silos(self.steps_per_round)
        if self.clients_per_round != self.population or self.quorum or not self.everyone_reports:
            raise UserError(
                f"All {self.population} silos take part in every round. Leave out "
                "--clients_per_round, --quorum and the flags that simulate devices. --batch_size "
                "sets how many of a silo's units are sampled."
            )

    @property
    def units(self) -> int:
        """How many units of privacy there are. A person in two silos counts twice."""
        return sum(self.silo_units) if self.silo_units else self.population

    @property
    def silos_per_unit(self) -> int:
        """How many clients one unit is charged for."""
        return min(self.max_silos_per_unit, self.population) if self.silo_units else 1

    def chose(self, name: str) -> bool:
        """Whether this setting has the value that the plan chose for it."""
        return (name, getattr(self, name)) in self.defaults_used
