"""Closing the terminal saves the run, as SIGTERM does."""

import contextlib
import os
import pty
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tff_adaptive.store.record import read_record

BIN = Path(__file__).parents[2] / "bin"
FLAGS = ["--model=mlp", "--algorithm=fedavg", "--noise_multiplier=1", "--accountant=rdp"]
FLAGS += ["--rounds=2000", "--clients_per_round=2", "--native_kernels=false"]


@pytest.mark.parametrize("command", [["train.py"], ["compare.py", "--seeds=1"]], ids=lambda c: c[0])
def test_a_hangup_saves_the_model(command, tmp_path):
    rows = np.arange(400)
    features = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    np.savez(tmp_path / "data.npz", features=features, labels=rows % 2, client_ids=rows // 20)
    flags = [*command[1:], *FLAGS, f"--data={tmp_path}/data.npz", f"--output_dir={tmp_path}/out"]
    in_terminal = ["setsid", "--ctty", "--wait", "env", "--default-signal=HUP", sys.executable]

    terminal, inside = pty.openpty()
    os.set_blocking(terminal, False)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inside)
    with subprocess.Popen([*in_terminal, BIN / command[0], *flags], **streams) as process:
        os.close(inside)
        while not any(f.read_text().count("\n") > 2 for f in tmp_path.rglob("metrics.jsonl")):
            assert process.poll() is None
            with contextlib.suppress(BlockingIOError):
                os.read(terminal, 2**16)
            time.sleep(0.02)
        os.close(terminal)
    assert process.returncode == 130

    (model,) = tmp_path.rglob("model.keras")
    saved = int(max(model.parent.glob("checkpoints/round-*")).stem.removeprefix("round-"))
    assert 2 <= saved == read_record(model).rounds < 2000
    assert not list(tmp_path.rglob("summary.json")) and not list(tmp_path.rglob("failure.txt"))
