"""A TensorFlow function as one flat list of nodes, for rewriting in place."""

import collections
import graphlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tff_adaptive import tf_internals

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# A FunctionDef and a NodeDef. In a function, a tensor is an argument's name or `node:output:index`,
# and an input `^node` only waits for that node.
Function = Any
Node = Any


def producer(reference: str) -> str:
    """Returns the name of the node or the argument behind an input."""
    return reference.lstrip("^").split(":")[0]


def operands(node: Node) -> list[str]:
    return [each for each in node.input if not each.startswith("^")]


def waits(node: Node) -> list[str]:
    return [each for each in node.input if each.startswith("^")]


def in_order(function: Function) -> list[Node]:
    """Returns the nodes so that each comes after its inputs."""
    nodes = {node.name: node for node in function.node_def}
    needs = {name: list(map(producer, nodes[name].input)) for name in sorted(nodes)}
    return [nodes[n] for n in graphlib.TopologicalSorter(needs).static_order() if n in nodes]


def make_node(name: str, op: str, inputs: Sequence[str], **attributes: Any) -> Node:
    """Returns a node. Attributes are given as the fields of an `AttrValue`."""
    values = {key: tf.compat.v1.AttrValue(**value) for key, value in attributes.items()}
    return tf.compat.v1.NodeDef(name=name, op=op, input=inputs, attr=values)


class Body:
    """A copy of `function`, with the calls that `may_inline` replaced by what they call.

    A layer and its gradient are traced as functions of their own, and only in one list can it be
    seen which of their results nothing uses.
    """

    def __init__(
        self,
        function: Function,
        library: Mapping[str, Function],
        may_inline: Callable[[Node], bool],
    ) -> None:
        self._function, self._library, self._may_inline = function, library, may_inline
        self.nodes: dict[str, Node] = {}
        arguments = [argument.name for argument in function.signature.input_arg]
        self._results = self._add(function, None, arguments)
        self._prune()

    def _add(self, function: Function, call: Node, arguments: list[str]) -> dict[str, str]:
        """Adds the nodes of `function` in place of `call`, and returns its results by name."""
        prefix = f"{call.name}/inlined/" if call else ""
        names = [argument.name for argument in function.signature.input_arg]
        aliases = dict(zip(names, arguments, strict=True))
        last = {producer(result) for result in function.ret.values()} if call else ()
        effects = {node.name for node in function.node_def if _has_effects(node)}
        ordered, inlined = set(function.control_ret.values()), set()
        finished = [f"^{prefix}{name}" for name in sorted(effects | ordered)]

        def renamed(reference: str) -> str:
            if not reference.startswith("^"):
                return aliases.get(reference) or prefix + reference
            name = reference[1:]
            return f"^{producer(aliases[name])}" if name in names else f"^{prefix}{name}"

        for original in in_order(function):
            node = tf.compat.v1.NodeDef()
            node.CopyFrom(original)
            node.name, node.input[:] = prefix + node.name, map(renamed, original.input)
            node.attr.pop("_class", None)  # Placement beside a node, by its old name.
            if call and _has_effects(node):
                node.input.extend(waits(call))
            # Outside `tf.function`, only a call's results put its effects in order.
            is_safe = original.name in ordered or original.name not in effects
            if node.op in CALLS and is_safe and self._may_inline(node):
                inlined.add(original.name)
                callee = self._library[node.attr["f"].func.name]
                results = self._add(callee, node, operands(node))
                for i, result in enumerate(callee.signature.output_arg):
                    aliases[f"{original.name}:output:{i}"] = results[result.name]
                continue
            if node.op == "Identity" and (original.name in last or not waits(node)):
                # Results wait for a function's effects. Whatever needs those waits for the call.
                aliases[f"{original.name}:output:0"] = node.input[0]
                finished += waits(node)
            self.nodes[node.name] = node
        if not call:
            return {n: renamed(r) if producer(r) in inlined else r for n, r in function.ret.items()}
        self.nodes[call.name] = make_node(call.name, "NoOp", [*finished, *waits(call)])
        return {name: renamed(result) for name, result in function.ret.items()}

    def _prune(self) -> None:
        """Drops the nodes that neither a result nor an effect needs."""
        pending = [*self._results.values(), *self._function.control_ret.values()]
        pending += [name for name, node in self.nodes.items() if _has_effects(node)]
        needed = set()
        while pending:
            name = producer(pending.pop())
            if name in self.nodes and name not in needed:
                needed.add(name)
                pending += self.nodes[name].input
        self.nodes = {name: node for name, node in self.nodes.items() if name in needed}

    def users(self) -> dict[str, list[Node | None]]:
        """Returns the nodes that read or wait for each node. None is the function's caller."""
        found = collections.defaultdict[str, list[Node | None]](list)
        for node in self.nodes.values():
            for reference in node.input:
                found[producer(reference)].append(node)
        for reference in (*self._results.values(), *self._function.control_ret.values()):
            found[producer(reference)].append(None)
        return found

    def redirect(self, tensors: Mapping[str, str]) -> None:
        """Makes whatever reads a node that `tensors` names read the tensor given for it."""

        def moved(reference: str) -> str:
            return tensors.get(reference.split(":")[0], reference)

        for node in self.nodes.values():
            node.input[:] = map(moved, list(node.input))
        self._results = {name: moved(result) for name, result in self._results.items()}

    def passes_through(self) -> list[bool]:
        """For a loop's body, returns whether each argument is handed on as it came."""
        signature, kept = self._function.signature, []
        for argument, result in zip(signature.input_arg, signature.output_arg, strict=True):
            name = producer(self._results[result.name])
            while name in self.nodes and self.nodes[name].op == "Identity":
                name = producer(self.nodes[name].input[0])
            kept.append(name == argument.name)
        return kept

    def definition(self, name: str) -> Function:
        """Returns the function as it now stands."""
        self._prune()
        function = type(self._function)()
        function.CopyFrom(self._function)
        function.signature.name = name
        function.ret.update(self._results)
        del function.node_def[:]
        function.node_def.extend(self.nodes.values())
        return function


def _has_effects(node: Node) -> bool:
    definition = tf_internals.op_definition(node.op)
    return definition is None or definition.is_stateful
