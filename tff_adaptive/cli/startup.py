"""Prepares a command's process for TensorFlow, before that is imported."""

import contextlib
import importlib
import logging
import os
import threading
import warnings
from collections.abc import Iterator

from tff_adaptive.runtime.process import tune_process

# Smaller files are read in a moment, and a mistake in one is then reported at once.
_LARGE_FILE = 2**24


def prepare() -> None:
    """Tunes the process and silences TensorFlow's logging."""
    tune_process()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", module="tensorflow|keras|jax")


@contextlib.contextmanager
def importing_beside(data: str) -> Iterator[None]:
    """Imports TensorFlow on another core while the block reads `data`, if that takes long.

    TFF is left for the main thread, since its import sets that thread's default context.
    """
    if data != "emnist" and not (os.path.isfile(data) and os.path.getsize(data) > _LARGE_FILE):
        yield
        return
    importer = threading.Thread(target=importlib.import_module, args=["tensorflow"])
    importer.start()
    try:
        yield
    finally:
        importer.join()
