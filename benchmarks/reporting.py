"""Markdown tables and the statistics that Linux keeps on processes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)


def describe_machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    return (
        f"{name[1] if name else 'Unknown processor'}, {cores} cores, load {load:.1f} at the start."
    )


def megabytes(pid: int, field: str) -> float:
    """Returns a memory size of /proc/PID/status, or 0 for a process that has just ended."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0.0


def cpu_seconds_in_group(group: int) -> dict[int, float]:
    """Returns the processor time so far of each process in a group, with its ended children."""
    seconds = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:  # It has ended.
            continue
        if int(fields[2]) == group:
            ticks = sum(map(int, fields[11:15]))
            seconds[int(path.parent.name)] = ticks / os.sysconf("SC_CLK_TCK")
    return seconds
