import dataclasses
import json
import math

import dp_accounting
import numpy as np
import pytest
from scipy import optimize, stats

from tff_adaptive.errors import UserError
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy import renyi
from tff_adaptive.privacy.accounting import Accountant, Charge
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.settings import PrivacySettings

DISTRIBUTED = {"noise_at": "distributed", "secure_aggregation": True}


def plan_with(**changes):
    noise = {} if "epsilon" in changes else {"noise_multiplier": 1.2}
    sizes = {"population": 3383, "clients_per_round": 120, "rounds": 100}
    return PrivacyPlan(**{**sizes, **noise, **changes})


def gaussian_epsilon(noise, delta):
    """The exact epsilon of one Gaussian release of sensitivity 1 (Balle and Wang 2018)."""

    def excess(epsilon):
        above = stats.norm.cdf(0.5 / noise - epsilon * noise)
        return above - math.exp(epsilon + stats.norm.logcdf(-0.5 / noise - epsilon * noise)) - delta

    return optimize.brentq(excess, 0, 1e5)


@pytest.mark.parametrize(
    ("population", "cohort", "noise", "rounds", "delta", "low", "high"),
    [  # Intervals that hold the true epsilon, from Microsoft's prv-accountant 0.2.0.
        (3383, 120, 1.2, 100, 1e-5, 1.7023, 1.7126),
        (3400, 100, 1.0, 100, 1e-5, 2.0723, 2.0827),
        (3400, 100, 1.0, 1500, 1 / 3400, 5.963, 5.9739),
        (500, 100, 2.0, 60, 1e-5, 3.8269, 3.8374),
        (1_000_000, 5000, 0.8, 2000, 1e-7, 2.936, 2.9464),
    ],
)
def test_epsilon_matches_another_accountant(population, cohort, noise, rounds, delta, low, high):
    plan = plan_with(
        population=population, clients_per_round=cohort, noise_multiplier=noise, delta=delta
    )
    assert low <= plan.epsilon_after(rounds) <= high * 1.002
    assert dataclasses.replace(plan, accountant="rdp").epsilon_after(rounds) > high


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 1.71),
        ({"accountant": "rdp"}, 1.99),
        ({"clipping": "fixed", "compression_bits": 2}, 1.71),
        ({"sampling": "fixed"}, 9.39),  # Nothing true is below a quorum's 8.81.
        ({"sampling": "fixed", "quorum": 100}, 9.39),
        ({"sampling": "fixed", "accountant": "rdp"}, 14.1),  # 3.56 without the factor 2.
        ({"sampling": "cyclic"}, 1.71),
        ({"report_chance": 0.25, "dropout_chance": 0.1}, 1.71),
        ({"quorum": 120}, 8.81),
        ({"quorum": 120, "clients_per_round": 156}, 10.79),
    ],
)
def test_each_way_of_taking_part_is_charged(changes, expected):
    assert plan_with(**changes).epsilon_after(100) == pytest.approx(expected, rel=0.003)


@pytest.mark.parametrize("changes", [{}, {"sampling": "fixed"}, {"quorum": 50}])
def test_local_privacy_has_double_sensitivity_and_no_amplification(changes):
    plan = plan_with(noise_at="client", noise_multiplier=30, **changes)
    exact = gaussian_epsilon(30 / 2 / math.sqrt(100), 1e-5)
    assert exact <= plan.epsilon_after(100) <= exact * 1.005
    assert plan.epsilon_against_server(100) == plan.epsilon_after(100)


def test_epsilon_is_rounded_up():
    for noise in np.linspace(1, 2, 6):
        accountant = dp_accounting.rdp.RdpAccountant()
        exact = accountant.compose(dp_accounting.GaussianDpEvent(noise)).get_epsilon(1e-5)
        plan = plan_with(population=120, noise_multiplier=noise, accountant="rdp")
        assert exact <= plan.epsilon_after(1) < exact + 1e-4


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"sampling": "fixed"},
        {"noise_at": "client"},
        DISTRIBUTED,
        {"secure_aggregation": True, "quorum": 92, "epsilon": 10},
    ],
)
def test_calibration_spends_the_budget_and_no_more(changes):
    plan = plan_with(**{"epsilon": 2, **changes})
    assert 0.99 * plan.epsilon < plan.epsilon_after(100) <= plan.epsilon


