"""Cyclic Poisson sampling (Choquette-Choo et al. 2023), which amplifies banded noise."""

import dp_accounting
import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.participation import sampling
from tff_adaptive.privacy import strategies
from tff_adaptive.privacy.accounting import Event
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.samplers.base import Cohorts, Generators, Sampler
from tff_adaptive.privacy.strategies import Pattern
from tff_adaptive.wording import counted


class Cyclic(Sampler):
    """Each client is in one of `bands` groups, and the rounds sample the groups in turn.

    With at most that many bands, the columns of the strategy that one client can touch do not
    overlap. Each is then a Poisson-sampled Gaussian release of its own.
    """

    neighbours = Neighbours.ABSENT
    is_poisson = True
    has_bands = True
    references = ("banded",)

    @property
    def groups(self) -> int:
        return self.plan.bands or 1

    def cohorts(self, generators: Generators) -> Cohorts:
        return _CyclicCohorts(self, generators)

    def check(self, rounds: int) -> None:
        plan = self.plan
        if self.groups > self.most_bands:
            raise UserError(
                f"--bands={self.groups} splits {plan.population} clients into groups of about "
                f"{plan.population // self.groups}, too few for --clients_per_round="
                f"{plan.clients_per_round}. Use --bands={self.most_bands} or fewer, or lower "
                "--clients_per_round."
            )

    @property
    def most_bands(self) -> int:
        return self.plan.population // self.plan.clients_per_round

    @property
    def sensitivity(self) -> int:
        return 1 if self.plan.quorum is None else 2  # One client can displace another.

    def event(self, mechanism: Mechanism, noise: float, rounds: int) -> Event:
        coefficients = mechanism.coefficients(rounds)
        if coefficients[self.groups :].any():
            raise UserError(f"The strategy has more bands than --bands={self.groups} allows.")
        norm = strategies.sensitivity(coefficients, self.strategy_pattern(rounds))
        step = dp_accounting.PoissonSampledDpEvent(
            self.participation_probability, mechanism.event(noise / norm)
        )
        return dp_accounting.SelfComposedDpEvent(step, self.pattern(rounds).participations)

    def pattern(self, rounds: int) -> Pattern:
        return Pattern(self.groups, -(-rounds // self.groups))

    def strategy_pattern(self, rounds: int) -> Pattern:
        return Pattern(self.groups, 1)

    @property
    def participation_probability(self) -> float:
        return self.plan.clients_per_round * self.groups / self.plan.population

    def summary(self, rounds: int) -> str:
        return f"cyclic Poisson, in {counted(self.groups, 'group')}"

    def explanation(self) -> list[str]:
        return [
            f"Each client is assigned to one of {counted(self.groups, 'group')} by a secret draw "
            "of its own. The rounds take the groups in turn, and sample each client of the group "
            f"with probability {self.participation_probability:.4g}. Each turn of a client's group "
            "is charged as one Poisson-sampled release, whose sensitivity is the norm of the "
            "strategy's first column."
        ]


class _CyclicCohorts(Cohorts):
    def __init__(self, sampler: Cyclic, generators: Generators) -> None:
        self._sampler, self._generators = sampler, generators
        # Not a partition into equal groups, where one client's group would depend on the others'.
        self._group_of = generators(0).integers(sampler.groups, size=sampler.plan.population)

    def sample(self, round_number: int) -> np.ndarray:
        if round_number < 1:  # Generator 0 drew the groups, and must not draw a cohort too.
            raise UserError(f"Rounds are counted from 1, so there is no round {round_number}.")
        members = np.flatnonzero(self._group_of == (round_number - 1) % self._sampler.groups)
        rng, rate = self._generators(round_number), self._sampler.participation_probability
        return members[sampling.poisson_cohort(rng, len(members), rate)]

    def first_turns(self, clients: np.ndarray) -> np.ndarray:
        return self._group_of[clients]
