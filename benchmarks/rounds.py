"""Times a private round in this project, stock TFF, pfl and a bare TensorFlow loop, by turns.

docs/performance.md gives the method, and how to set up pfl.
"""

import argparse
import contextlib
import dataclasses
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkouts
import numpy as np
import reporting
from contenders import workload

COHORTS = {"mlp": 50, "cnn": 20, "lstm": 8}
POPULATION = 100
# What this project's commands set for themselves, so the others get it too.
TUNING = {
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(512 * 2**20),
    "MALLOC_ARENA_MAX": "4096",
}


@dataclasses.dataclass(frozen=True)
class Entry:
    label: str
    script: str
    spread: str
    options: tuple[str, ...] = ()
    root: Path = reporting.ROOT


ENTRIES = (
    Entry("this project", "ours", "clients", ("--compile",)),
    Entry("this project, without native kernels", "ours", "clients"),
    Entry("stock TFF, one thread per kernel", "stock_tff", "clients"),
    Entry("stock TFF, multithreaded kernels", "stock_tff", "kernels"),
    Entry("pfl, one process per core", "pfl_torch", "clients"),
    Entry("pfl, one process per core, `torch.compile`", "pfl_torch", "clients", ("--compile",)),
    Entry("pfl, multithreaded kernels", "pfl_torch", "kernels"),
    Entry("bare TensorFlow loop", "bare_loop", "clients"),
)


class Contender:
    """A process, with its children, that runs a round on request and otherwise sleeps."""

    def __init__(self, entry: Entry, command: list[str], stack: contextlib.ExitStack) -> None:
        self.entry = entry
        self.seconds: list[float] = []
        self.cpu_seconds: list[float] = []
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        tuning = {} if entry.script == "ours" else TUNING
        began = time.perf_counter()
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**tuning, **os.environ, "PYTHONPATH": str(entry.root)},
            start_new_session=True,
        )
        stack.callback(self._stop)
        self._wait()
        self.start_up = time.perf_counter() - began
        self.start_up_cpu = sum(self._group().values())

    def time_round(self) -> None:
        assert self._process.stdin
        cpu_before, began = sum(self._group().values()), time.perf_counter()
        print(file=self._process.stdin, flush=True)
        self._wait()
        self.seconds.append(time.perf_counter() - began)
        self.cpu_seconds.append(sum(self._group().values()) - cpu_before)

    def row(self, reference: "Contender") -> list[str]:
        median = statistics.median(self.seconds)
        return [
            self.entry.label,
            f"{median:.3f}",
            f"{min(self.seconds):.3f} to {max(self.seconds):.3f}",
            f"{median / statistics.median(reference.seconds):.2f}",
            f"{statistics.median(self.cpu_seconds):.2f}",
            f"{self.start_up:.1f}",
            f"{self.start_up_cpu:.1f}",
            f"{sum(reporting.megabytes(pid, 'VmHWM') for pid in self._group()):,.0f}",
        ]

    def _group(self) -> dict[int, float]:
        return reporting.cpu_seconds_in_group(self._process.pid)

    def _wait(self) -> None:
        assert self._process.stdout
        if not any(line.strip() == workload.DONE for line in self._process.stdout):
            self._log.seek(0)
            sys.exit(f"{self._log.read()[-3000:]}\n'{self.entry.label}' failed, as shown above.")

    def _stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def write_images(path: Path, dense: bool) -> None:
    """The embedded sample's images under 62 random labels. One more client is for testing."""
    rng, count = np.random.default_rng(0), (POPULATION + 1) * workload.EXAMPLES
    with np.load(reporting.ROOT / "tff_adaptive/data/sample.npz") as sample:
        images = rng.choice(sample["images"], count)
    if dense:
        images = rng.integers(256, size=images.shape, dtype=np.uint8)
    clients = np.arange(count) // workload.EXAMPLES
    labels = rng.integers(workload.CLASSES, size=count)
    np.savez(path, images=images, labels=labels, client_ids=clients, is_test=clients == POPULATION)


