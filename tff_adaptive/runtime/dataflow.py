"""Reads a TFF computation into a dataflow of TensorFlow steps.

The computation is interpreted once, on symbols. A structure is a tuple, a function is a Python
closure, and a tensor or sequence is a `Leaf`. A placed value is its member, so broadcasting and
zipping cost nothing, and what remains is a graph of steps in three phases: at the server before
the clients, at each client, and at the server after the clients' values have been aggregated.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.graph_hash import building_block
from tff_adaptive.runtime import embedding
from tff_adaptive.runtime.errors import UnsupportedComputation
from tff_adaptive.runtime.values import leaf_types

_Build = Callable[[list[tf.Tensor]], Sequence[tf.Tensor]]
_MASK_BOUNDS = ("mask_bounds", tff.TensorType(np.float64, [2]))


class Phase(enum.IntEnum):
    BEFORE = 0
    CLIENT = 1
    AFTER = 2


@dataclasses.dataclass(eq=False)
class Step:
    """TensorFlow work: `build` adds it to the current graph."""

    build: _Build
    inputs: list["Leaf"]


@dataclasses.dataclass(eq=False)
class Leaf:
    """Output number `index` of `step`, or a value fed from outside where there is no step."""

    type: tff.Type
    phase: Phase
    step: Step | None = None
    index: int = 0


@dataclasses.dataclass
class Fold:
    """Every aggregation in the clear, as one. The lists are parallel, a leaf per accumulator."""

    zero: list[Leaf] = dataclasses.field(default_factory=list)
    left: list[Leaf] = dataclasses.field(default_factory=list)
    right: list[Leaf] = dataclasses.field(default_factory=list)
    accumulated: list[Leaf] = dataclasses.field(default_factory=list)  # `left` and one client
    merged: list[Leaf] = dataclasses.field(default_factory=list)  # `left` and `right`
    total: list[Leaf] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class SecureSum:
    """One tensor that is summed securely. `parameter` is the intrinsic's second argument."""

    uri: str
    value: Leaf
    parameter: Leaf
    total: Leaf


def flatten(value: Any) -> list[Leaf]:
    """Returns the leaves of a symbolic value, in order."""
    if isinstance(value, Leaf):
        return [value]
    if callable(value):
        raise UnsupportedComputation("it passes a function where data is expected")
    return [leaf for element in value or () for leaf in flatten(element)]


def _pack(spec: tff.Type, leaves: Iterator[Leaf]) -> Any:
    if isinstance(spec, tff.FederatedType):
        return _pack(spec.member, leaves)
    if isinstance(spec, tff.StructType):
        return tuple(_pack(child, leaves) for child in spec.children())
    return next(leaves)


def _fed(spec: tff.Type, phase: Phase) -> Any:
    """Returns a value that is fed from outside."""
    if isinstance(spec, tff.FederatedType):
        return _fed(spec.member, phase if spec.all_equal else Phase.CLIENT)
    if isinstance(spec, tff.StructType):
        return tuple(_fed(child, phase) for child in spec.children())
    if not isinstance(spec, tff.TensorType | tff.SequenceType):
        raise UnsupportedComputation(f"it takes a value of type {spec}")
    return Leaf(spec, phase)


