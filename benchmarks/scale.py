"""Watches bin/train.py as the cohort, the run and the population grow.

docs/performance.md gives the method.
"""

import argparse
import dataclasses
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import reporting

PRIVATE_MLP = ["--model=mlp", "--schema=exact", "--noise_multiplier=1", "--eval_every=0"]


@dataclasses.dataclass(frozen=True)
class Run:
    """A run's lines of metrics.jsonl, and samples of time, resident MB and MB not from a file."""

    lines: list[dict[str, Any]]
    samples: np.ndarray
    began: float
    ended: float
    peak_megabytes: float

    @property
    def round_seconds(self) -> float:
        """The median, without the first round, which compiles."""
        return statistics.median(line["seconds"] for line in self.lines[1:])

    def samples_between(self, first_round: int, last_round: int) -> np.ndarray:
        """Returns the samples between the ends of two rounds, and one more."""
        times = [self.lines[number - 1]["time"] for number in (first_round, last_round)]
        start, stop = np.searchsorted(self.samples[:, 0], times)
        return self.samples[min(start, len(self.samples) - 1) : stop + 1]


def train(*flags: str) -> Run:
    print("bin/train.py", *flags, file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, reporting.ROOT / "bin/train.py", f"--output_dir={folder}/run"]
        began, samples, peak = time.time(), [], 0.0
        with subprocess.Popen([*command, *flags], stdout=log, stderr=log) as process:
            while process.poll() is None:
                sizes = [reporting.megabytes(process.pid, name) for name in ("VmRSS", "RssAnon")]
                peak = max(peak, reporting.megabytes(process.pid, "VmHWM"))
                samples.append([time.time(), *sizes])
                time.sleep(0.05)
        ended = time.time()
        if process.returncode:
            log.seek(0)
            sys.exit(f"{log.read()[-3000:]}\nbin/train.py failed, as shown above.")
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
    return Run([json.loads(line) for line in lines], np.array(samples), began, ended, peak)


