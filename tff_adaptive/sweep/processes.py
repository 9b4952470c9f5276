"""Runs trials in long-lived processes on this machine."""

import contextlib
import ctypes
import dataclasses
import functools
import json
import multiprocessing
import os
import signal
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from tff_adaptive.datasets.load import load_population
from tff_adaptive.sweep import store
from tff_adaptive.sweep.worker import ONE_THREAD, Worker

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_SAVE = 30


@dataclasses.dataclass
class _Child:
    process: BaseProcess
    pipe: Connection
    trial: Path | None = None


class Processes:
    """Starts a process only when a trial needs one. Each calls `prepare` before TensorFlow loads.

    The standard library's pools will not do: one killed process breaks or hangs them whole.
    """

    def __init__(self, size: int | None, prepare: Callable[[], None]) -> None:
        self.size = size or len(os.sched_getaffinity(0))
        self._prepare = prepare
        self._children: list[_Child] = []

    def start(self, path: Path, flags: Mapping[str, Any]) -> None:
        idle = (c for c in self._children if c.trial is None and c.process.is_alive())
        child = next(idle, None) or self._spawn()
        child.trial = path
        with contextlib.suppress(OSError):  # If it has just died, `wait` says so.
            child.pipe.send_bytes(json.dumps([str(path), flags]).encode())

    def wait(self) -> tuple[Path, str]:
        """Returns the next trial to end, and why it failed, if it did."""
        busy = {child.pipe: child for child in self._children if child.trial is not None}
        ready = wait(list(busy))
        child = next(child for pipe, child in busy.items() if pipe in ready)
        path, child.trial = child.trial, None
        assert path is not None
        try:
            error, worn_out = json.loads(child.pipe.recv_bytes())
        except (EOFError, OSError):
            self._end(child)
            return path, _cause_of_death(child.process.exitcode)
        if worn_out:
            self._end(child)
        return path, error

    def close(self) -> None:
        """Ends every process. Those in a trial save it first."""
        try:
            for child in self._children:
                child.pipe.close()
                if child.trial is not None:
                    child.process.terminate()
            for child in list(self._children):
                self._end(child)
        finally:
            for child in self._children:
                child.process.kill()

    def _spawn(self) -> _Child:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._prepare))
        process.start()
        theirs.close()
        self._children.append(_Child(process, ours))
        return self._children[-1]

    def _end(self, child: _Child) -> None:
        child.pipe.close()
        child.process.join(_SECONDS_TO_SAVE)
        child.process.kill()
        child.process.join()
        self._children.remove(child)


def _cause_of_death(code: int | None) -> str:
    if code is None or code >= 0:
        return f"Its process ended with status {code}. See its {store.LOG}."
    advice = " If memory ran out, lower --workers." if code == -signal.SIGKILL else ""
    return f"Its process was ended by signal {-code} ({signal.strsignal(-code)}).{advice}"


def _serve(pipe: Connection, prepare: Callable[[], None]) -> None:
    # Ctrl-C reaches every process of the terminal. The parent passes it on, as SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(ONE_THREAD | os.environ)
    prepare()
    signal.signal(signal.SIGTERM, _interrupt_once)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    worker, load = Worker(), functools.lru_cache(maxsize=1)(load_population)
    try:
        while not worker.worn_out:
            path, flags = json.loads(pipe.recv_bytes())
            error = worker.train(Path(path), flags, load)
            pipe.send_bytes(json.dumps([error, worker.worn_out]).encode())
    except KeyboardInterrupt:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    except (EOFError, ConnectionError):
        pass
    os._exit(0)  # All is on disk, and unloading TensorFlow takes over a second.


def _interrupt_once(*_: object) -> None:
    """A second signal must not interrupt the saving."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt
