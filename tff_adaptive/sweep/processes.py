"""Runs trials in long-lived processes on this machine."""

import concurrent.futures
import contextlib
import ctypes
import functools
import importlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pebble

from tff_adaptive import limits
from tff_adaptive.data.load import load_source
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.runtime.settings import SHARING
from tff_adaptive.runtime.signals import interruptible
from tff_adaptive.sweep import store
from tff_adaptive.sweep.worker import ONE_THREAD, Worker

_PR_SET_PDEATHSIG = 1
_SECONDS_TO_SAVE = 30
_load = functools.lru_cache(maxsize=1)(load_source)
_worker = functools.cache(Worker)


class Processes:
    """Starts processes as trials need them. Each calls `prepare` before TensorFlow loads.

    Each process is a pool of its own, so that it can be replaced without disturbing the others.
    """

    def __init__(self, size: int | None, prepare: Callable[[], None]) -> None:
        self.size = size or limits.processes()
        self._prepare = prepare
        self._idle: list[pebble.ProcessPool] = []
        self._busy: dict[concurrent.futures.Future, tuple[Path, pebble.ProcessPool]] = {}
        self._folder = tempfile.TemporaryDirectory(prefix="sweep-")
        pebble.CONSTS.term_timeout = _SECONDS_TO_SAVE

    def warm_up(self, trials: int) -> None:
        """Starts as many processes as `trials` can use. All but the last import TensorFlow."""
        self._idle = [self._new_pool() for _ in range(max(min(trials, self.size), 1))]
        for pool in self._idle[:-1]:
            pool.schedule(_import_libraries)

    def data_facts(self, settings: DataSettings) -> store.DataFacts:
        """Has the last process of `warm_up` read the data, which it then keeps for its trials."""
        try:
            return self._idle[-1].schedule(_data_facts, [settings]).result()
        except (pebble.ProcessExpired, concurrent.futures.BrokenExecutor) as death:
            raise UserError(
                f"The process that read --data={settings.data} ended early, perhaps for lack of "
                f"memory: {death}"
            ) from None

    def _new_pool(self) -> pebble.ProcessPool:
        spawn: Any = multiprocessing.get_context("spawn")
        arguments = [self._prepare, self.size, self._folder.name]
        return pebble.ProcessPool(1, 0, _initialize, arguments, spawn)

    def start(self, path: Path, flags: Mapping[str, Any]) -> None:
        pool = self._idle.pop() if self._idle else self._new_pool()
        if pool.active:
            self._busy[pool.schedule(_train, [path, dict(flags)])] = path, pool
        else:  # Its process was killed between two trials.
            _stop(pool)
            self.start(path, flags)

    def wait(self) -> tuple[Path, str]:
        """Returns the next trial to end, and why it failed, if it did."""
        ended = next(concurrent.futures.as_completed(self._busy))
        path, pool = self._busy.pop(ended)
        try:
            error, needs_restart = ended.result()
        except (pebble.ProcessExpired, concurrent.futures.BrokenExecutor) as death:
            error, needs_restart = _cause_of_death(getattr(death, "exitcode", None)), True
        except BaseException:
            _stop(pool)
            raise
        if needs_restart:
            _stop(pool)
        else:
            self._idle.append(pool)
        return path, error

    def close(self) -> None:
        """Ends every process. Those in a trial save it first."""
        with concurrent.futures.ThreadPoolExecutor(self.size) as threads:
            list(threads.map(_stop, [*self._idle, *(pool for _, pool in self._busy.values())]))
        self._folder.cleanup()


def _stop(pool: pebble.ProcessPool) -> None:
    pool.stop()
    pool.join()


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return "Its process ended before the trial began."
    if code >= 0:
        return f"Its process ended with status {code}. See its {store.LOG}."
    advice = " If memory ran out, lower --workers." if code == -signal.SIGKILL else ""
    return f"Its process was ended by signal {-code} ({signal.strsignal(-code)}).{advice}"


def _initialize(prepare: Callable[[], None], size: int, folder: str) -> None:
    # A hang-up reaches all of a terminal's processes, as Ctrl-C does. The parent sends SIGTERM.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    tempfile.tempdir = folder  # The process ends by a signal, and would leave its files behind.
    os.environ.update(ONE_THREAD | os.environ | {SHARING: f"{size}:{folder}"})
    prepare()


def _import_libraries() -> None:
    importlib.import_module("tff_adaptive.runs.loop")


def _data_facts(settings: DataSettings) -> store.DataFacts:
    with _ending_on_interrupt():
        return store.data_facts(settings, _load)


def _train(path: Path, flags: Mapping[str, Any]) -> tuple[str, bool]:
    with _ending_on_interrupt():
        return _worker().train(path, flags, _load), _worker().needs_restart


@contextlib.contextmanager
def _ending_on_interrupt() -> Iterator[None]:
    try:
        with interruptible():
            yield
    except (KeyboardInterrupt, SystemExit) as end:  # Pebble would pass either to the parent.
        os._exit(1 if isinstance(end, SystemExit) else 128 + signal.SIGTERM)
