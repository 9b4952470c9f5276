"""The one description of a run from which its sampler, clip, noise and accounting all follow."""

import bisect
import dataclasses
import functools
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_adaptive import keys
from tff_adaptive.errors import UserError
from tff_adaptive.privacy import (
    abandonment,
    accounting,
    against_server,
    catalog,
    design,
    lineage,
    preprocessing,
    projection,
)
from tff_adaptive.privacy.accounting import Accountant, Charge
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.mechanisms.gaussian import Gaussian, Skellam
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.samplers.base import Cohorts, Sampler
from tff_adaptive.privacy.settings import NO_DEPLOYMENT, PlanSettings, PrivacySettings
from tff_adaptive.settings import declarations

_MOST_ROUNDS = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyPlan(PlanSettings):
    """Client-level differential privacy for a run. It takes the privacy flags as keywords too.

    >>> plan = PrivacyPlan(population=3383, clients_per_round=120, rounds=100, epsilon=2.0)
    >>> round(plan.noise_multiplier, 1), plan.epsilon_after(100) <= 2.0
    (1.1, True)

    The guarantee holds when each round's cohort comes from `sample` or `cohorts`, and its updates
    go through `build_private_aggregator(plan)`.

    `noise_multiplier`, `max_dropout_fraction`, `bands`, `strategy`, `min_separation` and
    `max_participations` are filled in where they apply and are left out. `epsilon` is the budget
    that was calibrated for, or None. `PlanSizes` and `PlanSettings` describe the other keywords.
    """

    # Members with a leading underscore are shared within this package, and are not for users.

    if TYPE_CHECKING:  # Optional as arguments, but never None once the plan is built.
        noise_multiplier: Any = None
        max_dropout_fraction: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._fill_in_sampler()
        if self.max_dropout_fraction is None:
            fraction = self._turnout.least_dropout_fraction(self.max_colluding_fraction)
            self._set(max_dropout_fraction=fraction)
        if self.secure_aggregation and self.largest_cohort < 2:
            raise UserError(
                "--secure_aggregation cannot hide a lone client. Let at least 2 report in a round."
            )
        if self.deployment_epsilon is not None:
            self._set(**projection.noise_for_deployment_epsilon(self))
        self._fill_in_strategy()
        if (budget := self.budget) is not None:
            self._set(epsilon=budget, noise_multiplier=self._calibrated(budget))
        elif self.is_private:
            self._check_given_noise()

    @classmethod
    def from_settings(cls, settings: PrivacySettings, **rest: Any) -> "PrivacyPlan":
        """Adds the run's sizes to the flags. A `noise_multiplier` here replaces the budget."""
        given = {d.name: getattr(settings, d.name) for d in declarations(PrivacySettings)}
        if rest.get("noise_multiplier") is not None:
            given |= {"epsilon": None, "deployment_epsilon": None}
        elif "noise_multiplier" in rest:
            del rest["noise_multiplier"]
        return cls(**{**given, **rest})

    def describe(self, rounds_run: int) -> dict[str, Any]:
        """Returns what JSON can store of the rounds run, to pass as one of `earlier_plans`."""
        fields = dataclasses.asdict(self) | NO_DEPLOYMENT | {"epsilon": None, "rounds": rounds_run}
        del fields["defaults_used"]
        if self.max_participations is not None:
            rounds = max(rounds_run, self.rounds)
            fields["max_participations"] = self._sampler.pattern(rounds).participations
        return fields

    # Who takes part.

    def sample(self, key: np.ndarray | np.random.Generator | None = None) -> np.ndarray:
        """Returns the sorted indices of one round's clients, which must stay secret.

        To repeat a run, give a secret generator, or a new secret int64[2] key for each round.
        Cyclic and minimum-separation sampling need `cohorts` instead.
        """
        if key is None:
            key = keys.derive_key(secrets.token_bytes(32))
        rng = key if isinstance(key, np.random.Generator) else keys.generator(key)
        return self._sampler.draw(rng)

    def cohorts(self, secret: bytes | None = None, *scope: str) -> Cohorts:
        """Returns the cohorts of one run, for any sampler. Make it once, before the first round.

        >>> sizes = {"population": 6, "clients_per_round": 3, "rounds": 4}
        >>> cohorts = PrivacyPlan(**sizes, sampling="min_separation").cohorts()
        >>> sorted([*cohorts.sample(1), *cohorts.sample(2)])
        [0, 1, 2, 3, 4, 5]

        The same `secret` and `scope` give the same cohorts again, as resuming needs.
        """
        root = secrets.token_bytes(32) if secret is None else secret
        return self._sampler.cohorts(
            lambda number: keys.generator(keys.derive_key(root, *scope, "sampling", number))
        )

    @property
    def largest_cohort(self) -> int:
        """The most updates that one round can sum, in this population or a neighbour."""
        return min(self._turnout.most_sampled, self.quorum or self._turnout.most_sampled)

    @property
    def most_asked(self) -> int:
        """A round samples more than this many clients with probability at most 1e-20."""
        return self._turnout.most_sampled_in_practice

    @functools.cached_property
    def minimum_survivors(self) -> int:
        """A round with fewer reports is abandoned. It is 0 without secure aggregation."""
        if not self.secure_aggregation:
            return 0
        return self._turnout.minimum_survivors(self.max_dropout_fraction)

    def abandons(self, started: int, survivors: int) -> bool:
        """Whether to run this round with an empty cohort. It is charged and never retried."""
        too_many_lost = started - survivors > math.floor(self.max_dropout_fraction * started)
        return self.secure_aggregation and (too_many_lost or survivors < self.minimum_survivors)

    # The noise.

    @property
    def divisor(self) -> float | None:
        """What the noised sum is divided by. None, without privacy, is the count that reported."""
        if not self.is_private:
            return None
        expected = self.clients_per_round * self.report_chance
        return max(1.0, float(min(expected, self.quorum or expected)))

    @property
    def count_noise(self) -> float:
        """The standard deviation added to the count, or each client's bit, of adaptive clipping."""
        if self.clipping != "adaptive" or self.divisor is None:
            return 0.0
        # Andrew et al. advise a twentieth of the cohort. In a small cohort that alone would
        # spend the whole budget; the floor keeps the count's part of it to a sixteenth.
        floor = 2 * self.noise_multiplier
        return floor if self.noise_at == "client" else max(self.divisor / 20, floor)

    @property
    def update_noise_multiplier(self) -> float:
        """The multiplier for the updates, raised so that with the count it comes to the total."""
        if not self.count_noise:
            return self.noise_multiplier
        return (self.noise_multiplier**-2 - (2 * self.count_noise) ** -2) ** -0.5

    @property
    def sensitivity(self) -> int:
        """How many clipped updates apart one round's sums can be, for two neighbours."""
        return 2 if self.noise_at == "client" else self._sampler.sensitivity

    def strategy_coefficients(self, rounds: int) -> list[float]:
        """Returns the first column of the strategy for so many rounds, without trailing zeros."""
        return np.trim_zeros(self._mechanism.coefficients(rounds), "b").tolist()

    # The accounting.

    @property
    def accountant_used(self) -> str:
        if not self.is_private:
            return "rdp"
        return self._accountant.method(self._charge(self.rounds))

    def epsilon_after(self, rounds: int) -> float | None:
        """Returns epsilon at `delta`, rounded up, or None without privacy.

        It is valid beyond `self.rounds`. It takes milliseconds, more after thousands of rounds.
        """
        if rounds < 0:
            raise UserError(f"rounds={rounds} must be at least 0.")
        return self._accountant.epsilon(self._charge(rounds)) if self.is_private else None

    def zcdp_after(self, rounds: int) -> float | None:
        """Returns rho of zero-concentrated DP, rounded up, if the run is one Gaussian release."""
        if not self.is_private or self.preprocessing_delta:
            return None
        rho = accounting.zcdp(self._charge(rounds))
        return None if rho is None else accounting.round_up(rho, 6)

    def projected_epsilon_after(self, rounds: int) -> float | None:
        """Returns the deployment's epsilon, if one is given. It is no guarantee for this run."""
        return self._deployment and self._deployment.epsilon_after(rounds)

    def rounds_within(self, epsilon: float) -> int:
        """Returns the most rounds, up to a million, that this noise keeps within `epsilon`."""

        def exceeds(rounds: int) -> bool:
            spent = self.epsilon_after(rounds)
            return spent is None or spent > epsilon

        most = int(min(self._sampler.most_rounds, _MOST_ROUNDS))
        low, high = 0, min(self.rounds, most)
        while not exceeds(high):
            if high == most:
                return high
            low, high = high, min(2 * high, most)
        return bisect.bisect_left(range(high), True, low + 1, key=exceeds) - 1

    def abandonment_delta(self, rounds: int) -> float:
        """The part of `delta` that pays for the probability of an abandoned round."""
        probability = self._failure_probability * rounds
        return accounting.failure_delta(self.epsilon_after(rounds) or 0.0, probability)

    def honest_noise_share(self, *, keyed: bool = False) -> float:
        """The least fraction of distributed noise's variance that the server cannot remove.

        `keyed` is for an aggregator created with `keyed=True`, whose clients know how many were
        sampled.
        """
        return against_server.honest_noise_share(self, keyed)

    def epsilon_against_server(self, rounds: int, *, keyed: bool = False) -> float | None:
        """Returns epsilon for a server that sees each cohort, or None if the server is trusted."""
        if not self.is_private or self.noise_at == "server":
            return None
        if self.noise_at == "client":
            return self.epsilon_after(rounds)
        return against_server.epsilon_and_participations(self, rounds, keyed)[0]

    def epsilon_with(
        self, earlier_plans: Sequence[Mapping[str, Any]], rounds: int
    ) -> tuple[float | None, bool]:
        """Composes `rounds` of this plan with earlier runs on the same clients, from `describe`.

        Returns epsilon at `delta`, or None if any run was not private for these clients, and
        whether all the runs have the same neighbours. If not, epsilon is for replacing one client's
        data, and takes no credit for sampling: that is the one statement that holds for them all.
        """
        return lineage.composed_epsilon(self, earlier_plans, rounds)

    # The parts.

    @functools.cached_property
    def _sampler(self) -> Sampler:
        return catalog.SAMPLERS[self.sampling].load()(self)

    @property
    def _mechanism_type(self) -> type[Mechanism]:
        if not self.is_private:
            return Gaussian
        if self.noise_at == "distributed":
            return Skellam
        return catalog.MECHANISMS[self.mechanism].load()

    @functools.cached_property
    def _mechanism(self) -> Mechanism:
        return self._mechanism_type(self.strategy or ())

    @property
    def _neighbours(self) -> Neighbours:
        return Neighbours.REPLACED_DATA if self.noise_at == "client" else self._sampler.neighbours

    @property
    def _accountant(self) -> Accountant:
        return Accountant(self.delta, self.accountant, self.tight_accounting)

    @functools.cached_property
    def _deployment(self) -> Any:
        if self.deployment_population is None or not self.is_private:
            return None
        return projection.matching_deployment(self)

    @functools.cached_property
    def _turnout(self) -> abandonment.Turnout:
        return abandonment.Turnout(self, poisson=self._sampler.is_poisson)

    @functools.cached_property
    def _failure_probability(self) -> float:
        """For one round. Abandoning it tells nothing to an adversary who knows the cohorts."""
        cohorts_are_secret = self._sampler.is_secret and self.noise_at != "client"
        if not (self.is_private and self.secure_aggregation and cohorts_are_secret):
            return 0.0
        probability = self._turnout.abandonment_probability(self.max_dropout_fraction)
        if self.noise_at == "distributed" and self.most_asked < self._turnout.most_sampled:
            # Clients who are not told the cohort's size plan their shares for `most_asked`.
            probability += abandonment.NEGLIGIBLE
        return probability

    def _charge(self, rounds: int, noise_multiplier: float | None = None) -> Charge:
        """What the models of so many rounds cost, for `_neighbours`."""
        charge = preprocessing.charge(self, self._neighbours)
        if not rounds:
            return charge
        noise = (noise_multiplier or self.noise_multiplier) / self.sensitivity
        if self.noise_at == "client":
            pattern = self._sampler.enforced_pattern(rounds)
            event = self._mechanism.event_without_sampling(noise, rounds, pattern)
        else:
            event = self._sampler.event(self._mechanism, noise, rounds)
        return charge + Charge((event,), self._failure_probability * rounds)

    def _charge_for_replaced_data(self, rounds: int) -> Charge:
        """A cost that holds for every sampler, since it takes no credit for secret cohorts."""
        if self.noise_at == "client":
            return self._charge(rounds)
        charge = preprocessing.charge(self, Neighbours.REPLACED_DATA)
        if not rounds:
            return charge
        noise, pattern = self.noise_multiplier / 2, self._sampler.pattern(rounds)
        return charge + Charge((self._mechanism.event_without_sampling(noise, rounds, pattern),))

    # Filling in what was left out.

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def _fill_in_sampler(self) -> None:
        # A copy made with other sizes chooses anew what the original chose for itself.
        self._set(**{name: None for name, _ in self.defaults_used if self._chose(name)})
        defaults = self._sampler.defaults()
        self._set(
            **{n: None for n in ("min_separation", "max_participations") if n not in defaults}
        )
        used = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        self._set(**used, defaults_used=tuple(used.items()))
        self._sampler.check(self.rounds)

    def _fill_in_strategy(self) -> None:
        mechanism = self._mechanism_type
        if mechanism.has_bands and self.bands is None:
            self._set(bands=len(self.strategy) if self.strategy else design.best_bands(self))
        self._set(bands=self.bands or 1 if mechanism.has_bands or self._sampler.has_bands else None)
        self._sampler.check(self.rounds)
        if issubclass(mechanism, Gaussian):
            self._set(strategy=None)
        elif self.strategy is None:
            self._set(strategy=design.best_strategy(self, mechanism))

    def _calibrated(self, budget: float, guess: float = 1.0) -> float:
        if accounting.failure_delta(budget, self._failure_probability * self.rounds) > (
            0.9 * self.delta
        ):
            raise abandonment.refusal(self, self._turnout, self._failure_probability)
        if (spent := self._accountant.epsilon(self._charge(0))) >= budget:
            raise UserError(
                f"Preprocessing alone spends epsilon {spent:g} of --epsilon={budget:g}. Give it "
                "more noise, or raise --epsilon."
            )
        noise = accounting.calibrate(
            lambda noise: self._accountant.epsilon(self._charge(self.rounds, noise)), budget, guess
        )
        if noise is None:
            raise UserError(
                f"No noise reaches --epsilon={budget:g} at --delta={self.delta:g} with these "
                "settings. Raise one of them."
            )
        return noise

    def _check_given_noise(self) -> None:
        self._charge(self.rounds)  # Refuses a strategy whose sensitivity is not known.
        # A simulation of a deployment has little noise, and may have no guarantee of its own.
        if self._deployment or not self._failure_probability:
            return
        if self.epsilon_after(self.rounds) == math.inf:
            raise abandonment.refusal(self, self._turnout, self._failure_probability)
