"""Runs several small clients in one call of TensorFlow, one after another. Needs no TFF.

The loop's body is the graph of one client, so each gets new variables and is clipped alone. Only
the running sums pass from one turn to the next, and they come out with the same bits as from a
call for each client.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.runtime.executor import AS_TOP_LEVEL
from tff_adaptive.runtime.graphs import Graph, Runner


class ClientLoop:
    """`work` takes `shared` broadcast values, a client's arguments, and one sum for each output.

    Attributes:
      suits: Whether the arguments are numbers, and only their first axes vary in length.
    """

    def __init__(self, work: Graph, shared: int) -> None:
        definition = tf.compat.v1.GraphDef.FromString(work.definition)
        attributes = {f"{node.name}:0": node.attr for node in definition.node}
        specs = [
            tf.TensorSpec(attributes[name]["shape"].shape, attributes[name]["dtype"].type)
            for name in work.inputs
        ]
        own = slice(shared, len(specs) - len(work.outputs))
        self.suits = all(
            spec.dtype != tf.string and (spec.shape.rank == 0 or spec.shape[1:].is_fully_defined())
            for spec in specs[own]
        ) and not any(node.op in ("Switch", "Merge") for node in definition.node)
        if self.suits:
            self._varies = [not spec.shape.is_fully_defined() for spec in specs[own]]
            needed = [name.partition(":")[0] for name in (*work.inputs, *work.outputs)]
            body = tf.compat.v1.graph_util.extract_sub_graph(definition, needed)
            self._runner = Runner(_looped(work, body, specs, own))

    def __call__(
        self,
        broadcast: Sequence[np.ndarray],
        clients: Sequence[Sequence[np.ndarray]],
        sums: Sequence[np.ndarray],
    ) -> list[np.ndarray]:
        """Returns the sums after `clients`."""
        joined = []
        for arrays, varies in zip(zip(*clients, strict=True), self._varies, strict=True):
            if varies:
                edges = list(itertools.accumulate(map(len, arrays), initial=0))
                joined += [np.concatenate(arrays), np.array(edges, np.int32)]
            else:
                joined.append(np.array(arrays))
        return self._runner([np.array(len(clients), np.int32), *broadcast, *joined, *sums])


def _looped(work: Graph, body: Any, specs: list[tf.TensorSpec], own: slice) -> Graph:
    fed = []

    def feed(dtype: tf.DType, shape: Any) -> tf.Tensor:
        fed.append(tf.compat.v1.placeholder(dtype, shape))
        return fed[-1]

    def joined(spec: tf.TensorSpec) -> Any:
        """Returns the function from a client's position to its value."""
        if spec.shape.is_fully_defined():
            stacked = feed(spec.dtype, [None, *spec.shape])
            return lambda i: tf.gather(stacked, i)
        rows, edges = feed(spec.dtype, spec.shape), feed(tf.int32, [None])
        starts, ends = edges[:-1, None], edges[1:, None]
        return lambda i: tf.strided_slice(rows, tf.gather(starts, i), tf.gather(ends, i))

    with tf.Graph().as_default() as graph:
        count = feed(tf.int32, ())
        broadcast = [feed(spec.dtype, spec.shape) for spec in specs[: own.start]]
        arguments = list(map(joined, specs[own]))
        start = [feed(spec.dtype, spec.shape) for spec in specs[own.stop :]]

        def one_client(i: tf.Tensor, sums: list[tf.Tensor]) -> Any:
            values = [*map(tf.identity, broadcast), *(of(i) for of in arguments), *sums]
            inputs = dict(zip(work.inputs, values, strict=True))
            return i + 1, tf.graph_util.import_graph_def(body, inputs, work.outputs)

        shapes = tf.TensorShape([]), [tf.TensorShape(None)] * len(start)
        _, sums = tf.while_loop(
            lambda i, _: i < count, one_client, (0, start), shapes, 1, name=AS_TOP_LEVEL
        )
    inputs, outputs = (tuple(tensor.name for tensor in side) for side in (fed, sums))
    return Graph(graph.as_graph_def().SerializeToString(), inputs, outputs, work.libraries)
