"""The guarantee of distributed noise against a server that sees who is in each round."""

import bisect
import math
from typing import TYPE_CHECKING

import dp_accounting
from scipy import stats

from tff_adaptive.privacy import abandonment
from tff_adaptive.privacy.accounting import Accountant, Charge

if TYPE_CHECKING:
    from tff_adaptive.privacy.plan import PrivacyPlan

# The binomial's tail falls so fast that the best bound is among the first few that delta allows.
_BOUNDS_TRIED = 6


def honest_noise_share(plan: "PrivacyPlan", keyed: bool) -> float:
    """See `PrivacyPlan.honest_noise_share`."""
    kept = 1 - plan.max_dropout_fraction
    honest = 1 - plan.max_colluding_fraction / kept
    surviving = plan.minimum_survivors / plan.most_asked
    if keyed and plan.everyone_reports:
        surviving = max(surviving, kept)
    return honest * surviving


def epsilon_and_participations(plan: "PrivacyPlan", rounds: int, keyed: bool) -> tuple[float, int]:
    """Returns epsilon for replacing one client's data, and the participations that it charges.

    A server that follows the sampler meets a client in a binomial number of rounds. Both neighbours
    have the same cohorts, so passing a bound on that number costs only its probability, from delta.
    So do the protocol's own failure events.
    """
    if not rounds:
        return 0.0, 0
    noise = plan.noise_multiplier * math.sqrt(honest_noise_share(plan, keyed)) / 2
    failures = rounds * (abandonment.PROTOCOL_FAILURE + abandonment.NEGLIGIBLE)
    turns = plan._sampler.pattern(rounds).participations
    probability = plan._sampler.participation_probability if plan.tight_accounting else 1.0

    def tail(bound: int) -> float:
        return float(stats.binom.sf(bound, turns, probability))

    def epsilon(bound: int) -> float:
        event = dp_accounting.SelfComposedDpEvent(plan._mechanism.event(noise), bound)
        return Accountant(plan.delta).epsilon(Charge((event,), delta=failures + tail(bound)))

    least = bisect.bisect_left(range(turns), True, key=lambda bound: tail(bound) < plan.delta)
    return min((epsilon(n), n) for n in range(least, min(least + _BOUNDS_TRIED, turns + 1)))
