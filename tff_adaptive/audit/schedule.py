"""When canaries take part, and whether the real clients keep to the sampler's limits."""

import dataclasses
import math

import numpy as np

from tff_adaptive.audit.statistics.turns import Turns
from tff_adaptive.keys import derive_key, generator
from tff_adaptive.participation.fleet import Outcome
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import selection_of

# Groups are drawn at random, so they are planned smaller than a cohort, and nearly all then fit.
GROUP_OVER_COHORT = 0.8
_FATES = ("reported", "late", "failed", "unavailable")


@dataclasses.dataclass(frozen=True)
class EveryStep:
    """In a silo, every step is a turn of every canary, and the sampling is secret."""

    opportunities: int
    scripted: bool = False
    turns: None = None
    limits_kept: bool = True


class CanarySchedule:
    """Selects each round's clients, for a population whose last clients are canaries.

    A secret sampler draws canaries like any other client. A guarantee without secret sampling holds
    for every allowed schedule, so there canaries follow the worst: they take part as early and as
    often as they may, and are never late.

    Attributes:
      scripted: Whether canaries follow that worst pattern.
      turns: What the adversary is told. None if a canary is equally likely to be in any round.
      opportunities: How many turns the canaries have in all.
      limits_kept: Whether the sampler has so far kept to the pattern that the plan charges for.
    """

    def __init__(self, ready: Setup, canaries: int) -> None:
        self._plan = plan = ready.schedule.plan
        self._select, self._pattern = selection_of(ready), plan.sampler.pattern(plan.rounds)
        self._canaries = np.arange(plan.population - canaries, plan.population)
        self._next_allowed, self._participations = np.zeros((2, plan.population), np.int64)
        self.scripted, self.limits_kept = not plan.sampler.is_secret, True
        self.turns, self.opportunities = None, canaries * plan.rounds
        if not canaries or not (self.scripted or self._pattern.separation > 1):
            return
        if self.scripted:
            count = math.ceil(canaries / max(1, GROUP_OVER_COHORT * plan.largest_cohort))
            rng = generator(derive_key(ready.secret, ready.record.scope, "canaries' groups"))
            groups = rng.integers(count, size=canaries)
            used = self._rounds_by_turn(count).sum(axis=1, keepdims=True)
        else:
            groups = plan.cohorts(ready.secret, ready.record.scope).first_turns(self._canaries)
            used = self._rounds_by_turn(self._pattern.separation)
        self.turns = Turns.of(plan.noise.coefficients(plan.rounds), used, groups)
        self.opportunities = int(used.sum(axis=(1, 2))[groups].sum())

    def outcome(self, number: int) -> Outcome:
        """Returns the outcome of round `number`. Rounds must come in order, once each."""
        outcome = self._select(number)
        started = np.setdiff1d(outcome.asked, outcome.unavailable)
        self._participations[started] += 1
        self.limits_kept &= bool(
            np.all(self._next_allowed[started] <= number)
            and np.all(self._participations[started] <= self._pattern.participations)
        )
        self._next_allowed[started] = number + self._pattern.separation
        return self._with_due_canaries(outcome, number) if self.scripted and self.turns else outcome

    def count_in(self, clients: np.ndarray) -> int:
        """Returns how many of these clients are canaries."""
        return int(np.isin(clients, self._canaries).sum())

    def _rounds_by_turn(self, groups: int) -> np.ndarray:
        """Group `g` has the rounds `g`, `g + separation` and so on, counted from 0."""
        separation, participations = self._pattern
        used = np.zeros((groups, participations, self._plan.rounds), bool)
        for group in range(min(groups, separation)):
            rounds = np.arange(group, self._plan.rounds, separation)[:participations]
            used[group, np.arange(len(rounds)), rounds] = True
        return used

    def _with_due_canaries(self, outcome: Outcome, number: int) -> Outcome:
        """Due canaries take the places of sampled clients, so the cohort keeps its size.

        A canary that the sampler drew out of turn is replaced by a stand-in that sends zero, whose
        index lies as many places beyond the canary's as there are canaries.
        """
        assert self.turns is not None
        turn, group = divmod(number - 1, self._pattern.separation)
        is_due = (self.turns.groups == group) & (turn < self._pattern.participations)
        due = self._canaries[is_due][: self._plan.largest_cohort]
        fates, places = {}, len(due)
        for name in _FATES:
            clients = getattr(outcome, name)
            kept, places = clients[places:], max(0, places - len(clients))
            fates[name] = kept + len(self._canaries) * (kept >= self._canaries[0])
        fates["reported"] = np.concatenate([due, fates["reported"]])
        return dataclasses.replace(outcome, asked=np.concatenate([*fates.values()]), **fates)
