"""Runs trials on Ray. The data and each trial's folder travel through Ray, so no disk is shared."""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray

from tff_adaptive.config.config import Config
from tff_adaptive.data.load import load_source
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.errors import UserError
from tff_adaptive.files import replacing
from tff_adaptive.runtime.ray import node
from tff_adaptive.runtime.ray.connection import connected
from tff_adaptive.store import layout
from tff_adaptive.sweep.worker import ONE_THREAD, Worker

# A folder's files: their contents and modes, by their names within it.
Files = dict[str, tuple[bytes, int]]

# A trial's folder returns to the driver this often, so an interrupt or a lost node costs no more.
SEGMENT_SECONDS = 300.0
_SEGMENTS_PER_PROCESS = 25
_PATIENCE_SECONDS = 120


class Cluster:
    """Gives each trial one of Ray's cores. Ray keeps a process from one task to the next."""

    def __init__(self, size: int | None, address: str | None, prepare: Callable[[], None]) -> None:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(connected(address, size))
        self.size = size or max(1, int(ray.cluster_resources().get("CPU", 0)))
        self._segment: Any = ray.remote(
            num_cpus=1,
            max_calls=_SEGMENTS_PER_PROCESS,
            max_retries=1,
            runtime_env=node.runtime_env(ONE_THREAD),
        )(_segment)
        self._prepare = prepare
        self._sources: dict[DataSettings, Any] = {}
        self._running: dict[Any, tuple[Path, Mapping[str, Any]]] = {}

    def start(self, path: Path, flags: Mapping[str, Any]) -> None:
        data = Config.from_flags(flags).data
        if data not in self._sources:
            self._sources[data] = ray.put(load_source(data))
        task = self._segment.remote(
            _packed(path), flags, self._sources[data], self._prepare, SEGMENT_SECONDS
        )
        self._running[task] = path, flags

    def wait(self) -> tuple[Path, str]:
        """Returns the next trial to end, and why it failed, if it did."""
        while True:
            task = self._next_to_end()
            path, flags = self._running.pop(task)
            try:
                files, error = ray.get(task)
            except ray.exceptions.RayError as loss:
                cause = str(getattr(loss, "cause", loss)).strip().partition("\n")[0]
                return path, f"Its Ray worker failed: {type(loss).__name__}: {cause}"
            _unpack(files, path)
            if error is not None:
                return path, error
            self.start(path, flags)

    def close(self) -> None:
        with self._stack:
            for task in self._running:
                ray.cancel(task, force=True)
            self._sources.clear()

    def _next_to_end(self) -> Any:
        """Waits for busy cores however long it takes, but not for a cluster that has none."""
        last_core = time.monotonic()
        while not (ended := ray.wait(list(self._running), timeout=1)[0]):
            if ray.cluster_resources().get("CPU"):
                last_core = time.monotonic()
            elif time.monotonic() > last_core + _PATIENCE_SECONDS:
                raise UserError(
                    f"Ray's cluster has had no worker for {_PATIENCE_SECONDS} seconds. Add a node, "
                    "then continue with --resume."
                )
        return ended[0]


def _segment(
    files: Files,
    flags: Mapping[str, Any],
    source: Source,
    prepare: Callable[[], None],
    seconds: float,
) -> tuple[Files, str | None]:
    """Trains for `seconds`. Returns the folder, and the trial's error or None if unfinished."""
    end = time.monotonic() + seconds

    def pause(_: object) -> None:
        if time.monotonic() >= end:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory(prefix="trial-") as scratch:
        _unpack(files, Path(scratch))
        try:
            error = _worker(prepare).train(Path(scratch), flags, lambda _: source, pause)
        except KeyboardInterrupt:
            error = None
        return _packed(Path(scratch)), error


@functools.cache
def _worker(prepare: Callable[[], None]) -> Worker:
    prepare()
    return Worker()


def _packed(path: Path) -> Files:
    return {
        str(file.relative_to(path)): (file.read_bytes(), file.stat().st_mode & 0o777)
        for file in path.rglob("*")
        if file.is_file()
    }


def _unpack(files: Files, path: Path) -> None:
    """Writes in the order that a run does, so that a crash leaves a folder which can be resumed."""

    def place(name: str) -> tuple[bool, ...]:
        return name == layout.SUMMARY, name != layout.RECORD, name.startswith(layout.CHECKPOINTS)

    for name in sorted(files, key=place):
        content, mode = files[name]
        file = path / name
        file.parent.mkdir(0o700 if name.startswith(layout.CHECKPOINTS) else 0o777, exist_ok=True)
        with replacing(file, mode) as temporary:
            temporary.write_bytes(content)
    for old in path.glob("*/*"):
        if old.is_file() and str(old.relative_to(path)) not in files:
            old.unlink()
