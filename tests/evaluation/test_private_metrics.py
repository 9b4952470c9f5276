import numpy as np
import pytest
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, pld

from tff_adaptive import PrivacyPlan
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation import private_metrics
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.multilabel import Multilabel
from tff_adaptive.tasks.next_token import NextToken
from tff_adaptive.tasks.regression import Regression

ROWS = 3000
NAMES = "classification", "regression", "multilabel", "next_token"


def case(name):
    """Returns a task, labels, and the outputs of a model that is right fairly often."""
    rng = np.random.default_rng(0)
    if name == "regression":
        z = rng.normal(size=(ROWS, 2))
        task = Regression(("a", "b"), (50.0, 0.0), (12.0, 0.15))
        return task, z * [10, 0.1] + [50, 0], 0.7 * z + rng.normal(0, 0.5, z.shape)
    if name == "multilabel":
        y = np.float32(rng.random((ROWS, 3)) < [0.2, 0.4, 0.5])
        return Multilabel(tuple("abc")), y, 2 * y - 1.5 + rng.normal(0, 1.5, y.shape)
    kind, shape = (NextToken, (ROWS, 12)) if name == "next_token" else (Classification, ROWS)
    y = rng.integers(4, 10, shape)
    return kind(tuple("0123456789")), y, 2 * np.eye(10)[y] + rng.normal(size=(*y.shape, 10))


def totals(task, y, outputs, units):
    return private_metrics.totals(task, y, task.summarize(y, outputs), units)


@pytest.mark.parametrize("name", NAMES)
def test_error_bars_hold_the_exact_metric_as_often_as_they_should(name, monkeypatch):
    monkeypatch.setattr(private_metrics, "_REPEATS", (100, 300))
    task, y, outputs = case(name)
    exact, sums = task.metrics(y, task.summarize(y, outputs)), totals(task, y, outputs, range(ROWS))
    rng = np.random.default_rng(1)
    draws = [private_metrics.estimates(task, rng.normal(sums, 5), 5) for _ in range(300)]
    assert task.metric in task.statistics.ranges
    for metric in task.statistics.ranges:
        misses = np.array([abs(d[metric] - exact[metric]) / d[f"{metric}_stddev"] for d in draws])
        assert (misses < 1).mean() == pytest.approx(0.68, abs=0.08), metric
        assert (misses < 2).mean() == pytest.approx(0.95, abs=0.04), metric


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("wild", [1.0, -1e30, np.nan])
def test_a_unit_moves_the_totals_by_at_most_one(name, wild):
    task, y, outputs = case(name)
    units = np.maximum(np.arange(ROWS), 499)  # The first has 500 rows.
    outputs[:500] *= wild
    with np.errstate(all="ignore"):
        moved = totals(task, y, outputs, units) - totals(task, y[500:], outputs[500:], units[500:])
    assert 0.1 < np.linalg.norm(moved) <= 1 + 1e-9


def test_units_count_alike_whatever_their_rows():
    y, outputs = np.array([0, 0, 0, 0, 1]), np.eye(2)[[0, 0, 0, 1, 0]]
    found = totals(Classification(("a", "b")), y, outputs, [7, 7, 7, 7, 2])
    np.testing.assert_allclose(found, [0.75, 1.25])


def test_a_target_far_from_its_scale_gets_no_metric():
    _, y, outputs = case("regression")
    task = Regression(("a", "b"))
    found = private_metrics.estimates(task, totals(task, y, outputs, range(ROWS)), 5)
    assert set(found.values()) == {None}


def test_an_error_bar_is_never_wider_than_its_metrics_range():
    found = private_metrics.estimates(Classification(("a", "b")), np.array([30.0, -40.0]), 40)
    assert found == {"accuracy": 1, "accuracy_stddev": 1}


def test_the_noise_has_its_standard_deviation():
    found = private_metrics.noised(np.full(20_000, 7.0), 3.0, np.int64([1, 2]))
    assert [found.mean(), found.std()] == pytest.approx([7, 3], rel=0.02)


def test_the_release_is_composed_with_the_rounds():
    sizes = {"population": 3383, "clients_per_round": 120, "rounds": 100, "epsilon": 2.0}
    plan = PrivacyPlan(**sizes, metrics_share=0.1)
    # One Gaussian release at noise 1.994 has epsilon 2 at delta 1e-5.
    assert plan.metrics_stddev == pytest.approx(1.994 / 0.1**0.5, rel=1e-3)
    accountant = pld.PLDAccountant(value_discretization_interval=1e-3)
    step = PoissonSampledDpEvent(120 / 3383, GaussianDpEvent(plan.noise_multiplier))
    accountant.compose(step, 100).compose(GaussianDpEvent(plan.metrics_stddev))
    assert accountant.get_epsilon(1e-5) == pytest.approx(2, abs=0.01)
    fixed = PrivacyPlan(**sizes, metrics_share=0.1, sampling="fixed")
    assert fixed.epsilon_after(0) == pytest.approx(plan.epsilon_after(0), abs=1e-3)
    assert fixed.metrics_stddev == pytest.approx(2 * plan.metrics_stddev, rel=1e-3)
    with pytest.raises(UserError, match="--metrics_share trusts the server"):
        PrivacyPlan(**sizes, metrics_share=0.1, noise_at="client")


@pytest.mark.parametrize(
    ("given", "draws"),
    [({}, 4), ({"noise_at": "server"}, 1), ({"noise_at": "server", "max_silos_per_unit": 2}, 4)],
)
def test_silos_add_their_own_noise_unless_they_trust_the_server(given, draws):
    plan = PrivacyPlan.for_silos([50] * 4, rounds=5, epsilon=2.0, metrics_share=0.1, **given)
    assert plan.metrics_stddev == pytest.approx(1.994 * (draws / 0.1) ** 0.5, rel=1e-3)
