"""What the second release stored opens whole in this one."""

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

RUNS = [
    *("dark_images", "images_without_clients", "table", "table_without_clients", "regression"),
    *("text", "no_noise", "warm_start", "old_flags"),
]
KEPT = ["delta", "sampling", "mechanism", "population", "rounds", "noise_multiplier", "epsilon"]
KEPT += ["strategy_coefficients"]


@pytest.fixture
def version():
    return 2


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", RUNS)
def test_a_finished_run_predicts_and_scores_as_it_did(stored, expected, name, monkeypatch, capsys):
    whole, before = expected["runs"][name], contents(stored / name)
    found = tff_adaptive.predict(name, whole["new_data"])
    for column, values in whole["predictions"].items():
        is_text = isinstance(values[0], str)
        assert found[column].tolist() == (values if is_text else pytest.approx(values, rel=1e-4))

    monkeypatch.setattr(sys, "argv", ["evaluate", f"--run_dir={name}", "--output_dir=scores"])
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    with pytest.raises(SystemExit, match=r"^0$"):
        evaluate.main()
    report = json.loads((stored / "scores/evaluation.json").read_text())
    for metric in ("loss", whole["summary"]["main_metric"]):
        assert report[metric] == pytest.approx(whole["summary"][f"test_{metric}"], rel=1e-4)
    assert "Warning" not in capsys.readouterr().out
    assert contents(stored / name) == before
    assert (stored / "scores/clients.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_was_cut_off_keeps_its_cohorts_and_its_guarantee(stored, expected, name):
    whole, path = expected["runs"][name], stored / f"{name}_cut_off"
    result = tff_adaptive.train(resume=True, output_dir=path, verbose=False)

    assert [result.summary[k] for k in KEPT] == [whole["summary"][k] for k in KEPT]
    assert result.summary["safe_to_share"] is False
    assert "an earlier release began it" in (path / "privacy.md").read_text()
    if name == "table_without_clients":  # It has no seed, so the whole run had other cohorts.
        return
    lines = list(logs.read_log(path / "metrics.jsonl"))
    assert [line["clients"] for line in lines] == [line["clients"] for line in whole["lines"]]
    # Round 4 trains from the checkpoint's weights, before any new noise.
    assert lines[3]["train_loss"] == pytest.approx(whole["lines"][3]["train_loss"], rel=1e-3)
    weights = zip(result.model.trainable_weights, whole["weights"], strict=True)
    has_the_same_noise = all(np.allclose(found, then, atol=1e-4) for found, then in weights)
    assert has_the_same_noise == (name == "no_noise")


@pytest.mark.parametrize("name", ["old_flags", "images_without_clients"])
def test_a_flag_file_repeats_its_run(stored, expected, name):
    given = parse_flags([f"--flagfile={name}/flags.txt", "--output_dir=again"])
    summary = tff_adaptive.train(**given, verbose=False).summary
    same = [*KEPT, "data_sha256"]
    assert [summary[k] for k in same] == [expected["runs"][name]["summary"][k] for k in same]


def test_a_warm_start_composes_with_both_earlier_runs(stored, expected):
    flags = {"data": "visits.csv", "rounds": 1, "noise_multiplier": 1e3, "clipping": "fixed"}
    summary = tff_adaptive.train(**flags, initial_model="warm_start", verbose=False).summary
    before = expected["runs"]["warm_start"]["summary"]
    assert summary["epsilon"] == pytest.approx(before["epsilon"], rel=0.01)
    assert before["epsilon"] > 9 and not summary["safe_to_share"]


@pytest.mark.parametrize(
    ("file", "run"), [("converted.npz", "table"), ("converted_images.npz", "dark_images")]
)
def test_a_converted_file_holds_the_same_data(stored, expected, file, run):
    population = load_population(DataSettings(data=file))
    assert population.sha256 == expected["runs"][run]["summary"]["data_sha256"]
