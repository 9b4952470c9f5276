import dataclasses
import math

import dp_accounting
import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, SelfComposedDpEvent

from tff_adaptive import PrivacyPlan
from tff_adaptive.errors import UserError
from tff_adaptive.privacy import search
from tff_adaptive.privacy.accounting import Charge

SCHEMA = {"preprocessing_noise_multiplier": 8.0, "preprocessing_delta": 1e-6}
OUTSIDE = Charge((GaussianDpEvent(8.0),), delta=1e-6)


def trial_keywords(epsilon=2.0):
    bound = search.largest_within(epsilon, 1e-5, 5, OUTSIDE)
    return {"search": dataclasses.astuple(bound), "epsilon": epsilon, "metrics_share": 0.1} | SCHEMA


def by_the_library(plan, rate, noise, steps):
    rounds = SelfComposedDpEvent(PoissonSampledDpEvent(rate, GaussianDpEvent(noise)), steps)
    trial = dp_accounting.ComposedDpEvent([rounds, GaussianDpEvent(plan.metrics_noise_multiplier)])
    chosen = dp_accounting.dp_event.RepeatAndSelectDpEvent(trial, 5, math.inf)
    accountant = dp_accounting.rdp.RdpAccountant([1.5, *range(2, 40)])
    return accountant.compose(chosen).compose(GaussianDpEvent(8.0)).get_epsilon(9e-6)


@pytest.mark.parametrize("epsilon", [2.0, 8.0])
def test_every_configuration_reports_one_epsilon_that_covers_it(epsilon):
    given, reported = trial_keywords(epsilon), set()
    for cohort, rounds in [(120, 100), (1000, 10)]:
        plan = PrivacyPlan(population=3383, clients_per_round=cohort, rounds=rounds, **given)
        true = by_the_library(plan, cohort / 3383, plan.noise_multiplier, rounds)
        assert 0.85 * epsilon < true <= plan.epsilon_after(rounds) <= epsilon
        reported.add(plan.epsilon_after(rounds))
    assert len(reported) == 1


def test_silos_are_covered_but_not_against_the_server():
    plan = PrivacyPlan.for_silos([400, 100], rounds=20, batch_size=50, **trial_keywords())
    for silo in plan.silos:
        assert 1.7 < by_the_library(plan, silo.sampling_rate, silo.noise_multiplier, 20) <= 2
    assert plan.epsilon_against_server(20) is None


def test_no_guarantee_beyond_the_bound_or_for_other_neighbours():
    sizes = {"population": 1000, "clients_per_round": 100, "rounds": 10}
    plan = PrivacyPlan(**sizes, **trial_keywords())
    assert plan.epsilon_after(11) == math.inf
    later = PrivacyPlan(**sizes, epsilon=1.0)
    assert 2 < later.epsilon_with([plan.describe(10)], 10)[0] < 3
    other = PrivacyPlan(**sizes, epsilon=1.0, sampling="min_separation")
    assert other.epsilon_with([plan.describe(10)], 10)[0] == math.inf
    with pytest.raises(UserError, match="may not pay from delta"):
        PrivacyPlan(**sizes, **trial_keywords(), secure_aggregation=True)


def test_the_trials_are_a_poisson_number_of_uniform_draws():
    rng = np.random.default_rng(0)
    draws = [search.draw_trials(2, 3, rng) for _ in range(4000)]
    expected = [0, *(2**k / math.factorial(k) / math.expm1(2) for k in (1, 2, 3))]
    assert np.bincount(list(map(len, draws)))[:4] / 4000 == pytest.approx(expected, abs=0.025)
    assert np.mean(np.concatenate(draws) == 2) == pytest.approx(1 / 3, abs=0.02)
