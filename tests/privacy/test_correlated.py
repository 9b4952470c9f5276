"""Strategies, their sensitivity and their accounting, against dense matrices and brute force."""

import dataclasses
import itertools
import json
import math

import dp_accounting
import numpy as np
import pytest
from scipy import linalg, optimize

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import catalog, design, strategies
from tff_adaptive.privacy.mechanisms.banded import Banded
from tff_adaptive.privacy.mechanisms.blt import BufferedLinearToeplitz as Blt
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.strategies import Objective, Pattern

BANDED = Banded([1, 0.7, 0.7, 0.2])
BLT = Blt([0.95, 0.4, 0.3, 0.5])
LIMITED = {"sampling": "min_separation"}
CYCLIC = {"sampling": "cyclic", "mechanism": "banded", "bands": 4}


def plan_with(**changes):
    noise = {} if "epsilon" in changes else {"noise_multiplier": 5}
    return PrivacyPlan(
        **{"population": 600, "clients_per_round": 60, "rounds": 30} | noise | changes
    )


def dense(column):
    return np.tril(linalg.toeplitz(column))


def library_epsilon(event, delta=1e-5):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(event).get_epsilon(delta)


def dense_error(mechanism, objective):
    rounds = objective.rounds
    steps = dense(np.ones(rounds)) @ dense(objective.momentum ** np.arange(rounds))
    strategy = dense(mechanism.coefficients(rounds))
    separation, participations = objective.pattern
    moved = strategy[:, ::separation][:, :participations].sum(axis=1)
    return np.sum((steps @ np.linalg.inv(strategy)) ** 2) / rounds * (moved @ moved)


@pytest.mark.parametrize("mechanism", [BANDED, BLT, Banded([1])])
def test_the_sensitivity_is_the_worst_of_all_allowed_patterns(mechanism):
    for rounds, separation, cap in itertools.product((1, 5, 8), (1, 2, 3, 9), (1, 2, 4)):
        strategy = dense(mechanism.coefficients(rounds))
        worst = max(
            np.linalg.norm(strategy[:, taken] @ signs)
            for count in range(1, cap + 1)
            for taken in map(list, itertools.combinations(range(rounds), count))
            if np.all(np.diff(taken) >= separation)
            for signs in itertools.product((1, -1), repeat=count)
        )
        found = strategies.sensitivity(mechanism.coefficients(rounds), Pattern(separation, cap))
        assert found == pytest.approx(worst)


def test_zcdp_and_epsilon_agree_with_published_values():
    # From google-parfait/federated-compute at de83f70, and from the accounting of Gboard's models.
    decay = 0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778
    scale = 0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734
    limits = {"min_separation": 50, "max_participations": 2, "population": 10**5, **LIMITED}
    plan = plan_with(mechanism="blt", strategy=decay + scale, noise_multiplier=1, **limits)
    assert plan.zcdp_after(100) == pytest.approx(3.17226586, abs=1e-6)
    for rho, epsilon in [(0.15068403, 3.42400741), (0.01434257, 0.9935501)]:
        plan = plan_with(**LIMITED, rounds=1, noise_multiplier=(2 * rho) ** -0.5, delta=1e-10)
        assert epsilon - 1e-6 <= plan.epsilon_after(1) <= epsilon + 1e-4
    assert plan_with().zcdp_after(30) is None


@pytest.mark.parametrize("mechanism", [BANDED, BLT])
def test_the_streaming_noise_is_the_inverse_of_the_strategy(mechanism):
    fresh = np.random.default_rng(0).normal(size=(12, 3))
    buffers, rows = [np.zeros(3)] * mechanism.buffers, []
    for row in fresh:
        noise, buffers = mechanism.correlate(row, buffers)
        rows.append(noise)
    np.testing.assert_allclose(dense(mechanism.coefficients(12)) @ rows, fresh, atol=1e-12)
    np.testing.assert_allclose(mechanism.solve(fresh[:, 0]), np.array(rows)[:, 0], atol=1e-12)


