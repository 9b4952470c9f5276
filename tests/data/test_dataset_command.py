"""`bin/dataset.py`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tff_adaptive.cli import dataset
from tff_adaptive.errors import UserError

SCRIPT = Path(__file__).resolve().parents[2] / "bin" / "dataset.py"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(*words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["dataset.py", *map(str, words)])
        with pytest.raises(SystemExit) as stopped:
            dataset.main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


def test_inspect_a_table_with_awkward_names(run, tmp_path):
    rows = ["$\\bad$,1,$^$"] * 4 + [f"even\x1b[2J,2,{label}" for label in "abcd"]
    text = "user,a,label,split\n" + ",train\n".join([*rows, "z,3,a,test"])
    (tmp_path / "t.csv").write_text(text)
    status, output = run("inspect", "t.csv")
    lines = [line.split() for line in output.splitlines()]
    assert status == 0
    assert ["$\\bad$", "4", "0.00"] in lines and ["even\\x1b[2J", "4", "2.00"] in lines
    assert ["train", "2", "8", "4,", "4,", "4"] in lines
    assert "All clients together have 2.00" in output
    for name in ("contact_sheet.png", "histograms.png"):
        with Image.open(tmp_path / "runs" / "inspect" / "t.csv" / name) as picture:
            assert np.asarray(picture).std() > 10


def test_the_contact_sheet_shows_the_images(run, tmp_path):
    np.savez(tmp_path / "red.npz", x=np.full((4, 8, 6, 3), (200, 10, 30), np.uint8), y=[0, 1] * 2)
    assert run("inspect", "red.npz", "--output_dir=out")[0] == 0
    with Image.open(tmp_path / "out" / "contact_sheet.png") as picture:
        assert (np.asarray(picture)[..., :3] == (200, 10, 30)).all(axis=2).sum() > 2000


@pytest.mark.parametrize("compress", ["--compress", "--nocompress"])
def test_convert_keeps_everything(compress, run, load, tmp_path):
    flags = ["--partition=shards", "--validation_fraction=0.2", "--polarity=invert"]
    assert run("convert", "sample", "new/out.npz", compress, *flags)[0] == 0
    direct = load("sample", partition="shards", validation_fraction=0.2, polarity="invert")
    again = load(tmp_path / "new" / "out.npz")
    assert again.sha256 == direct.sha256 and again.simulated_clients
    assert isinstance(again.train.x, np.memmap) == (compress == "--nocompress")
    with np.load(tmp_path / "new" / "out.npz") as file:
        assert (file["images"].shape, file["images"].dtype) == ((5000, 28, 28), np.uint8)
        np.testing.assert_array_equal(file["labels"][file["is_test"]], direct.test.y)


def test_a_converted_table_stays_a_table(run, load, tmp_path):
    x = np.random.default_rng(0).random((8, 784))
    np.savez(tmp_path / "in.npz", features=x, label=["b", "a"] * 4, user=[1] * 4 + [22] * 4)
    assert run("convert", "in.npz", "out.npz", "--nocompress")[0] == 0
    again = load(tmp_path / "out.npz")
    assert (again.input_shape, again.class_names) == ((784,), ("a", "b"))
    assert isinstance(again.train.x, np.memmap) and again.sha256 == load(tmp_path / "in.npz").sha256


def test_a_converted_table_keeps_its_column_names(run, load, tmp_path):
    (tmp_path / "in.csv").write_text("user,b,a,label\n" + "u,10,20,0\n" * 2)
    assert run("convert", "in.csv", "out.npz")[0] == 0
    scaled = load(tmp_path / "out.npz", feature_scale=("a=4",))
    assert (scaled.feature_names, scaled.train.x.tolist()) == (("b", "a"), [[10, 5]])


def test_a_converted_file_keeps_dates_and_keeps_keys_private(run, load, tmp_path):
    records = [dict(user="u", day=f"2020-01-0{i}", dose=i, label=0) for i in (1, 2)]
    (tmp_path / "in.json").write_text(json.dumps(records))
    assert run("convert", "in.json", "out.npz")[0] == 0
    again = load("out.npz")
    assert [column.kind for column in again.schema.columns] == ["date", "number"]
    assert again.sha256 == load("in.json").sha256 and again.origin[1].rows.is_open


def test_a_schema_is_written_to_be_edited_and_declared(run, load, tmp_path):
    rows = ["u;1,5;oak;cold", "u;2;elm;flu", "v;3;oak;flu", "v;4;yew;kuru"]
    (tmp_path / "in.csv").write_text("\n".join(["user;size;wood;state", *rows]))
    assert run("schema", "in.csv", "s.json", "--label_column=state")[0] == 0
    stored = json.loads((tmp_path / "s.json").read_text())
    assert stored["columns"] == [
        {"name": "size", "kind": "number"},
        {"name": "wood", "kind": "category", "categories": ["elm", "oak", "yew"]},
    ]
    assert (stored["classes"], stored["decimal_mark"]) == (["cold", "flu", "kuru"], "comma")
    (tmp_path / "s.json").write_text(json.dumps(stored | {"classes": ["flu", "cold"]}))
    declared = load("in.csv", schema="s.json")
    assert (declared.schema.basis, declared.class_names) == ("declared", ("flu", "cold"))
    assert sorted([*declared.train.y, *declared.test.y]) == [0, 0, 1]
    for change, message in [
        ({"clases": []}, "Did you mean classes"),
        ({"columns": [{"name": "size", "kind": "real"}]}, r"columns\[0\].kind is 'real'"),
        ({"columns": [{"name": "size", "spread": 0}]}, "must be above 0"),
        ({"columns": [{"name": "mass"}]}, "lacks the model's columns 'mass'"),
    ]:
        (tmp_path / "s.json").write_text(json.dumps(stored | change))
        with pytest.raises(UserError, match=message):
            load("in.csv", schema="s.json")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Give `inspect PATH`"),
        ("convert sample", "not `convert sample`"),
        ("convert sample mine.csv", "ends in .npz"),
        ("convert sample mine.npz", "--overwrite"),
        ("convert mine.npz ./mine.npz --overwrite", "is the input"),
        ("convert absent mine.npz --overwrite", "does not exist"),
        ("inspect sample --overwrite", "not a flag of inspect"),
    ],
)
def test_refusals_lose_nothing(words, message, run, tmp_path):
    (tmp_path / "mine.npz").write_text("mine")
    status, output = run(*words.split())
    assert status == 2 and message in output
    assert (tmp_path / "mine.npz").read_text() == "mine"


def test_the_script_runs_without_tensorflow(tmp_path):
    words = [sys.executable, "-X", "importtime", SCRIPT, "convert", "sample", "out.npz"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "500 clients and 5,000 examples" in result.stdout
    assert "numpy" in result.stderr and "tensorflow" not in result.stderr


def test_a_typed_flag_with_no_effect_gets_a_warning(run, caplog):
    assert run("convert", "sample", "out.npz", "--test_fraction=0.5", "--classes=digits")[0] == 0
    assert caplog.messages == [
        "Warning: --test_fraction has no effect on data that has its own test split."
    ]


def test_readings_keep_their_floats_and_shape(run, load, tmp_path):
    x = np.random.default_rng(0).uniform(36.1, 36.4, (20, 16, 3))
    np.savez(tmp_path / "in.npz", x=x, y=np.arange(20) % 2)
    assert run("convert", "in.npz", "out.npz")[0] == 0
    with np.load(tmp_path / "out.npz") as file:
        assert sorted(file["features"].tolist()) == sorted(np.float32(x).tolist())
    assert load(tmp_path / "out.npz").input_shape == (16, 3)
    assert "16 by 3 features" in run("inspect", "out.npz")[1]


def test_a_file_too_large_for_the_process_gets_one_line(tmp_path):
    with (tmp_path / "large.csv").open("w") as file:
        file.write("a,label\n" + "1,0\n" * 2000)
        file.truncate(1 << 30)
    command = ["sh", "-c", 'ulimit -v 2000000; exec "$@"', "sh", sys.executable, SCRIPT, "convert"]
    result = subprocess.run(
        [*command, "large.csv", "out.npz"],
        cwd=tmp_path,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and result.stderr.count("\n") == 1
    assert "this process may use 2.0 GB" in result.stderr
