"""What is known of tensors before a graph runs. A serialized function no longer says."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tff_adaptive import tf_internals
from tff_adaptive.runtime.native import bodies


class Spec(NamedTuple):
    """A tensor, or what a variable holds. `dtype` is `tf.resource` for any other resource."""

    dtype: tf.DType
    shape: tf.TensorShape
    is_variable: bool = False


Specs = Callable[[str], Spec]


def spec_of(tensor: tf.Tensor) -> Spec:
    if tensor.dtype == tf.resource and tensor.op.type in ("VarHandleOp", "Identity"):
        for held in tf_internals.resource_specs(tensor):
            return Spec(held.dtype, held.shape, is_variable=True)
    return Spec(tensor.dtype, tensor.shape)


def infer(function: bodies.Function, arguments: Sequence[Spec], scratch: tf.Graph) -> Specs:
    """Returns a lookup of `function`'s tensors. `scratch` has its callees, and gains nodes."""
    with scratch.as_default():
        graph, flat = tf_internals.function_to_graph_def(function)
        for node, argument in zip(graph.node, arguments, strict=False):  # These come first.
            node.attr.pop("_class", None)  # Placement beside a node of the caller's.
            node.attr["shape"].shape.CopyFrom(argument.shape.as_proto())
            if argument.is_variable:
                node.op = "VarHandleOp"
                node.attr["dtype"].type = argument.dtype.as_datatype_enum
        scope = scratch.unique_name("inferred", mark_as_used=False)
        tf.graph_util.import_graph_def(graph, name=scope)
    return lambda tensor: spec_of(scratch.get_tensor_by_name(f"{scope}/{flat[tensor]}"))
