"""Runs a TensorFlow graph on NumPy arrays, from many threads at once. Needs no TFF."""

import contextlib
import ctypes
import dataclasses
import math
import platform
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from tff_adaptive import tf_internals
from tff_adaptive.errors import UserError
from tff_adaptive.runtime import executor
from tff_adaptive.runtime.native import libraries

# TensorFlow copies an array that starts anywhere else.
ALIGNMENT = 64
# On x86-64, C's fenv_t is eight words. The last is MXCSR, which has two bits for denormal numbers.
_FloatEnvironment = ctypes.c_uint32 * 8
_FLUSH_DENORMALS = 0x8040
_LIBM = ctypes.PyDLL("libm.so.6") if platform.machine() == "x86_64" else None


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """A serialized graph with its input and output tensors, fit to send to another machine.

    Attributes:
      libraries: The compiled kernels that it calls, in the order of loading.
      weights: The values of its last inputs. Threads share these, and each would copy a constant.
    """

    definition: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    libraries: tuple[bytes, ...] = ()
    weights: tuple[np.ndarray, ...] = ()


class Runner:
    """Calls a `Graph` on the caller's thread alone, with Python's lock released.

    A kernel that is split among threads may add in another order, so one thread also keeps the
    result independent of the number of cores.

    Calls that overlap share no kernel. Some kernels keep a call's values in their own fields, as
    oneDNN's normalization does with its mean, and TensorFlow does not say which. A kernel belongs
    to a session, so each call borrows a session that no other is using.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self._weights = graph, list(map(aligned, graph.weights))
        self._idle: list[Callable[..., list[Any]]] = []
        if not graph.outputs:
            return
        try:
            libraries.load(graph.libraries)
        except libraries.Unavailable as reason:
            raise UserError(
                f"A worker cannot run the driver's kernels: {reason}. Use --native_kernels=false."
            ) from None
        # On a GPU, a product would round its factors to 10 bits. After the clip, that could
        # lengthen an update by more than its bound allows. The switch is for the whole process.
        tf.config.experimental.enable_tensor_float_32_execution(False)
        definition, self._config = tf.compat.v1.GraphDef.FromString(graph.definition), _config()
        executor.look_up_without_copying(definition)
        executor.run_ops_in_sequence(definition, self._config)
        with tf.Graph().as_default() as self._imported:
            tf.graph_util.import_graph_def(definition, name="")

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self.graph.outputs:
            return []
        try:
            call = self._idle.pop()
        except IndexError:
            session = tf.compat.v1.Session(graph=self._imported, config=self._config)
            # `Session.run` spends longer on its arguments than a small client spends on training.
            call = tf_internals.session_callable(session, self.graph.inputs, self.graph.outputs)
        with _denormals_flushed():
            outputs = call(*arrays, *self._weights)
        self._idle.append(call)
        return [np.asarray(output) for output in outputs]


def aligned_empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """Returns an array that TensorFlow reads in place."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory.data, -memory.ctypes.data % ALIGNMENT)


def aligned(array: np.ndarray) -> np.ndarray:
    """Returns the array, or one copy of it, so that no call has to make its own."""
    if array.dtype == object or (array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0):
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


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
    return tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=-1,
        intra_op_parallelism_threads=1,
        allow_soft_placement=True,
        gpu_options={"allow_growth": True},
    )
