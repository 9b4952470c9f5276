"""The names of stored files, and the reading and writing of those that are JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.files import write_text

# Of every stored file. `migrations` brings those of earlier releases up to it.
FORMAT_VERSION = 3
# The first line of `flags.txt`, before the version.
FLAGS_HEADING = "# tff_adaptive format "

MODEL = "model.keras"
MODEL_RECORD = "tff_adaptive.json"  # Inside the model's archive.
PERSONAL = "personal_weights.npz"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
PARTICIPATION = "participation.jsonl"
FLAGS = "flags.txt"
PRIVACY = "privacy.md"
TENSORBOARD = "tensorboard"
CHECKPOINTS = "checkpoints"
RECORD = f"{CHECKPOINTS}/run.json"
CLIENT_IDS = f"{CHECKPOINTS}/clients.json"
RELEASED_METRICS = f"{CHECKPOINTS}/released_metrics.json"
FEDERATION = f"{CHECKPOINTS}/federation.json"
SWEEP_RECORD = "sweep_record.json"
TRIALS = "trials"
SEARCH_RECORD = f"{TRIALS}/search.json"


def checkpoints_in(run: Path) -> list[Path]:
    """Returns a run's checkpoints, the newest first."""
    return sorted((run / CHECKPOINTS).glob("round-*.npz"), reverse=True)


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
