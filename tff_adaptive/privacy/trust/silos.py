"""Privacy for each unit inside silos: with a silo's own noise, or one noise that they share.

Every silo takes part in every round, and only the sampling inside a silo earns any credit. A
person in several silos is counted in the `max_silos_per_unit` dearest.
"""

import dataclasses
import math
from collections.abc import Sequence

import dp_accounting

from tff_adaptive.privacy.accounting import Charge, DearestDpEvent, Event
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.mechanisms.gaussian import Skellam
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.silos import Silo
from tff_adaptive.privacy.trust.base import Trust


def sampled(event: Event, rate: float) -> Event:
    return event if rate == 1 else dp_accounting.PoissonSampledDpEvent(rate, event)


class InSilos(Trust):
    """What the three trust models of silos have in common."""

    neighbours = Neighbours.ABSENT_UNIT
    sensitivity = 1
    cohorts_are_secret = False

    def charge(self, mechanism: Mechanism, noise_multiplier: float, rounds: int) -> Charge:
        return self.charge_among(self.silos(noise_multiplier), mechanism, rounds)

    def charge_among(self, silos: Sequence[Silo], mechanism: Mechanism, rounds: int) -> Charge:
        """What the rounds cost the dearest unit that is in these silos alone."""
        steps = (sampled(mechanism.event(s.noise_multiplier), s.sampling_rate) for s in silos)
        held = min(self.plan.max_silos_per_unit, len(silos))
        return Charge((DearestDpEvent(tuple(steps), rounds * self.plan.steps_per_round, held),))


class OwnNoise(InSilos):
    """Every local step is a sampled Gaussian release, and all that follows is post-processing."""

    noise_is_local = True
    who_adds_noise = "added by each silo in every step"
    method = (
        "In every step a silo adds Gaussian noise to that sum, even if it sampled no unit, and "
        "divides by its expected batch size. Its optimizer, its update and all that the server "
        "does see only those noised gradients."
    )

    def charge_against_server(self, rounds: int, keyed: bool) -> Charge:
        assert self.plan.noise_multiplier is not None
        return self.charge(self.mechanism_type()(()), self.plan.noise_multiplier, rounds)

    def adversary(self) -> str:
        return (
            "Each silo adds its own noise and trusts nobody: the guarantee holds against the "
            "server and all the other silos together, and so for the model too."
        )


class _SharedNoise(InSilos):
    """A round is one sum over the sampled units of all silos, with one noise."""

    silos_share_noise = True

    def charge_among(self, silos: Sequence[Silo], mechanism: Mechanism, rounds: int) -> Charge:
        held = min(self.plan.max_silos_per_unit, len(silos))
        if held == 1:
            return super().charge_among(silos, mechanism, rounds)
        # The person is in the sum if any of their silos samples them, and then adds at most what
        # all of them would. A mixture of shorter shifts is never easier to tell apart.
        rates = sorted(silo.sampling_rate for silo in silos)[-held:]
        shifts = sorted(1 / silo.noise_multiplier for silo in silos)[-held:]
        step = sampled(mechanism.event(1 / sum(shifts)), 1 - math.prod(1 - q for q in rates))
        return Charge((dp_accounting.SelfComposedDpEvent(step, rounds),))


class NoiseAtServer(_SharedNoise):
    server_adds_noise = True
    who_adds_noise = "added by the server to the silos' sum"
    method = (
        "A silo sends that sum and takes no step of its own. The server adds Gaussian noise to "
        "the total, even if no unit was sampled, divides by the expected number of units, and "
        "only then steps the optimizer."
    )

    def adversary(self) -> str:
        return (
            "It holds against anyone who sees the model after every round, and against the silos "
            "that do not hold the unit. **The server sees sums without noise, and is trusted** to "
            "add the noise and to keep them secret."
        )


class NoiseInShares(_SharedNoise):
    """The model has the central guarantee. The server or a silo can remove the shares it knows."""

    noise_in_shares = True
    who_adds_noise = "added in shares by the silos"
    method = (
        "A silo rounds that sum to a public grid, adds an equal share of the variance as Skellam "
        "noise, and takes no step of its own. Rounding can lengthen a unit's part, so a bound on "
        "its rounded length scales the noise. The server sees only the total, divides it by the "
        "expected number of units, and steps the optimizer."
    )

    def mechanism_type(self) -> type[Mechanism]:
        return Skellam

    @property
    def honest_silos(self) -> int:
        """The fewest silos whose shares a sum can hold and the server cannot remove."""
        plan = self.plan
        fractions = plan.max_dropout_fraction or 0, plan.max_colluding_fraction
        return plan.population - sum(math.floor(f * plan.population + 1e-9) for f in fractions)

    def charge_among(self, silos: Sequence[Silo], mechanism: Mechanism, rounds: int) -> Charge:
        """Real sites spend their budgets against the server, so that is their run's epsilon."""
        shares = self.honest_silos if self.plan.real_sites else self.plan.population
        return self.charge_of_shares(silos, shares, rounds)

    def charge_of_shares(self, silos: Sequence[Silo], shares: int, rounds: int) -> Charge:
        if shares < 1:
            return Charge(delta=1)
        part = math.sqrt(shares / self.plan.population)
        silos = [dataclasses.replace(s, noise_multiplier=s.noise_multiplier * part) for s in silos]
        return super().charge_among(silos, Skellam(()), rounds)

    def charge_with_shares(self, shares: int, rounds: int) -> Charge:
        """What the rounds cost against someone to whom only so many silos' shares are unknown."""
        assert self.plan.noise_multiplier is not None
        return self.charge_of_shares(self.silos(self.plan.noise_multiplier), shares, rounds)

    def charge_against_server(self, rounds: int, keyed: bool) -> Charge:
        return self.charge_with_shares(self.honest_silos, rounds)

    def adversary(self) -> str:
        if self.plan.real_sites:
            return "It holds against the server, and so for the model too."
        return "It holds against anyone who sees the model after every round and knows no share."
