"""Each sampler draws the cohorts that it is charged for."""

import re

import numpy as np
import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.participation.fleet import build_fleet
from tff_adaptive.privacy import catalog
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.samplers import min_separation
from tff_adaptive.privacy.strategies import Pattern
from tff_adaptive.runs.trainer import Selection

SIZES = {"population": 50, "clients_per_round": 12, "rounds": 24, "noise_multiplier": 2}
SLEEPY = {"report_chance": 0.3, "start_chance": 0.5}


def plan_with(sampling="min_separation", **changes):
    return PrivacyPlan(**SIZES | changes, sampling=sampling)


def table(plan, cohorts):
    """Whether each client is in each round."""
    return np.array([np.isin(range(plan.population), cohort) for cohort in cohorts])


def sampled(plan, secret=b"secret"):
    cohorts = plan.cohorts(secret)
    return table(plan, [cohorts.sample(number) for number in range(1, plan.rounds + 1)])


def selection(plan):
    work = {"examples": 100, "download_bytes": 0, "upload_bytes": 0}
    ids = list(map(str, range(plan.population)))
    fleet = build_fleet(ids, **work, device_availability=0.6, device_failure_chance=0.2, quorum=3)
    return Selection(plan, fleet, b"secret", "scope")


def check_limits(taken, separation, cap):
    assert taken.sum(axis=0).max() <= cap, "cap"
    gaps = np.concatenate([np.diff(np.flatnonzero(client)) for client in taken.T])
    assert gaps.min(initial=separation) >= separation, "separation"


def started_under_pressure():
    """More devices wake than the plan expects, so both limits bind."""
    plan = plan_with(**SLEEPY, min_separation=7, max_participations=3)
    chosen = selection(plan)
    outcomes = [chosen.outcome(number) for number in range(1, 25)]
    assert all(sum(len(getattr(o, fate)) for o in outcomes) for fate in ("failed", "late"))
    return table(plan, [[*outcome.reported, *outcome.dropped] for outcome in outcomes])


@pytest.mark.parametrize("sampling", catalog.SAMPLERS)
def test_every_sampler_keeps_to_its_rate_its_pattern_and_its_secret(sampling):
    plan = plan_with(sampling, bands=3)
    runs = np.array([sampled(plan, b"%d" % seed) for seed in range(40)])
    assert runs.mean() == pytest.approx(12 / 50, abs=0.01)
    for taken in runs:
        check_limits(taken, *plan.sampler.pattern(24))
    np.testing.assert_array_equal(sampled(plan, b"0"), runs[0])
    assert (runs[0] != runs[1]).any() and (sampled(plan, None) != sampled(plan, None)).any()


def test_cyclic_groups_are_independent_draws_that_last_the_run():
    plan = plan_with("cyclic", population=3000, clients_per_round=500, rounds=90, bands=3)
    by_turn = sampled(plan).reshape(30, 3, 3000)
    member = by_turn.any(axis=0)
    assert np.all(member.sum(axis=0) == 1)
    assert by_turn[:, member].mean() == pytest.approx(0.5, abs=0.01)
    whole_groups = plan_with("cyclic", population=48, bands=4)
    sizes = [len(whole_groups.cohorts(b"%d" % seed).sample(1)) for seed in range(600)]
    assert np.var(sizes) == pytest.approx(48 * 0.25 * 0.75, rel=0.2)


def test_the_default_limits_are_the_strictest_that_fill_every_cohort():
    plan = plan_with()
    assert (plan.min_separation, plan.max_participations) == (4, 6)
    assert np.all(sampled(plan).sum(axis=1) == 12)
    np.testing.assert_array_equal(sampled(plan_with(rounds=60))[:24], sampled(plan))
    assert sampled(plan_with(population=12, min_separation=1)).all()


def test_late_and_failed_clients_count_and_unavailable_ones_do_not():
    taken = started_under_pressure()
    check_limits(taken, 7, 3)
    assert taken.sum() > 0.9 * 50 * 3


@pytest.mark.parametrize(("fault", "caught_by"), [((-1, 0), "separation"), ((0, 1), "cap")])
def test_a_limit_that_is_broken_by_one_is_caught(monkeypatch, fault, caught_by):
    queue = min_separation._Queue
    monkeypatch.setattr(
        min_separation, "_Queue", lambda *a: queue(*a[:2], Pattern(*np.add(a[2], fault)))
    )
    with pytest.raises(AssertionError, match=f"^{caught_by}"):
        check_limits(started_under_pressure(), 7, 3)


def test_the_counters_are_rebuilt_on_resuming_and_on_repeating_a_round():
    plan = plan_with(**SLEEPY, min_separation=7, max_participations=3)
    whole, resumed = selection(plan), selection(plan)
    expected = [whole.outcome(number).asked for number in range(1, 25)]
    for number in (20, 21, 21, 9):
        np.testing.assert_array_equal(resumed.outcome(number).asked, expected[number - 1])


def test_cohorts_that_depend_on_their_round_cannot_be_drawn_out_of_turn():
    with pytest.raises(UserError, match="Round 1 comes next"):
        plan_with().cohorts().sample(2)
    with pytest.raises(UserError, match="counted from 1"):
        plan_with("cyclic").cohorts().sample(0)
    for sampling in ("cyclic", "min_separation"):
        with pytest.raises(UserError, match=r"plan\.cohorts\(\)"):
            plan_with(sampling).sample()


@pytest.mark.parametrize("devices", [{}, SLEEPY])
@pytest.mark.parametrize("limit", [{"min_separation": 9}, {"max_participations": 2}])
def test_too_few_eligible_clients_are_refused_with_settings_that_just_work(limit, devices):
    with pytest.raises(UserError, match="Too few") as refusal:
        plan_with(**limit, **devices)
    advice = re.findall(r"--(\w+)=(\d+) or (\w+)", str(refusal.value))
    assert len(advice) >= 2
    for name, value, direction in advice:
        plan_with(**limit | devices | {name: int(value)})
        with pytest.raises(UserError, match="Too few"):
            plan_with(**limit | devices | {name: int(value) + (-1 if direction == "more" else 1)})
