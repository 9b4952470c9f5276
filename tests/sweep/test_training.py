"""Real trials, in real worker processes."""

import json
import multiprocessing
import os
import signal
import time

import pytest

from tff_adaptive.cli import startup
from tff_adaptive.errors import UserError
from tff_adaptive.sweep import processes

MODELS = """
import os, pathlib, tensorflow as tf

def linear(input_shape, num_classes):
    with pathlib.Path(__file__).with_name("pids").open("a") as file:
        print(os.getpid(), file=file)
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.Flatten(input_shape=input_shape), layers.Dense(num_classes)])

def broken(input_shape, num_classes):
    raise RuntimeError("on purpose")
"""
QUICK = ("--algorithm=fedavg", "--noise_multiplier=0", "--clipping=none", "--clients_per_round=3")


@pytest.fixture
def models(tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path / "models.py"


def test_one_process_outlives_a_failure(sweep, table, out, charts, models, tmp_path):
    flags = (*QUICK, "--rounds=2", f"--model={models}:broken,{models}:linear", "--seeds=1")
    sweep(*flags, "--workers=1")
    failed, searched, final = table("trials")
    assert "on purpose" in failed["error"]
    assert (searched["status"], final["status"]) == ("finished", "finished")
    assert len(set((tmp_path / "pids").read_text().split())) == 1
    assert not multiprocessing.active_children()
    assert final["setting_data"] == "sample" and float(final["validation_accuracy"]) > 0

    run = out / final["folder"]
    summary = json.loads((run / "summary.json").read_text())
    assert not summary["safe_to_share"] and "a sweep's trial" in (run / "privacy.md").read_text()


def test_two_processes_share_features_and_train_as_one_run_does(
    sweep, table, out, charts, tmp_path
):
    from tff_adaptive import train
    from tff_adaptive.cli.train import parse_flags

    sweep(*QUICK, "--rounds=2", "--model=fixed_cnn", "--seeds=1,2", "--workers=2")
    run = out / table("trials")[-1]["folder"]
    again = train(**parse_flags([f"--flagfile={run}/flags.txt"]), seed=2, output_dir=tmp_path / "b")
    summary = json.loads((run / "summary.json").read_text())
    for name in ("weights_sha256", "test_loss"):
        assert again.summary[name] == summary[name]


def test_bad_data_is_refused_before_any_trial_and_leaves_no_process(sweep, out, tmp_path):
    with pytest.raises(UserError, match=r"missing\.npz"):
        sweep(f"--data={tmp_path / 'missing.npz'}", "--workers=1")
    assert not out.exists() and not multiprocessing.active_children()


def test_a_killed_process_costs_only_its_own_trial(tmp_path):
    pool = processes.Processes(1, startup.prepare)
    try:
        pool.start(tmp_path, {})
        while not (tmp_path / "log.txt").exists():
            time.sleep(0.01)
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        assert "signal 9" in pool.wait()[1]
        pool.start(tmp_path, {"rounds": 0})
        assert "--rounds=0" in pool.wait()[1]

        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)  # Between two trials.
        while pool._idle[0].active:
            time.sleep(0.01)
        pool.start(tmp_path, {"rounds": 0})
        assert "--rounds=0" in pool.wait()[1]
    finally:
        pool.close()
    assert not multiprocessing.active_children()


def test_a_process_that_has_grown_is_ended(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "no_growth.py").write_text(
        "from tff_adaptive.sweep import worker\ndef prepare(): worker._ALLOWED_GROWTH = -1\n"
    )
    pool = processes.Processes(1, __import__("no_growth").prepare)
    try:
        pool.start(tmp_path, {"rounds": 0})
        assert "--rounds=0" in pool.wait()[1]
        assert not multiprocessing.active_children()
    finally:
        pool.close()


def test_a_trial_on_ray_returns_its_folder_between_segments(
    private_network, sweep, table, out, charts, models, tmp_path, monkeypatch
):
    pytest.importorskip("ray")
    from tff_adaptive.sweep import cluster

    monkeypatch.setattr(cluster, "SEGMENT_SECONDS", 0)
    sweep(*QUICK, "--rounds=1", f"--model={models}:linear", "--seeds=1", "--runtime=ray")
    (trial,) = table("trials")
    run = out / trial["folder"]
    assert (trial["status"], trial["setting_data"]) == ("finished", "sample")
    assert "Resuming after round 1" in (run / "log.txt").read_text()
    assert (run / "checkpoints/run.json").stat().st_mode & 0o777 == 0o600
    assert len(list((run / "tensorboard").iterdir())) == 1


def test_a_cluster_without_a_worker_is_an_error(private_network, sweep, monkeypatch):
    pytest.importorskip("ray")
    from tff_adaptive.runtime.ray import connection
    from tff_adaptive.sweep import cluster

    monkeypatch.setattr(cluster, "_PATIENCE_SECONDS", 0)
    running = connection._module_running
    monkeypatch.setattr(
        connection, "_module_running", lambda name, flags: running(name, [*flags, "--workers=0"])
    )
    with pytest.raises(UserError, match="no worker"):
        sweep(*QUICK, "--seeds=1", "--runtime=ray")