@pytest.mark.parametrize("momentum", [0, 0.8])
def test_the_banded_strategy_is_as_good_as_a_search_over_dense_matrices(momentum):
    objective = Objective(20, momentum, Pattern(5, 3))
    search = optimize.minimize(
        lambda tail: math.log(dense_error(Banded([1, *tail]), objective)), [0.5, 0.3, 0.2]
    )
    np.testing.assert_allclose(Banded.optimize(objective, 4), [1, *search.x], atol=2e-3)


def test_the_blt_strategy_is_close_to_the_best_toeplitz_one():
    objective = Objective(60, 0.5, Pattern(30, 2))
    best = dense_error(Banded(Banded.optimize(objective, 60)), objective)
    assert best <= dense_error(Blt(Blt.optimize(objective, None)), objective) < 1.1 * best


def test_the_blt_optimizer_matches_a_published_optimum():
    @dataclasses.dataclass(frozen=True)
    class LastRound(Objective):
        def variance(self, response):
            return response @ response

    def error(mechanism):
        column = mechanism.coefficients(objective.rounds)
        return objective.variance(mechanism.solve(objective.workload)) * (column @ column)

    # From jax_privacy at 8967688, for the worst round's error with two buffers. We have four.
    objective = LastRound(100_000, 0, Pattern(100_000, 1))
    published = Blt([0.9999528892, 0.9857068667, 0.0122853238, 0.1878393665])
    floor = (1 + math.log(100_000) / math.pi) ** 2  # No Toeplitz strategy is below this.
    assert floor < error(Blt(Blt.optimize(objective, None))) < error(published) < 1.8 * floor


@pytest.mark.parametrize("quorum", [None, 50])
def test_cyclic_sampling_costs_one_poisson_round_for_each_turn_of_a_group(quorum):
    plan = plan_with(**CYCLIC, strategy=BANDED.strategy, quorum=quorum)
    noise = 5 / np.linalg.norm(BANDED.strategy) / (2 if quorum else 1)
    step = dp_accounting.PoissonSampledDpEvent(0.4, dp_accounting.GaussianDpEvent(noise))
    expected = library_epsilon(dp_accounting.SelfComposedDpEvent(step, 8))
    assert plan.epsilon_after(30) == pytest.approx(expected, rel=3e-3)
    assert plan.epsilon_after(28) < plan.epsilon_after(29) == plan.epsilon_after(32)


@pytest.mark.parametrize("mechanism", catalog.MECHANISMS)
def test_minimum_separation_is_one_gaussian_release_whatever_the_devices(mechanism):
    plan = plan_with(**LIMITED, mechanism=mechanism, min_separation=7, max_participations=4)
    column = plan.strategy_coefficients(30)
    strategy = dense(np.pad(column, (0, 30 - len(column))))
    noise = 5 / np.linalg.norm(strategy[:, [0, 7, 14, 21]].sum(axis=1))
    expected = library_epsilon(dp_accounting.GaussianDpEvent(noise))
    assert plan.epsilon_after(30) == pytest.approx(expected, rel=1e-3)
    devices = {"report_chance": 0.5, "dropout_chance": 0.2, "start_chance": 0.8, "quorum": 20}
    busy = dataclasses.replace(plan, **devices, secure_aggregation=True)
    assert busy.epsilon_after(30) == plan.epsilon_after(30)


def test_client_noise_is_charged_only_for_a_cap_that_the_client_enforces():
    def exact(rounds):
        return library_epsilon(dp_accounting.GaussianDpEvent(30 / 2 / math.sqrt(rounds)))

    local = {"noise_at": "client", "noise_multiplier": 30}
    assert plan_with(**local, **LIMITED).epsilon_after(30) == pytest.approx(exact(3), rel=2e-3)
    cyclic = plan_with(**local, sampling="cyclic", bands=10)
    assert cyclic.epsilon_after(30) == pytest.approx(exact(30), rel=2e-3)


