"""Distributed differential privacy: clients add the noise in shares, inside a secure sum."""

import bisect
import math

import dp_accounting
from scipy import stats

from tff_adaptive.privacy import abandonment
from tff_adaptive.privacy.accounting import Accountant, Charge, SkellamDpEvent, format_epsilon
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.mechanisms.gaussian import Skellam
from tff_adaptive.privacy.trust.base import Trust
from tff_adaptive.wording import counted

# The binomial's tail falls so fast that the best bound is among the first few that delta allows.
_BOUNDS_TRIED = 6


class Distributed(Trust):
    """The model has the central guarantee, and a weaker one holds against the server."""

    noise_in_shares = True
    who_adds_noise = "added in shares by the clients"
    method = (
        "Each of the n clients sampled adds 1/n of the variance as Skellam noise, and the server "
        "adds the shares of those who do not report, so the model does not reveal how many did."
    )

    def mechanism_type(self) -> type[Mechanism]:
        return Skellam

    @property
    def failure_probability(self) -> float:
        probability, turnout = super().failure_probability, self.turnout
        if self.cohorts_are_secret and turnout.most_sampled_in_practice < turnout.most_sampled:
            # Clients who are not told the cohort's size plan their shares for the former.
            probability += abandonment.NEGLIGIBLE
        return probability

    def charge_against_server(self, rounds: int, keyed: bool) -> Charge:
        return self._charge_and_participations(rounds, keyed)[0]

    def adversary(self) -> str:
        return self._sees_the_models("add the missing noise shares")

    def against_server(self, rounds: int) -> list[str]:
        charge, charged = self._charge_and_participations(rounds, keyed=True)
        epsilon = format_epsilon(Accountant(self.plan.delta).epsilon(charge))
        share = math.floor(100 * self.turnout.honest_noise_share(self.plan, keyed=True))
        text = (
            "**Against the server**, which follows the protocol and the sampler but sees the "
            f"cohorts, the guarantee is **epsilon {epsilon}** at the same delta. There neighbours "
            "replace one client's data, so the sensitivity is twice the clip norm. Only the noise "
            f"of the fewest honest survivors allowed is counted ({share}% of the variance). A "
            f"client is charged for {counted(charged, 'round')}, with no amplification by sampling."
        )
        if charged < self.sampler.pattern(rounds).participations:
            text += " The probability that it is sampled more often is paid from delta."
        return [text]

    def _charge_and_participations(self, rounds: int, keyed: bool) -> tuple[Charge, int]:
        """Returns the cost of replacing one client's data, and the participations that it charges.

        A server that follows the sampler meets a client in a binomial number of rounds. Both
        neighbours have the same cohorts, so passing a bound on that number costs only its
        probability, from delta. So do the protocol's own failure events.
        """
        plan = self.plan
        if not rounds:
            return Charge(), 0
        assert plan.noise_multiplier is not None
        noise = plan.noise_multiplier * math.sqrt(self.turnout.honest_noise_share(plan, keyed)) / 2
        failures = rounds * (abandonment.PROTOCOL_FAILURE + abandonment.NEGLIGIBLE)
        turns = self.sampler.pattern(rounds).participations

        def tail(bound: int) -> float:
            return float(stats.binom.sf(bound, turns, self.sampler.participation_probability))

        def charge(bound: int) -> Charge:
            event = dp_accounting.SelfComposedDpEvent(SkellamDpEvent(noise), bound)
            return Charge((event,), delta=failures + tail(bound))

        least = bisect.bisect_left(range(turns), True, key=lambda bound: tail(bound) < plan.delta)
        bounds = range(least, min(least + _BOUNDS_TRIED, turns + 1))
        best = min(bounds, key=lambda bound: Accountant(plan.delta).epsilon(charge(bound)))
        return charge(best), best