class Dataflow:
    """The steps that lead from a computation's `parameter` to its `result`."""

    def __init__(self, computation: tff.Computation) -> None:
        self.fold = Fold()
        self.secure_sums: list[SecureSum] = []
        # Broadcast values named `mask_bounds`: the fractions that may drop out and may collude.
        self.mask_bounds: list[Leaf] = []
        # The totals of summed values named `sent`: all that leaves a real site in the clear.
        self.sent: list[Leaf] = []
        self._at_clients = False
        spec = computation.type_signature.parameter
        argument = None if spec is None else _fed(spec, Phase.BEFORE)
        self.parameter = flatten(argument)
        self.result = flatten(self._read(building_block(computation), {})(argument))

    def _read(self, block: Any, scope: dict[str, Any]) -> Any:
        blocks = tff.framework
        if isinstance(block, blocks.Reference):
            return scope[block.name]
        if isinstance(block, blocks.Selection):
            return self._read(block.source, scope)[block.as_index()]
        if isinstance(block, blocks.Struct):
            return tuple(self._read(element, scope) for element in block)
        if isinstance(block, blocks.Call):
            argument = None if block.argument is None else self._read(block.argument, scope)
            return self._read(block.function, scope)(argument)
        if isinstance(block, blocks.Lambda):
            return lambda value: self._read(block.result, {**scope, block.parameter_name: value})
        if isinstance(block, blocks.Block):
            for name, value in block.locals:
                scope = {**scope, name: self._read(value, scope)}
            return self._read(block.result, scope)
        if isinstance(block, blocks.Intrinsic):
            return functools.partial(self._intrinsic, block.uri, block.type_signature)
        if isinstance(block, blocks.Literal):
            spec = block.type_signature
            return self._step(lambda _: [tf.constant(block.value, _dtype(spec))], (), spec)
        if isinstance(block, blocks.CompiledComputation) and block.proto.HasField("tensorflow"):
            build = functools.partial(embedding.embed, block.proto.tensorflow)
            return lambda value: self._step(build, value, block.type_signature.result)
        raise UnsupportedComputation(f"it holds a {type(block).__name__} that is not TensorFlow")

    def _step(self, build: _Build, argument: Any, result: tff.Type) -> Any:
        step = Step(build, flatten(argument))
        phase = max((leaf.phase for leaf in step.inputs), default=Phase.BEFORE)
        if self._at_clients:
            self._check_first_pass(step.inputs)
            phase = Phase.CLIENT
        leaves = (Leaf(spec, phase, step, i) for i, spec in enumerate(leaf_types(result)))
        return _pack(result, leaves)

    def _on_each_client(self, function: Callable[[Any], Any], argument: Any) -> Any:
        outside, self._at_clients = self._at_clients, True
        result = function(argument)
        self._at_clients = outside
        return result

    @staticmethod
    def _check_first_pass(leaves: list[Leaf]) -> None:
        if any(leaf.phase is Phase.AFTER for leaf in leaves):
            raise UnsupportedComputation(
                "it sends an aggregate back to the clients, which takes a second pass over them"
            )

    def _intrinsic(self, uri: str, signature: tff.FunctionType, argument: Any) -> Any:
        name = uri.removeprefix("federated_")
        if name == "broadcast" and isinstance(signature.result.member, tff.StructType):
            fields = zip(
                tff.structure.iter_elements(signature.result.member), argument, strict=True
            )
            self.mask_bounds += [value for field, value in fields if field == _MASK_BOUNDS]
        if name == "broadcast" or name.startswith(("zip_at_", "value_at_")):
            return argument
        if name in ("apply", "map_all_equal"):
            return argument[0](argument[1])
        if name == "map":
            return self._on_each_client(*argument)
        if name == "eval_at_server":
            return argument(None)
        if name == "eval_at_clients":
            return self._on_each_client(argument, None)
        if name == "aggregate":
            return self._aggregate(signature.parameter[2].result, *argument)
        if name in ("sum", "min", "max"):
            spec = signature.result.member
            total = self._reduce(name, argument, spec)
            if name == "sum" and isinstance(spec, tff.StructType):
                named = zip(tff.structure.name_list_with_nones(spec), total, strict=True)
                self.sent += flatten([value for field, value in named if field == "sent"])
            return total
        if name in ("mean", "weighted_mean"):
            return self._mean(name, argument, signature.result.member)
        if name in ("secure_sum", "secure_sum_bitwidth", "secure_modular_sum"):
            value, bound = argument
            return self._secure_sum(uri, value, bound, signature.result.member)
        raise UnsupportedComputation(f"it uses tff.{uri}")

    def _aggregate(
        self, spec: tff.Type, value: Any, zero: Any, accumulate: Any, merge: Any, report: Any
    ) -> Any:
        self._check_first_pass(flatten((value, zero)))
        left, right = _fed(spec, Phase.CLIENT), _fed(spec, Phase.CLIENT)
        total = _fed(spec, Phase.AFTER)
        self.fold.zero += flatten(zero)
        self.fold.left += flatten(left)
        self.fold.right += flatten(right)
        self.fold.accumulated += flatten(self._on_each_client(accumulate, (left, value)))
        self.fold.merged += flatten(self._on_each_client(merge, (left, right)))
        self.fold.total += flatten(total)
        return report(total)

    def _reduce(self, name: str, value: Any, spec: tff.Type) -> Any:
        operation = {"sum": tf.add, "min": tf.minimum, "max": tf.maximum}[name]
        specs = leaf_types(spec)
        if not all(tff.types.is_shape_fully_defined(leaf.shape) for leaf in specs):
            raise UnsupportedComputation(f"it takes the {name} of {spec}, whose shape is unknown")

        def identity(dtype: tf.DType) -> Any:
            if name == "sum":
                return 0
            return dtype.max if name == "min" else dtype.min

        def zero(_: list[tf.Tensor]) -> list[tf.Tensor]:
            return [tf.fill(s.shape, tf.constant(identity(_dtype(s)), _dtype(s))) for s in specs]

        def pairwise(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            return list(map(operation, tensors[: len(specs)], tensors[len(specs) :]))

        def combine(pair: Any) -> Any:
            return self._step(pairwise, pair, spec)

        start = self._step(zero, (), spec)
        return self._aggregate(spec, value, start, combine, combine, lambda total: total)

    def _mean(self, name: str, argument: Any, spec: tff.Type) -> Any:
        def weigh(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            if name == "mean":
                return [*tensors, tf.ones((), tf.float64)]
            *values, weight = tensors
            return [*(v * tf.cast(weight, v.dtype) for v in values), tf.cast(weight, tf.float64)]

        def divide(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            return [total / tf.cast(tensors[-1], total.dtype) for total in tensors[:-1]]

        pair = tff.StructType([spec, tff.TensorType(np.float64)])
        weighted = self._on_each_client(lambda value: self._step(weigh, value, pair), argument)
        return self._step(divide, self._reduce("sum", weighted, pair), spec)

    def _secure_sum(self, uri: str, value: Any, parameter: Any, spec: tff.Type) -> Any:
        values, parameters = flatten(value), flatten(parameter)
        self._check_first_pass(values + parameters)
        if len(parameters) == 1:
            parameters *= len(values)
        total = _fed(spec, Phase.AFTER)
        for leaves in zip(values, parameters, flatten(total), strict=True):
            self.secure_sums.append(SecureSum(uri, *leaves))
        return total


def _dtype(spec: tff.TensorType) -> tf.DType:
    return tf.as_dtype(spec.dtype)
