"""Files with one JSON line for each round."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np


class RoundLog:
    """Appends to a log, after dropping what it holds beyond round `completed`.

    Attributes:
      missing: How many of the completed rounds have no line.
    """

    def __init__(self, path: Path, completed: int) -> None:
        self.path = path
        kept = [size for size, line in _lines(path) if line["round"] <= completed]
        self.missing = completed - len(kept)
        path.touch(0o600)
        path.chmod(0o600)  # Its figures have no noise, and its cohorts are secret.
        with path.open("ab") as file:
            file.truncate(sum(kept))

    def append(self, line: Mapping[str, Any]) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line, allow_nan=False) + "\n")
        except OSError as error:
            error.filename = str(self.path)
            raise

    def sync(self) -> None:
        """Makes the lines durable. A checkpoint must never get ahead of them."""
        with self.path.open("ab") as file:
            os.fsync(file.fileno())


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines, up to any that a crash cut short."""
    return (line for _, line in _lines(path))


def plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns values as JSON can hold them: Python numbers, or None where not finite."""
    items = ((k, v.item() if isinstance(v, np.generic) else v) for k, v in values.items())
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in items}


def _lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                return
            if not text.endswith(b"\n") or not isinstance(line, dict) or "round" not in line:
                return
            yield len(text), line
