"""What one client can move, beside what is charged."""

import math

import numpy as np
import pytest
import scipy.stats

from tff_adaptive import Population
from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import scales_privately
from tff_adaptive.errors import UserError
from tff_adaptive.preprocessing import categories, scales
from tff_adaptive.preprocessing.encoding import Column, Encoding
from tff_adaptive.preprocessing.release import Release
from tff_adaptive.runs import preparation

CLIENTS, ROWS = 300, 6


def table(outlier=False):
    rng, count = np.random.default_rng(0), CLIENTS * ROWS
    x = {
        "year": rng.integers(1990, 2021, count).tolist(),
        "dose": np.where(rng.random(count) < 0.3, np.nan, rng.normal(3e-6, 1e-6, count)).tolist(),
        "town": rng.choice(["Leeds", "York"], count).tolist(),
    }
    y, ids = rng.lognormal(12.5, 0.4, count).tolist(), [f"c{i // ROWS}" for i in range(count)]
    # Neighbours have the same size: a client with no data holds the outlier's place.
    x["year"] += [-3e38, 3e38, 1e-30, 2000] * 50 if outlier else [np.nan] * 200
    x["dose"] += np.geomspace(1e-12, 1e30, 200).tolist() if outlier else [np.nan] * 200
    x["town"] += ["Atlantis"] * 150 + ["Leeds"] * 50 if outlier else [None] * 200
    y, ids = [*y, *[1e30] * 200], [*ids, *["z"] * 200]
    population = Population.from_arrays(x, y, ids, task="regression")
    if not outlier:
        population.train.y.flags.writeable = True
        population.train.y[population.train.offsets[-2] :] = np.nan
    return population


def prepare(population, secret=b"1", **flags):
    config = Config.from_flags({"task": "regression", "epsilon": 2.0} | flags)
    return preparation.prepare(config, population, secret, None)


def test_one_added_client_moves_the_sums_by_no_more_than_is_charged(monkeypatch):
    noised, first, moves = Release.noised, {}, []

    def record(self, total):
        first[self.purpose[2:]] = total, noised(self, total)
        return first[self.purpose[2:]][1]

    def replay(self, total):
        """Gives the same answers, so that each later sum is the same query in both tables."""
        before, answer = first[self.purpose[2:]]
        if self.purpose[2:] == ("categories",):
            assert total[0] > 0  # Atlantis, for which delta pays.
            before, answer = np.r_[0, before], np.r_[0, answer]
        moves.append(np.sum((total - before) ** 2) / self.stddev**2)
        return answer

    monkeypatch.setattr(Release, "noised", record)
    charged = prepare(table()).charge["preprocessing_noise_multiplier"]
    monkeypatch.setattr(Release, "noised", replay)
    prepare(table(outlier=True))
    assert len(moves) == len(first) > 10
    assert 0.9 / charged < math.sqrt(sum(moves)) <= (1 + 1e-9) / charged


def test_the_noise_has_its_stated_size_and_no_two_parts_share_it():
    whole = Release(3.0, b"secret")
    a, b = (whole.part(name, 0.25).noised(np.zeros(20_000)) for name in "ab")
    assert scipy.stats.kstest(a / 6, "norm").pvalue > 0.01
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.03


def test_runs_with_one_seed_share_noise_only_on_the_same_sums(monkeypatch):
    seen = []
    monkeypatch.setattr(
        Release, "noised", lambda self, total: seen.append(self.purpose[1]) or total
    )
    population = table(outlier=True)
    for flags in [{}, {"epsilon": 3.0}, {"categories": ["town=York"]}, {"target_scale": [5]}]:
        prepare(population, **flags)
    prepare(table())
    assert len(set(seen)) == 5


def test_lone_categories_pass_no_more_often_than_delta_allows():
    # 2,000 clients each have 16 categories of their own, and the first 200 share another.
    owners = np.repeat(np.arange(2000), 16)
    codes = np.arange(len(owners), dtype=np.float32)
    codes[: 200 * 16 : 16] = 0
    names = {0: [str(code) for code in range(len(owners))]}
    passed = categories.select(codes[:, None], names, owners, Release(10.0, b"k"), 0.04)[0]
    assert passed[0] == "0"
    assert 15 < len(passed) - 1 < 2000 * 0.02


def test_a_client_names_only_its_commonest_categories():
    column = np.r_[np.arange(100), [99] * 3].astype(np.float32)
    (total,) = categories.totals([column], np.zeros(len(column), np.int64))
    assert np.flatnonzero(total).tolist() == [*range(15), 99]
    assert np.linalg.norm(total) == pytest.approx(1)


def test_scales_are_found_with_no_ranges():
    population = table(outlier=True)
    encoding = prepare(population, epsilon=4.0).encoding
    (year, dose, town), rows = encoding.columns, slice(population.train.offsets[-2])
    found = [(year.centre, year.spread), (dose.centre, dose.spread)]
    found.append((*encoding.target_offset, *encoding.target_scale))
    values = [*population.train.x[rows, :2].T, population.train.y[rows, 0]]
    for (centre, spread), own in zip(found, values, strict=True):
        assert abs(centre - np.nanmean(own)) < 0.5 * np.nanstd(own)
        assert 0.5 < spread / np.nanstd(own) < 2
    assert town.categories == ("Leeds", "York")


def test_a_column_that_the_noise_hides_has_no_scale():
    rare = np.r_[1e6, np.zeros(299)]
    assert scales.estimate([rare], np.arange(300), [1], Release(5.0, b"k")) == [None]


def test_inputs_by_hand():
    columns = Column("a", 10, 2, 5), Column("t", categories=("x", "z"))
    encoding = Encoding.from_json(Encoding(columns, True).as_json())
    x = np.array([[13, 2], [np.nan, 1], [-1e30, np.nan]], np.float32)
    assert encoding.input_names == ("a", "a[gap]", "t=x", "t=z", "t[gap]")
    assert encoding.inputs(x, {1: ("x", "y", "z")}).tolist() == [
        [1.5, 0, 0, 1, 0],
        [0, 1, 0, 0, 0],
        [-5, 0, 0, 0, 1],
    ]


def test_public_constants_and_lists_cost_nothing():
    flags = dict(feature_scaling="none", categories=["town=York|Hull"], target_scale=[1e5])
    for noise_at in ("server", "client"):
        prepared = prepare(table(), noise_at=noise_at, **flags)
        assert not prepared.charge
        assert prepared.encoding.input_names == ("year", "dose", "town=York", "town=Hull")
        assert prepared.encoding.target_scale == (1e5,)


@pytest.mark.parametrize(
    ("flags", "private"),
    [
        ({}, True),
        ({"model": "mlp", "noise_multiplier": 0}, True),
        ({"model": "own.py:build"}, False),
        ({"model": "own.py:build", "feature_scaling": "private"}, True),
        ({"feature_scale": ["2"]}, False),
        ({"noise_at": "client"}, False),
    ],
)
def test_when_scaling_is_private(flags, private):
    assert scales_privately(Config.from_flags(flags)) == private


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"noise_at": "client"}, "categories of 'town' with --categories"),
        ({"noise_at": "client", "feature_scaling": "private"}, "--feature_scaling=none"),
        ({"megabytes": 5.0}, "number of rounds"),
        ({"devices": "simulated", "secure_aggregation": True}, "abandoned round"),
        ({"categories": ["year=1|2"]}, "--categorical_columns"),
        ({"categories": ["town"]}, "COLUMN=a"),
        ({"target_scale": [1, 2]}, "2 numbers for 1 targets"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(UserError, match=message):
        prepare(table(), **flags)
