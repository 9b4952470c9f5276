"""Tables with words, gaps, unlabelled rows, and labels that are not classes."""

import csv
import json

import numpy as np
import pyarrow.parquet
import pytest

from tff_adaptive.data import describe, export
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError

COLUMNS = {
    "client": ["a", "a", "a", "b", "b", "b"],
    "wood": ["oak", "elm", None, "Ash, white", "oak", "oak"],
    "zone": [7, 12, 7, None, 12, 3],
    "width": [1.5, None, 3.0, 4.0, None, 6.0],
    "price": [250000.5, 1.0, 2.0, None, 4.0, 5.0],
    "is_test": [False, False, True, False, False, True],
}
FLAGS = dict(task="regression", label_column="price", categorical_columns=("zone",))


def rows_of(population):
    """Returns every example as it would be written, in order of its first target."""
    found = []
    for split in population.splits.values():
        for x, y in zip(split.x.tolist(), split.y.tolist(), strict=True):
            names = population.categories
            cells = [
                None if v != v else names[i][int(v)] if i in names else v for i, v in enumerate(x)
            ]
            found.append((y, cells))
    return sorted(found, key=lambda row: row[0])


def write(path, columns, gap=""):
    rows = list(zip(*columns.values(), strict=True))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps([dict(zip(columns, row, strict=True)) for row in rows]))
    else:
        with path.open("w", newline="") as file:
            filled = ([gap if cell is None else cell for cell in row] for row in rows)
            csv.writer(file).writerows([columns, *filled])
    return path


def test_words_gaps_and_unlabelled_rows(load, tmp_path, caplog):
    population = load(write(tmp_path / "t.csv", COLUMNS), **FLAGS)
    assert rows_of(population) == [
        ([1.0], ["elm", "12", None]),
        ([2.0], [None, "7", 3.0]),
        ([4.0], ["oak", "12", None]),
        ([5.0], ["oak", "3", 6.0]),
        ([250000.5], ["oak", "7", 1.5]),
    ]
    assert "1 of the 6 examples have no label" in caplog.text
    assert not any(word in " ".join(population.notes) for word in ("oak", "no label", "gap"))
    assert "  wood: 3 categories" in describe.summary(population)
    assert all(path.stat().st_size for path in describe.save_pictures(population, tmp_path))


def test_every_format_gives_the_same_population(load, tmp_path):
    first = load(write(tmp_path / "t.csv", COLUMNS), **FLAGS)
    backwards = {name: cells[::-1] for name, cells in COLUMNS.items()}
    floats = COLUMNS | {"zone": ["7.0", "12.0", " 7", None, "12", "3"]}
    for name, columns, gap in [
        ("r.csv", backwards, "NA"),
        ("f.csv", floats, "?"),
        ("t.json", COLUMNS, None),
        ("t.parquet", COLUMNS, None),
    ]:
        assert load(write(tmp_path / name, columns, gap), **FLAGS).sha256 == first.sha256, name
    x = {name: COLUMNS[name] for name in ("wood", "zone", "width")}
    flags = dict(task="regression", categorical_columns=["zone"], is_test=COLUMNS["is_test"])
    assert (
        Population.from_arrays(x, COLUMNS["price"], COLUMNS["client"], **flags).sha256
        == first.sha256
    )
    export.write_npz(first, tmp_path / "t.npz", compress=True)
    again = load(tmp_path / "t.npz", task="regression")
    assert (again.sha256, again.class_names) == (first.sha256, ("price",))


def test_another_clients_category_changes_no_split_or_order():
    rng = np.random.default_rng(0)
    x = {"town": rng.choice(list("mnop"), 200).tolist(), "size": rng.random(200).tolist()}
    y, ids = np.arange(200.0), [f"c{i % 10}" for i in range(200)]
    without = Population.from_arrays(x, y, ids, task="regression")
    x = {"town": [*x["town"], "a"], "size": [*x["size"], 0]}
    added = Population.from_arrays(x, [*y, -1], [*ids, "z"], task="regression")
    assert added.train.y[:-1].tolist() == without.train.y.tolist()


@pytest.mark.parametrize("gap", ["", "?", "NA"])
def test_a_missing_class_is_left_out(gap, load, tmp_path):
    (tmp_path / "t.csv").write_text(f"user,a,label\nu,1,yes\nu,2,{gap}\nu,3,no\nv,4,{gap}\n")
    population = load(tmp_path / "t.csv")
    assert (population.class_names, population.train.ids.tolist()) == (("no", "yes"), ["u"])


def test_each_way_to_write_several_labels(load, tmp_path):
    base = {"user": ["u"] * 4, "a": [0, 1, 2, 3]}
    hot = [[1, 0], [1, 1], [0, 0], [0, 1]]
    wanted = Population.from_arrays([[0], [1], [2], [3]], hot, base["user"], task="multilabel")
    assert sorted(rows_of(wanted), key=lambda row: row[1]) == [(y, [a]) for a, y in enumerate(hot)]
    lists = [["folk"], ["jazz", "folk"], [], ["jazz"]]
    for name, columns, label in [
        ("columns.csv", {"folk": ["yes", "yes", "no", "no"], "jazz": [0, 1, 0, 1]}, "folk, jazz"),
        ("joined.csv", {"label": ["folk", "jazz| folk", "", "jazz"]}, None),
        ("pandas.csv", {"label": lists}, None),
        ("lists.json", {"label": lists}, None),
        ("lists.parquet", {"label": lists}, None),
        ("hot.json", {"label": hot}, None),
    ]:
        found = load(write(tmp_path / name, base | columns), task="multilabel", label_column=label)
        assert found.sha256 == wanted.sha256, name
        assert found.class_names == (("0", "1") if name == "hot.json" else ("folk", "jazz"))


def test_a_decimal_comma_in_the_target(load, tmp_path):
    (tmp_path / "t.csv").write_text("user;a;y\nu;1;1.200,5\nu;2;0,25\n")
    assert [y for y, _ in rows_of(load(tmp_path / "t.csv", task="regression"))] == [
        [0.25],
        [1200.5],
    ]


def test_continuous_labels_name_the_flag(caplog):
    x = np.arange(100.0)[:, None]
    Population.from_arrays(x, np.arange(100) % 50)
    assert "--task" not in caplog.text
    Population.from_arrays(x, 1000 * np.arange(100))
    assert "--task=regression" in caplog.text
    with pytest.raises(UserError, match="--task=regression"):
        Population.from_arrays(x, x / 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(task="regression", label_column="wood"), "line 2, column 'wood'.*'oak'.*number"),
        (dict(task="multilabel", label_column="zone,width"), "'7', '1.5', and not 0 or 1"),
        (dict(label_column="zone,width"), "--task=multilabel"),
        (FLAGS | dict(categorical_columns=("zome",)), "Did you mean 'zone'"),
    ],
)
def test_refusals(flags, message, load, tmp_path):
    with pytest.raises(UserError, match=message):
        load(write(tmp_path / "t.csv", COLUMNS), **flags)