def test_calibration_agrees_with_the_librarys():
    def event(noise):
        step = dp_accounting.GaussianDpEvent(noise)
        return dp_accounting.SelfComposedDpEvent(dp_accounting.PoissonSampledDpEvent(0.1, step), 9)

    expected = dp_accounting.calibrate_dp_mechanism(
        dp_accounting.rdp.RdpAccountant,
        event,
        3,
        1e-5,
        dp_accounting.ExplicitBracketInterval(0.9, 1.5),
        tol=1e-4,
    )
    plan = plan_with(population=1200, rounds=9, epsilon=3, accountant="rdp")
    assert plan.noise_multiplier == pytest.approx(expected, rel=2e-3)


def test_a_divergence_lost_to_rounding_does_not_give_epsilon_zero():
    plan = plan_with(population=10**6, clients_per_round=1, noise_multiplier=50, delta=1e-12)
    assert plan.epsilon_after(10**6) > 0


def test_runs_are_private_unless_told_otherwise():
    assert 7.9 < plan_with(noise_multiplier=None).epsilon_after(100) <= 8
    off = plan_with(noise_multiplier=0)
    assert (off.is_private, off.epsilon_after(5), off.divisor) == (False, None, None)


def test_an_extended_run_keeps_its_noise_and_its_past():
    settings, sizes = PrivacySettings(epsilon=2), {"population": 3383, "clients_per_round": 120}
    first = PrivacyPlan.from_settings(settings, rounds=50, noise_multiplier=None, **sizes)
    noise = first.noise_multiplier
    longer = PrivacyPlan.from_settings(settings, rounds=400, noise_multiplier=noise, **sizes)
    spent = [longer.epsilon_after(r) for r in (0, 1, 2, 49, 50, 51)]
    assert spent == [first.epsilon_after(r) for r in (0, 1, 2, 49, 50, 51)] == sorted(set(spent))
    assert longer.rounds_within(2) == 50
    more = first.rounds_within(3)
    assert first.epsilon_after(more) <= 3 < first.epsilon_after(more + 1)
    assert first.rounds_within(0.01) == 0


def test_a_plan_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan_with().noise_multiplier = 0.1


@pytest.mark.parametrize(
    ("changes", "count_noise"),
    [
        ({}, 6),
        ({"clients_per_round": 2}, 2.4),
        ({"noise_multiplier": 50}, 100),
        ({"noise_at": "client"}, 2.4),
    ],
)
def test_the_count_and_the_updates_share_the_noise_multiplier(changes, count_noise):
    plan = plan_with(**changes)
    assert plan.count_noise == count_noise
    total = plan.update_noise_multiplier**-2 + (0.5 / count_noise) ** 2
    assert total == pytest.approx(plan.noise_multiplier**-2)


def test_the_divisor_is_the_expected_number_of_reports():
    assert plan_with().divisor == 120
    assert plan_with(report_chance=0.5).divisor == 60
    assert plan_with(report_chance=0.5, quorum=40).divisor == 40
    assert plan_with(report_chance=0).divisor == 1


def assert_samples_as_stated(plan):
    cohorts = [plan.sample(derive_key(b"secret", r)) for r in range(3000)]
    assert all(np.all(np.diff(cohort) > 0) for cohort in cohorts)
    rates = np.bincount(np.concatenate(cohorts), minlength=40) / 3000
    np.testing.assert_allclose(rates, np.full(40, 0.25), atol=0.035)
    variance = 40 * 0.25 * 0.75 if plan.sampling == "poisson" else 0
    assert np.var([len(cohort) for cohort in cohorts]) == pytest.approx(variance, rel=0.1)


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_the_sampler_is_the_one_accounted_for(sampling):
    assert_samples_as_stated(
        plan_with(population=40, clients_per_round=10, sampling=sampling, report_chance=0.3)
    )


def test_sampling_at_twice_the_stated_rate_is_caught(monkeypatch):
    monkeypatch.setattr(PrivacyPlan, "sampling_rate", 0.5)
    with pytest.raises(AssertionError):
        assert_samples_as_stated(plan_with(population=40, clients_per_round=10))


