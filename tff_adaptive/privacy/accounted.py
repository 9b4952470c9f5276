"""A plan as it stands: its parts, its noise and its accounting. It chooses nothing itself."""

import bisect
import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import accounting, catalog, preprocessing, search
from tff_adaptive.privacy.abandonment import Turnout
from tff_adaptive.privacy.accounting import Accountant, Charge, SearchDpEvent
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.plan_settings import PlanSettings
from tff_adaptive.privacy.samplers.base import Sampler
from tff_adaptive.privacy.silos import Silo
from tff_adaptive.privacy.trust.base import NoNoise, Trust
from tff_adaptive.privacy.trust.silos import InSilos

_MOST_ROUNDS = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class AccountedPlan(PlanSettings):
    """Joins a trust model, a sampler and a mechanism.

    `calibration`, `design` and `projection` compare such plans to choose what a `PrivacyPlan` was
    not given.
    """

    if TYPE_CHECKING:  # Optional as arguments, but never None once a `PrivacyPlan` is built.
        noise_multiplier: Any = None
        max_dropout_fraction: Any = None

    # The parts. Each is made anew from the fields, so nothing done to one can change the plan.

    @property
    def sampler(self) -> Sampler:
        return catalog.SAMPLERS[self.sampling].load()(self)

    @property
    def trust(self) -> Trust:
        trusts = catalog.SILO_TRUSTS if self.silo_units else catalog.TRUSTS
        kind = trusts[self.noise_at].load() if self.is_private else NoNoise
        return kind(self.sampler, self.turnout)

    @property
    def noise(self) -> Mechanism:
        """The mechanism that `mechanism` and `noise_at` name, with this plan's strategy."""
        return self.trust.mechanism_type()(self.strategy or ())

    # Who takes part.

    @functools.cached_property
    def silos(self) -> tuple[Silo, ...]:
        """Each silo's sampling rate and noise. There are none if the unit is a whole client."""
        return tuple(self.trust.silos(self.noise_multiplier))

    @functools.cached_property
    def turnout(self) -> Turnout:
        return Turnout(self, poisson=self.sampler.is_poisson)

    @property
    def largest_cohort(self) -> int:
        """The most updates that one round can sum, in this population or a neighbour."""
        return min(self.turnout.most_sampled, self.quorum or self.turnout.most_sampled)

    @property
    def most_asked(self) -> int:
        """A round samples more than this many clients with probability at most 1e-20."""
        return self.turnout.most_sampled_in_practice

    @functools.cached_property
    def minimum_survivors(self) -> int:
        """A round with fewer reports is abandoned. It is 0 without secure aggregation."""
        if not self.secure_aggregation:
            return 0
        return self.turnout.minimum_survivors(self.max_dropout_fraction)

    def abandons(self, started: int, survivors: int) -> bool:
        """Whether to run this round with an empty cohort. It is charged and never retried."""
        too_many_lost = started - survivors > math.floor(self.max_dropout_fraction * started)
        return self.secure_aggregation and (too_many_lost or survivors < self.minimum_survivors)

    # The noise.

    @property
    def divisor(self) -> float | None:
        """What the noised sum is divided by. None, without privacy, is the count that reported."""
        if not self.is_private:
            return None
        if self.trust.silos_share_noise:
            return sum(silo.weight * silo.expected_batch for silo in self.silos)
        expected = self.clients_per_round * self.report_chance
        return max(1.0, float(min(expected, self.quorum or expected)))

    @property
    def count_noise(self) -> float:
        """The standard deviation added to the count, or each client's bit, of adaptive clipping."""
        if self.clipping != "adaptive" or self.divisor is None:
            return 0.0
        return self.trust.count_noise(self.divisor)

    @property
    def update_noise_multiplier(self) -> float:
        """The multiplier for the updates, raised so that with the count it comes to the total."""
        if not self.count_noise:
            return self.noise_multiplier
        return (self.noise_multiplier**-2 - (2 * self.count_noise) ** -2) ** -0.5

    @property
    def metrics_stddev(self) -> float:
        """The noise on the metrics' totals. Silos that trust no server each add all of it."""
        draws = self.silos_per_unit if self.trust.server_adds_noise else self.population
        return (self.metrics_noise_multiplier or 0.0) * math.sqrt(draws)

    @property
    def sensitivity(self) -> int:
        """How many clipped updates apart one round's sums can be, for two neighbours."""
        return self.trust.sensitivity

    def strategy_coefficients(self, rounds: int) -> list[float]:
        """Returns the first column of the strategy for so many rounds, without trailing zeros."""
        return np.trim_zeros(self.noise.coefficients(rounds), "b").tolist()

    # The accounting.

    @property
    def accountant_used(self) -> str:
        if not self.is_private:
            return "rdp"
        return Accountant(self.delta, self.accountant).method(self.charge(self.rounds))

    def epsilon_after(self, rounds: int) -> float | None:
        """Returns epsilon at `delta`, rounded up, or None without privacy.

        It is valid beyond `self.rounds`. It takes milliseconds, more after thousands of rounds.
        """
        if rounds < 0:
            raise UserError(f"rounds={rounds} must be at least 0.")
        return self.epsilon_of(self.charge(rounds)) if self.is_private else None

    def zcdp_after(self, rounds: int) -> float | None:
        """Returns rho of zero-concentrated DP, rounded up, if the run is one Gaussian release."""
        if not self.is_private or self.preprocessing_delta:
            return None
        rho = accounting.zcdp(self.charge(rounds))
        return None if rho is None else accounting.round_up(rho, 6)

    def rounds_within(self, epsilon: float) -> int:
        """Returns the most rounds, up to a million, that this noise keeps within `epsilon`."""

        def exceeds(rounds: int) -> bool:
            spent = self.epsilon_after(rounds)
            return spent is None or spent > epsilon

        most = int(min(self.sampler.most_rounds, _MOST_ROUNDS))
        low, high = 0, min(self.rounds, most)
        while not exceeds(high):
            if high == most:
                return high
            low, high = high, min(2 * high, most)
        return bisect.bisect_left(range(high), True, low + 1, key=exceeds) - 1

    def abandonment_delta(self, rounds: int) -> float:
        """The part of `delta` that pays for the probability of an abandoned round."""
        probability = self.trust.failure_probability * rounds
        return accounting.failure_delta(self.epsilon_after(rounds) or 0.0, probability)

    def honest_noise_share(self, *, keyed: bool = False) -> float:
        """The least fraction of distributed noise's variance that the server cannot remove.

        `keyed` is for an aggregator created with `keyed=True`, whose clients know how many were
        sampled.
        """
        return self.turnout.honest_noise_share(self, keyed)

    def epsilon_against_server(self, rounds: int, *, keyed: bool = False) -> float | None:
        """Returns epsilon for a server that sees each cohort, or None if the server is trusted."""
        charge = self.trust.charge_against_server(rounds, keyed)
        if self.search:
            return None
        if charge is not None and self.silo_units:  # Other plans have no private preprocessing.
            charge += self.charge(0)
        return None if charge is None else self.epsilon_of(charge)

    def epsilon_of_silo(self, index: int, rounds: int) -> float | None:
        """Returns epsilon for one silo's units. If they may be in others too, it is the run's."""
        if not self.is_private or self.silos_per_unit > 1:
            return self.epsilon_after(rounds)
        return self.epsilon_of(self.charge_in_silo(self.silos[index], rounds))

    def charge_in_silo(self, silo: Silo, rounds: int) -> Charge:
        """What the run costs a unit that is in as many silos like this one as it may be."""
        trust, held = self.trust, self.silos_per_unit
        assert isinstance(trust, InSilos)
        return self._with_releases(trust.charge_among([silo] * held, self.noise, rounds))

    def epsilon_of(self, charge: Charge) -> float:
        """Returns the epsilon of any charge, by this plan's accountant and at its delta."""
        return Accountant(self.delta, self.accountant).epsilon(charge)

    def charge(self, rounds: int, noise_multiplier: float | None = None) -> Charge:
        """What preprocessing, metrics and so many rounds cost, for the trust model's neighbours."""
        trust, noise = self.trust, noise_multiplier or self.noise_multiplier
        return self._with_releases(trust.charge(self.noise, noise, rounds) if rounds else Charge())

    def charge_for_replaced_data(self, rounds: int) -> Charge:
        """The same for replacing one client's data, under which any two plans compose."""
        if self.search:  # Its bound on the other trials is for its own neighbours alone.
            return Charge(delta=1.0)
        charge, noise = Charge(), self.noise_multiplier
        if rounds:
            charge = self.trust.charge_for_replaced_data(self.noise, noise, rounds)
        return self._with_releases(charge, Neighbours.REPLACED_DATA)

    def _with_releases(self, rounds: Charge, neighbours: Neighbours | None = None) -> Charge:
        """The metrics are charged from the start, so that the rounds cannot spend their share."""
        neighbours = neighbours or self.trust.neighbours
        trial = preprocessing.charge_for_metrics(self, neighbours) + rounds
        if self.search:
            trial = search.charge(SearchDpEvent(*self.search), trial)
        return preprocessing.charge(self, neighbours) + trial
