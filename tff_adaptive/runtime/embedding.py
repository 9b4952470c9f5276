"""Copies the graph of a `tff.tensorflow.computation` into the current graph."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_adaptive.runtime.errors import UnsupportedComputation
from tff_adaptive.runtime.reductions import rewrite_as_loops
from tff_adaptive.tf_internals import ANONYMOUS

_SHARED_STATE = ("MutableHashTable", "MutableDenseHashTable", "VariableV2")


def embed(proto: Any, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns the flat results of TFF's `TensorFlow` message on flat `inputs`."""
    graph = tf.compat.v1.GraphDef()
    proto.graph_def.Unpack(graph)
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            if node.op == "VarHandleOp":
                node.attr["shared_name"].s = ANONYMOUS.encode()
            elif node.op.startswith(_SHARED_STATE):
                raise UnsupportedComputation(f"clients would share the state of its {node.op}")
    rewrite_as_loops(graph)
    if proto.initialize_op:
        _run_first(graph, proto.initialize_op)

    feeds = dict(zip(_tensor_names(proto.parameter), inputs, strict=True))
    if proto.session_token_tensor_name:
        feeds[proto.session_token_tensor_name] = tf.constant("")
    present = {node.name for node in graph.node}
    feeds = {name: tensor for name, tensor in feeds.items() if node_name(name) in present}
    names = _tensor_names(proto.result)
    outputs = tf.graph_util.import_graph_def(graph, feeds, return_elements=names) or []
    # A computation that returns its argument names one tensor on both sides.
    return [feeds.get(name, output) for name, output in zip(names, outputs, strict=True)]


def _tensor_names(binding: Any) -> list[str]:
    kind = binding.WhichOneof("binding")
    if kind == "tensor":
        return [binding.tensor.tensor_name]
    if kind == "sequence":
        return [binding.sequence.variant_tensor_name]
    return [name for element in binding.struct.element for name in _tensor_names(element)]


def node_name(reference: str) -> str:
    return reference.lstrip("^").split(":")[0]


def _run_first(graph: tf.compat.v1.GraphDef, first: str) -> None:
    """Makes every node that `first` does not need wait for it."""
    nodes = {node.name: node for node in graph.node}
    needed, pending = set(), [node_name(first)]
    while pending:
        name = pending.pop()
        if name not in needed:
            needed.add(name)
            pending += map(node_name, nodes[name].input)
    for node in graph.node:
        if node.input and node.name not in needed:
            node.input.append("^" + node_name(first))
