"""TensorBoard's view of a run, which is drawn from the lines of `metrics.jsonl`."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

# TensorBoard sorts groups by name and opens the first two, so these two must sort first.
_EPSILON_GROUP, _METRICS_GROUP = "private", "results_unprotected"
# The guarantee covers epsilon and these alone. All else is computed from clients' data, unnoised.
_PRIVATE = ("clip_norm", "noised_clipped_fraction", "noise_stddev")
_UNPROTECTED = {
    "updates": ("update_norm", "clipped_fraction", "non_finite_clients", *_PRIVATE),
    "adabound": ("lower_bound", "upper_bound", "share_at_lower_bound", "share_at_upper_bound"),
    "clients": ("clients", "asked", "unavailable", "failed", "late", "abandoned"),
    "bytes": ("upload_bytes", "download_bytes", "entropy_coded_upload_bytes", "megabytes"),
    "time": ("seconds", "simulated_seconds"),
}
_GROUP_OF = {name: group for group, names in _UNPROTECTED.items() for name in names}


def tag(name: str, private: bool) -> str:
    """Returns the chart for a key of `metrics.jsonl`, in a run with or without privacy."""
    if name.startswith(("test_", "validation_", "train_")):
        return f"{_METRICS_GROUP}/{name}"
    if private and name in ("epsilon", "projected_epsilon"):
        return f"{_EPSILON_GROUP}/{name}"
    if private and name in _PRIVATE:
        return f"server_private/{name}"
    other = "algorithm" if name.startswith("client_") else "other"
    return f"unprotected_{_GROUP_OF.get(name, other)}/{name}"


class Board:
    """Starts the curves anew from `earlier` lines, so a resumed run has no gap and no overlap."""

    def __init__(
        self,
        path: Path,
        flags: Mapping[str, Any],
        private: bool,
        earlier: Iterable[Mapping[str, Any]],
    ) -> None:
        path.mkdir(exist_ok=True)
        for old in path.glob("events.out.tfevents.*.run"):
            old.unlink()
        self._file = path / f"events.out.tfevents.{time.time():.6f}.run"
        self._private = private
        hparams = {name: _hparam(value) for name, value in flags.items() if value not in (None, ())}
        settings = Summary.FromString(hparams_pb(hparams).SerializeToString())
        now = time.time()
        self._write(
            [
                Event(wall_time=now, file_version="brain.Event:2"),
                Event(wall_time=now, summary=settings),
            ]
        )
        self._write(map(self._event, earlier))

    def append(self, line: Mapping[str, Any]) -> None:
        self._write([self._event(line)])

    def _event(self, line: Mapping[str, Any]) -> Event:
        values = [
            Summary.Value(tag=tag(name, self._private), simple_value=value)
            for name, value in line.items()
            if name not in ("round", "time") and isinstance(value, int | float)
        ]
        return Event(wall_time=line["time"], step=line["round"], summary=Summary(value=values))

    def _write(self, events: Iterable[Event]) -> None:
        try:
            with self._file.open("ab") as file:
                writer = RecordWriter(file)
                for event in events:
                    writer.write(event.SerializeToString())
        except OSError as error:
            error.filename = str(self._file)
            raise


def _hparam(value: Any) -> Any:
    if isinstance(value, bool | int | float):
        return value
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return text.encode("utf-8", "replace").decode()
