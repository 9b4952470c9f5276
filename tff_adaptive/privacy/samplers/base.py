"""What every sampler provides."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.accounting import Event
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.plan_settings import PlanSettings
from tff_adaptive.privacy.strategies import Pattern

# Gives the secret generator of a round, counted from 1. Number 0 is for the run as a whole.
Generators = Callable[[int], np.random.Generator]


class Cohorts(abc.ABC):
    """The cohorts of one run.

    Attributes:
      has_memory: Whether a cohort depends on earlier ones. If so, rounds must come in order.
    """

    has_memory: ClassVar[bool] = False

    @abc.abstractmethod
    def sample(self, round_number: int) -> np.ndarray:
        """Returns the sorted indices of a round's clients. Rounds are counted from 1."""

    def did_not_start(self, clients: Sequence[int] | np.ndarray) -> None:  # noqa: B027
        """Records that these clients of the latest cohort were unavailable, and sent nothing."""

    def first_turns(self, clients: np.ndarray) -> np.ndarray:
        """Returns how many rounds pass before each client can be sampled. It is secret."""
        return np.zeros(len(clients), np.int64)


class Sampler(abc.ABC):
    """Decides who is sampled in each round, and what that costs in privacy.

    Attributes:
      neighbours: What its guarantee for the released model compares.
      is_secret: Whether that guarantee needs the cohorts to stay secret.
      is_poisson: Whether each client is in a round independently of the others. If not, a round
        samples at most `clients_per_round`.
      has_bands: Whether `--bands` shapes it.
      references: Keys of `report.references.REFERENCES`.
    """

    neighbours: ClassVar[Neighbours]
    is_secret: ClassVar[bool] = True
    is_poisson: ClassVar[bool]
    has_bands: ClassVar[bool] = False
    references: ClassVar[tuple[str, ...]] = ()

    def __init__(self, plan: PlanSettings) -> None:
        self.plan = plan

    # Drawing.

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """Draws one cohort. A sampler whose rounds are not alike overrides `cohorts` instead."""
        raise UserError(
            f"With sampling={self.plan.sampling!r} a cohort depends on its round. Call "
            "`cohorts = plan.cohorts()` once, and then `cohorts.sample(round_number)`."
        )

    def cohorts(self, generators: Generators) -> Cohorts:
        return _IndependentCohorts(self, generators)

    # Limits.

    def defaults(self) -> dict[str, int]:
        """Returns values for those of its settings that were left out."""
        return {}

    def check(self, rounds: int) -> None:  # noqa: B027
        """Raises a `UserError` if it cannot fill the cohorts of so many rounds."""

    @property
    def most_rounds(self) -> float:
        return math.inf

    @property
    def most_bands(self) -> float:
        return math.inf

    # Accounting.

    @property
    @abc.abstractmethod
    def sensitivity(self) -> int:
        """How many clipped updates apart one round's sums can be, for two neighbours."""

    @abc.abstractmethod
    def event(self, mechanism: Mechanism, noise: float, rounds: int) -> Event:
        """Returns what the models of so many rounds reveal. `noise` is over the sensitivity."""

    @property
    def allows_client_state(self) -> bool:
        """Whether `event` holds if a client's message depends on when it took part before."""
        return not self.is_secret

    def pattern(self, rounds: int) -> Pattern:
        """The most that a client can take part, if the server follows this sampler."""
        return Pattern(1, rounds)

    def enforced_pattern(self, rounds: int) -> Pattern:
        """The most that a client can take part, whatever the server does."""
        return Pattern(1, rounds)

    def strategy_pattern(self, rounds: int) -> Pattern:
        """The columns of the strategy whose sum `event` charges for."""
        return self.pattern(rounds)

    @property
    def participation_probability(self) -> float:
        """A client uses each turn that `pattern` allows independently, with this probability."""
        return 1.0

    # The report.

    @abc.abstractmethod
    def summary(self, rounds: int) -> str:
        """Returns a phrase that names the sampler and its parameters."""

    def explanation(self) -> list[str]:
        """Returns paragraphs on what is particular to its guarantee."""
        return []


class _IndependentCohorts(Cohorts):
    def __init__(self, sampler: Sampler, generators: Generators) -> None:
        self._sampler, self._generators = sampler, generators

    def sample(self, round_number: int) -> np.ndarray:
        return self._sampler.draw(self._generators(round_number))
