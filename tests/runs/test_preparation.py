"""What one client can move, beside what is charged."""

import dataclasses
import math

import numpy as np
import pytest
import scipy.stats

from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import scales_privately
from tff_adaptive.data.load import load_source
from tff_adaptive.data.preprocessing import scales
from tff_adaptive.data.preprocessing.encoding import encode
from tff_adaptive.data.release import Release, commonest
from tff_adaptive.data.schema import Column, Schema
from tff_adaptive.errors import UserError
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
    y, ids = [*y, *[1e30 if outlier else np.nan] * 200], [*ids, *["z"] * 200]
    return x, y, ids


def prepare(data, secret=b"1", **flags):
    config = Config.from_flags({"task": "regression", "epsilon": 2.0} | flags)
    settings = dataclasses.replace(config.data, data="given")
    return preparation.prepare(config, load_source(settings, data=data), secret)


def release(stddev, delta=0.0, **more):
    return Release(stddev, delta, b"key", preparation.add_noise, **more)


def test_one_added_client_moves_the_sums_by_no_more_than_is_charged(monkeypatch):
    noised, first, moves = Release._noised, {}, []

    def record(self, total, deviation):
        first[self.purpose] = total, noised(self, total, deviation)
        return first[self.purpose][1]

    def replay(self, total, deviation):
        """Gives the same answers, so that each later sum is the same query in both tables."""
        noised(self, total, deviation)
        before, answer = first[self.purpose]
        if self.purpose[-1] == "categories":
            assert total[0] > 0  # Atlantis, for which delta pays.
            before, answer = np.r_[0, before], np.r_[0, answer]
        moves.append(np.sum((total - before) ** 2) / self.stddev**2)
        return answer

    monkeypatch.setattr(Release, "_noised", record)
    charged = prepare(table()).charge["preprocessing_noise_multiplier"]
    monkeypatch.setattr(Release, "_noised", replay)
    prepare(table(outlier=True))
    assert len(moves) == len(first) > 10
    assert 0.8 / charged < math.sqrt(sum(moves)) <= (1 + 1e-9) / charged


def test_the_noise_has_its_stated_size_and_no_two_parts_share_it():
    whole = release(3.0)
    a, b = (whole.part(name, 0.25).noised(np.zeros(20_000)) for name in "ab")
    assert scipy.stats.kstest(a / 6, "norm").pvalue > 0.01
    assert abs(np.corrcoef(a, b)[0, 1]) < 0.03
    assert whole.rest("c", 0).stddev == pytest.approx(3 / math.sqrt(0.5))
    with pytest.raises(AssertionError, match="more than the release is charged"):
        whole.part("d", 0.6).noised(np.zeros(1))


def test_one_secret_shares_noise_only_on_the_same_sums_at_one_scale():
    def draws(stddev, total):
        return (release(stddev).noised(np.r_[total, np.zeros(2000)]) / stddev)[1:]

    assert (draws(1.0, 0) == draws(1.0, 0)).all()
    for other in (draws(2.0, 0), draws(1.0, 1)):
        assert abs(np.corrcoef(draws(1.0, 0), other)[0, 1]) < 0.1


def test_lone_names_pass_no_more_often_than_delta_allows():
    # 2,000 clients each have 16 names of their own, and the first 200 share another.
    owners = np.repeat(np.arange(2000), 16)
    codes = np.arange(len(owners))
    codes[: 200 * 16 : 16] = 0
    (passed,) = release(10.0, 0.04).names([(owners, codes)], 16)
    assert passed[0] == 0
    assert 22 < len(passed) - 1 < 2000 * 0.02 * 1.4