def write_images(path: Path, clients: int, examples: int, side: int) -> str:
    """Writes random images uncompressed and in order, so that they are mapped. Returns the flag."""
    rng, count = np.random.default_rng(0), clients * examples
    owners = np.concatenate([np.arange(count) // examples, np.zeros(100, np.int64)])
    np.savez(
        path,
        images=rng.integers(256, size=(len(owners), side, side), dtype=np.uint8),
        labels=rng.integers(10, size=len(owners), dtype=np.int32),
        client_ids=owners,
        is_test=np.arange(len(owners)) >= count,
    )
    return f"--data={path}"


def cohort(given: argparse.Namespace, folder: Path) -> None:
    data = write_images(folder / "cohort.npz", max(given.cohorts), 20, 28)
    rows = []
    for size in given.cohorts:
        flags = ["--sampling=fixed", f"--clients_per_round={size}", "--rounds=4"]
        run = train(data, *PRIVATE_MLP, *flags)
        times = [f"{run.round_seconds:.3f}", f"{1000 * run.round_seconds / size:.2f}"]
        rows.append([f"{size:,}", *times, f"{run.peak_megabytes:,.0f}"])
    header = ["clients a round", "seconds a round", "ms a client", "peak MB"]
    reporting.print_table("`mlp`, 20 examples a client:", header, rows)


def small(given: argparse.Namespace, folder: Path) -> None:
    size, rng = max(given.cohorts), np.random.default_rng(0)
    x, owners = rng.normal(size=(12 * size, 20)).astype(np.float32), np.arange(12 * size) // 12
    np.savez(folder / "small.npz", features=x, labels=x[:, :2].argmax(1), client_ids=owners)
    flags = [f"--data={folder / 'small.npz'}", "--noise_multiplier=1", "--eval_every=0"]
    flags += [f"--model={reporting.ROOT}/benchmarks/linear.py:linear", "--rounds=10"]
    run = train(*flags, "--sampling=fixed", f"--clients_per_round={size}")
    row = [f"{size:,}", f"{run.round_seconds:.3f}", f"{1000 * run.round_seconds / size:.2f}"]
    header = ["clients a round", "seconds a round", "ms a client"]
    reporting.print_table("A linear model, 12 rows of 20 numbers a client:", header, [row])


def length(given: argparse.Namespace, folder: Path) -> None:
    run = train(*PRIVATE_MLP, "--clients_per_round=10", f"--rounds={given.rounds}")
    rows = []
    for part in np.array_split(np.arange(1, given.rounds), 4):
        first, last = part[0] + 1, part[-1] + 1
        sizes = [run.lines[i]["clients"] for i in part]
        seconds = statistics.median(run.lines[i]["seconds"] for i in part)
        # Without the last round, which the final evaluation follows.
        resident = run.samples_between(first - 1, last - 1)[:, 1].max()
        spans = [f"{first:,} to {last:,}", f"{min(sizes)} to {max(sizes)}"]
        rows.append([*spans, f"{seconds:.4f}", f"{resident:,.0f}"])
    header = ["rounds", "clients a round", "seconds a round", "most resident MB"]
    reporting.print_table("`mlp` on the sample, in one run with Poisson sampling:", header, rows)


def population(given: argparse.Namespace, folder: Path) -> None:
    rows = []
    for size in given.populations:
        data = write_images(folder / "population.npz", size, 4, 12)
        run = train(data, *PRIVATE_MLP, f"--clients_per_round={min(size, 100)}", "--rounds=30")
        file_size = (folder / "population.npz").stat().st_size / 1e6
        sizes = [file_size, run.samples_between(1, 29)[:, 2].max(), run.peak_megabytes]
        times = [f"{run.round_seconds:.3f}", f"{start_up(run):.1f}"]
        rows.append([f"{size:,}", *times, *(f"{each:,.0f}" for each in sizes)])
    header = ["clients", "seconds a round", "seconds to round 1", "file MB"]
    header += ["MB in rounds, without mapped files", "peak MB, with them"]
    reporting.print_table("`mlp`, 100 clients a round, each with four 12x12 images:", header, rows)


def overhead(given: argparse.Namespace, folder: Path) -> None:
    run = train(*shlex.split(given.train_flags))
    total, before = run.ended - run.began, start_up(run)
    in_rounds = sum(line["seconds"] for line in run.lines)
    last = run.lines[-1]["time"]
    parts = {
        "before round 1": before,
        f"in {len(run.lines):,} rounds": in_rounds,
        "between rounds: evaluation, accounting, logs, checkpoints": (
            last - run.began - before - in_rounds
        ),
        "after the last: evaluation, export, exit": run.ended - last,
    }
    rows = [[name, f"{seconds:.1f}", f"{seconds / total:.1%}"] for name, seconds in parts.items()]
    title = " ".join(["bin/train.py", *shlex.split(given.train_flags)])
    reporting.print_table(f"`{title}`:", ["", "seconds", "share"], rows)


def start_up(run: Run) -> float:
    return run.lines[0]["time"] - run.lines[0]["seconds"] - run.began


def main() -> None:
    parts = {part.__name__: part for part in (cohort, small, length, population, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--cohorts", nargs="+", type=int, default=[100, 1000, 3000])
    parser.add_argument("--rounds", type=int, default=2000, help="of the long run")
    parser.add_argument("--populations", nargs="+", type=int, default=[1000, 1_000_000])
    parser.add_argument(
        "--train_flags", default="", help="of the overhead run, as in --train_flags='--rounds=50'"
    )
    given = parser.parse_args()
    if given.rounds < 5:
        parser.error(f"--rounds={given.rounds} must be at least 5.")
    if min(given.cohorts + given.populations) < 1:
        parser.error("--cohorts and --populations must each be at least 1.")
    print(reporting.describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        for name in given.parts:
            parts[name](given, Path(folder))


if __name__ == "__main__":
    main()
