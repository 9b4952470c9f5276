"""The commands that give a trained model new data."""

import csv
import json

import numpy as np
import pandas
import pytest

import tff_adaptive
from tff_adaptive.cli.evaluate import _evaluate
from tff_adaptive.cli.predict import _predict
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.prediction import write_csv

QUICK = dict(noise_multiplier=0, clients_per_round=10, eval_every=0, seed=0, verbose=False)


@pytest.fixture(scope="module")
def stays():
    rng = np.random.default_rng(0)
    a, ward = rng.normal(size=400).round(3), rng.choice(["east", "west"], 400)
    columns = dict(patient=np.arange(400) // 20, a=a, ward=ward)
    return pandas.DataFrame(columns | dict(outcome=1 * (a < 0), readmitted=1 * (a > 0)))


@pytest.fixture(scope="module")
def run(stays, tmp_path_factory):
    flags = dict(label_column="readmitted", ignore_columns=["outcome"], rounds=8)
    return tff_adaptive.train(data=stays, output_dir=tmp_path_factory.mktemp("r"), **flags, **QUICK)


def test_evaluation_takes_the_labels_that_the_run_took(run, stays, tmp_path):
    stays.to_csv(tmp_path / "stays.csv", index=False)
    paths = dict(run_dir=run.output_dir, data=tmp_path / "stays.csv", output_dir=tmp_path)
    _evaluate([f"--{flag}={path}" for flag, path in paths.items()])
    assert json.loads((tmp_path / "evaluation.json").read_text())["accuracy"] > 0.85


def test_a_row_has_one_prediction_whatever_is_beside_it(run, stays):
    rows = np.random.default_rng(0).permutation(len(stays))[:7]
    every, some = (
        tff_adaptive.predict(run.output_dir, frame)["probability_1"]
        for frame in (stays, stays.iloc[rows][["ward", "a"]])
    )
    assert len(every) == len(stays) and np.ptp(some) > 0.2
    np.testing.assert_allclose(some, every[rows], atol=1e-6)


def test_only_earlier_predictions_are_replaced(run, tmp_path):
    (tmp_path / "in").mkdir()
    data, other, link = tmp_path / "in/new.csv", tmp_path / "other.csv", tmp_path / "link.csv"
    data.write_text("a,ward\n1,east\n")
    other.write_text("mine")
    link.symlink_to(data)

    def predict(output, *more, data=data):
        _predict([f"--run_dir={run.output_dir}", f"--data={data}", f"--output={output}", *more])

    for output, given in ((link, data), (tmp_path / "in/../in/new.csv", data), (data, data.parent)):
        with pytest.raises(UserError, match="is an input"):
            predict(output, "--overwrite", data=given)
    link.unlink()
    link.symlink_to(other)
    for output in (other, link):
        with pytest.raises(UserError, match="--overwrite"):
            predict(output)
    assert (data.read_text(), other.read_text()) == ("a,ward\n1,east\n", "mine")
    predict(other, "--overwrite")
    predict(other)
    assert other.read_text().startswith("prediction,probability_0")


def test_a_predicted_space_reads_back_and_a_formula_stays_text(tmp_path):
    write_csv({"prediction": np.array([" ", "\n", "=1+1", "-1"])}, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)][1:] == [" ", "\n", "'=1+1", "-1"]
