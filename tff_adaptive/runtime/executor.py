"""Sets a graph up for TensorFlow's single-threaded executor. Needs no TFF."""

import functools
import os
from typing import Any

import tensorflow as tf

from tff_adaptive import graph_hash
from tff_adaptive.runtime.native.bodies import make_node

# A loop of this name gets oneDNN for every op, as a graph's top level does.
AS_TOP_LEVEL = "as_top_level"
_SEQUENTIAL = "SINGLE_THREADED_EXECUTOR"
_BODIES = ("body", "then_branch", "else_branch")
_INT32 = {"type": tf.int32.as_datatype_enum}
_FASTER_ON_ONEDNN = ("Conv2D", "Conv3D", "DepthwiseConv2d")


def run_ops_in_sequence(graph: tf.compat.v1.GraphDef, config: tf.compat.v1.ConfigProto) -> None:
    """Has TensorFlow run the ops in one fixed order, with loops and branches as function calls.

    By default it schedules each op as its inputs arrive, which takes longer than a small op does.
    But only that executor can use a GPU, TensorFlow 1's control flow or XLA's auto-clustering.

    Grappler is turned off too. It takes seconds on a round's graphs, and they run no faster for it.
    """
    nodes = list(graph_hash.nodes_of(graph))
    if (
        tf.config.get_visible_devices("GPU")
        or "TF_XLA_FLAGS" in os.environ
        or any(node.op in ("Switch", "Merge") or "_XlaCompile" in node.attr for node in nodes)
    ):
        return
    config.experimental.executor_type = _SEQUENTIAL
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.do_function_inlining = True
    _let_onednn_into_bodies(graph.library, nodes)
    for node in graph_hash.nodes_of(graph):
        if "_lower_using_switch_merge" in node.attr:
            node.attr["_lower_using_switch_merge"].b = False
        if node.op.endswith("PartitionedCall"):
            node.attr["executor_type"].s = _SEQUENTIAL.encode()
            node.attr["config_proto"].s = config.SerializeToString()


def look_up_without_copying(graph: tf.compat.v1.GraphDef) -> None:
    """Has embeddings read their table as any other layer does, unless some op updates by rows.

    `ResourceGather` first gives the variable a copy of its own, in case such an update follows.
    """
    by_rows = ("ResourceScatter", "ResourceSparseApply")
    if any(node.op.startswith(by_rows) for node in graph_hash.nodes_of(graph)):
        return
    for function in graph.library.function:
        for node in [each for each in function.node_def if each.op == "ResourceGather"]:
            (handle, indices, *waits), dtype = node.input, {"type": node.attr["dtype"].type}
            first = node.attr["batch_dims"].i
            table = make_node(f"{node.name}/table", "ReadVariableOp", [handle, *waits], dtype=dtype)
            value = {"tensor": tf.make_tensor_proto(first, tf.int32)}
            axis = make_node(f"{node.name}/along", "Const", [], value=value, dtype=_INT32)
            function.node_def.extend([table, axis])
            types = {"Tparams": dtype, "Tindices": {"type": node.attr["Tindices"].type}}
            inputs = [f"{table.name}:value:0", indices, f"{axis.name}:output:0"]
            node.CopyFrom(
                make_node(
                    node.name, "GatherV2", inputs, batch_dims={"i": first}, Taxis=_INT32, **types
                )
            )


def _let_onednn_into_bodies(library: Any, nodes: list[Any]) -> None:
    """TensorFlow puts oneDNN's kernels into a partitioned call, but not into a loop's own body.

    So a body that needs them is run through such a call, at some microseconds a turn.
    """
    functions = {function.signature.name: function for function in library.function}

    @functools.cache
    def needs_onednn(name: str) -> bool:
        return any(
            node.op.startswith(_FASTER_ON_ONEDNN)
            or ("T" in node.attr and node.attr["T"].type == tf.bfloat16.as_datatype_enum)
            or (node.op.endswith("PartitionedCall") and needs_onednn(node.attr["f"].func.name))
            for node in functions[name].node_def
        )

    callers = {}
    for callee in (node.attr[name].func for node in nodes for name in _BODIES if name in node.attr):
        if callee.name.startswith(AS_TOP_LEVEL) or needs_onednn(callee.name):
            body = functions[callee.name]
            body.attr["_noinline"].b = True
            callee.name = f"{callee.name}_called"
            callers[callee.name] = _caller(body, callee.name)
    library.function.extend(callers.values())


def _caller(function: Any, name: str) -> Any:
    """Returns a `FunctionDef` that does nothing but call `function`."""
    inputs, outputs = function.signature.input_arg, function.signature.output_arg
    caller = type(function)(signature=function.signature)
    caller.signature.name = name
    call = caller.node_def.add(name="the/call", op="StatefulPartitionedCall")
    call.input.extend(argument.name for argument in inputs)
    call.attr["f"].func.name = function.signature.name
    for attribute, arguments in (("Tin", inputs), ("Tout", outputs)):
        call.attr[attribute].list.SetInParent()
        call.attr[attribute].list.type.extend(argument.type for argument in arguments)
    caller.ret.update({each.name: f"{call.name}:output:{i}" for i, each in enumerate(outputs)})
    caller.signature.control_output[:] = ["called"]
    caller.control_ret["called"] = call.name
    return caller
