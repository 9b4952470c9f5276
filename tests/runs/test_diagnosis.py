"""A run's last line says when the model is no better than the baseline, and its advice works."""

import json
import re

import numpy as np
import pytest

import tff_adaptive
from tff_adaptive.errors import UserError
from tff_adaptive.runs.diagnosis import beats_baseline

USELESS = "Warning: the model is no better than the baseline."


def patients(clients, rows):
    rng, count = np.random.default_rng(0), clients * rows
    age, pressure = rng.normal(55, 10, count), rng.normal(130, 15, count)
    is_ill = (age - 55) / 10 + (pressure - 130) / 15 + rng.normal(0, 0.4, count) > 0
    return {"age": age, "pressure": pressure}, is_ill.astype(int), np.arange(count) // rows


@pytest.fixture
def train(tmp_path_factory, capsys):
    def run(data, **flags):
        folder = tmp_path_factory.mktemp("run")
        result = tff_adaptive.train(data=data, **flags, output_dir=folder, eval_every=0, seed=1)
        return result, capsys.readouterr().out.strip().splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("metric", "score", "baseline", "examples", "expected"),
    [
        ("accuracy", 0.62, 0.6, 100, False),
        ("accuracy", 0.62, 0.6, 10_000, True),
        ("r2", 0.005, 0.0, 10_000, False),
        ("r2", 0.05, 0.0, 100, True),
        ("r2", None, 0.0, 0, None),
    ],
)
def test_a_lucky_test_split_does_not_beat_the_baseline(metric, score, baseline, examples, expected):
    summary = {"main_metric": metric, f"test_{metric}": score, f"test_baseline_{metric}": baseline}
    assert beats_baseline(summary, examples) is expected


def test_four_hospitals_are_told_to_protect_patients_and_then_learn(train):
    data = patients(4, 300)
    with pytest.raises(UserError, match=r"--class_names=0,1\n.*--privacy_unit=example"):
        train(data)
    result, line = train(data, class_names="0,1")
    assert result.summary["beats_baseline"] is False
    assert re.match(f"{USELESS}.*only 4 clients.*2 of the columns.*--privacy_unit=example", line)
    assert "were centred" not in (result.output_dir / "privacy.md").read_text()

    result, line = train(data, privacy_unit="example", rounds=4, train_alone=False)
    assert result.summary["test_accuracy"] > 0.8 and not line.startswith("Warning")


def test_labels_that_the_columns_say_nothing_of_are_not_blamed_on_noise(train):
    x, y, ids = patients(10, 300)
    shuffled = np.random.default_rng(1).normal(size=len(y))
    _, line = train((x, shuffled, ids), task="regression", noise_multiplier=0, rounds=20)
    assert line.startswith(f"{USELESS} The columns may say little about the label")


def test_noise_cannot_drive_the_clip_norm_away_on_a_few_clients(train):
    x, _, ids = patients(40, 100)
    result, _ = train((x, 25 + x["age"] / 2, ids), task="regression", clipping="adaptive")
    lines = (result.output_dir / "metrics.jsonl").read_text().splitlines()
    clip_norms = [json.loads(line)["clip_norm"] for line in lines]
    assert max(clip_norms) <= 2.1 * clip_norms[0]
    assert result.summary["test_r2"] > 0.4


def test_a_run_without_a_finite_update_stops(train):
    x, y, ids = patients(4, 40)
    flags = {"task": "regression", "feature_scaling": "none", "noise_multiplier": 0}
    with pytest.raises(UserError, match=r"finite.*--feature_scaling=private"):
        train(({"age": 1e15 * x["age"]}, 1e20 * (1 + y), ids), **flags)
