"""How likely secure aggregation is to abandon a round, bounded from public settings.

Whether a round is abandoned depends on who is in the population, and shows in the model. Every
bound here holds for the population and for each neighbour of it, whatever device the client that
differs may have.
"""

import functools
import math

import numpy as np
from scipy import stats

from tff_adaptive.privacy.plan_settings import PlanSizes
from tff_adaptive.privacy.settings import PrivacySettings

# The probability that the masking protocol fails in a round within its bound on dropouts.
PROTOCOL_FAILURE = 2.0**-40
# Cohort sizes are planned for down to this probability a round, which is then charged.
NEGLIGIBLE = 1e-20
_EXPONENTS = np.geomspace(1e-4, 200, 600)


class Turnout:
    """What is public about how many clients take part in a round."""

    def __init__(self, sizes: PlanSizes, *, poisson: bool) -> None:
        self._sizes, self._poisson = sizes, poisson
        self._population, self._cohort = sizes.population, sizes.clients_per_round
        self._quorum = sizes.quorum
        self._rate = self._cohort / self._population
        # Calibration asks for this at every noise multiplier that it tries.
        self.abandonment_probability = functools.cache(self._abandonment_probability)

    @property
    def most_sampled(self) -> int:
        return self._population + 1 if self._poisson else self._cohort

    @functools.cached_property
    def most_sampled_in_practice(self) -> int:
        """More are sampled with probability at most `NEGLIGIBLE`."""
        if not self._poisson:
            return self._cohort
        low, high = self._cohort, self.most_sampled
        while low < high:
            middle = (low + high) // 2
            rare = stats.binom.sf(middle, self.most_sampled, self._rate) <= NEGLIGIBLE
            low, high = (low, middle) if rare else (middle + 1, high)
        return low

    def minimum_survivors(self, dropout_fraction: float) -> int:
        """The highest threshold that is hardly ever missed. A sum of one would hide nothing."""
        low, high = 2, math.ceil((1 - dropout_fraction) * self._cohort)
        high = min(high, self._quorum or high)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high)
                if self.too_few_probability(middle) <= NEGLIGIBLE
                else (low, middle - 1)
            )
        return low

    def least_dropout_fraction(self, colluding_fraction: float) -> float:
        """The least allowance, in twentieths, that fails far less often than the protocol does."""
        allowed = [n / 20 for n in range(2, 19) if n / 20 + colluding_fraction <= 0.951]
        safe = (f for f in allowed if self.too_many_lost_probability(f) <= PROTOCOL_FAILURE / 16)
        return next(safe, allowed[-1])

    def _abandonment_probability(self, dropout_fraction: float) -> float:
        """Bounds the probability that one round is abandoned."""
        probability = self.too_few_probability(self.minimum_survivors(dropout_fraction))
        if not self._sizes.everyone_reports or self._quorum is not None:
            # When nobody can be lost, no mask needs recovering and the protocol cannot fail.
            probability += self.too_many_lost_probability(dropout_fraction) + PROTOCOL_FAILURE
        return min(1.0, probability)

    def honest_noise_share(self, settings: PrivacySettings, keyed: bool) -> float:
        """See `PrivacyPlan.honest_noise_share`."""
        assert settings.max_dropout_fraction is not None
        kept = 1 - settings.max_dropout_fraction
        honest = 1 - settings.max_colluding_fraction / kept
        survivors = self.minimum_survivors(settings.max_dropout_fraction)
        surviving = survivors * settings.secure_aggregation / self.most_sampled_in_practice
        if keyed and self._sizes.everyone_reports:
            surviving = max(surviving, kept)
        return honest * surviving

    def too_few_probability(self, threshold: int) -> float:
        if (self._quorum or threshold) < threshold:
            return 1.0
        if not self._sizes.everyone_reports:
            return self._chernoff(1 - threshold, reports=-1)
        if self._poisson:
            return float(stats.binom.cdf(threshold - 1, self._population - 1, self._rate))
        return float(self._cohort < threshold)

    def too_many_lost_probability(self, fraction: float) -> float:
        """Survivors are `min(reports, quorum)`, and must be `1 - fraction` of those who start."""
        probability = 0.0
        if not self._sizes.everyone_reports:
            probability += self._chernoff(0, reports=-fraction, dropouts=1 - fraction)
        if self._quorum is not None:
            # Erring low keeps the bound true however the protocol's own floor rounds.
            too_many = math.ceil(self._quorum / (1 - fraction) - 1e-6)
            if too_many - self._quorum <= math.floor(fraction * too_many):
                too_many += 1
            if too_many <= self.most_sampled:
                probability += self._chernoff(too_many, starts=1)
        return probability

    def _chernoff(
        self, level: float, *, reports: float = 0, dropouts: float = 0, starts: float = 0
    ) -> float:
        """Bounds the probability that a weighted count of the round's clients reaches `level`.

        Only the population's mean probabilities enter: unequal devices make the moment generating
        function smaller, and so does drawing without replacement (Hoeffding 1963).
        """
        size = self._population
        growth = (
            max(size * self._sizes.report_chance - 1, 0) * np.expm1(reports * _EXPONENTS)
            + min(size * self._sizes.dropout_chance + 1, size + 1) * np.expm1(dropouts * _EXPONENTS)
            + min(size * self._sizes.start_chance + 1, size + 1) * np.expm1(starts * _EXPONENTS)
        )
        if self._poisson:
            log_moments = (size + 1) * np.log1p(self._rate * growth / (size + 1))
        else:
            log_moments = self._cohort * np.log1p(growth / size)
        return math.exp(min(0.0, np.min(log_moments - level * _EXPONENTS)))
