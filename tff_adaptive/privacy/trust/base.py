"""What every trust model provides."""

import abc
from typing import ClassVar

from tff_adaptive.privacy.abandonment import Turnout
from tff_adaptive.privacy.accounting import Charge
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.mechanisms.gaussian import Gaussian
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.samplers.base import Sampler
from tff_adaptive.privacy.silos import Silo, with_own_noise, with_shared_noise


class Trust(abc.ABC):
    """The unit of privacy, who adds the noise, and what the rounds then cost.

    The methods here account for one noise on each round's sum, for an adversary who sees the model
    after every round.

    Attributes:
      unit: Completes "The unit of privacy is ...".
      server_adds_noise, noise_in_shares, noise_is_local: Whether the server noises the sum, each
        client adds a share of that noise, or each client adds all of it to its own message.
      silos_share_noise: Whether a round is one sum over the units of all silos, with one noise.
      who_adds_noise: Completes "The noise is ...".
      method: The same in a sentence or two, for the report.
    """

    unit: ClassVar[str] = "one client with all its examples"
    server_adds_noise: ClassVar[bool] = False
    noise_in_shares: ClassVar[bool] = False
    noise_is_local: ClassVar[bool] = False
    silos_share_noise: ClassVar[bool] = False
    who_adds_noise: ClassVar[str]
    method: ClassVar[str]

    def __init__(self, sampler: Sampler, turnout: Turnout) -> None:
        self.plan, self.sampler, self.turnout = sampler.plan, sampler, turnout

    # The noise.

    def mechanism_type(self) -> type[Mechanism]:
        return Gaussian

    def silos(self, noise_multiplier: float) -> list[Silo]:
        """Returns each silo's rate and noise, if the clients are silos."""
        units, batch_size = self.plan.silo_units or (), self.plan.batch_size
        if self.silos_share_noise:
            return with_shared_noise(units, batch_size, noise_multiplier)
        ratios = self.plan.silo_noise_ratios or [1.0] * len(units)
        noises = [float(f"{noise_multiplier * ratio:.12g}") for ratio in ratios]
        return with_own_noise(units, batch_size, noises)

    def draws(self, reports: float) -> float:
        """How many draws of the full noise a sum of so many reports holds."""
        return 1

    def count_noise(self, divisor: float) -> float:
        """The standard deviation of the noise on adaptive clipping's count."""
        assert self.plan.noise_multiplier is not None
        # Andrew et al. advise a twentieth of the cohort. In a small cohort that alone would
        # spend the whole budget; the floor keeps the count's part of it to a sixteenth.
        return max(divisor / 20, 2 * self.plan.noise_multiplier)

    # The accounting.

    @property
    def neighbours(self) -> Neighbours:
        return self.sampler.neighbours

    @property
    def sensitivity(self) -> int:
        """How many clip norms apart what is noised in one round can be, for two neighbours."""
        return self.sampler.sensitivity

    @property
    def cohorts_are_secret(self) -> bool:
        """Whether the guarantee takes credit for sampling, and needs the cohorts to stay secret."""
        return self.sampler.is_secret

    @property
    def failure_probability(self) -> float:
        """For one round. Abandoning it tells nothing to an adversary who knows the cohorts."""
        if not (self.plan.secure_aggregation and self.cohorts_are_secret):
            return 0.0
        assert self.plan.max_dropout_fraction is not None
        return self.turnout.abandonment_probability(self.plan.max_dropout_fraction)

    def charge(self, mechanism: Mechanism, noise_multiplier: float, rounds: int) -> Charge:
        """What so many rounds cost, for `neighbours`."""
        event = self.sampler.event(mechanism, noise_multiplier / self.sensitivity, rounds)
        return Charge((event,), self.failure_probability * rounds)

    def charge_for_replaced_data(
        self, mechanism: Mechanism, noise_multiplier: float, rounds: int
    ) -> Charge:
        """A cost that holds for every sampler, since it takes no credit for secret cohorts."""
        pattern = self.sampler.pattern(rounds)
        return Charge((mechanism.event_without_sampling(noise_multiplier / 2, rounds, pattern),))

    def charge_against_server(self, rounds: int, keyed: bool) -> Charge | None:
        """What the rounds cost against a server that sees each cohort. None if it is trusted."""
        return None

    # The report.

    @abc.abstractmethod
    def adversary(self) -> str:
        """Returns sentences on whom the guarantee holds against, and who is trusted."""

    def against_server(self, rounds: int) -> list[str]:
        """Returns paragraphs on a second guarantee, against the server."""
        return []

    def _sees_the_models(self, server_is_trusted_to: str) -> str:
        if self.cohorts_are_secret:
            return (
                "It holds against anyone who sees the model after every round, but not the "
                f"cohorts. The server is trusted to {server_is_trusted_to} and to keep the cohorts "
                "secret."
            )
        return (
            "It holds against anyone who sees the model after every round, even if they know the "
            "cohorts. **It hides a client's data, but not whether the client took part.** The "
            f"server is trusted to {server_is_trusted_to}."
        )


class NoNoise(Trust):
    """A run without privacy, whatever `--noise_at` says."""

    who_adds_noise = "not added"
    method = "No noise is added."

    @property
    def cohorts_are_secret(self) -> bool:
        return False

    def adversary(self) -> str:
        return "There is no guarantee."