def write_text(path: Path) -> None:
    """Windows of random characters. One more client is for testing."""
    count, marks = (POPULATION + 1) * workload.WINDOWS, ["<pad>", "<unk>", "<bos>", "<eos>"]
    characters = [chr(ord(" ") + i) for i in range(workload.TOKENS - len(marks))]
    rng, clients = np.random.default_rng(0), np.arange(count) // workload.WINDOWS
    text = rng.integers(len(marks), workload.TOKENS, (count, workload.LENGTH + 1))
    arrays = {"tokens": text[:, :-1], "labels": text[:, 1:], "vocabulary": marks + characters}
    np.savez(path, **arrays, client_ids=clients, is_test=clients == POPULATION)


def compare(model: str, entries: list[Entry], data: Path, given: argparse.Namespace) -> None:
    cohort = given.cohort or COHORTS[model]
    with contextlib.ExitStack() as stack:
        contenders = []
        for entry in entries:
            print(f"{model}: starting {entry.label}", file=sys.stderr)
            python = given.pfl_python if entry.script == "pfl_torch" else sys.executable
            script = Path(__file__).with_name("contenders") / f"{entry.script}.py"
            command = [python, script, model, cohort, data, entry.spread, *entry.options]
            contenders.append(Contender(entry, list(map(str, command)), stack))
        for repeat in range(given.repeats):
            print(f"{model}: round {repeat + 1} of {given.repeats}", file=sys.stderr)
            first = repeat % len(contenders)
            for contender in contenders[first:] + contenders[:first]:
                time.sleep(0.2)  # The last one's threads spin for a while before they sleep.
                contender.time_round()
        header = ["", "seconds per round", "range", "ratio", "CPU seconds per round"]
        reporting.print_table(
            f"`{model}`, {cohort} clients per round, median of {given.repeats} rounds:",
            [*header, "seconds to the end of round 1", "CPU seconds to then", "peak MB"],
            [contender.row(contenders[0]) for contender in contenders],
        )


def main() -> None:
    scripts = list(dict.fromkeys(entry.script for entry in ENTRIES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl_python", help="the Python of an environment with pfl and PyTorch")
    parser.add_argument("--models", nargs="+", choices=COHORTS, default=list(COHORTS))
    parser.add_argument("--contenders", nargs="+", choices=scripts, default=scripts)
    parser.add_argument("--skip", nargs="+", default=[], help="leave out rows with these words")
    parser.add_argument("--cohort", type=int, help=f"clients per round, in place of {COHORTS}")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds of each contender")
    parser.add_argument("--dense", action="store_true", help="random pixels, with no background")
    parser.add_argument("--baseline", help="a commit of this project to time as well")
    given = parser.parse_args()
    if not 1 <= given.repeats < workload.ROUNDS - 1:
        parser.error(f"--repeats={given.repeats} must be from 1 to {workload.ROUNDS - 2}.")
    if given.cohort is not None and not 1 <= given.cohort <= POPULATION:
        parser.error(f"--cohort={given.cohort} must be from 1 to {POPULATION}.")
    if given.pfl_python and not os.access(given.pfl_python, os.X_OK):
        parser.error(f"--pfl_python={given.pfl_python} is not a program. Give ENV/bin/python.")
    if not given.pfl_python and "pfl_torch" in given.contenders:
        print("pfl is left out: see docs/performance.md for --pfl_python.", file=sys.stderr)
        given.contenders = [name for name in given.contenders if name != "pfl_torch"]
    entries = [entry for entry in ENTRIES if entry.script in given.contenders]
    entries = [entry for entry in entries if not any(word in entry.label for word in given.skip)]

    print(reporting.describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        images, text = Path(folder) / "images.npz", Path(folder) / "text.npz"
        write_images(images, given.dense)
        write_text(text)
        if given.baseline:
            root = checkouts.export(given.baseline, Path(folder) / "baseline")
            entries.append(dataclasses.replace(ENTRIES[0], label=given.baseline, root=root))
        for model in dict.fromkeys(given.models if entries else ()):
            compare(model, entries, text if model == "lstm" else images, given)


if __name__ == "__main__":
    main()
