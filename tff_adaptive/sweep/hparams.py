"""The whole sweep for TensorBoard's HParams view: one row for each trial."""

import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, summary_v2
from tensorboard.summary.writer.record_writer import RecordWriter

from tff_adaptive.store.board import event_of, hparams_summary, tag
from tff_adaptive.sweep import values
from tff_adaptive.sweep.runs import FAILED, FINISHED, Run
from tff_adaptive.sweep.standings import Standing
from tff_adaptive.text_tables import one_line

_EVENTS = "events.out.tfevents.0.sweep"
_STATUS = {FINISHED: api_pb2.STATUS_SUCCESS, FAILED: api_pb2.STATUS_FAILURE}


def write_hparams(path: Path, standings: Sequence[Standing]) -> None:
    """Replaces the view in the folder `path`. Its columns are the settings that differ."""
    for old in path.glob(f"*/{_EVENTS}"):
        shutil.rmtree(old.parent)
    runs, rows = [], []
    for standing in standings:
        for stage, outcome, run in standing.trials():
            if run.status in _STATUS:
                row = {"arm": standing.name, "condition": standing.condition, "stage": stage}
                rows.append(row | {"seed": run.seed} | outcome.swept | run.flags)
                runs.append(run)
    columns = {
        name: _column([row.get(name) for row in rows])
        for name in dict.fromkeys(["arm", *values.varying(rows)])
    }
    # The tab infers its columns. Declared ones would hide ordinary runs in the same --logdir.
    (path / _EVENTS).unlink(missing_ok=True)
    for index, run in enumerate(runs):
        name = f"{index + 1:04d}-{one_line(run.path.resolve().name)[:100]}"
        settings = {k: column[index] for k, column in columns.items() if column[index] is not None}
        start = event_of(summary_v2.hparams_pb(settings, trial_id=name))
        status = {"status": _STATUS[run.status]}
        end = hparams_summary(metadata.SESSION_END_INFO_TAG, session_end_info=status)
        _write(path / name, [start, *_metrics(run), event_of(end)])


def _column(found: Sequence[Any]) -> list[Any]:
    """The view filters out a row that lacks a value or has one of another type, so none may."""
    if all(map(values.is_number, found)):
        return [float(value) for value in found]
    return ["none" if value is None else one_line(values.shown(value)) for value in found]


def _metrics(run: Run) -> list[Event]:
    """A failed run has none: the view would show its last ones as its result."""
    if run.status != FINISHED:
        return []
    lines: Mapping[int, Any] = run.curve | {run.summary.get("rounds", 0): run.summary}
    tags = {name: tag(name, private=True) for name in (*run.measure.keys, "megabytes", "epsilon")}
    events = []
    for number, line in lines.items():
        known = [name for name in tags if line.get(name) is not None]
        scalars = [Summary.Value(tag=tags[name], simple_value=line[name]) for name in known]
        events.append(event_of(Summary(value=scalars), number))
    return events


def _write(path: Path, events: Iterable[Event]) -> None:
    path.mkdir(parents=True, exist_ok=True)
    with (path / _EVENTS).open("wb") as file:
        writer = RecordWriter(file)
        for event in [Event(wall_time=time.time(), file_version="brain.Event:2"), *events]:
            writer.write(event.SerializeToString())
