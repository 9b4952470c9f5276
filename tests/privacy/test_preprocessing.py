"""One Gaussian release before training is charged in the run's epsilon."""

import json

import dp_accounting
import pytest
from dp_accounting import GaussianDpEvent

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.preprocessing import noise_multiplier_for_share
from tff_adaptive.privacy.report import privacy_report
from tff_adaptive.privacy.settings import PrivacySettings

SIZES = {"population": 600, "clients_per_round": 60, "rounds": 30}
EXTRA = {"preprocessing_noise_multiplier": 4.0, "preprocessing_delta": 4e-6}


def library_epsilon(*events, delta=6e-6):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    return pytest.approx(
        accountant.compose(dp_accounting.ComposedDpEvent(list(events))).get_epsilon(delta), rel=3e-3
    )


def test_it_composes_with_the_rounds_and_pays_from_delta():
    plan = PrivacyPlan(**SIZES, **EXTRA, noise_multiplier=2)
    step = dp_accounting.PoissonSampledDpEvent(0.1, GaussianDpEvent(2))
    rounds = dp_accounting.SelfComposedDpEvent(step, 30)
    assert plan.epsilon_after(30) == library_epsilon(GaussianDpEvent(4), rounds)


@pytest.mark.parametrize(
    ("changes", "noise"),
    [
        ({"quorum": 50}, 4),
        ({"sampling": "cyclic"}, 4),
        ({"sampling": "min_separation"}, 4),
        ({"sampling": "fixed"}, 2),
    ],
)
def test_replacing_a_client_doubles_its_sensitivity(changes, noise):
    plan = PrivacyPlan(**SIZES, **EXTRA, noise_multiplier=2, **changes)
    assert plan.epsilon_after(0) == library_epsilon(GaussianDpEvent(noise))


def test_a_warm_start_charges_it_even_from_a_run_of_no_rounds():
    earlier = json.loads(json.dumps(PrivacyPlan(**SIZES, **EXTRA, noise_multiplier=2).describe(0)))
    twice = PrivacyPlan(**SIZES, **EXTRA, noise_multiplier=2).epsilon_with([earlier], 0)[0]
    assert twice == library_epsilon(GaussianDpEvent(4), GaussianDpEvent(4), delta=2e-6)
    limited = PrivacyPlan(**SIZES, noise_multiplier=6, sampling="min_separation")
    assert limited.epsilon_with([earlier], 1)[0] == library_epsilon(*map(GaussianDpEvent, (2, 3)))


@pytest.mark.parametrize("sampling", ["poisson", "fixed", "min_separation"])
def test_a_share_of_the_budget_is_taken_and_reported(sampling):
    settings = PrivacySettings(epsilon=2, sampling=sampling)
    noise = noise_multiplier_for_share(settings, 0.1, 600)
    plan = PrivacyPlan.from_settings(settings, **SIZES, preprocessing_noise_multiplier=noise)
    assert 1.98 < plan.epsilon_after(30) <= 2
    assert "It took 10.0% of" in privacy_report(plan, 30)
    ratio = PrivacyPlan.from_settings(settings, **SIZES).noise_multiplier / plan.noise_multiplier
    assert ratio**2 == pytest.approx(0.9, abs=0.002 if sampling == "min_separation" else 0.05)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({**EXTRA, "noise_at": "client"}, "trusts the server"),
        ({"preprocessing_delta": 1e-5}, "below delta"),
        ({"preprocessing_noise_multiplier": 0}, "above 0"),
        ({"preprocessing_noise_multiplier": 1, "epsilon": 1}, "Preprocessing alone"),
    ],
)
def test_refusals_name_the_cause(changes, named):
    with pytest.raises(UserError, match=named):
        PrivacyPlan(**SIZES, **changes)
