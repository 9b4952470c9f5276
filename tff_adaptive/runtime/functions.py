"""Runs a Python function of tensors, such as a model, through a `Runner`. Needs no TFF.

Threads must not call one `tf.function`, since they would share its kernels. Even a single call
may run a loop's turns on several threads.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals, tf_internals
from tff_adaptive.errors import UserError
from tff_adaptive.runtime.graphs import Graph, Runner


class Function:
    """A traced function from arrays to a flat list of arrays, which many threads may call at once.

    Each call has variables of its own. They start from the originals' values without copying them,
    and what the call assigns to them is lost when it ends.
    """

    def __init__(self, function: Callable[..., Any], *specs: tf.TensorSpec) -> None:
        with keras_internals.without_cudnn_twins():
            # It is kept, since it owns any Python function that the graph calls.
            self._traced = tf.function(function, autograph=False).get_concrete_function(*specs)
        self._captured = self._traced.captured_inputs
        with tf.Graph().as_default() as graph:
            arguments, fed = (
                [tf.compat.v1.placeholder(each.dtype, each.shape) for each in side]
                for side in (specs, map(_value_of, self._captured))
            )
            captures = [
                _variable_holding(value) if original.dtype == tf.resource else value
                for original, value in zip(self._captured, fed, strict=True)
            ]
            results = tf_internals.call_with_captures(self._traced, arguments, captures)
        names = (
            tuple(t.name for t in side) for side in (arguments + fed, tf.nest.flatten(results))
        )
        self._graph = Graph(graph.as_graph_def().SerializeToString(), next(names), next(names))

    def graph(self) -> Graph:
        """Returns the function at its variables' present values."""
        return dataclasses.replace(self._graph, weights=self._weights())

    def at_present_weights(self) -> Callable[..., list[np.ndarray]]:
        """Returns the function at its variables' present values, ready to call."""
        runner, weights = self._runner, self._weights()
        return lambda *arrays: runner([*arrays, *weights])

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._graph)

    def _weights(self) -> tuple[np.ndarray, ...]:
        # Views, where `numpy()` would copy. A variable that changes later takes a new buffer.
        return tuple(np.asarray(_value_of(each)) for each in self._captured)


def _value_of(captured: tf.Tensor) -> tf.Tensor:
    if captured.dtype != tf.resource:
        return captured
    held = tf_internals.resource_specs(captured)
    if len(held) != 1:
        raise UserError("The model uses a lookup table. Look values up before they reach it.")
    with tf_internals.eagerly():
        return tf.raw_ops.ReadVariableOp(resource=captured, dtype=held[0].dtype)


def _variable_holding(value: tf.Tensor) -> tf.Tensor:
    name = tf_internals.ANONYMOUS
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        return tf.identity(handle)
