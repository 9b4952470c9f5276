"""Local differential privacy: each client adds all the noise, and trusts nobody."""

from tff_adaptive.privacy.accounting import Charge
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.trust.base import Trust


class Local(Trust):
    """The server may choose any cohorts, so only a limit that a client enforces itself counts."""

    noise_is_local = True
    who_adds_noise = "added in full by each client"
    method = "Each client adds Gaussian noise to its own update."
    neighbours = Neighbours.REPLACED_DATA
    sensitivity = 2
    cohorts_are_secret = False

    def draws(self, reports: float) -> float:
        return reports

    def count_noise(self, divisor: float) -> float:
        """Each client adds this to its own bit."""
        return super().count_noise(0)

    def charge(self, mechanism: Mechanism, noise_multiplier: float, rounds: int) -> Charge:
        noise, pattern = noise_multiplier / self.sensitivity, self.sampler.enforced_pattern(rounds)
        return Charge((mechanism.event_without_sampling(noise, rounds, pattern),))

    charge_for_replaced_data = charge

    def charge_against_server(self, rounds: int, keyed: bool) -> Charge:
        assert self.plan.noise_multiplier is not None
        return self.charge(self.mechanism_type()(()), self.plan.noise_multiplier, rounds)

    def adversary(self) -> str:
        return (
            "The privacy is local: it holds against a server that sees every update and who sent "
            "it, and so for the model too. It does not hide whether a client took part."
        )
