"""TensorBoard's view of a run, which is drawn from the lines of `metrics.jsonl`."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter

# TensorBoard sorts groups by name and opens the first two, so these two must sort first.
_EPSILON_GROUP, _METRICS_GROUP = "private", "results_unprotected"
# The guarantee covers epsilon and these alone. All else is computed from clients' data, unnoised.
_PRIVATE = ("clip_norm", "noised_clipped_fraction", "noise_stddev", "noised_mean_norm")
_UNPROTECTED = {
    "updates": ("update_norm", "clipped_fraction", "non_finite_clients", *_PRIVATE),
    "units": ("sampled_units", "non_finite_units", "gradient_norm"),
    "adabound": ("lower_bound", "upper_bound", "share_at_lower_bound", "share_at_upper_bound"),
    "clients": ("clients", "asked", "unavailable", "failed", "late", "abandoned"),
    "bytes": (
        "upload_bytes",
        "download_bytes",
        "frozen_download_bytes",
        "entropy_coded_upload_bytes",
        "megabytes",
    ),
    "time": ("seconds", "simulated_seconds"),
}
_GROUP_OF = {name: group for group, names in _UNPROTECTED.items() for name in names}
# The HParams tab shows its first five columns of each kind, until the user ticks others.
_FIRST_SETTINGS = ("algorithm", "model", "rounds", "clients_per_round", "client_learning_rate")


def tag(name: str, private: bool) -> str:
    """Returns the chart for a key of `metrics.jsonl`, in a run with or without privacy."""
    if name.startswith(("test_baseline_", "validation_baseline_")):
        return f"unprotected_baselines/{name}"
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
        path.mkdir(mode=0o700, exist_ok=True)
        for old in path.glob("events.out.tfevents.*.run"):
            old.unlink()
        self._file = path / f"events.out.tfevents.{time.time():.6f}.run"
        self._private = private
        self._settings = list(dict.fromkeys([*_FIRST_SETTINGS, *sorted(flags)]))
        self._has_columns = False
        hparams = {k: _hparam(v) for k, v in flags.items() if v not in (None, ())}
        # With an empty trial ID, the run's row is named after its folder.
        start = summary_v2.hparams_pb(hparams, trial_id="")
        self._write([Event(wall_time=time.time(), file_version="brain.Event:2"), event_of(start)])
        self._write(event for line in earlier for event in self._events(line))

    def append(self, line: Mapping[str, Any]) -> None:
        self._write(self._events(line))

    def _events(self, line: Mapping[str, Any]) -> Iterator[Event]:
        tags = {
            name: tag(name, self._private)
            for name, value in line.items()
            if name not in ("round", "time") and isinstance(value, int | float)
        }
        values = [Summary.Value(tag=tags[name], simple_value=line[name]) for name in tags]
        yield Event(wall_time=line["time"], step=line["round"], summary=Summary(value=values))
        # The first evaluation shows which metrics the task has.
        if not self._has_columns and any(n.startswith(("test_", "validation_")) for n in tags):
            self._has_columns = True
            yield event_of(self._columns(tags))

    def _columns(self, names: Iterable[str]) -> Any:
        """Returns the HParams tab's columns, which it takes from one run and applies to all.

        So no column has a domain or a type, by which the tab would filter out the other runs.
        """
        results = {tag(name, True) for name in ("epsilon", "test_accuracy", *names)}
        experiment = api_pb2.Experiment(
            hparam_infos=[api_pb2.HParamInfo(name=name) for name in self._settings],
            metric_infos=[
                api_pb2.MetricInfo(name={"tag": each}, display_name=each.partition("/")[2])
                for each in sorted(results)
                if each.startswith((f"{_EPSILON_GROUP}/", _METRICS_GROUP))
            ],
        )
        return hparams_summary(metadata.EXPERIMENT_TAG, experiment=experiment)

    def _write(self, events: Iterable[Event]) -> None:
        try:
            with self._file.open("ab") as file:
                writer = RecordWriter(file)
                for event in events:
                    writer.write(event.SerializeToString())
        except OSError as error:
            error.filename = str(self._file)
            raise


def hparams_summary(name: str, **content: Any) -> Summary:
    """Returns a summary for the HParams tab, from the fields of its `HParamsPluginData`."""
    data = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**content))
    summary = Summary()
    value = summary.value.add(tag=name)
    value.metadata.ParseFromString(data.SerializeToString())
    value.tensor.ParseFromString(metadata.NULL_TENSOR.SerializeToString())
    return summary


def event_of(summary: Any, step: int = 0) -> Event:
    """Returns an event that holds a summary of TensorFlow's or of TensorBoard's."""
    ours = Summary.FromString(summary.SerializeToString())
    return Event(wall_time=time.time(), step=step, summary=ours)


def _hparam(value: Any) -> Any:
    if isinstance(value, bool | int | float):
        return value
    text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return text.encode("utf-8", "replace").decode()
