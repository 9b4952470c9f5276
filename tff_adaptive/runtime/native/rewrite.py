"""Swaps kernels into the functions of a graph that train."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_adaptive.runtime.native import bodies, layers, libraries, shapes, updates
from tff_adaptive.runtime.native.bodies import Body, Node
from tff_adaptive.runtime.native.shapes import Spec

# The C files in the order of loading, each with those that it needs.
_FILES = {
    "op": (),
    "sparse": (),
    "products": ("sparse",),
    "patches": ("sparse", "products"),
    "pooled": ("sparse", "products"),
    "winograd": ("sparse", "products"),
    "lstm": ("sparse", "products"),
    "pooling": (),
}
# The kernels that a function can name with `experimental_implements`, and their files.
_NAMED = {"tff_adaptive_lstm": "lstm", "tff_adaptive_lstm_gradient": "lstm"}
_FLOAT32 = tf.float32.as_datatype_enum


def with_kernels(graph: tf.Graph) -> tuple[Any, tuple[bytes, ...]]:
    """Returns a `GraphDef` that computes what `graph` does, and the libraries that it needs.

    Only a function that is handed variables is rewritten, with all that it calls. An aggregator
    has none, so clipping, rounding and noise stay TensorFlow's own.

    Raises:
      libraries.Unavailable: If there is something to swap, and the kernels are unavailable.
    """
    definition = graph.as_graph_def()
    rewriter = _Rewriter(definition.library)
    for node in definition.node:
        if _callees(node):
            inputs = list(map(shapes.spec_of, graph.get_operation_by_name(node.name).inputs))
            if any(each.is_variable for each in inputs):
                rewriter.descend(node, inputs)
    if not rewriter.files and not rewriter.generated:
        return graph.as_graph_def(), ()
    files = {"op", *rewriter.files, *(need for name in rewriter.files for need in _FILES[name])}
    sources = [libraries.source_of(name) for name in _FILES if name in files]
    return definition, libraries.build([*sources, *dict.fromkeys(rewriter.generated)])


def _callees(node: Node) -> list[Any]:
    """Returns the attributes that name the functions of a call, a loop or a branch."""
    names = ("f",) if node.op in bodies.CALLS else ("body", "then_branch", "else_branch")
    return [node.attr[name].func for name in names if name in node.attr]


class _Rewriter:
    """Adds rewritten copies to `library`. The originals stay, for XLA and datasets to call."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._functions = {function.signature.name: function for function in library.function}
        self.files: set[str] = set()
        self.generated: list[str] = []

    @functools.cached_property
    def _scratch(self) -> tf.Graph:
        with tf.Graph().as_default() as graph:
            functions = tf.compat.v1.GraphDef(
                library=self._library, versions=graph.graph_def_versions
            )
            tf.graph_util.import_graph_def(functions)
        return graph

    def descend(self, node: Node, inputs: Sequence[Spec]) -> None:
        """Points `node` at copies of its functions that are made for these inputs."""
        if self._is_for_xla(node):
            return
        for callee in _callees(node):
            body = self._body(callee.name)
            arguments = _arguments(node, body, inputs)
            try:
                specs = shapes.infer(body.definition(callee.name), arguments, self._scratch)
            except ValueError:  # Such as a branch that is never taken with these shapes.
                continue
            for inner in [each for each in body.nodes.values() if _callees(each)]:
                given = list(map(specs, bodies.operands(inner)))
                if kernel := self._named_kernel(inner):
                    self.files.add(_NAMED[kernel])
                    inner.CopyFrom(layers.kernel_node(inner.name, kernel, list(inner.input), []))
                elif not self._replace_update(inner, given):
                    self.descend(inner, given)
            self.files |= layers.replace_layers(body, specs)
            callee.name = f"{callee.name}_native_{len(self._library.function)}"
            self._library.function.append(body.definition(callee.name))

    def _named_kernel(self, node: Node) -> str | None:
        if node.op not in bodies.CALLS or set(node.attr["Tin"].list.type) != {_FLOAT32}:
            return None
        marks = self._functions[node.attr["f"].func.name].attr
        name = marks["_implements"].s.decode() if "_implements" in marks else None
        return name if name in _NAMED else None

    def _replace_update(self, node: Node, inputs: Sequence[Spec]) -> bool:
        if node.op not in bodies.CALLS or node.attr["Tout"].list.type:
            return False
        name = node.attr["f"].func.name
        update = updates.translate(self._body(name).definition(name), inputs)
        if update is None:
            return False
        self.generated.append(update.source)
        attributes = {
            "types": {"list": node.attr["Tin"].list},
            "kernel": {"s": update.name.encode()},
        }
        node.CopyFrom(bodies.make_node(node.name, "TffAdaptiveUpdate", node.input, **attributes))
        return True

    def _body(self, name: str) -> Body:
        def may_inline(call: Node) -> bool:
            # One without results may be an optimizer's step, which is replaced whole.
            has_results = bool(call.attr["Tout"].list.type)
            return has_results and not self._is_for_xla(call) and not self._named_kernel(call)

        return Body(self._functions[name], self._functions, may_inline)

    def _is_for_xla(self, node: Node) -> bool:
        owners = [node, *(self._functions[callee.name] for callee in _callees(node))]
        return any("_XlaMustCompile" in o.attr and o.attr["_XlaMustCompile"].b for o in owners)


def _arguments(node: Node, body: Body, inputs: Sequence[Spec]) -> Sequence[Spec]:
    """Returns what holds of a function's arguments every time that `node` runs it."""
    if node.op in bodies.CALLS:
        return inputs
    if "body" not in node.attr:
        return inputs[1:]  # After the condition.
    declared = list(node.attr["output_shapes"].list.shape) or [None] * len(inputs)
    return [
        spec if kept else Spec(tf.as_dtype(dtype), tf.TensorShape(shape))
        for spec, kept, dtype, shape in zip(
            inputs, body.passes_through(), node.attr["T"].list.type, declared, strict=True
        )
    ]
