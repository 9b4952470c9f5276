"""Cohorts of a fixed size, sampled without replacement and anew in each round."""

import dp_accounting
import numpy as np

from tff_adaptive.participation import sampling
from tff_adaptive.privacy.accounting import Event
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.samplers.base import Sampler


class FixedSize(Sampler):
    neighbours = Neighbours.REPLACED_CLIENT
    is_poisson = False

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return sampling.fixed_cohort(rng, self.plan.population, self.plan.clients_per_round)

    @property
    def sensitivity(self) -> int:
        return 2  # With or without a quorum, at most one update is swapped for another.

    def event(self, mechanism: Mechanism, noise: float, rounds: int) -> Event:
        step = dp_accounting.SampledWithoutReplacementDpEvent(
            self.plan.population, self.plan.clients_per_round, mechanism.event(noise)
        )
        return dp_accounting.SelfComposedDpEvent(step, rounds)

    @property
    def participation_probability(self) -> float:
        return self.plan.sampling_rate

    def summary(self, rounds: int) -> str:
        return "fixed size, without replacement"
