"""Poisson sampling: each client is in each round independently."""

import dp_accounting
import numpy as np

from tff_adaptive.participation import sampling
from tff_adaptive.privacy.accounting import Event
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.samplers.base import Sampler


class Poisson(Sampler):
    neighbours = Neighbours.ABSENT
    is_poisson = True

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        return sampling.poisson_cohort(rng, self.plan.population, self.plan.sampling_rate)

    @property
    def sensitivity(self) -> int:
        return 1 if self.plan.quorum is None else 2  # One client can displace another.

    @property
    def allows_client_state(self) -> bool:
        return self.plan.quorum is None  # Then each round's draw is independent of all history.

    def event(self, mechanism: Mechanism, noise: float, rounds: int) -> Event:
        step = dp_accounting.PoissonSampledDpEvent(self.plan.sampling_rate, mechanism.event(noise))
        return dp_accounting.SelfComposedDpEvent(step, rounds)

    @property
    def participation_probability(self) -> float:
        return self.plan.sampling_rate

    def summary(self, rounds: int) -> str:
        return "Poisson"
