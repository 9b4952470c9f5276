"""No client's records decide how another's are read, or whether a client is counted."""

import json

import numpy as np
import pytest
from PIL import Image

from tff_adaptive import Population
from tff_adaptive.data.export import write_npz
from tff_adaptive.data.load import load_source
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError


def records(count=20, **more):
    return [{"user": i // 2, "age": i + 0.5, "label": i % 2} | more for i in range(2 * count)]


def source(value, path, **flags):
    path.write_text(json.dumps(value))
    return load_source(DataSettings(data=str(path), **flags))


def test_a_client_without_examples_counts(load, tmp_path):
    own = {"x": [[0.5, 1], [2, 3]], "y": [0, 1]}
    users = {"a": own, "b": own, "c": {"x": [], "y": []}}
    leaf = {"users": list(users), "user_data": users}
    assert source(leaf, tmp_path / "leaf.json").outline.units == 3

    for name in ("a/cat/1", "a/dog/2", "b/cat/3", "b/dog/4"):
        (tmp_path / "set/train" / name).parent.mkdir(parents=True)
        Image.new("L", (4, 4), 200).save(tmp_path / "set/train" / f"{name}.png")
    (tmp_path / "set/train/c").mkdir()
    assert load_source(DataSettings(data=str(tmp_path / "set"))).outline.units == 3

    source([*records(), {"user": "z", "age": 3}], tmp_path / "t.json")
    write_npz(load(tmp_path / "t.json"), tmp_path / "t.npz", compress=False)
    assert load_source(DataSettings(data=str(tmp_path / "t.npz"))).outline.units == 21


def test_one_large_client_does_not_make_a_column_arrays_or_text(tmp_path):
    for odd in ({"age": [1, 2]}, {"text": "a few words of mine"}):
        rows = source(records() + [records()[0] | odd] * 400, tmp_path / "t.json").rows
        assert "age" in rows.names and not (rows.is_packed or rows.is_text)


def test_two_files_that_differ_in_one_client_are_never_read_in_two_ways(tmp_path):
    found = []
    for holders in range(21):
        rows = [row | {"text": "so it goes"} if row["user"] < holders else row for row in records()]
        try:
            found.append("text" if source(rows, tmp_path / "t.json").rows.is_text else "table")
        except UserError as error:
            assert "About half" in str(error) and "--text_column" in str(error)
            found.append("refused")
    assert found == ["table"] * 9 + ["refused"] * 4 + ["text"] * 8


def test_one_spelling_of_a_key_does_not_take_a_flag(tmp_path):
    rows = records()
    rows[0]["Age"] = 7
    with pytest.raises(UserError, match="Most have 'age'"):
        source(rows, tmp_path / "t.json", label_column="Age")


def test_a_client_may_be_called_val(tmp_path):
    clients = {name: [{"age": 3.5, "label": 1}] for name in ("Ann", "Bo", "Val")}
    assert source(clients, tmp_path / "t.json").outline.units == 3


def test_the_first_clients_file_names_nothing_for_the_others(tmp_path):
    for i in range(3):
        key = "age" if i else "zyzzyva"
        (tmp_path / f"user{i}.json").write_text(json.dumps([{key: 1.5, "label": 0}] * 2))
    settings = DataSettings(data=str(tmp_path))
    rows = load_source(settings).rows
    assert rows.inputs[rows.names.index("age")].filled.tolist() == [False] * 2 + [True] * 4
    (tmp_path / "user0.json").write_text(json.dumps([{"age": 1.5, "T_a_r_g_e_t": 0}] * 2))
    with pytest.raises(UserError, match="differ in the keys of their labels"):
        load_source(settings)


def test_the_first_client_does_not_give_images_their_shape(tmp_path):
    users = {
        name: {"image": np.zeros((2, 4, 5, channels)).tolist(), "y": [0, 1]}
        for name, channels in (("a", 3), ("b", 1))
    }
    with pytest.raises(UserError, match="All must be alike"):
        _ = source(users, tmp_path / "t.json").outline


@pytest.mark.parametrize("odd", [None, "word"])
def test_one_cell_of_pythons_lists_changes_no_question(odd):
    def questions(first):
        x = [[first, 2.5], [1.5, 3.5], [2.5, 4.5]]
        data = x, [0, 1, 0], [1, 2, 3]
        return load_source(DataSettings(data="given"), data=data).given().questions()

    assert questions(odd) == questions(0.5)


def test_a_files_class_numbers_stand_for_its_own_names(load, tmp_path):
    path = tmp_path / "t.npz"
    np.savez(path, x=np.arange(8.0), y=[0, 1] * 4, users=np.arange(8) // 4, class_names=["2", "0"])
    population = load(path, class_names=("a", "b", "c"))
    for split in population.splits.values():
        assert (split.y == np.where(split.x[:, 0] % 2, 0, 2)).all()


@pytest.mark.parametrize(
    ("labels", "names", "sums"),
    [
        ([[3, 7], [7], [], [1, 3, 7]], ("1", "3", "7"), [1, 2, 3]),
        ([[0, 1, 1], None, [0, 0, 1], [1, 1, 1]], ("0", "1", "2"), [1, 2, 3]),
    ],
)
def test_lists_of_numbers_are_ids_or_one_flag_for_each_label(labels, names, sums):
    x, ids = np.arange(4.0), [1, 1, 1, 1]
    population = Population.from_arrays(x, labels, ids, task="multilabel")
    assert population.class_names == names
    assert (population.train.y.sum(0) + population.test.y.sum(0)).tolist() == sums


def test_flags_of_another_length_are_not_taken_for_ids():
    with pytest.raises(UserError, match="have 2 numbers, and others 3"):
        Population.from_arrays(np.arange(3.0), [[0, 1, 1], [1, 0], [0, 0, 1]], task="multilabel")


@pytest.mark.parametrize("odd", [None, "word"])
def test_one_value_of_a_records_array_becomes_a_gap(odd, load, tmp_path, caplog):
    rows = [{"user": i // 4, "x": [i, 1.5, 2], "y": i % 2} for i in range(8)]
    rows[0]["x"][1] = odd
    (tmp_path / "t.json").write_text(json.dumps(rows))
    x = np.concatenate([each.x for each in load(tmp_path / "t.json").splits.values()])
    assert np.isnan(x).sum(axis=0).tolist() == [0, 1, 0]
    assert ("'word' is not a number" in caplog.text) == bool(odd)
