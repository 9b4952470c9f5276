"""One run, as its folder shows it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from tff_adaptive.config.flag_files import read_flags
from tff_adaptive.errors import UserError
from tff_adaptive.store import layout, logs, migrations
from tff_adaptive.sweep import store
from tff_adaptive.sweep.measures import Measure

FINISHED, FAILED, UNFINISHED = "finished", "failed", "unfinished"


@dataclasses.dataclass(frozen=True)
class Run:
    """`summary` is empty unless the run has finished. Only a sweep knows its runs' seeds."""

    path: Path
    seed: int | None
    summary: dict[str, Any]
    error: str

    @staticmethod
    def read(path: Path, seed: int | None = None) -> "Run":
        summary, error = {}, ""
        if (path / layout.SUMMARY).exists():
            try:
                summary = migrations.summary(
                    layout.read_json(path / layout.SUMMARY), path / layout.SUMMARY
                )
                summary["megabytes"] = _megabytes(summary)
            except UserError as damage:
                summary, error = {}, str(damage)
        elif (path / store.FAILURE).exists():
            error = (path / store.FAILURE).read_text("utf-8", "replace").strip()
        return Run(path, seed, summary, error)

    @property
    def status(self) -> str:
        return FINISHED if self.summary else FAILED if self.error else UNFINISHED

    @property
    def measure(self) -> Measure:
        return Measure.of(self.summary)

    @functools.cached_property
    def flags(self) -> dict[str, Any]:
        """The settings in `flags.txt`, or none if the run never began."""
        file = self.path / layout.FLAGS
        return read_flags(file) if file.exists() else {}

    @functools.cached_property
    def curve(self) -> dict[int, dict[str, Any]]:
        """The lines of `metrics.jsonl` that hold an evaluation, by round."""
        keys = self.measure.test, self.measure.validation
        return {
            line["round"]: line | {"megabytes": _megabytes(line)}
            for line in logs.read_log(self.path / layout.METRICS)
            if any(line.get(key) is not None for key in keys)
        }


def _megabytes(totals: dict[str, Any]) -> float:
    return (totals.get("upload_bytes", 0) + totals.get("download_bytes", 0)) / 1e6
