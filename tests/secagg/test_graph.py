import itertools

import numpy as np
import pytest
from scipy import sparse, stats

from tff_adaptive.errors import UserError
from tff_adaptive.secagg import graph
from tff_adaptive.secagg.graph import Bounds, Shape, choose_shape, draw_neighbours


def safe_thresholds(n, dropped, colluding, degree):
    t = np.arange(1, degree + 1)
    cut = n * (n - degree - 1) / 2 * stats.hypergeom.pmf(degree, n, dropped + colluding, degree)
    exposed = n * stats.hypergeom.sf(t - 1, n - 1, colluding, degree)
    lost = n * stats.hypergeom.cdf(t - 1, n - 1, n - 1 - dropped, degree)
    return t[(cut + exposed <= 2**-40) & (lost <= 2**-40)].tolist()


@pytest.mark.parametrize(
    ("n", "dropped", "colluding"), [(40, 10, 0), (120, 36, 6), (120, 40, 40), (1000, 100, 50)]
)
def test_the_degree_is_the_least_that_meets_both_chances(n, dropped, colluding):
    shape = choose_shape(n, Bounds(dropped / n, colluding / n))
    assert shape.degree < n - 1
    assert shape.threshold == max(safe_thresholds(n, dropped, colluding, shape.degree))
    assert not safe_thresholds(n, dropped, colluding, shape.degree - 2)


def test_small_cohorts_get_a_threshold_that_colluders_miss_and_survivors_reach():
    assert choose_shape(4, Bounds(0.25, 0.25)) == Shape(degree=3, threshold=3)
    for n, bounds in itertools.product(range(1, 25), [Bounds(0.3, 0.1), Bounds(0.5, 0.49)]):
        shape = choose_shape(n, bounds)
        holders = shape.degree + (shape.degree == n - 1)
        assert bounds.max_colluding(n) < shape.threshold <= holders - bounds.max_dropped(n)


@pytest.mark.parametrize(("removed", "degree"), [(3, 4), (4, 4), (6, 4), (7, 6)])
def test_the_cut_bound_holds_against_counting_every_case(removed, degree):
    n = 12
    joined = np.zeros((n, n), bool)
    for client, neighbours in enumerate(draw_neighbours(n, degree)):
        joined[client, neighbours] = True
    cut = [
        sparse.csgraph.connected_components(joined[np.ix_(left, left)])[0] > 1
        for left in itertools.combinations(range(n), n - removed)
    ]
    bound = graph._cut_chance(n, removed, degree)
    assert np.mean(cut) <= bound + 1e-12
    if removed <= degree:
        assert np.mean(cut) == pytest.approx(bound)


@pytest.mark.parametrize(("n", "degree"), [(1, 0), (4, 3), (50, 8)])
def test_the_graph_is_regular_and_symmetric(n, degree):
    neighbours = draw_neighbours(n, degree)
    for client in range(n):
        assert len(set(neighbours[client]) - {client}) == degree
        assert all(client in neighbours[other] for other in neighbours[client])


def test_each_round_has_a_new_graph():
    assert draw_neighbours(50, 8) != draw_neighbours(50, 8)


def test_rounding_loses_no_colluder():
    assert Bounds(0.1, 0.29).max_colluding(100) == 29


@pytest.mark.parametrize("fractions", [(-0.1, 0), (0, 1), (float("nan"), 0), (0.7, 0.3)])
def test_impossible_bounds_are_refused(fractions):
    with pytest.raises(UserError, match=r"--max_\w+_fraction="):
        Bounds(*fractions)
