"""What the first release stored opens whole in this one."""

import json
import sys

import numpy as np
import pytest

import tff_adaptive
from tff_adaptive.cli import evaluate
from tff_adaptive.cli.train import parse_flags
from tff_adaptive.data.load import load_population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.store import logs

CUT_OFF = ["plain", "devices", "fixed_size", "no_noise", "weighted", "default_model"]
# These follow from the cohorts, the devices and the size of messages, and not from the noise.
OF_THE_COHORT = ["clients", "upload_bytes", "asked", "late", "simulated_seconds"]
KEPT = ["delta", "algorithm", "sampling", "population", "rounds", "data_sha256"]


@pytest.mark.parametrize("name", CUT_OFF)
def test_a_run_that_was_cut_off_finishes_with_its_own_cohorts(stored, expected, name):
    whole = expected["runs"][name]
    result = tff_adaptive.train(resume=True, output_dir=name, verbose=False)

    lines = list(logs.read_log(stored / name / "metrics.jsonl"))
    for line, before in zip(lines, whole["lines"], strict=True):
        assert line.keys() >= before.keys()
        assert [line.get(k) for k in OF_THE_COHORT] == [before.get(k) for k in OF_THE_COHORT]
    # Round 4 trains from the checkpoint's weights, before any new noise.
    assert lines[3]["train_loss"] == pytest.approx(whole["lines"][3]["train_loss"], rel=1e-4)
    summary, before = result.summary, whole["summary"]
    assert summary.keys() >= before.keys()
    assert [summary[k] for k in KEPT] == [before[k] for k in KEPT]
    assert summary["noise_multiplier"] == before["noise_multiplier"]
    if before["epsilon"] is not None:
        assert 0.5 * before["epsilon"] < summary["epsilon"] <= before["epsilon"]
        report = (stored / name / "privacy.md").read_text()
        assert "version 1's noise was used in rounds 1 to 3 of this run" in report
    if "weights" in whole:
        for found, weights in zip(result.model.trainable_weights, whole["weights"], strict=True):
            np.testing.assert_allclose(found.numpy(), weights, atol=1e-5)


def test_a_finished_run_evaluates_as_it_did(stored, expected, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["evaluate", "--run_dir=finished"])
    with pytest.raises(SystemExit, match=r"^0$"):
        evaluate.main()
    report = json.loads((stored / "finished/evaluation/evaluation.json").read_text())
    before = expected["runs"]["finished"]["summary"]
    assert report["accuracy"] == pytest.approx(before["test_accuracy"])
    assert report["loss"] == pytest.approx(before["test_loss"], rel=1e-5)
    assert "Warning" not in capsys.readouterr().out


def test_a_warm_start_composes_with_a_finished_run(stored, expected):
    flags = {"data": "table.csv", "rounds": 6, "clients_per_round": 20, "epsilon": 4.0}
    flags["schema"] = "public"
    summary = tff_adaptive.train(**flags, initial_model="finished", verbose=False).summary
    noise = expected["runs"]["finished"]["summary"]["noise_multiplier"]
    plan = tff_adaptive.PrivacyPlan(
        population=60, clients_per_round=20, rounds=12, noise_multiplier=noise
    )
    assert summary["epsilon"] == pytest.approx(plan.epsilon_after(12), rel=0.01)


def test_a_flag_file_repeats_its_run(stored, expected):
    given = parse_flags(["--flagfile=finished/flags.txt", "--output_dir=again"])
    summary = tff_adaptive.train(**given, verbose=False).summary
    before = expected["runs"]["finished"]["summary"]
    same = [*KEPT, "noise_multiplier", "epsilon"]
    assert [summary[k] for k in same] == [before[k] for k in same]


def test_a_converted_file_holds_the_same_data(stored, expected):
    for name in ("converted.npz", "table.csv"):
        population = load_population(DataSettings(data=name))
        assert population.sha256 == expected["runs"]["finished"]["summary"]["data_sha256"]
