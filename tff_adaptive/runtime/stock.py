"""Runs computations on TFF's own worker, and makes sure that the worker ends.

TFF's launcher waits for the worker without a time limit and leaves it running if Python is
killed, so this module starts the same program itself.
"""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import portpicker
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.errors import UserError
from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.runtime.features import Features

WARNING = (
    "TFF's worker opens a port on every network interface, without authentication, until the run "
    "ends."
)
_START_SECONDS = 60
_PR_SET_PDEATHSIG = 1
_LARGEST_MESSAGE = 2_000_000_000


@contextlib.contextmanager
def stock_context() -> Iterator[tff.framework.SyncContext]:
    """Yields a context that runs on a worker of its own, which is gone when the block ends."""
    port = portpicker.pick_unused_port()
    binary = Path(tff.__file__).parent / "data" / "worker_binary"
    # The kernel then ends the worker even if this process is killed outright.
    die_with_parent = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    options = [(f"grpc.max_{way}_message_length", _LARGEST_MESSAGE) for way in ("send", "receive")]
    with tempfile.TemporaryFile() as log:
        worker = subprocess.Popen(
            [binary, f"--port={port}", "--max_concurrent_computation_calls=-1"],
            env=os.environ | {"NVIDIA_TF32_OVERRIDE": "0"},  # See `graphs.Runner`.
            stdout=log,
            stderr=log,
            preexec_fn=die_with_parent,
            start_new_session=True,  # Ctrl-C is for the run, which then saves its state.
        )
        try:
            with grpc.insecure_channel(
                f"localhost:{port}", [*options, ("grpc.enable_http_proxy", 0)]
            ) as channel:
                stub = tff.framework.RemoteExecutorGrpcStub(channel)
                deadline = time.monotonic() + _START_SECONDS
                while not stub.is_ready:
                    if worker.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        said = log.read()[-500:].decode(errors="replace")
                        raise UserError(f"TFF's worker did not start; use --runtime=local. {said}")
                    time.sleep(0.05)
                yield _context(stub)
        finally:
            worker.kill()
            worker.wait()


class _Context(tff.framework.SyncExecutionContext):
    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        return super().invoke(comp, _with_lists(arg))


def _with_lists(value: Any) -> Any:
    """Stock TFF takes a cohort only as a list."""
    if isinstance(value, tff.structure.Struct):
        elements = tff.structure.iter_elements(value)
        return tff.structure.Struct([(name, _with_lists(each)) for name, each in elements])
    if isinstance(value, Cohort):
        return [tf.nest.map_structure(_computed, client) for client in value]
    return value


def _computed(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Features) else value


def _context(stub: tff.framework.RemoteExecutorStub) -> tff.framework.SyncContext:
    def executor(cardinalities: dict[Any, int]) -> tff.framework.RemoteExecutor:
        remote = tff.framework.RemoteExecutor(stub)
        remote.set_cardinalities({tff.CLIENTS: 0, **cardinalities})
        return remote

    return _Context(
        tff.framework.ResourceManagingExecutorFactory(executor),
        compiler_fn=tff.backends.native.desugar_and_transform_to_native,
    )
