"""Makes a kernel of a function that only updates variables element by element, as optimizers do.

TensorFlow makes a pass over the weights for each operation, and XLA one for each variable. This
makes one pass for a weight and all its moments. The code comes from the function's own graph, so
the rule is still written once, and each operation rounds as TensorFlow's does.

Gradients are read from memory: computing a dense layer's within this pass would save at most 4%.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_adaptive.runtime.native import bodies, loops
from tff_adaptive.runtime.native.bodies import Function, Node
from tff_adaptive.runtime.native.loops import Update, Value
from tff_adaptive.runtime.native.shapes import Spec

_ANY = {"AddV2": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Square": "{0} * {0}"}
_REAL = _ANY | {"RealDiv": "{0} / {1}", "Neg": "-{0}"}
_SCALAR = _REAL | {"Sqrt": "sqrt({0})", "Pow": "pow({0}, {1})"}
_VECTOR = _REAL | {
    "Sqrt": "root({0})",
    "Maximum": "maximum({0}, {1})",
    "Minimum": "minimum({0}, {1})",
}
_CHANGES = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}


class _Unsuited(Exception):
    pass


def translate(function: Function, specs: Sequence[Spec]) -> Update | None:
    """Returns the kernel for a function without results, or None if it does anything else."""
    try:
        reading = _Reading(function, specs)
    except _Unsuited:
        return None
    if not any(reading.values[value].shape for value in reading.changed.values()):
        return None
    return loops.write(reading.values, reading.changed)


class _Reading:
    """Runs a function on symbols. `changed` has the last value of each variable that it assigns."""

    def __init__(self, function: Function, specs: Sequence[Spec]) -> None:
        self.values: list[Value] = []
        self.changed: dict[int, int] = {}
        self._numbers: dict[Value, int] = {}
        self._tensors: dict[str, int] = {}
        self._variables: dict[str, tuple[int, int]] = {}
        for i, (argument, spec) in enumerate(zip(function.signature.input_arg, specs, strict=True)):
            start = self._known(spec.dtype, spec.shape, argument=i)
            if spec.is_variable:
                self._variables[argument.name] = i, start
            else:
                self._tensors[argument.name] = start
        for node in bodies.in_order(function):
            self._run(node, bodies.operands(node))

    def _run(self, node: Node, inputs: list[str]) -> None:
        if node.op.endswith("VariableOp") and inputs[0] in self._variables:
            argument, start = self._variables[inputs[0]]
            now = self.changed.get(argument, start)
            if node.op == "ReadVariableOp":
                self._tensors[f"{node.name}:value:0"] = now
                return
            if node.op != "AssignVariableOp" and node.op not in _CHANGES:
                raise _Unsuited
            new = self._tensor(inputs[1])
            if self.values[new].shape != self.values[start].shape:
                raise _Unsuited
            if node.op in _CHANGES:
                new = self._apply(_CHANGES[node.op], [now, new])
            self.changed[argument] = new
        elif node.op in ("Identity", "IdentityN"):
            for i, each in enumerate(inputs):
                self._tensors[f"{node.name}:output:{i}"] = self._tensor(each)
        elif node.op == "Const":
            self._tensors[node.name] = self._constant(node.attr["value"].tensor)
        elif node.op == "Cast":
            (part,), dtype = map(self._tensor, inputs), tf.as_dtype(node.attr["DstT"].type)
            cuts = "Truncate" in node.attr and node.attr["Truncate"].b
            if cuts or self.values[part].shape or not dtype.is_floating:
                raise _Unsuited
            self._tensors[node.name] = self._known(dtype, (), formula="{0}", parts=(part,))
        elif node.op != "NoOp":
            self._tensors[node.name] = self._apply(node.op, list(map(self._tensor, inputs)))

    def _tensor(self, reference: str) -> int:
        found = self._tensors.get(reference, self._tensors.get(bodies.producer(reference)))
        if found is None:
            raise _Unsuited
        return found

    def _constant(self, tensor: Any) -> int:
        if tensor.tensor_shape.dim or tf.as_dtype(tensor.dtype) not in loops.TYPES:
            raise _Unsuited
        number = tf.make_ndarray(tensor).item()
        if not math.isfinite(number):
            raise _Unsuited
        return self._known(
            tensor.dtype, (), formula=number.hex() if isinstance(number, float) else str(number)
        )

    def _apply(self, op: str, parts: list[int]) -> int:
        shapes = {self.values[part].shape for part in parts} - {()}
        dtype = self.values[parts[0]].dtype if parts else tf.string
        formulas = _VECTOR if shapes else _SCALAR if dtype.is_floating else _ANY
        if op not in formulas or len(shapes) > 1:
            raise _Unsuited
        if op in ("Maximum", "Minimum"):
            parts.sort(key=lambda part: self.values[part].shape)  # A bound goes first.
        return self._known(dtype, max(shapes, default=()), formula=formulas[op], parts=tuple(parts))

    def _known(self, dtype: Any, shape: Any, **fields: Any) -> int:
        """Returns a value's number. Equal values share one, as every weight's rates then do."""
        dtype, shape = tf.as_dtype(dtype), tf.TensorShape(shape)
        if not shape.is_fully_defined() or dtype not in (
            [tf.float32] if shape.rank else loops.TYPES
        ):
            raise _Unsuited
        value = Value(dtype, tuple(shape), **fields)
        if value not in self._numbers:
            self._numbers[value] = len(self.values)
            self.values.append(value)
        return self._numbers[value]
