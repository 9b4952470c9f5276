"""Finds what the server can compute while the clients train. Above all, that is its noise."""

from collections.abc import Collection

import tensorflow as tf

# A smaller tensor is computed in less time than it takes to hand it to another thread and back.
_SMALLEST = 2**17


def independent_of(graph: tf.Graph, late: Collection[str]) -> list[str]:
    """Returns the last large tensors that need no state, and none of the tensors `late`."""
    early: set[tf.Operation] = set()
    for op in graph.get_operations():  # An op comes after its inputs, except in a loop.
        needs = [*(tensor.op for tensor in op.inputs), *op.control_inputs]
        is_late = any(output.name in late for output in op.outputs)
        if not is_late and not op.op_def.is_stateful and early.issuperset(needs):
            early.add(op)
    if any(op.type in ("Switch", "Merge") for op in early):  # TensorFlow 1's cannot be fed.
        return []
    return [
        tensor.name
        for op in graph.get_operations()
        for tensor in op.outputs
        if op in early
        and op.inputs
        and tensor.dtype.is_floating
        and (tensor.shape.num_elements() or 0) >= _SMALLEST
        and not early.issuperset(tensor.consumers())
    ]
