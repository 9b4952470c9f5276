"""The settings and sweeps of both releases, as today's values. Nothing here trains."""

import json
import re
import zipfile
from pathlib import Path

import pytest

from tff_adaptive.cli import compare
from tff_adaptive.cli.train import parse_flags
from tff_adaptive.config.config import Config
from tff_adaptive.config.resuming import resumed_config
from tff_adaptive.data.load import load_population
from tff_adaptive.errors import UserError
from tff_adaptive.store import folder, migrations
from tff_adaptive.sweep import report, running

SWEEP = ["--rounds=2", "--algorithm=fedavg", "--search_seeds=1", "--output_dir=sweep"]
OWN_FLAGS = {
    1: ["--data=table.csv", "--model=model.py:build", "--clients_per_round=20"],
    2: ["--data=visits.csv", "--clients_per_round=40"],
}
RATES = {1: "0.05,0.2", 2: "0.005,0.02"}


@pytest.fixture
def wanted(monkeypatch):
    """The settings of each trial that the last sweep would have trained."""
    found = []

    def look(root, sweep, *_):
        waiting, _ = running._waiting(root, sweep, running.Run.read)
        flags = {c.name: c.flags for arm in sweep.arms for c in arm.configurations}
        found[:] = [flags[path.name.rpartition("-")[0]] for path in waiting]

    monkeypatch.setattr(running, "run_trials", look)
    monkeypatch.setattr(report, "save_plots", lambda *_: None)
    return found


def run_sweep(version, rates="", seeds="2"):
    grid = [f"--client_learning_rate={RATES[version]}{rates}", f"--seeds={seeds}"]
    try:
        compare.compare([*SWEEP, *OWN_FLAGS[version], *grid])
    except SystemExit as stop:  # No trial was trained, so an arm may have no result.
        assert stop.code == 1


@pytest.mark.parametrize("version", [1, 2])
def test_a_sweep_keeps_its_trials_and_grows_with_the_defaults_that_they_had(
    stored, version, wanted
):
    trial = next(stored.glob("sweep/trials/*-seed2"))
    ran = Config.from_flags(parse_flags([f"--flagfile={trial}/flags.txt"])).flags()
    for _ in range(2):  # The second time, the record is of today's format.
        compare.compare(["--resume", "--output_dir=sweep"])
        assert wanted == []
    run_sweep(version, seeds="2,3")
    assert [Config.from_flags(flags).flags() for flags in wanted] == [
        ran | {"workers": None, "epsilon": None}
    ]
    run_sweep(version, rates=",0.3")
    [added] = wanted
    assert added["client_learning_rate"] == 0.3
    for name in ("clip_quantile", "batch_size", "server_learning_rate", "delta", "model"):
        assert added[name] == ran[name]


@pytest.mark.parametrize("version", [2])
def test_a_sweep_keeps_its_trials_and_their_columns_where_today_would_read_others(stored, wanted):
    [trial] = stored.glob("sweep_on_dates/trials/*")
    flags = [*SWEEP[:2], "--data=dates.csv", "--clients_per_round=40"]
    for words in (["--resume"], [*flags, "--seeds=2"], ["--resume"]):
        compare.compare([*words, "--output_dir=sweep_on_dates"])
        assert wanted == []
    compare.compare([*flags, "--output_dir=sweep_on_dates", "--seeds=2,3"])
    [added] = wanted
    for given in (added, parse_flags([f"--flagfile={trial}/flags.txt"])):
        columns = load_population(Config.from_flags(given).data).schema.columns
        assert [c.name for c in columns if c.is_categorical] == ["when", "share", "drug"]
        assert len(columns) == 3
    with folder.claim(trial, resume=True) as record:  # As a trial that was cut off is taken up.
        resumed_config(record, added | {"seed": 2})


@pytest.mark.parametrize(("version", "file"), [(1, "model.py"), (2, "visits.csv")])
def test_a_sweep_on_changed_files_finds_no_trials(stored, version, file, wanted):
    lines = (stored / file).read_text().splitlines(keepends=True)
    (stored / file).write_text("".join([*lines, lines[-1]]))
    run_sweep(version)
    assert len(wanted) == 2


def test_a_trial_of_a_text_model_gets_that_models_defaults():
    facts = {"model": "auto", "task": "next_token", "input_shape": [80], "vocabulary": ["a"]}
    facts["privacy_plans"] = [{"population": 90}]
    earlier = {"version": 2, "facts": facts, "columns": {}}
    flags = migrations.trial_flags({"algorithm": "fedavg", "batch_size": 4}, earlier)
    assert flags.items() >= {
        ("model", "ngram"),
        *(("batch_size", 4), ("client_learning_rate", 0.5), ("server_learning_rate", 0.3)),
        *(("clipping", "fixed"), ("clip_norm", 0.4), ("clients_per_round", 90), ("rounds", 100)),
    }


@pytest.mark.parametrize(
    ("version", "run", "changes", "now"),
    [
        (1, "default_model", {}, {"model": "fixed_cnn", "feature_scaling": "none"}),
        (1, "default_model", {"=auto\n--algo": "=mlp\n--algo"}, {"model": "uncentred_mlp"}),
        (1, "default_model", {"rounds=6": "megabytes=9"}, {"rounds": 6, "megabytes": None}),
        (1, "fixed_size", {}, {"accountant": "rdp"}),
        (
            2,
            "table",
            {},
            {"model": "uncentred_additive", "clip_quantile": 0.8},
        ),
        (2, "warm_start", {}, {"model": "auto"}),
        (2, "old_flags", {}, {"accountant": "rdp", "frozen_weights": "auto"}),
    ],
)
def test_a_flag_file_says_what_its_run_did(stored, run, changes, now):
    file = stored / run / "flags.txt"
    for old, new in changes.items():
        file.write_text(file.read_text().replace(old, new))
    flags = Config.from_flags(parse_flags(["--flagfile", str(file)])).flags()
    assert {name: flags[name] for name in now} == now


@pytest.mark.parametrize("flag", ["flags_version=1", "models_version=1", "notight_accounting"])
def test_a_removed_flag_is_unknown(flag):
    with pytest.raises(UserError, match="There is no flag"):
        parse_flags([f"--{flag}"])


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "flags.txt").write_text("# tff_adaptive format 4\n--rounds=3\n")
    with pytest.raises(UserError, match="format version 4"):
        parse_flags([f"--flagfile={tmp_path}/flags.txt"])


@pytest.mark.parametrize("version", [2])
def test_noise_is_new_for_each_checkpoint_that_a_run_may_be_taken_up_from(stored):
    def noise_scope(run):
        with folder.claim(stored / run, resume=True) as record:
            return record.noise_scope

    then = json.loads((stored / "table/checkpoints/run.json").read_text())["noise_scope"]
    assert len({then, noise_scope("table"), noise_scope("table_cut_off")}) == 3
    assert noise_scope("table") == noise_scope("table")


def test_the_stored_files_name_no_path_of_the_machine_that_wrote_them():
    for path in Path(__file__).parent.glob("version_*/**/*.*"):
        texts = [path.read_bytes()]
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                texts = list(map(archive.read, archive.namelist()))
        assert not re.search(rb"/(tmp|home|work|root|usr)/", b"".join(texts)), path
