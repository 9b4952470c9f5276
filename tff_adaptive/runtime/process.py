"""Process-wide settings that make rounds faster. Imports no TensorFlow."""

import ctypes
import gc
import os

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MIB = 2**20


def tune_process() -> None:
    """Tunes this process for training. Call it before TensorFlow is imported.

    A setting that the environment already gives is left alone.
    """
    # By default, TensorFlow turns oneDNN on only on some recent server processors.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    configure_tensorflow()
    _tune_malloc()
    # Importing TensorFlow and tracing make millions of lasting objects. At Python's default of 700,
    # looking for cycles among them takes a third of the time.
    gc.set_threshold(100_000, 20)


def configure_tensorflow() -> None:
    """Sets what TensorFlow reads when it first computes, which may be long after its import."""
    # Otherwise all graphs share one pool of every core, and concurrent clients compete for it.
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")
    # Otherwise the first process on a GPU takes all of its memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def _tune_malloc() -> None:
    """Every step frees and allocates the same buffers. Keeping them avoids page faults.

    Transparent huge pages save nothing more. TensorFlow's idle threads use up glibc's 8 arenas a
    core, so that two clients' threads could share one and wait for its lock.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    for name, parameter, size in (
        ("MALLOC_MMAP_THRESHOLD_", _M_MMAP_THRESHOLD, 32 * _MIB),  # The most that glibc allows.
        ("MALLOC_TRIM_THRESHOLD_", _M_TRIM_THRESHOLD, 512 * _MIB),
        ("MALLOC_ARENA_MAX", _M_ARENA_MAX, 4096),
    ):
        if mallopt and name not in os.environ:
            mallopt(parameter, size)
