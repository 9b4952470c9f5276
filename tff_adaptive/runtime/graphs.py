"""Runs a TensorFlow graph on NumPy arrays, from many threads at once. Needs no TFF."""

import contextlib
import ctypes
import dataclasses
import os
import platform
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from tff_adaptive import tf_internals
from tff_adaptive.errors import UserError
from tff_adaptive.runtime import executor
from tff_adaptive.runtime.native import libraries

# On x86-64, C's fenv_t is eight words. The last is MXCSR, which has two bits for denormal numbers.
_FloatEnvironment = ctypes.c_uint32 * 8
_FLUSH_DENORMALS = 0x8040
_LIBM = ctypes.PyDLL("libm.so.6") if platform.machine() == "x86_64" else None


def allow_single_threaded_kernels() -> None:
    """Lets each graph have a thread pool of its own size. Works until TensorFlow first computes.

    Otherwise all graphs share one pool of every core, and concurrent clients compete for it.
    """
    os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A serialized graph with its input and output tensors, fit to send to another machine.

    `libraries` are the compiled kernels that it calls, in the order of loading.
    """

    definition: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    libraries: tuple[bytes, ...] = ()


class Runner:
    """Calls a `Graph` on the caller's thread alone, with Python's lock released.

    A kernel that is split among threads may add in another order, so one thread also keeps the
    result independent of the number of cores.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self._call = graph, None
        if not graph.outputs:
            return
        try:
            libraries.load(graph.libraries)
        except libraries.Unavailable as reason:
            raise UserError(
                f"A worker cannot run the driver's kernels: {reason}. Use --native_kernels=false."
            ) from None
        definition, config = tf.compat.v1.GraphDef.FromString(graph.definition), _config()
        executor.run_ops_in_sequence(definition, config)
        with tf.Graph().as_default() as imported:
            tf.graph_util.import_graph_def(definition, name="")
        self._session = tf.compat.v1.Session(graph=imported, config=config)
        # `Session.run` spends longer on its arguments than a small client spends on training.
        self._call = tf_internals.session_callable(self._session, graph.inputs, graph.outputs)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._call is None:
            return []
        with _denormals_flushed():
            outputs = self._call(*arrays)
        return [np.asarray(output) for output in outputs]


@contextlib.contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Takes the slow numbers below 1e-38 as 0 on this thread, as TensorFlow does on its own."""
    if _LIBM is None:
        yield
        return
    before = _FloatEnvironment()
    _LIBM.fegetenv(before)
    _LIBM.fesetenv(_FloatEnvironment(*before[:-1], before[-1] | _FLUSH_DENORMALS))
    try:
        yield
    finally:
        _LIBM.fesetenv(before)


def _config() -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=1,
        allow_soft_placement=True,
    )
    config.gpu_options.allow_growth = True
    return config
