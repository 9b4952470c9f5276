"""A new sampler or mechanism is one class and one line of the catalog, as the manual shows."""

import types

import numpy as np
import pytest
from scipy import signal

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import catalog, design
from tff_adaptive.privacy.accounted import AccountedPlan
from tff_adaptive.privacy.mechanisms.base import Mechanism
from tff_adaptive.privacy.neighbours import Neighbours
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.report import privacy_report
from tff_adaptive.privacy.samplers.base import Sampler
from tff_adaptive.privacy.settings import PrivacySettings
from tff_adaptive.settings import declarations

SIZES = {"population": 5, "clients_per_round": 5, "rounds": 3, "noise_multiplier": 2.0}


class Everyone(Sampler):
    neighbours = Neighbours.ZEROED
    is_secret = is_poisson = False
    sensitivity = 1

    def check(self, rounds):
        if self.plan.clients_per_round != self.plan.population:
            raise UserError("--sampling=everyone needs the population as --clients_per_round.")

    def draw(self, rng):
        return np.arange(self.plan.population)

    def event(self, mechanism, noise, rounds):
        return mechanism.event_without_sampling(noise, rounds, self.pattern(rounds))

    def summary(self, rounds):
        return "every client in every round"


class OneStep(Mechanism):
    title = "one-step correlated Gaussian"
    buffers = 1

    @classmethod
    def optimize(cls, objective, bands):
        return (0.9,)

    def coefficients(self, rounds):
        return self.strategy[0] ** np.arange(rounds)

    def solve(self, column):
        return signal.lfilter([1, -self.strategy[0]], [1], column)

    def correlate(self, fresh, buffers):
        return fresh - self.strategy[0] * buffers[0], [fresh]


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    """Flags read their choices from the catalog on import, so those are extended here too."""
    for flag, table, name, kind, pairs in [
        ("sampling", catalog.SAMPLERS, "everyone", Everyone, ("one_step",)),
        ("mechanism", catalog.MECHANISMS, "one_step", OneStep, ()),
    ]:
        entry = types.SimpleNamespace(load=lambda kind=kind: kind, pairs_with=pairs)
        monkeypatch.setitem(table, name, entry)
        for owner in (PrivacySettings, AccountedPlan, PrivacyPlan):
            declared = next(each for each in declarations(owner) if each.name == flag)
            monkeypatch.setitem(vars(declared), "choices", tuple(table))


def test_the_new_pair_is_sampled_charged_and_reported():
    plan = PrivacyPlan(**SIZES, sampling="everyone", mechanism="one_step", clipping="fixed")
    assert plan.cohorts().sample(2).tolist() == [0, 1, 2, 3, 4]
    assert plan.zcdp_after(3) == pytest.approx((1 + 1.9**2 + 2.71**2) / 8, abs=2e-6)
    # At momentum 0.8, one draw moves the weights by 1, 1.8 - 0.9 and 2.44 - 0.9 * 1.8.
    variance = (3 + 2 * 0.9**2 + 0.82**2) / 3
    assert design.expected_error(plan) == pytest.approx(2 * variance**0.5 / 5)
    report = privacy_report(plan, 3)
    assert "every client in every round" in report and "one-step" in report


@pytest.mark.parametrize("half", [{"sampling": "everyone"}, {"mechanism": "one_step"}])
def test_a_pair_that_nobody_listed_is_refused(half):
    with pytest.raises(UserError, match="has no privacy proof"):
        PrivacyPlan(**SIZES, **half)
