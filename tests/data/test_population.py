"""Conventions, partitions and splits."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_adaptive.data.load import load_source
from tff_adaptive.data.population import Population, model_input
from tff_adaptive.data.schema import Column, Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError

from_arrays = Population.from_arrays
ROWS = np.arange(3000.0)[:, None]
TEN = np.arange(3000) % 10


def all_rows(population):
    return np.concatenate([clients.x for clients in population.splits.values()])


def test_the_sample(load):
    sample = load("sample")
    assert sample.train.sizes.tolist() == [8] * 500
    assert sample.test.sizes.tolist() == [10] * 100
    assert np.bincount(sample.test.y).tolist() == [100] * 10
    assert len(np.unique(all_rows(sample), axis=0)) == 5000
    assert sample.simulated_clients and "--data=emnist" in sample.notes[0]
    x = model_input(sample.train.x)
    assert (x.dtype, x.min(), np.median(x)) == (np.float32, 0, 1)
    one = 1 - x[sample.train.y == 1].mean(axis=0)[..., 0]
    assert one[:, 14].sum() > 2 * one[14].sum(), "a 1 stands upright"


def test_the_sample_is_the_same_in_every_release(load):
    """Checkpoints record this hash, so a change of order or partition would strand them."""
    assert load("sample").sha256.startswith("3f7d9c13e6672725")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    by=st.tuples(*[st.sampled_from(["example", "client"])] * 2),
    newcomer=st.sampled_from(["!", "c20x", "a much longer id than any of the others"]),
)
def test_one_more_client_changes_nothing_for_the_others(seed, by, newcomer):
    random = np.random.default_rng(seed)
    ids = [f"c{i}" for i in random.integers(0, 60, 400)]
    x, y = random.integers(0, 4, (400, 2)), random.integers(0, 3, 400)
    flags = dict(test_by=by[0], validation_by=by[1], test_fraction=0.3, validation_fraction=0.3)
    before = from_arrays(x, y, ids, split_seed=seed, **flags)
    mixed = random.permutation(409)
    after = from_arrays(
        np.r_[x, np.full((9, 2), 1e6)][mixed],
        np.r_[y, [1] * 9][mixed],
        np.r_[ids, [newcomer] * 9][mixed],
        split_seed=seed,
        **flags,
    )

    def in_order(clients):
        rows = {name: clients.examples(i) for i, name in enumerate(clients.ids)}
        return {name: (x.tolist(), y.tolist()) for name, (x, y) in rows.items() if name != newcomer}

    for name, clients in before.splits.items():
        assert in_order(clients) == in_order(after.splits[name])


def test_splits_by_example():
    ids = ["a"] * 100 + ["b"] * 2 + ["c"]
    population = from_arrays(
        ROWS[:103], TEN[:103], ids, test_fraction=0.2, validation_fraction=0.25
    )
    sizes = {name: clients.sizes.tolist() for name, clients in population.splits.items()}
    assert sizes == {"train": [60, 1, 1], "test": [20, 1], "validation": [20]}
    assert sorted(all_rows(population)[:, 0]) == list(range(103))


def test_validation_by_client_leaves_the_test_split_alone(held):
    ids = np.arange(3000) // 3
    plain = from_arrays(ROWS, TEN, ids)
    carved = from_arrays(ROWS, TEN, ids, validation_fraction=0.2, validation_by="client")
    assert held(carved.test) == held(plain.test)
    assert {**held(carved.train), **held(carved.validation)} == held(plain.train)
    assert len(carved.train) + len(carved.validation) == 1000
    assert 160 < len(carved.validation) < 240


def test_equal_inputs_do_not_bias_the_test_labels():
    population = from_arrays(np.zeros((3000, 1)), TEN % 2, np.arange(3000) // 100)
    assert 0.4 < population.test.y.mean() < 0.6


@pytest.mark.parametrize(
    ("flags", "fewest", "most"),
    [
        (dict(partition="iid"), 9.5, 10),
        (dict(partition="dirichlet", dirichlet_alpha=100), 9.5, 10),
        (dict(partition="dirichlet", dirichlet_alpha=0.1), 2, 5),
        (dict(partition="dirichlet", dirichlet_alpha=0.001), 1, 1.6),
        (dict(partition="shards"), 1.5, 2),
        (dict(partition="shards", shards_per_client=1), 1, 1),
    ],
)
def test_partitions(flags, fewest, most):
    population = from_arrays(ROWS, TEN, num_clients=30, **flags)
    train = population.train
    assert len(train) == 30 and train.sizes.min() > 0
    assert sorted(all_rows(population)[:, 0]) == list(range(3000))
    assert (train.x[:, 0] % 10 == train.y).all()
    assert fewest <= np.mean([len(set(train.examples(i)[1])) for i in range(30)]) <= most
    assert population.simulated_clients and "simulated clients, not" in " ".join(population.notes)
    assert from_arrays(ROWS[::-1], TEN[::-1], num_clients=30, **flags).sha256 == population.sha256
    assert from_arrays(ROWS, TEN, num_clients=30, split_seed=1, **flags).sha256 != population.sha256


def test_a_given_test_split_gets_each_clients_skew():
    population = from_arrays(ROWS, TEN, is_test=ROWS >= 2000, num_clients=20, partition="shards")
    for i in range(20):
        assert set(population.train.examples(i)[1]) == set(population.test.examples(i)[1])


def test_real_clients_are_replaced_only_when_asked():
    with pytest.raises(UserError, match="this data has its own"):
        from_arrays(ROWS, TEN, TEN, num_clients=5)
    assert from_arrays(ROWS, TEN, TEN, num_clients=5, partition="iid").simulated_clients


@pytest.mark.parametrize(
    ("labels", "names", "numbers"),
    [
        ([2.0, 0.0], ("0", "1", "2"), [2, 0]),
        (["2.00", "1e0"], ("0", "1", "2"), [2, 1]),
        ([1, -1], ("-1", "1"), [1, 0]),
        ([10**12, 2024], ("2024", str(10**12)), [1, 0]),
        ([True, False], ("False", "True"), [1, 0]),
        (["b", "10"], ("10", "b"), [1, 0]),
    ],
)
def test_labels(labels, names, numbers):
    population = from_arrays([[0], [1]], labels, is_test=[False, True])
    assert population.class_names == names
    assert [*population.train.y, *population.test.y] == numbers


def test_digits_are_chosen_by_name(held):
    labels, ids = ["7", "x", "3", "x"], ["a", "b", "a", "a"]
    population = from_arrays(ROWS[:4], labels, ids, is_test=[0, 0, 1, 1], classes="digits")
    assert held(population.train) == {"a": [(7, np.float32(0).tobytes())]}
    assert (population.test.y.tolist(), population.num_classes) == ([3], 10)


@pytest.mark.parametrize(
    ("stored", "flags", "note"),
    [
        (lambda x: 255 - x, {}, "inverted"),
        (lambda x: x / 255, {}, "from 0 to 1"),
        (lambda x: x.astype(np.uint16) * 257, {}, "from 0 to 65535"),
        (lambda x: x / 127.5 - 1, {"pixel_range": (-1, 1)}, "from -1 to 1"),
        (lambda x: 255 - x, {"polarity": "invert"}, "as --polarity asks"),
        (lambda x: x.transpose(0, 2, 1), {"orientation": "transpose"}, "transposed"),
    ],
)
def test_images_are_brought_to_the_convention(stored, flags, note, writers):
    x = stored(writers.images)
    copy = x.copy()
    population = from_arrays(x, writers.labels, **flags)
    assert population.sha256 == from_arrays(writers.images, writers.labels).sha256
    assert note in " ".join(population.notes)
    assert x.flags.writeable and (x == copy).all()


def test_polarity_can_be_kept(writers):
    assert (
        not from_arrays(255 - writers.images, writers.labels, polarity="keep").train.x[:, 0].any()
    )


def test_one_dark_client_does_not_get_a_scale_of_its_own(load, tmp_path):
    dark, bright = [[[1, 0], [1, 1]]] * 2, [[[200, 200], [200, 200]]] * 2
    path = tmp_path / "data.json"
    path.write_text(
        str({"a": {"x": dark, "y": [0, 1]}, "b": {"x": bright, "y": [0, 1]}}).replace("'", '"')
    )
    assert load(path).train.x[..., 0].tolist() == [dark[0], bright[0]]


def test_image_shape():
    flat = np.random.default_rng(0).integers(0, 256, (20, 48))
    assert from_arrays(flat, TEN[:20]).input_shape == (48,)
    assert from_arrays(flat, TEN[:20], image_shape=(4, 4, 3)).input_shape == (4, 4, 3)
    assert from_arrays(flat.reshape(20, 6, 8), TEN[:20], image_shape="none").input_shape == (48,)


def test_the_hash_sees_every_difference():
    base = dict(x=ROWS[:4], y=[0, 1, 0, 1], client_ids=list("aabb"), is_test=[0, 1, 0, 0])
    changes = dict(x=ROWS[1:5], y=[1, 1, 0, 1], client_ids=list("aacc"), is_test=[1, 0, 0, 0])
    hashes = {from_arrays(**{**base, key: value}).sha256 for key, value in changes.items()}
    assert len(hashes | {from_arrays(**base).sha256}) == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(y=[0, 0.5]), r"\[1\], column 'y': the label is 0.5"),
        (dict(y=[np.nan, np.nan]), "No example of from_arrays has a label"),
        (dict(y=["a", "b"], class_names=["c"]), "'a', and not one of the classes 'c'"),
        (dict(y=[0]), "2 rows of 'x' but 1 of 'y'"),
        (dict(y=[[1, 1], [0, 0]]), "one number or name"),
        (dict(x=[[0], [1, 2]]), "differ in length"),
        (dict(x=-np.ones((2, 28, 28))), "--pixel_range=-1,1"),
        (dict(x=[], y=[]), "no examples"),
        (dict(client_ids=["a", None]), r"client_ids\[1\]: the client id is missing"),
        (dict(is_test=[3, 2]), "true or false"),
        (dict(num_clients=3), "--num_clients=3 needs 3"),
        (dict(partiton="iid"), "Did you mean partition"),
        (dict(feature_scale=0), "other than 0"),
        (dict(image_shape=(28,)), "--image_shape=28 must be"),
        (dict(pixel_range=(1, 0)), "rising"),
        (dict(polarity="invert"), "is for images"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(UserError, match=message):
        from_arrays(**{"x": [[0], [1]], "y": [0, 1], **arguments})


def test_other_data_is_read_whole_and_lined_up_by_column_name(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("B,town,a,label\n1,Rome,2,0\n")

    def read(*names, **flags):
        schema = Schema(shape=(len(names),), classes=("0",), columns=tuple(map(Column, names)))
        source = load_source(DataSettings(data=tmp_path / "t.csv", **flags), schema)
        return Population.of(source, schema, hold_out=False).train.x.tolist()

    assert read("a", "b") == [[2, 1]] and "does not take the columns 'town'" in caplog.text
    with pytest.raises(UserError, match="lacks the model's columns 'c', 'd'"):
        read("a", "c", "d")
    assert read("p", "q", ignore_columns=("town",)) == [[1, 2]] and "their order" in caplog.text


def test_without_clients_each_row_is_one():
    population = from_arrays(ROWS, TEN)
    assert (len(population.train), len(population.test)) == (2700, 300)
    assert set(population.train.sizes) == {1} and not population.simulated_clients
    changed = from_arrays(np.r_[[[-5.0]], ROWS[1:]], TEN)
    assert changed.train.ids.tolist() == population.train.ids.tolist()


def test_clients_of_one_row_are_held_out_whole():
    population = from_arrays(ROWS, TEN, [f"p{i}" for i in range(3000)])
    assert 250 < len(population.test) < 350 and len(population.train) + len(population.test) == 3000


@pytest.mark.parametrize("unit", ["example", "person"])
def test_the_units_of_silos_stay_whole_and_are_counted_before_rows_are_dropped(
    load, tmp_path, unit
):
    def read(unlabelled):
        rows = (f"s{i % 3},p{i // 6},{i},{'' if i in unlabelled else i % 2}" for i in range(900))
        (tmp_path / "t.csv").write_text("\n".join(["site,person,a,label", *rows]))
        flags = dict(client_column="site", ignore_columns=("person",) * (unit == "example"))
        return load(tmp_path / "t.csv", privacy_unit=unit, **flags)

    population, size = read(()), 1 + (unit == "person")
    assert population.feature_names == ("a",)
    assert (population.num_units * size == population.train.sizes).all()
    assert population.train.units.tolist() == [
        number for count in population.num_units for number in range(count) for _ in range(size)
    ]
    assert read(range(300)).num_units.tolist() == population.num_units.tolist()


def test_testing_by_client_gives_unseen_clients_even_with_a_given_split():
    ids, is_test = np.arange(3000) // 30, np.arange(3000) % 30 < 3
    population = from_arrays(ROWS, TEN, ids, is_test=is_test, test_by="client")
    assert len(population.test) > 3 and not set(population.test.ids) & set(population.train.ids)
    assert sorted(all_rows(population)[:, 0]) == list(range(3000))
    assert not population.has_own_test_split and "test_fraction" not in population.unused_flags
    unseen = from_arrays(ROWS, TEN, ids, is_test=ids < 2, test_by="client")
    assert unseen.test.ids.tolist() == ["0", "1"] and "test_fraction" in unseen.unused_flags


def test_the_real_share_is_told_and_not_published(caplog):
    population = from_arrays(ROWS, TEN, np.arange(3000) // 3)
    assert len(population.test.y) == 1000 and "holds 33% of the examples" in caplog.text
    assert "33" not in " ".join(population.notes)
    caplog.clear()
    from_arrays(ROWS, TEN, np.arange(3000) // 30)
    assert not caplog.text


def test_flags_that_had_no_effect(load, tmp_path):
    (tmp_path / "t.csv").write_text("user,a,label\nu,1,0\nu,2,1\n")
    of_text = {"vocabulary", "sequence_length"}
    of_images = {"polarity", "orientation", "pixel_range", "image_shape"}
    assert set(load(tmp_path / "t.csv").unused_flags) == {*of_images, *of_text, "sheet"}
    np.savez(tmp_path / "t.npz", images=np.ones((2, 4, 4)), y=[0, 1], user=[1, 1], is_test=[0, 1])
    unused = load(tmp_path / "t.npz").unused_flags
    assert set(unused) == {
        *of_text,
        "categorical_columns",
        "sheet",
        "decimal_mark",
        "date_order",
        "test_fraction",
        "test_by",
        "split_seed",
    }
    assert unused["test_fraction"] == "on data that has its own test split"
