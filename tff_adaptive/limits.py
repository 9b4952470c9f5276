"""The cores and memory that a process may use, and size limits that refuse a broken file early."""

import contextlib
import errno
import functools
import math
import os
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path

from tff_adaptive.errors import UserError

# These are far above real use.
EXAMPLES = 500_000_000
VALUES_PER_EXAMPLE = 1 << 24
CLASSES = 1 << 16
COLUMNS = 100_000
NAME_LENGTH = 256
LINE_BYTES = 1 << 24
ARCHIVE_FILES = 10_000_000
FILE_BYTES = 1 << 38
# Real data compresses tenfold or so. A stream that has passed both of these is a fault or a bomb.
EXPANSION = 500
EXPANSION_FREE_BYTES = 1 << 30

# TensorFlow and a traced round take about half of this. The rest is for data and frozen features.
_PROCESS_BYTES = 2 * 10**9
_MEMORY_ADVICE = (
    "Use a part of it, or convert it on a larger machine: `dataset.py convert --nocompress` "
    "writes a file that is read from disk as needed."
)


def cores() -> int:
    """Returns how many cores this process may keep busy, by its affinity and its container."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _container_quotas())])


def memory() -> int:
    """Returns the bytes of memory that the machine, the container and `ulimit` all allow."""
    own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min(limit for limit in (_memory_of_all_processes(), *own) if limit > 0)


def processes() -> int:
    """Returns how many processes can train at once: one for each core, as far as memory allows."""
    return max(1, min(cores(), _memory_of_all_processes() // _PROCESS_BYTES))


def _memory_of_all_processes() -> int:
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_container_limits()])


@functools.cache
def _container_limits(root: Path = Path("/")) -> list[int]:
    found = _group_settings(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return [size for (size,) in found]


@functools.cache
def _container_quotas(root: Path = Path("/")) -> list[float]:
    found = _group_settings(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return [quota / period for quota, period in found]


def _group_settings(
    root: Path, controller: str, version_1: Sequence[str], version_2: Sequence[str]
) -> list[list[int]]:
    """Returns the numbers in those files, for this process's control group and those above it.

    A group without a limit, which says "max" or -1, is left out.
    """
    found, groups = [], []
    with contextlib.suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    for _, kinds, group in (line.split(":", 2) for line in groups):
        if kinds and controller not in kinds.split(","):
            continue
        mount, names = (controller, version_1) if kinds else ("", version_2)
        for folder in (Path(group), *Path(group).parents):
            files = (Path(f"{root}/sys/fs/cgroup/{mount}/{folder}/{name}") for name in names)
            with contextlib.suppress(OSError, ValueError):
                found.append([int(word) for file in files for word in file.read_text().split()])
    return [numbers for numbers in found if numbers and min(numbers) > 0]


@contextlib.contextmanager
def within_memory(place: object) -> Iterator[None]:
    """Turns running out of memory into a refusal, for what no check foresaw."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise UserError(
            f"{place} does not fit in the {memory() / 1e9:,.1f} GB of memory that this process "
            f"may use. {_MEMORY_ADVICE}"
        ) from None


def check(place: object, what: str, found: int, limit: int) -> None:
    """Refuses `found` of `what` if that is more than `limit`."""
    if found > limit:
        raise UserError(
            f"{place} has {found:,} {what}, and the limit is {limit:,}. Check that it is the "
            "file you meant, or use a part of it."
        )


def check_shape(place: object, shape: Sequence[int]) -> None:
    """Refuses an array with too many rows, or with rows that are too long."""
    check(place, "examples", shape[0] if shape else 1, EXAMPLES)
    check(place, "values in one example", math.prod(shape[1:]), VALUES_PER_EXAMPLE)


def check_memory(place: object, size: int) -> None:
    """Refuses to hold `size` bytes if they cannot be held twice, which grouping by client needs."""
    if size > memory() // 2:
        raise UserError(
            f"{place} needs {2 * size / 1e9:,.1f} GB of memory or more, and this process may use "
            f"{memory() / 1e9:,.1f} GB. {_MEMORY_ADVICE}"
        )


def check_expansion(place: object, packed: int, unpacked: int) -> None:
    """Refuses compressed data that grows beyond all reason."""
    check(place, "bytes when unpacked", unpacked, FILE_BYTES)
    if unpacked > max(EXPANSION_FREE_BYTES, EXPANSION * packed):
        raise UserError(
            f"{place} unpacks to over {EXPANSION} times its size, which real data does not. If "
            "it is what you meant, save it without compression."
        )
