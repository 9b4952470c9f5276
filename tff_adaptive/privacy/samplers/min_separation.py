"""Minimum separation with a cap on participations, which needs no secret sampling."""

import math
from collections.abc import Sequence

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.accounting import Event
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.samplers.base import Cohorts, Generators, Sampler
from tff_adaptive.privacy.strategies import Pattern
from tff_adaptive.wording import counted

_ROUNDING = 1e-9


class MinSeparation(Sampler):
    """A client starts at most `max_participations` rounds, at least `min_separation` apart.

    The guarantee holds for any schedule within those limits that does not depend on clients' data.
    Ours samples the eligible clients that have waited longest.
    """

    neighbours = Neighbours.ZEROED
    is_secret = False
    is_poisson = False
    references = ("banded",)

    def cohorts(self, generators: Generators) -> Cohorts:
        order = generators(0).permutation(self.plan.population)
        return _Queue(order, self.plan.clients_per_round, self.pattern(self.plan.rounds))

    def defaults(self) -> dict[str, int]:
        """The strictest limits that taking all clients in turn obeys.

        The queue never runs into this cap, so a run that is extended, and gets a higher one,
        replays the cohorts that it had.
        """
        plan = self.plan
        separation = plan.min_separation or plan.population // plan.clients_per_round
        cap = min(self._passes(plan.rounds), -(-plan.rounds // separation))
        return {"min_separation": separation, "max_participations": cap}

    def check(self, rounds: int) -> None:
        plan, (separation, cap) = self.plan, self._limits(rounds)
        rested = min(separation, rounds) <= self._rounds_filled(1)
        if rested and rounds <= self._rounds_filled(cap):
            return
        limits = []
        if not rested:
            limits.append(f"--min_separation={self._rounds_filled(1)} or less")
        if rounds > self._rounds_filled(cap):
            needed = self._places(rounds) * plan.clients_per_round / plan.population
            limits.append(
                f"--max_participations={math.ceil(needed - _ROUNDING)} or more (or --rounds="
                f"{self._rounds_filled(cap)} or fewer)"
            )
        cohort = plan.population * min(
            1 / self._places(min(separation, rounds)), cap / self._places(rounds)
        )
        smaller = math.floor(cohort + _ROUNDING)
        raise UserError(
            f"Too few of the {plan.population} clients would be eligible to fill "
            f"{counted(rounds, 'round')} of {plan.clients_per_round}, with --min_separation="
            f"{separation} and --max_participations={cap}. Use {' and '.join(limits)}"
            + (f", or use --clients_per_round={smaller} or fewer." if smaller else ".")
        )

    @property
    def most_rounds(self) -> float:
        separation, cap = self._limits(self.plan.rounds)
        if separation > self._rounds_filled(1):
            return self._rounds_filled(1)
        return math.inf if self.plan.chose("max_participations") else self._rounds_filled(cap)

    @property
    def sensitivity(self) -> int:
        return 1  # Neighbours have the same schedule, so a quorum displaces nobody.

    def event(self, mechanism: Mechanism, noise: float, rounds: int) -> Event:
        return mechanism.event_without_sampling(noise, rounds, self.pattern(rounds))

    def pattern(self, rounds: int) -> Pattern:
        separation, cap = self._limits(rounds)
        return Pattern(separation, min(cap, -(-rounds // separation)))

    def enforced_pattern(self, rounds: int) -> Pattern:
        return self.pattern(rounds)

    def summary(self, rounds: int) -> str:
        separation, cap = self.pattern(rounds)
        return (
            f"minimum separation of {counted(separation, 'round')}, with at most "
            f"{counted(cap, 'participation')} for each client"
        )

    def explanation(self) -> list[str]:
        return [
            "Every round that a client starts counts towards its limits, even if it fails, is late "
            "or the round is abandoned. A client can enforce those limits itself. No credit is "
            "taken for sampling, so availability, a deadline and a quorum cost no privacy, "
            "provided that no client's timing or eligibility depends on its examples or its update."
        ]

    def _limits(self, rounds: int) -> Pattern:
        separation, cap = self.plan.min_separation, self.plan.max_participations
        assert separation is not None and cap is not None
        if self.plan.chose("max_participations"):
            cap = max(cap, self._passes(rounds))
        return Pattern(separation, cap)

    def _passes(self, rounds: int) -> int:
        """How many passes over the population so many rounds begin."""
        return -(-rounds * self.plan.clients_per_round // self.plan.population)

    def _places(self, rounds: int) -> float:
        """The cohorts' worth of clients that rounds need. Unavailable clients stay eligible."""
        return (rounds - 1) * self.plan.start_chance + 1

    def _rounds_filled(self, participations: int) -> int:
        """The most rounds that can be filled if each client starts so many."""
        cohorts = participations * self.plan.population / self.plan.clients_per_round
        return math.floor((cohorts - 1) / max(self.plan.start_chance, _ROUNDING) + 1 + _ROUNDING)


class _Queue(Cohorts):
    """Samples the first eligible clients of a queue, and sends them to its back.

    A client counts as taking part from the moment that it is sampled, unless `did_not_start`
    says otherwise. If too few are eligible, the cohort is short: the limits never give way.
    """

    has_memory = True

    def __init__(self, order: np.ndarray, cohort_size: int, limits: Pattern) -> None:
        self._queue, self._cohort_size, self._limits = order, cohort_size, limits
        self._round = 0
        self._participations = np.zeros(len(order), np.int64)
        self._eligible_from = np.zeros(len(order), np.int64)
        self._latest = order[:0]

    def sample(self, round_number: int) -> np.ndarray:
        if round_number != self._round + 1:
            raise UserError(
                f"Round {self._round + 1} comes next, not round {round_number}: minimum separation "
                "counts participations, so rounds must be sampled in order. To resume, sample the "
                "earlier rounds again from the same secret."
            )
        self._round = round_number
        eligible = self._eligible_from <= round_number
        eligible &= self._participations < self._limits.participations
        places = np.flatnonzero(eligible[self._queue])[: self._cohort_size]
        self._latest = cohort = self._queue[places]
        self._queue = np.concatenate([np.delete(self._queue, places), cohort])
        self._participations[cohort] += 1
        self._eligible_from[cohort] = round_number + self._limits.separation
        return np.sort(cohort)

    def did_not_start(self, clients: Sequence[int] | np.ndarray) -> None:
        absent = np.isin(self._latest, clients)
        self._participations[self._latest[absent]] -= 1
        self._eligible_from[self._latest[absent]] = 0
        self._latest = self._latest[~absent]
