import errno
import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tff_adaptive import PrivacyPlan, train
from tff_adaptive.cli import evaluate
from tff_adaptive.models import storage
from tff_adaptive.store import checkpoints, layout
from tff_adaptive.store.logs import read_log

TRAIN = Path(__file__).parents[2] / "bin" / "train.py"


def curves(path):
    lines = read_log(path / "metrics.jsonl")
    return [{k: v for k, v in line.items() if k not in ("time", "seconds")} for line in lines]


def assert_same_run(path, finished):
    summary = json.loads((path / "summary.json").read_text())
    for name in ("weights_sha256", "epsilon", "upload_bytes", "test_accuracy"):
        assert summary[name] == finished.summary[name]
    assert curves(path) == curves(finished.output_dir)
    board = EventAccumulator(str(path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("private/epsilon")] == list(range(1, 13))


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.output_dir, tmp_path / "copy")


def test_after_ctrl_c_a_full_disk_and_a_damaged_checkpoint(finished, small, tmp_path, monkeypatch):
    def interrupt(line):
        if line["round"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="Round 3 is saved"):
        train(**small, output_dir=tmp_path, callback=interrupt)
    assert "After 3 rounds" in (tmp_path / "privacy.md").read_text()

    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(line):
        if line["round"] == 7:
            monkeypatch.setattr(os, "fsync", no_space)

    with pytest.raises(OSError, match="No space"):
        train(resume=True, output_dir=tmp_path, checkpoint_seconds=0, callback=fill_disk)
    monkeypatch.undo()
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"round": 9, "sec')
    newest = tmp_path / "checkpoints" / "round-0000007.npz"
    newest.write_bytes(newest.read_bytes()[:-200])

    resumed = []
    train(resume=True, output_dir=tmp_path, callback=resumed.append)
    assert resumed[0]["round"] == 7
    assert_same_run(tmp_path, finished)


def test_after_kill_9_in_another_process(finished, small, tmp_path):
    flags = [f"--{name}={value}" for name, value in small.items()]
    command = [sys.executable, TRAIN, *flags, f"--output_dir={tmp_path}", "--checkpoint_seconds=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not list(tmp_path.glob("checkpoints/round-*")):
            time.sleep(0.002)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(ValueError, match="in use"):
                train(resume=True, output_dir=tmp_path)
        finally:
            process.kill()
        said, noise = process.communicate()
    assert said.startswith(b"Privacy: epsilon")
    assert noise == b""
    train(**small, resume=True, output_dir=tmp_path)
    assert_same_run(tmp_path, finished)


def test_more_rounds_keep_the_noise_and_stop_at_the_budget(finished, small, copy, tmp_path, capsys):
    noise = finished.summary["noise_multiplier"]
    assert train(resume=True, output_dir=copy, rounds=40).summary["rounds"] == 12
    assert "Raise --epsilon" in capsys.readouterr().out

    longer = train(resume=True, output_dir=copy, epsilon=10).summary
    plan = PrivacyPlan(population=60, clients_per_round=20, rounds=1, noise_multiplier=noise)
    assert longer["epsilon"] == plan.epsilon_after(longer["rounds"]) <= 10
    assert plan.epsilon_after(longer["rounds"] + 1) > 10

    from tff_adaptive.cli.train import parse_flags

    flags = parse_flags([f"--flagfile={copy / 'flags.txt'}"])
    at_once = train(**flags, seed=small["seed"], output_dir=tmp_path / "at once").summary
    assert at_once["weights_sha256"] == longer["weights_sha256"]


@pytest.mark.parametrize(
    "change",
    [
        {"clients_per_round": 21},
        {"algorithm": "fedavg"},
        {"noise_multiplier": 5.0},
        {"epsilon": 4.0},
        {"delta": 1e-3},
        {"seed": 2},
        {"rounds": 11},
        {"model": "mlp"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_settings_are_refused_by_name_and_nothing_is_touched(copy, change):
    def contents():
        return {path: path.read_bytes() for path in copy.rglob("*") if path.is_file()}

    before = contents()
    with pytest.raises(ValueError, match=f"--{next(iter(change))}"):
        train(resume=True, output_dir=copy, **change)
    assert contents() == before


def test_changed_data_or_model_code_is_refused(copy, small, tmp_path, write_table):
    with pytest.raises(ValueError, match=r"--data=.* has changed"):
        train(resume=True, output_dir=copy, data=write_table(tmp_path / "other.npz", seed=1))
    source = Path(small["model"].removesuffix(":build")).read_text()
    for old, new in [("2 * x", "3 * x"), ("0.25", "0.5")]:
        (tmp_path / "edited.py").write_text(source.replace(old, new))
        with pytest.raises(ValueError, match=r"--model=.* has changed"):
            train(resume=True, output_dir=copy, model=f"{tmp_path / 'edited.py'}:build")


def test_a_cosine_schedule_cannot_be_extended(copy):
    record = layout.read_json(copy / layout.RECORD)
    record["flags"]["server_schedule"] = "cosine"
    layout.write_json(copy / layout.RECORD, record)
    with pytest.raises(ValueError, match="cosine"):
        train(resume=True, output_dir=copy, rounds=13)


def test_another_runs_folder_and_an_unknown_format_are_refused(copy, small):
    with pytest.raises(ValueError, match="already holds a run"):
        train(**small, output_dir=copy)
    layout.write_json(copy / layout.RECORD, {"format_version": 99})
    with pytest.raises(ValueError, match="format version 99"):
        train(resume=True, output_dir=copy)
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(ValueError, match="cannot be resumed"):
        train(resume=True, output_dir=copy)


@pytest.mark.parametrize("room", [0, 100, 1000, 5000])
def test_a_write_that_runs_out_of_room_gives_one_error_and_leaves_nothing(
    finished, tmp_path, monkeypatch, room
):
    (tmp_path / layout.CHECKPOINTS).mkdir()
    progress = checkpoints.Progress(1, [], [np.zeros(9000)], {})
    ignored = []
    gc.collect()
    monkeypatch.setattr(sys, "unraisablehook", ignored.append)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError, match=r"round-0000001\.npz"):
            checkpoints.save(tmp_path, progress)
        with pytest.raises(OSError, match=r"model\.keras"):
            storage.save(finished.model, tmp_path / "model.keras", {})
        gc.collect()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not ignored
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_advice_after_ctrl_c_can_be_pasted_into_a_shell(small, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match=r"--output_dir='.*/my run'$"):
        train(**small, output_dir=tmp_path / "my run", callback=interrupt)


def test_a_cut_log_and_an_unfinished_run_are_pointed_out(copy, capsys):
    lines = (copy / "metrics.jsonl").read_text().splitlines(keepends=True)
    (copy / "metrics.jsonl").write_text("".join(lines[:6]) + lines[6][:20])

    def stop(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(resume=True, output_dir=copy, rounds=14, epsilon=20, callback=stop)
    assert "lacks 6 of the 12 rounds" in capsys.readouterr().out
    evaluate._evaluate([f"--run_dir={copy}"])
    assert "unfinished, and its model is that of round 13" in capsys.readouterr().out
