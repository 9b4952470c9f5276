import dataclasses
import itertools
import math

import numpy as np
import pytest
from scipy import stats

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.abandonment import Turnout
from tff_adaptive.privacy.plan import PrivacyPlan


def secure_plan(**changes):
    sizes = {"population": 3580, "clients_per_round": 120, "rounds": 100}
    return PrivacyPlan(**{**sizes, "secure_aggregation": True, **changes})


def exact_chance(plan, devices):
    """Sums over every outcome, for devices given as (chance to report, chance to drop out)."""
    poisson, asked = plan.sampling == "poisson", plan.clients_per_round
    rate = plan.sampling_rate
    table = np.zeros([len(devices) + 1] * 3)  # By the numbers asked, reporting and dropping out.
    table[0, 0, 0] = 1
    for report, drop in devices:
        drawn = rate * np.roll(table, 1, 0)
        table = (1 - rate) * table + (1 - report - drop) * drawn
        table += report * np.roll(drawn, 1, 1) + drop * np.roll(drawn, 1, 2)
    table = table.sum(0) if poisson else table[asked] / table[asked].sum()
    return sum(
        chance
        for (reports, drops), chance in np.ndenumerate(table)
        if plan.abandons(reports + drops, min(reports, plan.quorum or reports))
    )


@pytest.mark.parametrize(
    ("sampling", "quorum", "fraction"),
    list(itertools.product(["poisson", "fixed"], [None, 15, 24], [0.3, 0.5])),
)
def test_the_bound_holds_for_unequal_devices_and_every_neighbour(sampling, quorum, fraction):
    devices = [(0.95, 0.0)] * 40 + [(0.2, 0.3)] * 10
    plan = secure_plan(
        population=50,
        clients_per_round=25,
        noise_multiplier=0,
        sampling=sampling,
        quorum=quorum,
        max_dropout_fraction=fraction,
        report_chance=0.8,
        dropout_chance=0.06,
        start_chance=0.86,
    )
    bound = Turnout(plan, poisson=sampling == "poisson").abandonment_probability(fraction)
    rest = devices if sampling == "poisson" else devices[1:]
    neighbours = [devices, [*rest, (0, 1)], [*rest, (1, 0)]]
    neighbours += [devices[1:]] * (sampling == "poisson")
    worst = max(exact_chance(plan, neighbour) for neighbour in neighbours)
    assert worst <= bound <= max(1000 * worst, 1e-4)


def test_abandonment_is_paid_for_out_of_delta():
    plan = secure_plan(clients_per_round=22, noise_multiplier=0.9)
    chance = 100 * stats.binom.cdf(1, 3579, 22 / 3580)
    epsilon = plan.epsilon_after(100)
    cost = (1 + math.exp(epsilon)) * chance
    assert plan.abandonment_delta(100) == pytest.approx(cost)
    plain = dataclasses.replace(plan, secure_aggregation=False)
    assert epsilon > plain.epsilon_after(100)
    assert epsilon == dataclasses.replace(plain, delta=1e-5 - cost).epsilon_after(100)


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"clients_per_round": 15}, "--sampling=fixed"),
        ({"clients_per_round": 15, "noise_multiplier": 1}, "--sampling=fixed"),
        ({"quorum": 92, "max_dropout_fraction": 0.3}, "--quorum"),
        ({"quorum": 92, "epsilon": 15}, "Lower --epsilon"),
        ({"sampling": "fixed", "report_chance": 0.2, "dropout_chance": 0.8}, "fewer clients"),
    ],
)
def test_a_likely_abandonment_is_refused_with_advice(changes, advice):
    with pytest.raises(UserError, match=f"uses up --delta.*{advice}"):
        secure_plan(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"quorum": 92},
        {"clients_per_round": 156, "quorum": 120},
        {"clients_per_round": 156, "quorum": 120, "report_chance": 0.8, "dropout_chance": 0.05},
        {"clients_per_round": 5, "sampling": "fixed", "noise_at": "distributed"},
    ],
)
def test_the_defaults_work_unaided(changes):
    plan = secure_plan(**changes)
    assert plan.epsilon_after(100) <= 8
    assert plan.abandonment_delta(100) < 1e-6


def test_the_thresholds_do_not_move_when_a_run_is_extended():
    short, long = (secure_plan(noise_multiplier=9, quorum=92, rounds=r) for r in (1, 5000))
    assert short.describe(7) == long.describe(7)
    assert short.minimum_survivors == long.minimum_survivors


def test_which_rounds_are_abandoned():
    plan = secure_plan(noise_multiplier=1, max_dropout_fraction=0.25)
    fewest = plan.minimum_survivors
    assert stats.binom.cdf(fewest - 1, 3579, 120 / 3580) <= 1e-20
    assert stats.binom.sf(plan.most_asked, 3581, 120 / 3580) <= 1e-20
    assert [plan.abandons(103, survivors) for survivors in (78, 77)] == [False, True]
    assert [plan.abandons(n, n) for n in (fewest, fewest - 1)] == [False, True]
    assert not secure_plan(noise_multiplier=1, secure_aggregation=False).abandons(100, 0)
