"""Prepares a command's process for TensorFlow, before that is imported."""

import atexit
import contextlib
import gc
import importlib
import importlib.util
import logging
import os
import sys
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any

from tff_adaptive.runtime.process import tune_process

# Smaller files are read in a moment, and a mistake in one is then reported at once.
_LARGE_FILE = 2**24
# Keras and TensorFlow Privacy import these, which is slow, and training uses neither.
_RARELY_USED = ("pandas", "tensorflow_probability")


class _Postponed(types.ModuleType):
    """Stands for a package until it is used. `importlib`'s own loads at the second `import`."""

    def __getattr__(self, name: str) -> Any:
        if name == "__file__":  # `inspect` asks every module for it.
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def prepare() -> None:
    """Tunes the process and silences TensorFlow's logging."""
    tune_process()
    for name in _RARELY_USED:
        if name not in sys.modules and (spec := importlib.util.find_spec(name)):
            sys.modules[name] = _Postponed(name)
            sys.modules[name].__spec__ = spec
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.basicConfig(format="%(message)s")  # Or absl would, with a prefix on our warnings.
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", module="tensorflow|keras|jax")


def after_imports() -> None:
    """Keeps the libraries' objects out of garbage collection, which takes a second at exit.

    Call it before a user's code is loaded, whose open files that collection flushes.
    """
    from tff_adaptive.runtime.local import set_local_execution_context

    gc.freeze()
    # TFF's default context would now outlive a module that its destructor needs, so replace it.
    atexit.register(set_local_execution_context)


@contextlib.contextmanager
def importing_beside(data: str) -> Iterator[None]:
    """Imports TensorFlow on another core while the block reads `data`, if that takes long.

    TFF is left for the main thread, since its import sets that thread's default context.
    """
    if data != "emnist" and not (os.path.isfile(data) and os.path.getsize(data) > _LARGE_FILE):
        yield
        return
    importer = threading.Thread(target=importlib.import_module, args=["tensorflow"])
    # The reader needs Python's lock after every block, and would wait 5 ms for it each time.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    importer.start()
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
        importer.join()
