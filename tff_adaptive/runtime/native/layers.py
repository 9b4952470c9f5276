"""Finds the products, convolutions and poolings of a function that a kernel computes faster."""

import dataclasses
import math
from collections.abc import Sequence

import tensorflow as tf

from tff_adaptive.runtime.native import bodies
from tff_adaptive.runtime.native.bodies import Body, Node
from tff_adaptive.runtime.native.shapes import Specs

_LANES = 8
# With less than this, Winograd's transforms cost more than the products that they save.
_FEWEST_CHANNELS = 16
# Transforming the filter pays if an image has an output pixel for this many pairs of channels.
_PAIRS_FOR_A_PIXEL = 256
# With more channels than this, oneDNN's own convolution is as fast as a product with patches.
_MOST_PATCH_CHANNELS = 16
# The lengths of a filter's row for which skipping a pooled gradient's zeros pays.
_POOLED_RUNS = range(48, 400, _LANES)


@dataclasses.dataclass(frozen=True)
class _Facts:
    """What is known of a function's tensors, before any node is replaced."""

    nodes: dict[str, Node]
    specs: Specs

    def shape(self, tensor: str) -> tf.TensorShape:
        return self.specs(tensor).shape

    def is_pooled(self, gradient: str) -> bool:
        """Whether `gradient` comes back through a max pooling that makes most of it 0."""
        node = self.nodes.get(bodies.producer(gradient))
        if node is not None and node.op in ("ReluGrad", "TanhGrad"):
            return self.is_pooled(node.input[node.op == "TanhGrad"])
        if node is None or node.op != "MaxPoolGrad":
            return False
        return math.prod(node.attr["strides"].list.i) >= 4


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """A kernel of the C file `source`. If it `activates`, it can add a bias and apply a ReLU."""

    source: str
    name: str
    inputs: list[str]
    options: list[int]
    activates: bool = False


def replace_layers(body: Body, specs: Specs) -> set[str]:
    """Puts kernels in place of the nodes that suit one, and returns the C files that they need."""
    facts = _Facts(dict(body.nodes), specs)
    users, sources, renamed = body.users(), set(), {}

    def follower(node: Node, op: str) -> Node | None:
        """Returns the only user of `node`, if it is an `op` that takes `node` first."""
        user, *others = users[node.name] or [None]
        if user is None or others or user.op != op or bodies.waits(user) or not _is_plain(user):
            return None
        return user if bodies.producer(user.input[0]) == node.name else None

    for node in list(body.nodes.values()):
        kernel = node.op in _FINDERS and _is_plain(node) and _FINDERS[node.op](node, facts)
        if not kernel:
            continue
        last, inputs, relu = node, list(kernel.inputs), False
        if kernel.activates and (bias := follower(last, "BiasAdd")):
            last, inputs = bias, [*inputs, bias.input[1]]
        if kernel.activates and (activation := follower(last, "Relu")):
            last, relu = activation, True
        undo = follower(node, "ReluGrad") if node.op == "MaxPoolGrad" else None
        if undo and undo.input[1] == node.input[0]:
            last, relu = undo, True
        sources.add(kernel.source)
        renamed[last.name] = f"{last.name}:output:0"
        body.nodes[last.name] = kernel_node(
            last.name,
            f"tff_adaptive_{kernel.name}",
            [*inputs, *bodies.waits(node)],
            [*kernel.options, relu],
        )
    body.redirect(renamed)
    return sources


def kernel_node(name: str, kernel: str, inputs: list[str], options: list[int]) -> Node:
    """Returns a node that computes one float32 tensor from others with the C function `kernel`."""
    types = [tf.float32.as_datatype_enum for each in inputs if not each.startswith("^")]
    return bodies.make_node(
        name,
        "TffAdaptiveLayer",
        inputs,
        types={"list": {"type": types}},
        kernel={"s": kernel.encode()},
        options={"list": {"i": options}},
    )


def _is_plain(node: Node) -> bool:
    """Whether `node` works on float32, with channels last and no dilation."""
    attributes = dict(node.attr)
    return (
        attributes["T"].type == tf.float32.as_datatype_enum
        and ("data_format" not in attributes or attributes["data_format"].s == b"NHWC")
        and ("dilations" not in attributes or set(attributes["dilations"].list.i) == {1})
    )


