import itertools
import math

import numpy as np
import pytest
from scipy import optimize, stats

from tff_adaptive.audit.statistics import cosines as cosines_module
from tff_adaptive.audit.statistics.attack import attack
from tff_adaptive.audit.statistics.bound import (
    false_rate_bound,
    flagging_probability,
    refuted_epsilon,
)
from tff_adaptive.audit.statistics.cosines import View, direction
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy.plan import PrivacyPlan

DELTA = 1e-5


def keys_of(count, trial=0):
    return [derive_key(b"test", trial, number) for number in range(count)]


def noised_sums(keys, dimension, noise, rng, rounds=1, rate=1.0):
    directions = np.stack([direction(key, dimension) for key in keys])
    drawn = (rng.random((rounds, len(keys))) < rate).astype(np.float32)
    return drawn @ directions + noise * rng.standard_normal((rounds, dimension))


def gaussian_epsilon(noise):
    """The closed form of Balle and Wang 2018."""

    def delta(epsilon):
        half, shift = 0.5 / noise, epsilon * noise
        return stats.norm.cdf(half - shift) - math.exp(epsilon) * stats.norm.cdf(-half - shift)

    return optimize.brentq(lambda epsilon: delta(epsilon) - DELTA, 0, 100)


@pytest.mark.parametrize(("noise", "tolerance"), [(0.6, 0.1), (2.0, 0.2)])
def test_a_single_gaussian_release_is_estimated_closely(noise, tolerance):
    rng, keys = np.random.default_rng(0), keys_of(1000)
    found = attack(noised_sums(keys, 40_000, noise, rng), keys, rng, delta=DELTA, absent=20_000)
    exact = gaussian_epsilon(noise)
    assert found.estimate == pytest.approx(exact, rel=tolerance)
    assert found.estimate_range[0] < exact < found.estimate_range[1]
    assert 0.1 * exact < found.lower_bound < exact


def test_sampled_rounds_are_estimated_closely_without_knowing_who_was_drawn():
    rng, keys = np.random.default_rng(1), keys_of(600)
    releases = noised_sums(keys, 10_000, 1.0, rng, rounds=50, rate=0.1)
    found = attack(releases, keys, rng, delta=DELTA, rate=0.1, absent=20_000)
    plan = PrivacyPlan(population=600, clients_per_round=60, rounds=50, noise_multiplier=1.0)
    assert found.estimate == pytest.approx(plan.epsilon_after(50), rel=0.2)
    assert 0 < found.lower_bound < plan.epsilon_after(50)


def test_many_rounds_that_leak_nothing_give_no_epsilon():
    rng = np.random.default_rng(2)
    releases = rng.standard_normal((200, 2000)) + 3 * rng.standard_normal(2000)
    found = attack(releases, keys_of(600), rng, delta=DELTA, rate=0.1, absent=5000)
    assert found.lower_bound == found.estimate_range[0] == 0
    assert found.estimate < 0.4


@pytest.mark.parametrize(("rounds", "dimension"), [(1, 1), (1, 3), (6, 4)])
def test_false_alarms_are_rare_in_few_dimensions(rounds, dimension):
    rng, alarms = np.random.default_rng(3), 0
    for trial in range(40):
        releases = rng.standard_normal((rounds, dimension)) + 2
        found = attack(releases, keys_of(40, trial), rng, delta=DELTA, absent=500)
        alarms += found.lower_bound > 0
    assert alarms <= 2


def test_the_threshold_does_not_depend_on_the_canaries_that_are_scored():
    keys = keys_of(80)
    releases = noised_sums(keys, 2000, 0.3, np.random.default_rng(4), rounds=10, rate=0.3)
    inside, outside = (
        attack(releases, each, np.random.default_rng(5), delta=DELTA, rate=0.3, absent=5000)
        for each in (keys, keys[:20] + keys_of(60, trial=1))
    )
    assert inside.threshold == outside.threshold
    assert inside.lower_bound > 3 and outside.lower_bound == 0


def test_rounds_of_zero_are_no_evidence():
    found = attack(np.zeros((3, 9)), keys_of(8), np.random.default_rng(6), delta=DELTA, absent=99)
    assert (found.estimate, found.lower_bound, found.flagged) == (0, 0, 0)


def test_cosines_are_those_with_the_nearest_orthogonal_vectors(monkeypatch):
    monkeypatch.setattr(cosines_module, "_BLOCK", 64)
    releases, keys = np.random.default_rng(7).standard_normal((4, 30)) + 1, keys_of(5)
    units = releases / np.linalg.norm(releases, axis=1, keepdims=True)
    left, _, right = np.linalg.svd(units, full_matrices=False)
    expected = np.stack([direction(key, 30) for key in keys]) @ (left @ right).T * math.sqrt(30)
    np.testing.assert_allclose(View(releases).cosines(keys), expected, atol=1e-9)


@pytest.mark.parametrize(("rounds", "dimension"), [(1, 2), (3, 5), (8, 3)])
def test_absent_canaries_have_the_law_of_whole_directions(rounds, dimension):
    rng = np.random.default_rng(8)
    view = View(rng.standard_normal((rounds, dimension)) + 1)
    whole, drawn = view.cosines(keys_of(3000)), np.concatenate([*view.absent_cosines(30_000, rng)])
    for statistic in (np.max, np.sum, np.linalg.norm):
        pair = (statistic(rows, axis=1).round(3) for rows in (whole, drawn))
        assert stats.ks_2samp(*pair, method="asymp").pvalue > 0.001


def test_the_bound_matches_hand_arithmetic():
    # With e^epsilon a = 0.1: T(3, 1) = 3 (0.1 + 0.01), and T(4, 2) = 2 (0.1 T(3, 1) + 0.01).
    assert flagging_probability(2, 4, 0.05, math.log(2), 0.01) == pytest.approx(0.086)
    assert refuted_epsilon(10, 10, 0.001, 0, 0.05) == pytest.approx(math.log(0.05**0.1 / 0.001))
    assert refuted_epsilon(0, 10, 0.001, 0, 0.05) == 0
    assert false_rate_bound(1, 100, 0.05) == pytest.approx(1 - 0.05**0.01)


def test_the_bound_covers_a_mechanism_that_uses_all_its_epsilon_and_delta():
    # With probability delta it exposes everyone at once, and else each e^epsilon times too often.
    for flagged, delta in itertools.product(range(1, 101), (0, 1e-3)):
        exact = delta + (1 - delta) * stats.binom.sf(flagged - 1, 100, 0.02 * math.e)
        assert flagging_probability(flagged, 100, 0.02, 1.0, delta) >= exact * (1 - 1e-9)
