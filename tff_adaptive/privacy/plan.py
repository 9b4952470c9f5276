"""The one description of a run from which its sampler, clip, noise and accounting all follow."""

import dataclasses
import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive import keys
from tff_adaptive.privacy import design, lineage, projection
from tff_adaptive.privacy.accounted import AccountedPlan
from tff_adaptive.privacy.samplers.base import Cohorts
from tff_adaptive.privacy.settings import DEFAULTS_FOR_SILOS, NO_DEPLOYMENT, PrivacySettings
from tff_adaptive.settings import declarations


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyPlan(AccountedPlan):
    """Differential privacy for a run. It takes the privacy flags as keywords too.

    >>> plan = PrivacyPlan(population=3383, clients_per_round=120, rounds=100, epsilon=2.0)
    >>> round(plan.noise_multiplier, 1), plan.epsilon_after(100) <= 2.0
    (1.1, True)

    The guarantee holds when each round's cohort comes from `sample` or `cohorts`, and its updates
    go through `build_private_aggregator(plan)`.

    `noise_multiplier`, `delta`, `max_dropout_fraction`, `bands`, `strategy`, `min_separation` and
    `max_participations` are filled in where they apply and are left out. `epsilon` is the budget
    that was calibrated for, or None. `PlanSizes` and `PlanSettings` describe the other keywords.
    """

    def __post_init__(self) -> None:
        """Takes its fields from a plan that is completed apart, and never changes after that."""
        super().__post_init__()
        given = AccountedPlan(**dataclasses.asdict(self))
        if self.deployment_epsilon is not None:
            given = projection.with_noise_of_deployment(given)
        budgets = {"epsilon": self.budget, "deployment_epsilon": self.deployment_epsilon}
        vars(self).update(dataclasses.asdict(design.completed(given)) | budgets)
        _ = self.deployment  # Refuses one that cannot be planned.

    @classmethod
    def from_settings(cls, settings: PrivacySettings, **rest: Any) -> "PrivacyPlan":
        """Adds the run's sizes to the flags. A `noise_multiplier` here replaces the budget."""
        given = {d.name: getattr(settings, d.name) for d in declarations(PrivacySettings)}
        if rest.get("noise_multiplier") is not None:
            given |= {"epsilon": None, "deployment_epsilon": None}
        elif "noise_multiplier" in rest:
            del rest["noise_multiplier"]
        return cls(**{**given, **rest})

    @classmethod
    def for_silos(cls, silo_units: Sequence[int], **rest: Any) -> "PrivacyPlan":
        """Protects each unit inside silos that hold so many. By default each adds its own noise.

        >>> plan = PrivacyPlan.for_silos([400, 100], rounds=20, batch_size=50, epsilon=2.0)
        >>> [(silo.sampling_rate, round(silo.noise_multiplier, 1)) for silo in plan.silos]
        [(0.125, 1.6), (0.5, 4.7)]
        """
        sizes: Any = dict.fromkeys(("population", "clients_per_round"), len(silo_units))
        usual = DEFAULTS_FOR_SILOS | {"privacy_unit": "example"}
        return cls(silo_units=tuple(silo_units), **(sizes | usual | rest))

    def describe(self, rounds_run: int) -> dict[str, Any]:
        """Returns what JSON can store of the rounds run, to pass as one of `earlier_plans`."""
        fields = self._as_calibrated() | NO_DEPLOYMENT | {"rounds": rounds_run}
        del fields["defaults_used"]
        if self.max_participations is not None:
            rounds = max(rounds_run, self.rounds)
            fields["max_participations"] = self.sampler.pattern(rounds).participations
        return fields

    def sample(self, key: np.ndarray | np.random.Generator | None = None) -> np.ndarray:
        """Returns the sorted indices of one round's clients, which must stay secret.

        To repeat a run, give a secret generator, or a new secret int64[2] key for each round.
        Cyclic and minimum-separation sampling need `cohorts` instead.
        """
        if key is None:
            key = keys.derive_key(secrets.token_bytes(32))
        rng = key if isinstance(key, np.random.Generator) else keys.generator(key)
        return self.sampler.draw(rng)

    def cohorts(self, secret: bytes | None = None, *scope: str) -> Cohorts:
        """Returns the cohorts of one run, for any sampler. Make it once, before the first round.

        >>> sizes = {"population": 6, "clients_per_round": 3, "rounds": 4}
        >>> cohorts = PrivacyPlan(**sizes, sampling="min_separation").cohorts()
        >>> sorted([*cohorts.sample(1), *cohorts.sample(2)])
        [0, 1, 2, 3, 4, 5]

        The same `secret` and `scope` give the same cohorts again, as resuming needs.
        """
        root = secrets.token_bytes(32) if secret is None else secret
        return self.sampler.cohorts(
            lambda number: keys.generator(keys.derive_key(root, *scope, "sampling", number))
        )

    @functools.cached_property
    def deployment(self) -> AccountedPlan | None:
        """The larger deployment that has the same noise on its mean, if one is given."""
        if self.deployment_population is None or not self.is_private:
            return None
        return projection.matching_deployment(AccountedPlan(**self._as_calibrated()))

    def projected_epsilon_after(self, rounds: int) -> float | None:
        """Returns the deployment's epsilon, if one is given. It is no guarantee for this run."""
        return None if self.deployment is None else self.deployment.epsilon_after(rounds)

    def epsilon_with(
        self, earlier_plans: Sequence[Mapping[str, Any]], rounds: int
    ) -> tuple[float | None, bool]:
        """Composes `rounds` of this plan with earlier runs on the same clients, from `describe`.

        Returns epsilon at `delta`, or None if any run was not private for these clients, and
        whether all the runs have the same neighbours. If not, epsilon is for replacing one client's
        data, and takes no credit for sampling: that is the one statement that holds for them all.
        """
        return lineage.composed_epsilon(self, earlier_plans, rounds)

    def _as_calibrated(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"epsilon": None, "deployment_epsilon": None}