def test_a_total_with_minimum_separation_is_never_for_an_absent_client():
    limited, cyclic = plan_with(**LIMITED, mechanism="blt"), plan_with(**CYCLIC)
    stored = json.loads(json.dumps([limited.describe(30)]))
    rho = limited.zcdp_after(30)
    total, alike = limited.epsilon_with(stored, 30)
    expected = library_epsilon(dp_accounting.GaussianDpEvent((4 * rho) ** -0.5))
    assert alike and total == pytest.approx(expected, rel=1e-3)

    strategy = dense(np.pad(cyclic.strategy, (0, 26)))
    squared = 2 * rho + np.sum(strategy[:, ::4].sum(axis=1) ** 2) / 25
    total, alike = cyclic.epsilon_with(stored, 30)
    expected = library_epsilon(dp_accounting.GaussianDpEvent(squared**-0.5 / 2))
    assert not alike and total == pytest.approx(expected, rel=1e-3)
    assert cyclic.epsilon_with([plan_with().describe(5)], 30)[1]


def test_the_chosen_bands_beat_their_alternatives():
    plan = plan_with(sampling="cyclic", mechanism="banded", epsilon=4)
    assert 3.96 < plan.epsilon_after(30) <= 4 and 1 < plan.bands == len(plan.strategy)
    for bands in (1, 10):
        other = plan_with(sampling="cyclic", mechanism="banded", epsilon=4, bands=bands)
        assert design.expected_error(plan) <= 1.005 * design.expected_error(other)


def test_the_expected_error_is_that_of_the_noise_in_the_weights():
    plan = plan_with(**CYCLIC, clipping="fixed", server_momentum=0.5)
    error = dense_error(Banded(plan.strategy), Objective(30, 0.5, Pattern(30, 1)))
    expected = 5 * math.sqrt(error) / np.linalg.norm(plan.strategy) / 60
    assert design.expected_error(plan) == pytest.approx(expected)


def test_a_longer_run_keeps_its_strategy_and_is_charged_for_more_participations():
    plan = plan_with(**LIMITED, mechanism="blt")
    longer = dataclasses.replace(plan, rounds=41)
    assert (plan.max_participations, longer.max_participations) == (3, 5)
    assert longer.strategy == plan.strategy
    assert longer.epsilon_after(41) == plan.epsilon_after(41) > plan.epsilon_after(40)
    assert dataclasses.replace(plan, min_separation=2).min_separation == 2
    assert plan_with(**LIMITED, max_participations=4).rounds_within(100) == 40


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mechanism": "banded"}, "--sampling=cyclic or --sampling=min_separation"),
        ({"mechanism": "banded", "sampling": "fixed"}, "no privacy proof"),
        ({"mechanism": "blt", "sampling": "cyclic"}, "Use --sampling=min_separation"),
        ({"mechanism": "tree"}, "one of gaussian"),
        ({**CYCLIC, "noise_at": "client"}, "only the server"),
        ({**CYCLIC, "noise_at": "distributed", "secure_aggregation": True}, "only the server"),
        ({**CYCLIC, "bands": 11}, "--bands=10 or fewer"),
        ({**CYCLIC, "strategy": [1, 0.5, 0.4, 0.3, 0.2]}, "more bands"),
        ({**LIMITED, "mechanism": "banded", "strategy": [1, 0.2, 0.3]}, "non-increasing"),
        ({**LIMITED, "mechanism": "banded", "strategy": [1, -0.2]}, "non-negative"),
        ({**LIMITED, "mechanism": "banded", "strategy": [0.5, 0.2]}, "begin with"),
        ({**LIMITED, "mechanism": "blt", "strategy": [0.9, 0.5, 0.6, 0.6]}, "non-increasing"),
        ({**LIMITED, "mechanism": "blt", "strategy": [0.9, 0.5, 0.6]}, "as many scales"),
    ],
)
def test_a_combination_without_a_proof_is_refused(changes, named):
    with pytest.raises(UserError, match=named):
        plan_with(**changes)
