"""The one description of a run from which its sampler, clip, noise and accounting all follow."""

import dataclasses
import functools
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_adaptive import keys
from tff_adaptive.errors import UserError
from tff_adaptive.participation import sampling
from tff_adaptive.privacy import abandonment, accounting
from tff_adaptive.privacy.accounting import Release
from tff_adaptive.privacy.settings import PlanSizes, PrivacySettings
from tff_adaptive.settings import declarations

# Set in an earlier plan whose clients held this run's examples, but divided otherwise. One client
# of this run was then part of many, and that plan's epsilon says nothing of it.
REGROUPED = "regrouped"
# In an earlier plan: how many of its first rounds had version 1's Gaussian noise.
OLD_NOISE_ROUNDS = "old_noise_rounds"
_MOST_ROUNDS = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacyPlan(PrivacySettings, PlanSizes):
    """Client-level differential privacy for a run. It takes the privacy flags as keywords too.

    >>> plan = PrivacyPlan(population=3383, clients_per_round=120, rounds=100, epsilon=2.0)
    >>> round(plan.noise_multiplier, 1), plan.epsilon_after(100) <= 2.0
    (1.1, True)

    The guarantee holds when each round's cohort comes from `sample` and its updates go through
    `build_private_aggregator(plan)`.

    `noise_multiplier` and `max_dropout_fraction` are filled in when left out. `epsilon` is the
    budget that was calibrated for, or None. `PlanSizes` describes `quorum` and the chances
    that say how many of those asked take part.
    """

    if TYPE_CHECKING:  # Optional as arguments, but never None once the plan is built.
        noise_multiplier: Any = None
        max_dropout_fraction: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_dropout_fraction is None:
            fraction = self._turnout.least_dropout_fraction(self.max_colluding_fraction)
            object.__setattr__(self, "max_dropout_fraction", fraction)
        if self.secure_aggregation and self.largest_cohort < 2:
            raise UserError(
                "--secure_aggregation cannot hide a lone client. Let at least 2 report in a round."
            )
        if (budget := self.budget) is not None:
            object.__setattr__(self, "epsilon", budget)
            object.__setattr__(self, "noise_multiplier", self._calibrated(budget))
        elif self._mishap_chance and self.epsilon_after(self.rounds) == math.inf:
            raise self._abandonment_error()

    @classmethod
    def from_settings(cls, settings: PrivacySettings, **rest: Any) -> "PrivacyPlan":
        """Adds the run's sizes to the flags. A `noise_multiplier` here replaces the budget."""
        given = {d.name: getattr(settings, d.name) for d in declarations(PrivacySettings)}
        if rest.get("noise_multiplier") is not None:
            given["epsilon"] = None
        elif "noise_multiplier" in rest:
            del rest["noise_multiplier"]
        return cls(**{**given, **rest})

    def describe(self, rounds_run: int) -> dict[str, Any]:
        """Returns what JSON can store of the rounds run, to pass as one of `earlier_plans`."""
        return {**dataclasses.asdict(self), "epsilon": None, "rounds": rounds_run}

    # Who takes part.

    @property
    def sampling_rate(self) -> float:
        return self.clients_per_round / self.population

    def sample(self, key: np.ndarray | np.random.Generator | None = None) -> np.ndarray:
        """Returns the sorted indices of the clients to ask, which must stay secret.

        To repeat a run, give a secret generator, or a new secret int64[2] key for each round.
        """
        if key is None:
            key = keys.derive_key(secrets.token_bytes(32))
        rng = key if isinstance(key, np.random.Generator) else keys.generator(key)
        if self.sampling == "fixed":
            return sampling.fixed_cohort(rng, self.population, self.clients_per_round)
        return sampling.poisson_cohort(rng, self.population, self.sampling_rate)

    @property
    def largest_cohort(self) -> int:
        """The most updates that one round can sum, in this population or a neighbour."""
        return min(self._turnout.most_asked, self.quorum or self._turnout.most_asked)

    @property
    def most_asked(self) -> int:
        """A round asks more than this many clients with a chance of at most 1e-20."""
        return self._turnout.most_asked_in_practice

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

    # The mechanism.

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
        """How many clipped updates apart the sums of two neighbours can be."""
        swaps = self.sampling == "fixed" or self.quorum is not None or self.noise_at == "client"
        return 2 if swaps else 1

    # The accounting.

    @property
    def accountant_used(self) -> str:
        return accounting.accountant_for([(self._release(), 1)], self.delta, self.accountant)

    def epsilon_after(self, rounds: int) -> float | None:
        """Returns epsilon at `delta`, rounded up, or None without privacy.

        It takes milliseconds and does not depend on `self.rounds`, so call it every round.
        """
        if rounds < 0:
            raise UserError(f"rounds={rounds} must be at least 0.")
        if not self.is_private:
            return None
        return accounting.epsilon([(self._release(), rounds)], self.delta, self.accountant)

    def rounds_within(self, epsilon: float) -> int:
        """Returns the most rounds, up to a million, that this noise keeps within `epsilon`."""

        def fits(rounds: int) -> bool:
            spent = self.epsilon_after(rounds)
            return spent is not None and spent <= epsilon

        low, high = 0, min(self.rounds, _MOST_ROUNDS)
        while fits(high):
            if high == _MOST_ROUNDS:
                return high
            low, high = high, min(2 * high, _MOST_ROUNDS)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if fits(middle) else (low, middle)
        return low

    def abandonment_delta(self, rounds: int) -> float:
        """The part of `delta` that pays for the chance of an abandoned round."""
        chance = self._mishap_chance * rounds
        return accounting.mishap_delta(self.epsilon_after(rounds) or 0.0, chance)

    def honest_noise_share(self, *, keyed: bool = False) -> float:
        """The least share of distributed noise's variance that the server cannot take away.

        `keyed` is for the aggregator's `create_keyed`, whose clients know how many were asked.
        """
        kept = 1 - self.max_dropout_fraction
        honest = 1 - self.max_colluding_fraction / kept
        surviving = self.minimum_survivors / self.most_asked
        if keyed and self.everyone_reports:
            surviving = max(surviving, kept)
        return honest * surviving

    def epsilon_against_server(self, rounds: int, *, keyed: bool = False) -> float | None:
        """Returns epsilon for a server that sees each cohort, or None if the server is trusted."""
        if not self.is_private or self.noise_at == "server":
            return None
        if self.noise_at == "client":
            return self.epsilon_after(rounds)
        noise = self.noise_multiplier * math.sqrt(self.honest_noise_share(keyed=keyed)) / 2
        # These failures are the same event for both neighbours, so they cost only their chance.
        delta = self.delta - rounds * (abandonment.PROTOCOL_FAILURE + abandonment.NEGLIGIBLE)
        if delta <= 0:
            return math.inf
        return accounting.epsilon([(Release("skellam", noise, "seen"), rounds)], delta, "rdp")

    def epsilon_with(
        self, earlier_plans: Sequence[Mapping[str, Any]], rounds: int
    ) -> tuple[float | None, bool]:
        """Composes `rounds` of this plan with earlier runs on the same clients, from `describe`.

        Returns epsilon at `delta`, or None if any run was not private for these clients, and
        whether all the runs have the same neighbours. If not, epsilon is for replacing one client's
        data, and takes no credit for sampling: that is the one statement that holds for them all.
        """
        if any(REGROUPED in plan for plan in earlier_plans):
            return None, False
        try:
            stored = [{k: v for k, v in p.items() if k != OLD_NOISE_ROUNDS} for p in earlier_plans]
            runs = [(PrivacyPlan(**p), p["rounds"]) for p in stored if p["rounds"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"An earlier run's privacy plan cannot be read: {error}.") from None
        runs.append((self, rounds))
        if not all(plan.is_private for plan, _ in runs):
            return None, True
        history = [(plan._release(), count) for plan, count in runs]
        alike = len({release.sampling for release, _ in history}) == 1
        if not alike:
            history = [(Release(p._noise, p.noise_multiplier / 2, "seen"), n) for p, n in runs]
        return accounting.epsilon(history, self.delta, self.accountant), alike

    @property
    def _noise(self) -> str:
        return "skellam" if self.noise_at == "distributed" else "gaussian"

    def _release(self, noise_multiplier: float | None = None) -> Release:
        noise = (noise_multiplier or self.noise_multiplier) / self.sensitivity
        if self.noise_at == "client":
            return Release(self._noise, noise, "seen")
        sizes = self.clients_per_round, self.population
        return Release(self._noise, noise, self.sampling, *sizes, self._mishap_chance)

    @functools.cached_property
    def _turnout(self) -> abandonment.Turnout:
        return abandonment.Turnout(self, poisson=self.sampling == "poisson")

    @functools.cached_property
    def _mishap_chance(self) -> float:
        # Local privacy already lets the adversary see who took part.
        if not (self.is_private and self.secure_aggregation) or self.noise_at == "client":
            return 0.0
        chance = self._turnout.abandonment_chance(self.max_dropout_fraction)
        if self.noise_at == "distributed" and self.most_asked < self._turnout.most_asked:
            # Clients who are not told the cohort's size plan their shares for `most_asked`.
            chance += abandonment.NEGLIGIBLE
        return chance

    def _calibrated(self, budget: float) -> float:
        if accounting.mishap_delta(budget, self._mishap_chance * self.rounds) > 0.9 * self.delta:
            raise self._abandonment_error()

        def spent(noise: float) -> float:
            history = [(self._release(noise), self.rounds)]
            return accounting.epsilon(history, self.delta, self.accountant)

        noise = accounting.calibrate(spent, budget)
        if noise is None:
            raise UserError(
                f"No noise reaches --epsilon={budget:g} at --delta={self.delta:g} with these "
                "settings. Raise one of them."
            )
        return noise

    def _abandonment_error(self) -> UserError:
        if self._mishap_chance < 2 * abandonment.PROTOCOL_FAILURE:
            advice = "Lower --epsilon (or raise --noise_multiplier), or raise --delta."
        elif 2 * self._turnout.too_few_chance(self.minimum_survivors) >= self._mishap_chance:
            other = "use --sampling=fixed" if self.everyone_reports else "lose fewer clients"
            advice = f"Raise --clients_per_round, or {other}."
        elif self.quorum is not None:
            advice = "Raise --quorum towards the number asked, or raise --max_dropout_fraction."
        else:
            advice = "Raise --clients_per_round or --max_dropout_fraction, or lose fewer clients."
        return UserError(
            f"--secure_aggregation may abandon a round, when fewer than {self.minimum_survivors} "
            f"clients report or over {self.max_dropout_fraction:.0%} of those who start are lost. "
            f"That shows in the model, and its chance (up to "
            f"{min(1, self._mishap_chance * self.rounds):.2g} in {self.rounds} rounds), times "
            f"1 + e^epsilon, uses up --delta={self.delta:g}. {advice}"
        )
