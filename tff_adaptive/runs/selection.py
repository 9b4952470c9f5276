"""Who is sampled in each round, and what becomes of them."""

from tff_adaptive.keys import derive_key, generator
from tff_adaptive.participation.fleet import Fleet, Outcome
from tff_adaptive.privacy.plan import PrivacyPlan


class Selection:
    """A round's outcome follows from its number and the run's secret, and never from any data.

    A sampler that counts participations therefore needs no checkpoint: its counters are rebuilt by
    playing the earlier rounds' selection again.
    """

    def __init__(self, plan: PrivacyPlan, fleet: Fleet, secret: bytes, scope: str) -> None:
        self._plan, self._fleet, self._secret, self._scope = plan, fleet, secret, scope
        self._cohorts, self._played = plan.cohorts(secret, scope), 0

    def outcome(self, number: int) -> Outcome:
        """Returns the outcome of round `number`, counted from 1."""
        if self._cohorts.has_memory:
            if number <= self._played:
                self._cohorts, self._played = self._plan.cohorts(self._secret, self._scope), 0
            for earlier in range(self._played + 1, number):
                self._play(earlier)
        return self._play(number)

    def _play(self, number: int) -> Outcome:
        self._played = number
        rng = generator(derive_key(self._secret, self._scope, "devices", number))
        outcome = self._fleet.play(number - 1, self._cohorts.sample(number), rng)
        self._cohorts.did_not_start(outcome.unavailable)
        return outcome
