"""The accounting of silos, against dp_accounting used directly."""

import dataclasses
import itertools
import json

import dp_accounting as dp
import pytest

from tff_adaptive.cli import privacy as command
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan import PrivacyPlan

UNITS = [800, 200, 40]
DISTRIBUTED = {"noise_at": "distributed", "secure_aggregation": True}


def steps(rate, noise, count):
    return dp.SelfComposedDpEvent(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), count)


def epsilon(*events, delta=1e-5):
    accountant = dp.pld.PLDAccountant(value_discretization_interval=2e-3)
    return accountant.compose(dp.ComposedDpEvent(list(events))).get_epsilon(delta)


def plan_of(**more):
    return PrivacyPlan.for_silos(UNITS, **{"rounds": 10, "batch_size": 50} | more)


def test_each_silo_is_calibrated_for_its_own_steps_and_its_preprocessing():
    before = {"preprocessing_noise_multiplier": 6.0, "preprocessing_delta": 4e-6}
    plan = plan_of(steps_per_round=4, epsilon=2.0, **before)
    assert [silo.sampling_rate for silo in plan.silos] == [1 / 16, 1 / 4, 1]
    for index, silo in enumerate(plan.silos):
        own = steps(silo.sampling_rate, silo.noise_multiplier, 40)
        expected = epsilon(own, dp.GaussianDpEvent(6.0), delta=6e-6)
        assert 1.99 < plan.epsilon_of_silo(index, 10) <= 2
        assert plan.epsilon_of_silo(index, 10) == pytest.approx(expected, rel=4e-3)
    assert plan.epsilon_against_server(10) == plan.epsilon_after(10)


def test_epsilon_is_the_dearest_silos():
    plan = plan_of(noise_multiplier=3.0)
    each = [plan.epsilon_of_silo(index, 10) for index in range(3)]
    assert each[0] < each[1] < each[2] == plan.epsilon_after(10)
    assert each[2] == pytest.approx(epsilon(steps(1, 3.0, 10)), rel=1e-3)


@pytest.mark.parametrize("batch_size", [0, 50])
def test_a_person_in_two_silos_pays_for_any_two(batch_size):
    before = {"preprocessing_noise_multiplier": 8.0, "preprocessing_delta": 2e-6}
    plan = plan_of(batch_size=batch_size, epsilon=2.0, max_silos_per_unit=2, **before)
    own = [steps(s.sampling_rate, s.noise_multiplier, 10) for s in plan.silos]
    releases = [dp.GaussianDpEvent(8.0)] * 2
    dearest = max(epsilon(*pair, *releases, delta=6e-6) for pair in itertools.combinations(own, 2))
    assert 0.85 * plan.epsilon_after(10) < dearest < 1.001 * plan.epsilon_after(10) <= 2.002
    assert plan.epsilon_of_silo(0, 10) == plan.epsilon_after(10)


def test_shared_noise_counts_every_unit_alike_and_charges_the_rate_inside_the_silo():
    plan = plan_of(noise_at="server", noise_multiplier=1.5)
    assert [silo.weight * silo.sampling_rate for silo in plan.silos] == [1 / 16] * 3
    assert plan.divisor == sum(UNITS) / 16
    each = [epsilon(steps(s.sampling_rate, 1.5 / s.weight, 10)) for s in plan.silos]
    assert [plan.epsilon_of_silo(i, 10) for i in range(3)] == pytest.approx(each, rel=5e-3)
    assert plan.epsilon_after(10) == pytest.approx(max(each), rel=5e-3)
    assert plan.epsilon_against_server(10) is None


def test_under_shared_noise_a_person_in_two_silos_has_twice_the_sensitivity():
    given = {"noise_at": "server", "noise_multiplier": 3.0, "max_silos_per_unit": 2}
    plan = PrivacyPlan.for_silos([500] * 4, rounds=10, batch_size=50, **given)
    assert plan.epsilon_after(10) == pytest.approx(epsilon(steps(0.19, 1.5, 10)), rel=5e-3)


def test_the_server_is_credited_only_with_the_shares_of_honest_silos():
    given = {"rounds": 10, "noise_multiplier": 8.0, "max_colluding_fraction": 0.25} | DISTRIBUTED
    plan = PrivacyPlan.for_silos([500] * 8, max_dropout_fraction=0.125, **given)
    for found, shares in [(plan.epsilon_after(10), 8), (plan.epsilon_against_server(10), 5)]:
        accountant = dp.rdp.RdpAccountant(range(2, 257))
        accountant.compose(dp.GaussianDpEvent(8 * (shares / 8) ** 0.5), 10)
        assert 1 <= found / accountant.get_epsilon(1e-5) < 1.001


def test_a_warm_start_composes_only_with_the_same_unit():
    plan = plan_of(noise_multiplier=3.0)
    earlier = json.loads(json.dumps(plan.describe(10)))
    assert plan.epsilon_with([earlier], 10)[0] == pytest.approx(epsilon(steps(1, 3, 20)), rel=1e-3)
    whole = PrivacyPlan(population=3, clients_per_round=3, rounds=1, noise_multiplier=9.0)
    assert whole.epsilon_with([earlier], 1)[0] is None
    assert plan.epsilon_with([earlier | {"privacy_unit": "patient"}], 1)[0] is None


def test_a_longer_run_keeps_each_silos_noise():
    plan = plan_of(epsilon=2.0)
    longer = dataclasses.replace(plan, rounds=20, epsilon=None)
    assert longer.silos == plan.silos and longer.rounds_within(2.0) == 10


def test_the_default_delta_follows_the_units():
    assert PrivacyPlan.for_silos([10**5] * 2, rounds=1).delta == 5e-7


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"sampling": "fixed"}, "--sampling=fixed"),
        ({"sampling": "cyclic", "mechanism": "banded", "noise_at": "server"}, "--sampling=cyclic"),
        ({"clipping": "adaptive"}, "--clipping=adaptive"),
        ({"noise_at": "server", "steps_per_round": 2}, "--steps_per_round=2"),
        ({"clients_per_round": 2}, "All 3 silos"),
        ({"report_chance": 0.5}, "All 3 silos"),
    ],
)
def test_what_has_no_argument_is_refused(given, words):
    with pytest.raises(UserError, match=words):
        plan_of(**given)


def test_the_command_plans_for_silos(capsys):
    flags = ["--silo_units=400,100", "--batch_size=50", "--steps_per_round=2", "--json"]
    command.answer([*flags, "--rounds=10", "--noise_multiplier=3"])
    found = json.loads(capsys.readouterr().out)
    for silo, rate in zip(found["silos"], (0.125, 0.5), strict=True):
        assert silo["epsilon"] == pytest.approx(epsilon(steps(rate, 3, 20)), rel=5e-3)
    assert found["epsilon"] == found["silos"][1]["epsilon"]
    for bad, words in [(["--silo_units=4,x"], "whole numbers"), (flags[1:], "is for silos")]:
        with pytest.raises(UserError, match=words):
            command.answer([*bad, "--rounds=10"])
