"""Checkpoints: one atomic `.npz` for each, of which the newest two are kept."""

import dataclasses
import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tree

from tff_adaptive.errors import UserError
from tff_adaptive.files import replacing
from tff_adaptive.store import layout, migrations

_KEPT = 2


@dataclasses.dataclass(frozen=True)
class Progress:
    """All that changes from round to round.

    Attributes:
      round: How many rounds are complete.
      state: The learning process's state.
      weights: The trainable weights to evaluate and export, which may be an average.
      totals: Bytes and simulated seconds so far, by name.
      old_noise_rounds: How many of the rounds had the first release's flawed Gaussian sampler.
    """

    round: int
    state: Any
    weights: list[np.ndarray]
    totals: dict[str, float]
    old_noise_rounds: int = 0


def save(path: Path, progress: Progress) -> None:
    """Writes a checkpoint that only its owner can read, since it holds the noise's key."""
    header = {
        "format_version": layout.FORMAT_VERSION,
        "round": progress.round,
        "totals": progress.totals,
        "old_noise_rounds": progress.old_noise_rounds,
    }
    target = path / layout.CHECKPOINTS / f"round-{progress.round:07d}.npz"
    # In memory first: NumPy leaves its archive open on a full disk, which prints a traceback later.
    archive = io.BytesIO()
    np.savez(archive, header=json.dumps(header), **_arrays(progress))
    with replacing(target, mode=0o600) as temporary:
        temporary.write_bytes(archive.getbuffer())
    for old in [file for file in layout.checkpoints_in(path) if file <= target][_KEPT:]:
        old.unlink()


def load(path: Path, start: Progress, say: Callable[[str], None]) -> Progress:
    """Returns the newest whole checkpoint, or `start`. Rounds replay exactly, so any will do."""
    for file in layout.checkpoints_in(path):
        try:
            return _read(file, start)
        except UserError:
            raise
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, NotImplementedError):
            say(f"Warning: {file} is damaged. Its rounds are replayed from an earlier point.")
    return start


def _read(file: Path, like: Progress) -> Progress:
    with np.load(file, allow_pickle=False) as stored:
        header = migrations.checkpoint_header(json.loads(str(stored["header"])), file)
        arrays = [stored[name][()] for name in _arrays(like)]
    state, weights = tree.unflatten_as((like.state, like.weights), arrays)
    return Progress(header["round"], state, weights, header["totals"], header["old_noise_rounds"])


def _arrays(progress: Progress) -> dict[str, Any]:
    named = [("state", progress.state), ("weights", progress.weights)]
    return {
        "/".join(map(str, (name, *keys))): leaf
        for name, part in named
        for keys, leaf in tree.flatten_with_path(part)
    }
