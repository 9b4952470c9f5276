import dataclasses

import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.settings import PrivacySettings

SIZES = {"population": 600, "clients_per_round": 50, "rounds": 40}
DEPLOYMENT = {"deployment_population": 90_000, "deployment_cohort": 1000}


@pytest.mark.parametrize(
    ("settings", "ratio"),
    [
        ({}, 20),
        ({"sampling": "cyclic", "mechanism": "banded", "bands": 5}, 20),
        ({"sampling": "min_separation", "mechanism": "blt"}, 20),
        ({"sampling": "min_separation", "noise_at": "client"}, 20**0.5),
    ],
)
def test_the_run_has_the_deployments_noise_on_its_mean_and_its_own_epsilon(settings, ratio):
    real = PrivacyPlan(
        delta=1e-5, population=90_000, clients_per_round=1000, rounds=40, epsilon=2, **settings
    )
    plan = PrivacyPlan(**SIZES, **DEPLOYMENT, deployment_epsilon=2, **settings)
    assert plan.update_noise_multiplier * ratio == pytest.approx(real.update_noise_multiplier)
    assert plan.strategy == real.strategy
    assert plan.projected_epsilon_after(40) == real.epsilon_after(40) <= 2
    noise = {"noise_multiplier": plan.noise_multiplier, "strategy": plan.strategy}
    plain = PrivacyPlan(**SIZES, **noise, **settings)
    assert plan.epsilon_after(40) == plain.epsilon_after(40) > 20
    assert plain.projected_epsilon_after(40) is None
    assert plain.epsilon_with([plan.describe(40)], 0)[0] == plan.epsilon_after(40)

    flags = PrivacySettings(**DEPLOYMENT, deployment_epsilon=2, **settings)
    resumed = PrivacyPlan.from_settings(flags, **SIZES, **noise)
    assert resumed.projected_epsilon_after(40) == plan.projected_epsilon_after(40)
    assert dataclasses.replace(resumed, rounds=200).projected_epsilon_after(200) > 2


def test_a_quorum_grows_with_the_cohort():
    plan = PrivacyPlan(**SIZES, **DEPLOYMENT, deployment_epsilon=2, quorum=40)
    real = PrivacyPlan(
        delta=1e-5, population=90_000, clients_per_round=1000, rounds=40, epsilon=2, quorum=800
    )
    assert plan.noise_multiplier / 40 == pytest.approx(real.noise_multiplier / 800)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"deployment_epsilon": 2}, "needs both"),
        ({**DEPLOYMENT, "deployment_epsilon": 2, "epsilon": 1}, "Give only one"),
        ({**DEPLOYMENT, "deployment_population": 10}, "more than --deployment_population"),
    ],
)
def test_refusals_name_the_cause(changes, named):
    with pytest.raises(UserError, match=named):
        PrivacyPlan(**SIZES, **changes)
