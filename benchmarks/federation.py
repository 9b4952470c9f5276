"""Times rounds on real sites, as separate processes on loopback.

    python -m benchmarks.federation                                  # four sites, a small model
    python -m benchmarks.federation --sites=10
    python -m benchmarks.federation --sites=2 --megabytes=50 --rounds=4 --noise=own

A round's time is from one line of metrics.jsonl to the next. So it includes all the computing, the
sites' ledgers and the checkpoint, and is an upper bound on what the federation adds. Its processor
time is that of all parties together. The upload is one site's, and the memory the largest party's.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import reporting
from tff_adaptive.federation.issuing import issue
from tff_adaptive.federation.processes import Processes, free_address

_COLUMNS = 100
_NOISES = {"own": [], "shared": ["--noise_at=distributed", "--secure_aggregation"]}
_MODEL = """
import tensorflow as tf

def build(shape, classes):
    layers = tf.keras.layers
    hidden = layers.Dense({width}, "relu")
    return tf.keras.Sequential([tf.keras.Input(shape), hidden, layers.Dense(classes)])
"""


def _write_files(folder: Path, sites: list[str], megabytes: float) -> None:
    rng, names = np.random.default_rng(0), [f"x{i}" for i in range(_COLUMNS)]
    for site in sites:
        x = rng.normal(size=(200, _COLUMNS))
        rows, header = np.c_[x, x[:, 0] > 0], ",".join([*names, "label"])
        np.savetxt(folder / f"{site}.csv", rows, "%.4g", ",", header=header, comments="")
    columns = [{"name": name, "spread": 1.0} for name in names]
    schema = dict(classes=["0", "1"], label_columns=["label"], columns=columns, marks_gaps=False)
    (folder / "schema.json").write_text(json.dumps(schema))
    width = round(megabytes * 1e6 / 4 / (_COLUMNS + 3))
    (folder / "model.py").write_text(_MODEL.format(width=width))


def _measured(processes: Processes, run: Path, rounds: int) -> list[str]:
    log, marks = run / "metrics.jsonl", []

    def done() -> int:
        return len(log.read_bytes().splitlines()) if log.exists() else 0

    for number in (1, rounds - 1):
        processes.wait("train", until=lambda number=number: done() >= number)
        used = reporting.cpu_seconds_in_group(os.getpgrp())
        used = {pid: seconds for pid, seconds in used.items() if pid != os.getpid()}
        marks.append((done(), sum(used.values())))
    counted, processor = np.diff(marks, axis=0)[0]
    memory = max(reporting.megabytes(pid, "VmHWM") for pid in used)
    processes.wait("train")
    lines = list(map(json.loads, log.read_text().splitlines()))
    seconds = np.diff([line["time"] for line in lines])
    uploaded = (lines[-1]["upload_bytes"] - lines[-2]["upload_bytes"]) / lines[-1]["clients"]
    figures = statistics.median(seconds), processor / counted, uploaded / 1e6
    return [*(f"{figure:.3f}" for figure in figures), f"{memory:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=4)
    parser.add_argument("--megabytes", type=float, default=0.01, help="Of the model's weights.")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--noise", default=",".join(_NOISES))
    options, rows = parser.parse_args(), []
    print(reporting.describe_machine())
    with tempfile.TemporaryDirectory() as name, Processes(Path(name), print) as processes:
        folder, sites = Path(name), [f"site{i}" for i in range(options.sites)]
        _write_files(folder, sites, options.megabytes)
        issue(free_address(), sites, folder / "kits")
        processes.start("server", "federation", "server", "--kit=kits/server")
        for site in sites:
            own = (
                f"--kit=kits/{site}",
                f"--data={site}.csv",
                "--budget=10",
                "--allow=model.py:build",
            )
            processes.start(site, "federation", "site", *own, "--accept=shared_noise")
        flags = ["--federation=kits/admin", "--schema=schema.json", "--privacy_unit=example"]
        flags += ["--model=model.py:build", "--epsilon=2", "--steps_per_round=1", "--batch_size=20"]
        for noise in options.noise.split(","):
            length = f"--rounds={options.rounds}", f"--output_dir={noise}"
            processes.start("train", "train", *flags, *_NOISES[noise], *length)
            rows.append([noise, *_measured(processes, folder / noise, options.rounds)])
    title = f"{options.sites} sites, and a model of {options.megabytes:g} MB"
    header = ["noise", "median round, s", "processor time, s", "upload, MB", "memory, MB"]
    reporting.print_table(title, header, rows)


if __name__ == "__main__":
    main()
