"""Times whole commands, from start to exit, in the working tree and at an earlier commit by turns.

Every run starts with nothing of its own on disk. docs/performance.md gives the method.
"""

import argparse
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import checkouts
import reporting

COMMANDS = {
    "emnist_digits": ["train.py", "--preset=emnist_digits", "--seed=1"],
    "emnist_characters": ["train.py", "--preset=emnist_characters", "--seed=1"],
    # Twelve trials of 30 rounds of 50 clients.
    "sweep": [
        *("compare.py", "--preset=fedavg_short", "--algorithm=fedavg", "--search_seeds="),
        *("--seeds=1,2,3", "--client_learning_rate=0.03,0.1", "--server_learning_rate=0.3,1"),
    ],
    "one_round": ["train.py", "--preset=emnist_digits", "--seed=1", "--rounds=1"],
}


@dataclasses.dataclass(frozen=True)
class Timing:
    """One command. `megabytes` is the peak of its largest process."""

    seconds: float
    cpu_seconds: float
    megabytes: float
    accuracy: float


def time_command(root: Path, words: list[str]) -> Timing:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        script, *flags = words
        command = [sys.executable, str(root / "bin" / script), *flags, f"--output_dir={folder}/out"]
        environment = {**os.environ, "PYTHONPATH": str(root)}
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        if status:
            log.seek(0)
            sys.exit(f"{log.read()[-3000:]}\n{' '.join(command)} failed, as shown above.")
        summaries = [json.loads(path.read_text()) for path in Path(folder).rglob("summary.json")]
    accuracy = statistics.mean(summary["test_accuracy"] for summary in summaries)
    return Timing(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, accuracy)


def row(label: str, timings: list[Timing], baseline: list[Timing]) -> list[str]:
    seconds = [timing.seconds for timing in timings]
    return [
        label,
        f"{statistics.median(seconds):.1f}",
        f"{min(seconds):.1f} to {max(seconds):.1f}",
        f"{statistics.median(t.seconds for t in baseline) / statistics.median(seconds):.2f}",
        f"{statistics.median(timing.cpu_seconds for timing in timings):.1f}",
        f"{max(timing.megabytes for timing in timings):,.0f}",
        f"{statistics.mean(timing.accuracy for timing in timings):.2%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the commands.")
    parser.add_argument("--baseline", default=checkouts.RELEASE, help="the earlier commit")
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--repeats", type=int, default=3, help="runs of each command on each side")
    given, flags = parser.parse_known_args()
    if given.repeats < 1:
        parser.error(f"--repeats={given.repeats} must be at least 1.")

    print(reporting.describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        earlier = checkouts.export(given.baseline, Path(folder) / "baseline")
        sides = [("this version", reporting.ROOT), (given.baseline, earlier)]
        for name in given.commands:
            timings: dict[str, list[Timing]] = {label: [] for label, _ in sides}
            for repeat in range(given.repeats):
                for label, root in sides[:: -1 if repeat % 2 else 1]:
                    print(f"{name}: {label}, {repeat + 1} of {given.repeats}", file=sys.stderr)
                    timings[label].append(time_command(root, COMMANDS[name] + flags))
            reporting.print_table(
                f"`bin/{' '.join(COMMANDS[name] + flags)}` (median of {given.repeats}):",
                ["", "seconds", "range", "speed-up", "CPU seconds", "peak MB", "test accuracy"],
                [row(label, found, timings[given.baseline]) for label, found in timings.items()],
            )


if __name__ == "__main__":
    main()
