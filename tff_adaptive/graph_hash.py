"""Hashes of TensorFlow graphs that cover every op, attribute and connection, and no name.

Names depend on what else a process has built. So a node is hashed from its op, its attributes and
the hashes of its inputs, and a function from those of its nodes.
"""

import graphlib
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

# These name a thing or describe the machine. Every other attribute counts.
_LABELS = ("shared_name", "debug_name", "container", "message", "metadata", "token", "config_proto")
_STATEFUL_DRAWS = ("Random", "TruncatedNormal", "ParameterizedTruncated", "Multinomial", "Rng")
_PYTHON_CALLS = ("PyFunc", "EagerPyFunc")
_FROM_OUTSIDE = (*_PYTHON_CALLS, "Timestamp", "ReadFile", "Stateful")
# The name of our own calls to Python, whose results follow from their inputs.
KEYED_DRAW = "tff_adaptive_keyed_draw"
_blocks: dict[int, Any] = {}


def graph_sha256(graph: tf.compat.v1.GraphDef, results: Sequence[str] = ()) -> str:
    """Hashes a graph with the functions that it calls. `results` name its outputs, in order."""
    return _Hasher(graph.library).of_nodes(graph.node, {}, results)


def building_block(computation: Any) -> Any:
    """Returns a TFF computation's syntax tree. It is slow to build, and so is kept."""
    key = id(computation)  # Hashing a computation serializes it.
    if key not in _blocks:
        _blocks[key] = computation.to_building_block()
        weakref.finalize(computation, _blocks.pop, key)
    return _blocks[key]


def graphs_of(computation: Any) -> Iterator[tf.compat.v1.GraphDef]:
    """Yields the TensorFlow graphs in a TFF computation, in order."""
    pending = [building_block(computation)]
    while pending:
        block = pending.pop()
        pending += reversed(list(block.children()))
        if type(block).__name__ == "CompiledComputation" and block.proto.HasField("tensorflow"):
            graph = tf.compat.v1.GraphDef()
            block.proto.tensorflow.graph_def.Unpack(graph)
            yield graph


def nodes_of(graph: tf.compat.v1.GraphDef) -> Iterator[Any]:
    """Yields the nodes of a graph and of its functions."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def is_repeatable(graph: tf.compat.v1.GraphDef) -> bool:
    """Whether a graph's results follow from its inputs: no unseeded draw and no call to Python."""
    ops = _ops(graph) - {"StatefulPartitionedCall"}
    return not any(op.startswith(_STATEFUL_DRAWS + _FROM_OUTSIDE) for op in ops)


def calls_python(graph: tf.compat.v1.GraphDef) -> bool:
    """Whether a graph calls a Python function, which could keep state between its calls."""
    return any(op.startswith(_PYTHON_CALLS) for op in _ops(graph))


def _ops(graph: tf.compat.v1.GraphDef) -> set[str]:
    return {node.op for node in nodes_of(graph) if KEYED_DRAW not in node.name}


def has_seeded_stream(graph: tf.compat.v1.GraphDef) -> bool:
    """Whether a stateful draw has a fixed seed, so that its values follow from earlier calls."""
    draws = (node for node in nodes_of(graph) if node.op.startswith(_STATEFUL_DRAWS))
    return any(
        name in node.attr and node.attr[name].i for node in draws for name in ("seed", "seed2")
    )


class _Hasher:
    def __init__(self, library: Any) -> None:
        self._functions = {function.signature.name: function for function in library.function}
        self._hashes: dict[str, str] = {}

    def of_nodes(
        self, nodes: Iterable[Any], arguments: Mapping[str, str], results: Sequence[str]
    ) -> str:
        by_name = {node.name: node for node in nodes}
        # Variables and placeholders look alike, and only their order tells them apart.
        sources = (n for n in by_name.values() if n.op in ("VarHandleOp", "Placeholder"))
        ordinals = {node.name: number for number, node in enumerate(sources)}
        hashes = dict(arguments)

        def tensor(reference: str) -> tuple[str, str]:
            name, _, output = reference.lstrip("^").partition(":")
            return hashes[name], output or "0"

        inputs = {name: _inputs(node) for name, node in by_name.items()}
        needs = {name: [r.lstrip("^").split(":")[0] for r in refs] for name, refs in inputs.items()}
        for name in graphlib.TopologicalSorter(needs).static_order():
            if name in by_name:
                node = by_name[name]
                data = [tensor(each) for each in inputs[name] if not each.startswith("^")]
                after = sorted(tensor(each) for each in inputs[name] if each.startswith("^"))
                hashes[name] = _sha256(
                    node.op, ordinals.get(name), self._attributes(node), data, after
                )
        # A constant counts through the nodes that use it, which leaves out assertions' messages.
        work = sorted(hashes[name] for name, node in by_name.items() if node.op != "Const")
        return _sha256(work, list(map(tensor, results)))

    def _attributes(self, node: Any) -> list[Any]:
        described = []
        for name, value in sorted(node.attr.items()):
            if not name.startswith("_") and name not in _LABELS:
                called = [value.func] if value.HasField("func") else value.list.func
                content = [self._function(each.name) for each in called] or hashlib.sha256(
                    value.SerializeToString(deterministic=True)
                ).hexdigest()
                described.append((name, content))
        return described

    def _function(self, name: str) -> str:
        if name not in self._hashes:
            function = self._functions[name]
            signature = function.signature
            arguments = {a.name: f"{i} {a.type}" for i, a in enumerate(signature.input_arg)}
            results = [function.ret[output.name] for output in signature.output_arg]
            self._hashes[name] = self.of_nodes(function.node_def, arguments, results)
        return self._hashes[name]


def _inputs(node: Any) -> Sequence[str]:
    """An assertion's message names layers, and changes no result."""
    return node.input[:1] if node.op == "Assert" else node.input


def _sha256(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