def test_cohorts_follow_the_key_or_are_fresh():
    plan, key = plan_with(population=2_000_000_000), derive_key(b"secret", 1)
    np.testing.assert_array_equal(plan.sample(key), plan.sample(key))
    assert set(plan.sample()) != set(plan.sample())


@pytest.mark.parametrize("noise", [0.5, 1.2, 4])
def test_the_skellam_bound_is_above_the_exact_divergence(noise):
    shift = renyi.SMALLEST_SKELLAM_NORM
    rate = (noise * shift) ** 2 / 2
    points = np.arange(-int(25 * noise * shift), int(25 * noise * shift))
    log_p, log_q = (stats.skellam.logpmf(points - s, rate, rate) for s in (0, shift))
    for order, bound in zip(renyi.ORDERS[:3], renyi.skellam(noise), strict=False):
        exact = np.log(np.exp(order * log_p + (1 - order) * log_q).sum()) / (order - 1)
        assert exact <= bound <= exact * 1.1
    assert np.all(renyi.skellam(noise) > renyi.ORDERS / (2 * noise**2))


def test_the_bounds_for_any_mechanism_match_hand_arithmetic():
    rdp, q = renyi.ORDERS / 4, 0.1
    second, third = math.exp(0.5), math.exp(2 * 0.75)
    poisson = (1 - q) ** 2 * (1 + 2 * q) + 3 * q**2 * (1 - q) * second + 3 * q**3 * third
    assert renyi.poisson_sampled(rdp, q)[1] == pytest.approx(math.log(poisson) / 2)
    fixed = 1 + 3 * q**2 * min(4 * (second - 1), 2 * second) + 2 * q**3 * third
    assert renyi.sampled_without_replacement(rdp, q)[1] == pytest.approx(math.log(fixed) / 2)


@pytest.mark.parametrize("changes", [{}, {"sampling": "fixed"}, {"quorum": 100}])
def test_skellam_noise_gets_no_credit_that_is_the_gaussians_alone(changes):
    changes = {**changes, "noise_multiplier": 3, "accountant": "rdp"}
    gaussian = plan_with(**changes).epsilon_after(100)
    assert plan_with(**changes, **DISTRIBUTED).epsilon_after(100) > 1.005 * gaussian


def test_against_the_server_only_the_fewest_honest_survivors_count():
    bounds = {"max_dropout_fraction": 0.3, "max_colluding_fraction": 0.2}
    plan = plan_with(**DISTRIBUTED, **bounds, noise_multiplier=40, population=120)
    accountant = dp_accounting.rdp.RdpAccountant(renyi.ORDERS)
    accountant.compose(dp_accounting.GaussianDpEvent(40 * math.sqrt(0.5) / 2), 100)
    keyed = plan.epsilon_against_server(100, keyed=True)
    assert keyed == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)
    assert plan.epsilon_against_server(100) > keyed
    sleepy = dataclasses.replace(plan, report_chance=0.7)
    assert sleepy.honest_noise_share(keyed=True) < sleepy.minimum_survivors / sleepy.most_asked
    assert plan_with().epsilon_against_server(100) is None


@pytest.mark.parametrize(
    ("changes", "participations", "tail"),
    [
        ({}, 14, stats.binom.sf(14, 100, 120 / 3383)),
        ({"sampling": "cyclic", "bands": 28}, 4, 0),
        ({"sampling": "min_separation"}, 4, 0),
    ],
)
def test_the_server_meets_a_client_in_few_rounds(changes, participations, tail):
    plan = plan_with(**DISTRIBUTED, **changes)
    accountant = dp_accounting.rdp.RdpAccountant(renyi.ORDERS)
    accountant.compose(dp_accounting.GaussianDpEvent(1.2 * math.sqrt(0.85) / 2), participations)
    gaussian = accountant.get_epsilon(1e-5 - tail)
    assert gaussian < plan.epsilon_against_server(100, keyed=True) < min(1.01 * gaussian, 60)