def test_a_silo_gives_only_the_names_that_pass_among_its_own_units():
    units = np.arange(400)
    codes = np.where(units < 100, 0, np.where(units % 4 == 0, 1, -1))
    assert release(4.0, 1e-6).names([(units, codes)], 1)[0].tolist() == [0, 1]
    apart = release(4.0, 1e-6, silos=np.where(units < 100, 0, 1 + units // 20 - 5))
    assert apart.deviation == 16 and apart.names([(units, codes)], 1)[0].tolist() == [0]


def test_a_client_names_only_its_commonest_categories():
    codes = np.r_[np.arange(100), [99] * 3]
    assert sorted(commonest(np.zeros(len(codes), int), codes, 16)[1]) == [*range(15), 99]


def test_scales_are_found_with_no_ranges():
    prepared = prepare(table(outlier=True), epsilon=4.0)
    encoding, population = prepared.schema, prepared.raw
    (year, dose, town), rows = encoding.columns, slice(population.train.offsets[-2])
    found = [(year.centre, year.spread), (dose.centre, dose.spread)]
    found.append((*encoding.target_offset, *encoding.target_scale))
    values = [*population.train.x[rows, :2].T, population.train.y[rows, 0]]
    for (centre, spread), own in zip(found, values, strict=True):
        assert abs(centre - np.nanmean(own)) < 0.5 * np.nanstd(own)
        assert 0.5 < spread / np.nanstd(own) < 2
    assert town.categories == ("Leeds", "York")


@pytest.mark.parametrize("stddev", [0.0, 2.0])
def test_scales_are_those_of_the_values_whatever_their_size_or_shape(stddev):
    z = np.random.default_rng(0).normal(size=1000)
    columns = [z, 1.7e9 + 3e6 * z, -3e-9 + 1e-9 * z, 1.0 * (z > 0.7), np.round(3 + z).clip(1, 5)]
    columns.append(np.where(np.arange(1000) % 2, np.nan, np.exp(9 + z / 2)))
    found = scales.estimate(columns, np.arange(1000), release(stddev), 1000)
    for scale, values in zip(found, columns, strict=True):
        assert abs(scale.centre - np.nanmean(values)) < 0.15 * np.nanstd(values)
        assert scale.spread == pytest.approx(np.nanstd(values), rel=0.4 if stddev else 0.05)


def test_a_column_that_the_noise_hides_has_no_scale():
    rare = np.r_[1e6, np.full(299, np.nan)]
    assert scales.estimate([rare], np.arange(300), release(5.0), 300) == [None]


def test_many_classes_of_few_rows_each_are_all_found():
    labels = [f"intent {i}" for i in range(77) for _ in range(60 + 2 * i)]
    x = np.zeros((len(labels), 2))
    flags = {"task": "classification", "epsilon": 8.0, "feature_scaling": "none"}
    assert set(prepare((x, labels), **flags).schema.classes) == set(labels)


def test_inputs_by_hand():
    columns = Column("a", centre=10, spread=2, limit=5), Column("t", "category", ("x", "z"))
    encoding = Schema.from_json(Schema(classes=("y",), columns=columns, marks_gaps=True).to_json())
    x = np.array([[13, 2], [np.nan, 1], [-1e30, np.nan]], np.float32)
    assert encoding.input_names == ("a", "a[gap]", "t=x", "t=z", "t[gap]")
    assert encode(x, {1: ("x", "y", "z")}, encoding).tolist() == [
        [1.5, 0, 0, 1, 0],
        [0, 1, 0, 0, 0],
        [-5, 0, 0, 0, 1],
    ]


def test_public_constants_and_lists_cost_nothing():
    flags = dict(feature_scaling="none", categories=["town=York|Hull"], target_scale=[1e5])
    for more in ({"schema": "public"}, {"noise_at": "client"}):
        prepared = prepare(table(), **more, **flags)
        assert not prepared.charge
        assert prepared.schema.input_names == ("year", "dose", "town=York", "town=Hull")
        assert prepared.schema.target_scale == (1e5,)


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
        ({"noise_at": "client"}, "--schema=FILE"),
        ({"noise_at": "client", "categorical_columns": ["town"]}, "of 'town' with --categories"),
        (
            {"noise_at": "client", "schema": "public", "feature_scaling": "private"},
            "--feature_scaling=none",
        ),
        ({"task": "classification"}, "different numbers, not classes. Give --task=regression"),
        ({"megabytes": 5.0}, "number of rounds"),
        ({"devices": "simulated", "secure_aggregation": True}, "abandoned round"),
        ({"categories": ["town"]}, "COLUMN=a"),
        ({"target_scale": [1, 2]}, "2 numbers for 1 targets"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(UserError, match=message):
        prepare(table(), **flags)


def visits(clients, labels=("cold", "flu")):
    count = 3 * clients
    return {
        "patient": np.arange(count) // 3,
        "age": np.arange(count) % 61 + 20.5,
        "diagnosis": np.array(labels)[np.arange(count) // 3 % len(labels)],
    }


@pytest.mark.parametrize("flags", [{}, {"noise_at": "client"}])
def test_labels_that_cannot_be_released_are_refused_with_the_flag_that_mends_it(flags):
    flags = {"task": "classification", **flags}
    with pytest.raises(UserError, match=r"--class_names=cold,flu$"):
        prepare(visits(20), **flags)
    assert prepare(visits(20), class_names=["cold", "flu"], **flags).schema.classes == (
        "cold",
        "flu",
    )


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([0] * 99 + [1], ("0", "1")),
        ([0, 0, 3], ("0", "1", "2", "3")),
        ([-1, 1], ("-1", "1")),
        (["yes", "no", "NA"], ("no", "yes")),
        (["a", "b"] * 150 + ["kuru"], ("a", "b")),
    ],
)
def test_the_classes_that_are_released(labels, classes):
    assert prepare(visits(400, labels), task="classification").schema.classes == classes


def test_a_files_own_class_names_declare_nothing(tmp_path):
    data = visits(400, [0, 2] * 150 + [1])
    path = tmp_path / "t.npz"
    names = ["flu", "kuru", "cold"]
    np.savez(path, x=data["age"], y=data["diagnosis"], users=data["patient"], class_names=names)
    prepared = prepare(path, task="classification")
    assert prepared.schema.classes == ("cold", "flu")
    assert np.bincount(prepared.raw.test.y).tolist() == [199, 200]


@pytest.mark.parametrize(
    ("column", "values"),
    [("mrn", np.arange(12)), ("employee", [*"abcde"]), ("who", [f"p{i}@x.org" for i in range(40)])],
)
def test_rows_are_not_taken_for_people_while_a_column_says_otherwise(column, values):
    rows = np.arange(2000)
    data = {column: np.array(values)[rows % len(values)], "a": rows % 7 + 0.5, "y": rows % 2}
    with pytest.raises(UserError, match=f"--client_column={column} if it does"):
        prepare(data)
    assert len(prepare(data, client_column="none").raw.train) == 1800


def test_leaving_out_or_packing_an_identifier_does_not_say_what_it_is(tmp_path):
    rows = np.arange(2000)
    x, names = np.stack([rows % 50, rows % 7 + 0.5], axis=1), ["patient_id", "a"]
    np.savez(tmp_path / "t.npz", x=x, y=rows % 2, feature_names=names)
    columns, ignored = dict(zip(names, x.T, strict=True), y=rows % 2), ["patient_id"]
    for data, left_out in (
        (tmp_path / "t.npz", []),
        (tmp_path / "t.npz", ignored),
        (columns, ignored),
    ):
        with pytest.raises(UserError, match="'patient_id' may name people"):
            prepare(data, ignore_columns=left_out)


def test_clients_of_one_row_are_held_out_by_their_own_draws():
    data = {"user": np.r_[0, np.arange(400)], "a": np.arange(401) + 0.5, "y": np.arange(401)}
    population = prepare(data).raw
    assert len(population.train) == 400 and 20 < len(population.test.y) < 60
