"""Prepares a command's process for TensorFlow, before that is imported."""

import logging
import os
import warnings

from tff_adaptive.runtime.process import tune_process


def prepare() -> None:
    """Tunes the process and silences TensorFlow's logging."""
    tune_process()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for library in ("tensorflow", "absl"):
        logging.getLogger(library).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.filterwarnings("ignore", module="tensorflow|keras|jax")