def _product(node: Node, facts: _Facts) -> _Kernel | None:
    turned = [name in node.attr and node.attr[name].b for name in ("transpose_a", "transpose_b")]
    return _Kernel("products", "product", node.input[:2], [*turned], activates=True)


def _convolution(node: Node, facts: _Facts) -> _Kernel | None:
    return _convolving(
        node, facts, "", node.input[:2], facts.shape(node.input[0]), facts.shape(node.input[1])
    )


def _input_gradient(node: Node, facts: _Facts) -> _Kernel | None:
    _, weights, gradient = node.input[:3]
    images = facts.shape(f"{node.name}:output:0")
    return _convolving(
        node, facts, "_input_gradient", [gradient, weights], images, facts.shape(weights)
    )


def _filter_gradient(node: Node, facts: _Facts) -> _Kernel | None:
    images, _, gradient = node.input[:3]
    weights = facts.shape(f"{node.name}:output:0")
    return _convolving(
        node, facts, "_filter_gradient", [gradient, images], facts.shape(images), weights
    )


def _convolving(
    node: Node,
    facts: _Facts,
    suffix: str,
    inputs: list[str],
    images: tf.TensorShape,
    weights: tf.TensorShape,
) -> _Kernel | None:
    if not weights.is_fully_defined() or not weights.num_elements():
        return None
    rows, columns, channels, filters = weights
    windows = _windows(node, images, (rows, columns), filters)
    if not windows or images[3] != channels:  # The channels differ if they are in groups.
        return None
    run = columns * channels
    if suffix and facts.is_pooled(inputs[0]) and run in _POOLED_RUNS:
        source = "pooled"
    elif (
        (rows, columns, *node.attr["strides"].list.i[1:3]) == (3, 3, 1, 1)
        and min(channels, filters) >= _FEWEST_CHANNELS
        and not (channels % _LANES or filters % _LANES)
        and min(windows[3:5]) >= 4
        and channels * filters <= _PAIRS_FOR_A_PIXEL * math.prod(windows[3:5])
    ):
        source = "winograd"
    elif channels <= _MOST_PATCH_CHANNELS:
        source = "patches"
    else:
        return None
    return _Kernel(source, source + suffix, inputs, windows, activates=not suffix)


def _pooling(node: Node, facts: _Facts) -> _Kernel | None:
    images, (examples, *size, channels) = facts.shape(node.input[0]), node.attr["ksize"].list.i
    if images.rank != 4 or not images[3] or images[3] % _LANES or (examples, channels) != (1, 1):
        return None
    windows = _windows(node, images, size, images[3])
    if not windows or node.attr["padding"].s != b"VALID":
        return None
    name = "pool" if node.op == "MaxPool" else "pool_gradient"
    return _Kernel("pooling", name, bodies.operands(node), windows)


def _windows(node: Node, images: tf.TensorShape, size: Sequence[int], filters: int) -> list[int]:
    """Returns the fields of `Windows` in c/windows.h, or none if they are not all known."""
    padding, (examples, *steps, channels) = node.attr["padding"].s, node.attr["strides"].list.i
    known = images.rank == 4 and images[1:].num_elements()
    if not known or padding not in (b"SAME", b"VALID") or (examples, channels) != (1, 1):
        return []
    outputs, margins = [], []
    for length, window, step in zip(images[1:3], size, steps, strict=True):
        count = (length - (1 if padding == b"SAME" else window)) // step + 1
        outputs.append(count)
        margins.append(max((count - 1) * step + window - length, 0) // 2)
    return [*images[1:], *outputs, filters, *size, *steps, *margins] if min(outputs) > 0 else []


_FINDERS = {
    "MatMul": _product,
    "Conv2D": _convolution,
    "Conv2DBackpropInput": _input_gradient,
    "Conv2DBackpropFilter": _filter_gradient,
    "MaxPool": _pooling,
    "MaxPoolGrad": _pooling,
}
