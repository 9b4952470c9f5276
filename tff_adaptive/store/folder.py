"""A run's folder: who may write to it, and the record of how the run began."""

import contextlib
import csv
import dataclasses
import fcntl
import io
import itertools
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.files import write_text
from tff_adaptive.settings import FORMAT_VERSION

MODEL, SUMMARY, METRICS, FLAGS, PRIVACY = (
    "model.keras",
    "summary.json",
    "metrics.jsonl",
    "flags.txt",
    "privacy.md",
)
CHECKPOINTS, TENSORBOARD = "checkpoints", "tensorboard"
RECORD = f"{CHECKPOINTS}/run.json"
CLIENT_IDS = f"{CHECKPOINTS}/clients.json"


@dataclasses.dataclass(frozen=True)
class Record:
    """What a resumed run must take from its first start. It holds the secret.

    Attributes:
      flags: The settings, by their flags' names.
      secret: In hexadecimal. With a seed, it is the seed's digits.
      scope: A hash of all that shapes the result. Every key but the initial weights' mixes it in.
      noise_scope: The same for the noise's keys. It differs only in a run that format version 1
        began, which keeps its cohorts and gets new noise. It is None until then.
      first_weights: A hash of the weights before round 1.
      fingerprints: Hashes of the data, model, algorithm and devices, by the flag that names each.
      rounds_calibrated, budget: What `noise_multiplier` was first chosen for.
      design: The plan's other keywords that were chosen with it, such as the strategy.
      preprocessing: What was learned from the data before round 1, so that it is released once.
      earlier_plans: The runs on these clients that made the initial model.
    """

    flags: dict[str, Any]
    secret: str
    seeded: bool
    scope: str
    fingerprints: dict[str, str]
    noise_multiplier: float
    rounds_calibrated: int
    budget: float | None
    earlier_plans: list[dict[str, Any]]
    noise_scope: str | None = None
    first_weights: str | None = None
    design: dict[str, Any] = dataclasses.field(default_factory=dict)
    preprocessing: dict[str, Any] | None = None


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
    stored = read_json(path / RECORD)
    check_version(stored.pop("format_version", None), path / RECORD)
    try:
        return Record(**stored)
    except TypeError as error:
        raise UserError(f"{path / RECORD} is damaged: {error}.") from None


def write_record(path: Path, record: Record) -> None:
    (path / CHECKPOINTS).mkdir(mode=0o700, exist_ok=True)
    stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
    write_json(path / RECORD, stored, mode=0o600)


def check_version(found: Any, path: Path) -> None:
    """Refuses a file whose format this release does not know."""
    if found not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{path} has format version {found}, and this release reads 1 to {FORMAT_VERSION}. "
            "Use the release that wrote it, or a later one."
        )


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from None
    if not isinstance(stored, dict):
        raise UserError(f"{path} is damaged: it does not hold a JSON object.")
    return stored


def write_json(path: Path, content: Mapping[str, Any], mode: int = 0o666) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n", mode)


def write_flags(path: Path, flags: Mapping[str, Any]) -> None:
    """Writes the file that `--flagfile` reads."""
    lines = []
    for name, value in flags.items():
        if isinstance(value, bool):
            lines.append(f"--{name}\n" if value else f"--no{name}\n")
        elif isinstance(value, tuple | list):
            row = io.StringIO()
            csv.writer(row, lineterminator="\n").writerow(value)
            lines.append(f"--{name}={row.getvalue()}" if value else "")
        elif value is not None:
            lines.append(f"--{name}={value}\n")
    write_text(path / FLAGS, "".join(lines))
