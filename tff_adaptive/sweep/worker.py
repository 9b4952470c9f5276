"""Trains one trial after another, in a process that loads TensorFlow and the data once."""

import contextlib
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tqdm

from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.errors import UserError
from tff_adaptive.runs import api
from tff_adaptive.sweep import store

ONE_THREAD = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"), "1")
# Beside a trial's flags: what private selection gives it, as `train_with` takes it.
SEARCH = "private search"
_ALLOWED_GROWTH = 2**30


class Worker:
    """Owns its process, which should be replaced once `needs_restart` is set."""

    def __init__(self) -> None:
        self.needs_restart = False
        self._first_size: int | None = None
        self._saved_models: set[str | None] = set()
        # tqdm's own lock is a system semaphore, which a killed process would leave behind.
        tqdm.tqdm.set_lock(threading.RLock())

    def train(
        self,
        path: Path,
        flags: Mapping[str, Any],
        load: Callable[[DataSettings], Source],
        callback: Callable[[Any], object] | None = None,
    ) -> str:
        """Starts or resumes the run in `path`. Returns why it failed, or nothing."""
        flags = {**flags, "output_dir": path, "resume": True, "workers": 1}
        error, search = "", flags.pop(SEARCH, None)
        with _output_to(path / store.LOG):
            try:
                model = flags.get("model")
                known = model in self._saved_models
                api.train_with(
                    load,
                    flags,
                    callback=callback,
                    known_to_save=known,
                    is_trial=not search,
                    search=search,
                )
                self._saved_models.add(model)
            except UserError as mistake:
                error = str(mistake)
                print(f"Error: {error}")
            except Exception as fault:
                traceback.print_exc()
                error = f"{type(fault).__name__}: {fault}"
                self.needs_restart = True  # It may have been left in any state.
        self._free_memory()
        return error

    def _free_memory(self) -> None:
        if "keras" in sys.modules:
            sys.modules["keras"].backend.clear_session()
        gc.collect()
        resident, shared = map(int, Path("/proc/self/statm").read_text().split()[1:3])
        size = (resident - shared) * os.sysconf("SC_PAGE_SIZE")
        if "tff_adaptive.runs.features" in sys.modules:  # They have a budget of their own.
            size -= sys.modules["tff_adaptive.runs.features"].cached_bytes()
        if self._first_size is None:
            self._first_size = size
            gc.freeze()  # Later collections then pass over the libraries' millions of objects.
        self.needs_restart |= size > self._first_size + _ALLOWED_GROWTH


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    """Redirects the descriptors, since TensorFlow's C++ writes past `sys.stderr`."""
    before = {number: os.dup(number) for number in (1, 2)}
    try:
        with path.open("ab") as log:
            for number in before:
                os.dup2(log.fileno(), number)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for number, copy in before.items():
            os.dup2(copy, number)
            os.close(copy)