def test_one_fixed_size_round_has_the_delta_of_its_worst_pair_of_neighbours():
    plan = plan_with(sampling="fixed", population=10, clients_per_round=3)
    points, step = np.linspace(-15, 15, 60_001, retstep=True)
    # Every other client sends -1, and the client that differs sends -1 or +1.
    same = stats.norm.pdf(points, 0, 1.2)
    differs = 0.7 * same + 0.3 * stats.norm.pdf(points, 2, 1.2)
    delta = np.maximum(differs - math.exp(plan.epsilon_after(1)) * same, 0).sum() * step
    assert 0.98e-5 < delta <= 1e-5


def test_an_event_that_is_not_understood_is_refused():
    with pytest.raises(dp_accounting.UnsupportedEventError):
        Accountant(1e-5).epsilon(Charge((dp_accounting.LaplaceDpEvent(1.0),)))


def test_earlier_runs_compose():
    plan = plan_with()
    earlier = json.loads(json.dumps([plan.describe(60)]))
    total, alike = plan.epsilon_with(earlier, 40)
    assert alike and total == pytest.approx(plan.epsilon_after(100), abs=2e-4)
    assert plan.epsilon_with([plan_with(noise_multiplier=0).describe(1)], 40)[0] is None
    total, alike = plan.epsilon_with([plan_with(sampling="fixed").describe(3)], 1)
    assert not alike and total == pytest.approx(gaussian_epsilon(0.6 / 2, 1e-5), rel=0.005)
    with pytest.raises(UserError, match="cannot be read"):
        plan.epsilon_with([{"rounds": 1, "colour": 2}], 1)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"epsilon": 1, "noise_multiplier": 1}, "Give only one"),
        ({"epsilon": 0}, "--epsilon"),
        ({"epsilon": 1e-3, "delta": 1e-9, **DISTRIBUTED}, "No noise reaches"),
        ({"noise_multiplier": 1e-200}, "--noise_multiplier"),
        ({"delta": 0}, "--delta"),
        ({"clipping": "none"}, "--clipping=none"),
        ({"clip_norm": 1e-30}, "--clip_norm"),
        ({"compression_bits": 1}, "--compression_bits"),
        ({"noise_at": "distributed"}, "needs --secure_aggregation"),
        ({"clients_per_round": 4000}, "more than the population"),
        ({"population": None}, "--population"),
        ({"report_chance": 0.9, "start_chance": 0.5}, "--start_chance"),
        ({"max_dropout_fraction": 0.95}, "no honest survivor"),
        ({"secure_aggregation": True, "quorum": 1}, "lone client"),
        (
            {**DISTRIBUTED, "noise_multiplier": 0, "clipping": "none", "compression_bits": 8},
            "grid that all clients share",
        ),
    ],
)
def test_refusals_name_the_cause(changes, named):
    with pytest.raises(UserError, match=named):
        plan_with(**changes)


@pytest.mark.parametrize("budget", [1e-6, 1e-12, 5e-324])
def test_a_vanishing_budget_buys_the_noise_at_which_delta_covers_everything(budget):
    plan = PrivacyPlan(population=1, clients_per_round=1, rounds=1, epsilon=budget)
    assert plan.epsilon_after(1) == 0
    # The total variation between two Gaussians is their distance over sqrt(2 pi) deviations.
    assert plan.noise_multiplier == pytest.approx(1 / (2.5066 * plan.delta), rel=0.02)


@pytest.mark.parametrize(("population", "delta"), [(3383, 1e-5), (10**4, 1e-5), (10**6, 1e-7)])
def test_the_default_delta_follows_the_population(population, delta):
    sizes = {"population": population, "clients_per_round": 10, "rounds": 1, "noise_multiplier": 1}
    assert PrivacyPlan(**sizes).delta == delta
    assert PrivacyPlan(**sizes, delta=1e-3).delta == 1e-3


def test_nothing_changes_a_plan():
    def build():
        return plan_with(sampling="cyclic", mechanism="banded", bands=3)

    plan = build()
    for name in ("noise_multiplier", "sampler", "trust", "anything_else"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(plan, name, 0)
    plan.noise.strategy = plan.sampler.plan = plan.trust.sampler = None
    assert plan == build() and hash(plan) == hash(build())
    assert plan.epsilon_after(7) == build().epsilon_after(7)
