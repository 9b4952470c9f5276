"""Every use of TensorFlow's private API. `tests/test_tf_internals.py` fails if one changes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import (
    auto_control_deps_utils,
    function_def_to_graph,
    op_def_registry,
)
from tensorflow.python.ops import handle_data_util
from tensorflow.python.util import _pywrap_util_port

# TensorFlow's reserved name for a variable that belongs to one call. With it, many clients can
# run one graph, and none sees what another left behind.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"


def call_with_captures(
    function: Any, arguments: Sequence[tf.Tensor], captures: Sequence[tf.Tensor]
) -> Any:
    """Calls a concrete function on flat arguments, with `captures` for its `captured_inputs`."""
    return function._call_flat(list(arguments), list(captures))


def resources_written(function: Any) -> list[tf.Tensor]:
    """Returns those of a concrete function's captured variables that it may change."""
    graph, captured = function.graph, function.captured_inputs
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    placed = enumerate(captured, len(graph.inputs) - len(captured))
    return [each for i, each in placed if each.dtype == tf.resource and i not in read_only]


def keras_parts(model: Any) -> tuple[tf.keras.Model | None, list[Any]]:
    """Returns the Keras model and the losses, if TFF's `from_keras_model` made this model."""
    if type(model).__name__ != "_KerasModel":
        return None, []
    return model._keras_model, model._loss_fns


def session_callable(
    session: tf.compat.v1.Session, feeds: Sequence[str], fetches: Sequence[str]
) -> Callable[..., list[Any]]:
    """Returns a function from arrays for the tensors `feeds` to the values of `fetches`."""
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
    return session._make_callable_from_options(options)


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Within the block, ops compute at once, even where a TensorFlow 1 graph is being built."""
    return tf.__internal__.eager_context.eager_mode()


@contextlib.contextmanager
def comparing_values() -> Iterator[None]:
    """Within the block, `==` and `!=` compare a tensor's values, as in TensorFlow 2.

    In the TensorFlow 1 graphs that TFF builds, they silently compare Python objects.
    """
    before = {name: getattr(tf.Tensor, name) for name in ("__eq__", "__ne__")}

    def operator(name: str, compare: Callable[..., tf.Tensor]) -> Callable[..., Any]:
        return lambda a, b: before[name](a, b) if b is None else compare(a, b)

    try:
        for name, compare in zip(before, (tf.equal, tf.not_equal), strict=True):
            setattr(tf.Tensor, name, operator(name, compare))
        yield
    finally:
        for name, method in before.items():
            setattr(tf.Tensor, name, method)


def op_definition(name: str) -> Any:
    """Returns the `OpDef` of a registered op, or None."""
    return op_def_registry.get(name)


def function_to_graph_def(function: Any) -> tuple[tf.compat.v1.GraphDef, dict[str, str]]:
    """Returns a `FunctionDef` as a graph, and the graph's name for each of the function's tensors.

    The graph's first nodes are placeholders for the function's arguments, in order.
    """
    return function_def_to_graph.function_def_to_graph_def(function)


def resource_specs(handle: tf.Tensor) -> list[tf.TensorSpec]:
    """Returns the shapes and types that a resource holds, as far as its handle tells."""
    held = getattr(handle_data_util.get_handle_data(handle), "shape_and_type", ())
    return [tf.TensorSpec(tf.TensorShape(each.shape), each.dtype) for each in held]


def is_onednn_enabled() -> bool:
    """Returns whether this process computes with oneDNN."""
    return _pywrap_util_port.IsMklEnabled()
