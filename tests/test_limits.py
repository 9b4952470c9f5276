"""A container's limits, on a made-up host with 64 cores and 256 GB."""

import functools
import os

import pytest

from tff_adaptive import limits
from tff_adaptive.runtime.local import Threads
from tff_adaptive.sweep.processes import Processes

VERSION_1 = "4:memory:/a\n3:cpu,cpuacct:/a\n2:cpuset:/b"


@pytest.mark.parametrize(
    ("groups", "files", "cores", "processes", "gigabytes"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 64, 256),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "cpu.max": "max 100000"}, 2, 2, 256),
        ("0::/job", {"job/cpu.max": "50000 100000", "job/memory.max": 10**9}, 1, 1, 1),
        ("0::/job/step", {"job/memory.max": 7 * 10**9, "memory.max": "max"}, 64, 3, 7),
        (VERSION_1, {"cpu/a/cpu.cfs_quota_us": -1, "cpu/a/cpu.cfs_period_us": 10}, 64, 64, 256),
        (VERSION_1, {"cpu/cpu.cfs_quota_us": 25, "cpu/cpu.cfs_period_us": 10}, 3, 3, 256),
        (VERSION_1, {"memory/a/memory.limit_in_bytes": 4 * 10**9}, 64, 2, 4),
    ],
)
def test_threads_and_processes_follow_the_container(
    groups, files, cores, processes, gigabytes, tmp_path, monkeypatch
):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for name in ("_container_limits", "_container_quotas"):
        monkeypatch.setattr(limits, name, functools.partial(getattr(limits, name), tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": 10**9}.get)
    monkeypatch.setattr(limits.resource, "getrlimit", lambda _: (-1, -1))

    assert limits.memory() == gigabytes * 10**9
    assert (Threads()._count, Processes(None, print).size) == (cores, processes)
