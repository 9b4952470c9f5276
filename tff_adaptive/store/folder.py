"""A run's folder: who may write to it, and the record of how the run began."""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.store import migrations
from tff_adaptive.store.layout import (
    CHECKPOINTS,
    FLAGS,
    FORMAT_VERSION,
    METRICS,
    MODEL,
    PRIVACY,
    RECORD,
    SUMMARY,
    TENSORBOARD,
    read_json,
    write_json,
)


@dataclasses.dataclass(frozen=True)
class Record:
    """What a resumed run must take from its first start. It holds the secret.

    Attributes:
      flags: The settings, by their flags' names.
      secret: In hexadecimal. With a seed, it is the seed's digits.
      scope: A hash of all that shapes the result. Every key but the initial weights' mixes it in.
      noise_scope: The same for the noise's keys. It differs only in a run that an earlier release
        began, which keeps its cohorts and gets new noise.
      first_weights: A hash of the weights before round 1.
      fingerprints: Hashes of the data, model, algorithm and devices, by the flag that names each.
      rounds_calibrated, budget: What `noise_multiplier` was first chosen for.
      design: The plan's other keywords that were chosen with it, such as the strategy.
      preprocessing: The schema and the notes on it, so that it is released once.
      earlier_plans: The runs on these clients that made the initial model.
      not_safe_because: The names of the `sharing.Reason`s that hold for its model.
    """

    flags: dict[str, Any]
    secret: str
    scope: str
    fingerprints: dict[str, str]
    noise_multiplier: float
    rounds_calibrated: int
    budget: float | None
    earlier_plans: list[dict[str, Any]]
    noise_scope: str
    not_safe_because: list[str]
    first_weights: str | None = None
    design: dict[str, Any] = dataclasses.field(default_factory=dict)
    preprocessing: dict[str, Any] = dataclasses.field(default_factory=dict)


def new_folder(parent: Path) -> Path:
    """Makes a folder named after the time, which no other run can have taken."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


@contextlib.contextmanager
def chosen(output_dir: str | None) -> Iterator[Path]:
    """Yields `--output_dir`, or else a new folder under runs/ that is removed if it stays empty."""
    if output_dir is not None:
        yield Path(output_dir).expanduser()
        return
    path = new_folder(Path("runs"))
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            path.rmdir()


@contextlib.contextmanager
def claim(path: Path, resume: bool) -> Iterator[Record | None]:
    """Locks the folder and yields its record, or None if the run is new."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output_dir={path} cannot be made a folder: {error.strerror}.") from None
    if not os.access(path, os.W_OK):
        raise UserError(f"--output_dir={path} is read-only. Choose another folder.")
    # The kernel lifts this lock when the process ends, however it ends.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"--output_dir={path} is in use by a run that is still going."
            ) from None
        record = _existing_record(path, resume)
        for leftover in [*path.glob(".partial-*"), *path.glob(f"{CHECKPOINTS}/.partial-*")]:
            leftover.unlink()
        yield record
    finally:
        os.close(descriptor)


def _existing_record(path: Path, resume: bool) -> Record | None:
    ours = (RECORD, MODEL, SUMMARY, METRICS, FLAGS, PRIVACY, TENSORBOARD)
    found = [name for name in ours if (path / name).exists()]
    if not found:
        return None
    if not resume:
        raise UserError(
            f"--output_dir={path} already holds a run ({found[0]}). Continue it with --resume, or "
            "choose another folder."
        )
    if RECORD not in found:
        raise UserError(f"{path / RECORD} is missing, so this run cannot be resumed.")
    try:
        return Record(**migrations.run_record(read_json(path / RECORD), path))
    except (KeyError, TypeError) as error:
        raise UserError(f"{path / RECORD} is damaged: {error}.") from None


def write_record(path: Path, record: Record) -> None:
    (path / CHECKPOINTS).mkdir(mode=0o700, exist_ok=True)
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
    write_json(path / RECORD, stored, mode=0o600)
