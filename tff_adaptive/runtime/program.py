"""Compiles a dataflow into four TensorFlow graphs: before, work, merge and after."""

import concurrent.futures
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.runtime import ahead, values
from tff_adaptive.runtime.dataflow import Dataflow, Leaf, Phase, Step
from tff_adaptive.runtime.embedding import node_name
from tff_adaptive.runtime.graphs import Graph, Runner

Known = dict[Leaf, np.ndarray]
Names = tuple[str, ...]
# Gives a graph's `GraphDef`, and the libraries that it needs.
Finish = Callable[[tf.Graph], tuple[Any, tuple[bytes, ...]]]


def as_it_is(graph: tf.Graph) -> tuple[Any, tuple[bytes, ...]]:
    return graph.as_graph_def(), ()


class Program:
    """A computation, ready to run.

    `work` takes the broadcast, a client's arguments and the accumulators. It gives the new
    accumulators and then the client's tensors for the secure sums.

    Args:
      speed_up: Turns the clients' graph into the one that is run.
    """

    def __init__(self, computation: tff.Computation, speed_up: Finish = as_it_is) -> None:
        values.check_returnable(computation.type_signature.result)
        self.flow = flow = Dataflow(computation)
        fold, secure = flow.fold, flow.secure_sums
        self.server_inputs = [leaf for leaf in flow.parameter if leaf.phase is Phase.BEFORE]
        client_inputs = [leaf for leaf in flow.parameter if leaf.phase is Phase.CLIENT]

        work_outputs = fold.accumulated + [each.value for each in secure]
        offered = _earlier(work_outputs, Phase.CLIENT)
        work = _graph(offered + client_inputs + fold.left, work_outputs, speed_up)
        self.broadcast, self.work = _without_unread(offered, work)
        merge_constants = _earlier(fold.merged, Phase.CLIENT)
        self.merge = Stage(merge_constants + fold.left + fold.right, fold.merged)

        kept = _earlier(flow.result, Phase.AFTER)
        late = [leaf for leaf in flow.result if leaf.phase is Phase.AFTER and leaf.step]
        self.after = LateStage(kept, fold.total + [each.total for each in secure], late)
        wanted = self.broadcast + merge_constants + kept + fold.zero
        wanted += [each.parameter for each in secure] + flow.mask_bounds
        self.before = Stage(self.server_inputs, _unique(leaf for leaf in wanted if leaf.step))


class Stage:
    """A graph that runs at the server, on values looked up by leaf."""

    def __init__(self, inputs: list[Leaf], outputs: list[Leaf]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._runner = Runner(_graph(inputs, outputs))

    def __call__(self, known: Known) -> Known:
        arrays = self._runner([known[leaf] for leaf in self._inputs])
        return dict(zip(self._outputs, arrays, strict=True))


class LateStage:
    """A `Stage` of which some inputs, `awaited`, are the clients' sums."""

    def __init__(self, given: list[Leaf], awaited: list[Leaf], outputs: list[Leaf]) -> None:
        self._given, self._awaited, self._outputs = given, awaited, outputs
        graph, (inputs, results) = _built(given + awaited, outputs)
        early = tuple(ahead.independent_of(graph, inputs[len(given) :] + results))
        definition = graph.as_graph_def().SerializeToString()
        self._early = Runner(Graph(definition, inputs[: len(given)], early))
        self._rest = Runner(Graph(definition, inputs + early, results))

    @contextlib.contextmanager
    def begun(self, known: Known) -> Iterator[Callable[[Known], Known]]:
        """Computes what needs no sum on another thread. Yields the function that does the rest."""
        given = [known[leaf] for leaf in self._given]
        with concurrent.futures.ThreadPoolExecutor(1, "server") as thread:
            early = thread.submit(self._early, given).result if self._early.graph.outputs else list

            def finish(sums: Known) -> Known:
                arrays = self._rest([*given, *(sums[leaf] for leaf in self._awaited), *early()])
                return dict(zip(self._outputs, arrays, strict=True))

            yield finish


def _unique(leaves: Iterable[Leaf]) -> list[Leaf]:
    return list(dict.fromkeys(leaves))


def _earlier(outputs: Sequence[Leaf], phase: Phase) -> list[Leaf]:
    """Returns the leaves of earlier phases that `outputs` need."""
    found, seen = [], set()
    pending = list(reversed(outputs))
    while pending:
        leaf = pending.pop()
        if leaf.phase < phase:
            found.append(leaf)
        elif leaf.step and leaf.step not in seen:
            seen.add(leaf.step)
            pending += reversed(leaf.step.inputs)
    return _unique(found)


def _without_unread(broadcast: list[Leaf], work: Graph) -> tuple[list[Leaf], Graph]:
    """Drops those of `work`'s first inputs that it never reads, such as a backbone's weights."""
    inputs_of = {n.name: n.input for n in tf.compat.v1.GraphDef.FromString(work.definition).node}
    read, pending = set(), list(work.outputs)
    while pending:
        if (name := node_name(pending.pop())) not in read:
            read.add(name)
            pending += inputs_of[name]
    named = zip(broadcast, work.inputs, strict=False)
    kept = {leaf: name for leaf, name in named if node_name(name) in read}
    inputs = (*kept.values(), *work.inputs[len(broadcast) :])
    return list(kept), dataclasses.replace(work, inputs=inputs)


def _graph(inputs: Sequence[Leaf], outputs: Sequence[Leaf], finish: Finish = as_it_is) -> Graph:
    graph, names = _built(inputs, outputs)
    definition, libraries = finish(graph)
    return Graph(definition.SerializeToString(), *names, libraries)


def _built(inputs: Sequence[Leaf], outputs: Sequence[Leaf]) -> tuple[tf.Graph, tuple[Names, Names]]:
    """Returns a graph, and the names of its input and output tensors."""
    with tf.Graph().as_default() as graph:
        placeholders = [_placeholder(leaf.type) for leaf in inputs]
        tensors = {
            leaf: _decode(placeholder, leaf.type)
            for leaf, placeholder in zip(inputs, placeholders, strict=True)
        }
        built: dict[Step, Sequence[tf.Tensor]] = {}

        def tensor(leaf: Leaf) -> tf.Tensor:
            if leaf in tensors:
                return tensors[leaf]
            assert leaf.step is not None
            if leaf.step not in built:
                built[leaf.step] = leaf.step.build([tensor(each) for each in leaf.step.inputs])
            return built[leaf.step][leaf.index]

        results = [_encode(tensor(leaf), leaf.type) for leaf in outputs]
    return graph, (tuple(each.name for each in placeholders), tuple(each.name for each in results))


def _placeholder(spec: tff.Type) -> tf.Tensor:
    if isinstance(spec, tff.SequenceType):
        return tf.compat.v1.placeholder(tf.string, ())
    return tf.compat.v1.placeholder(tf.as_dtype(spec.dtype), spec.shape)


def _decode(fed: tf.Tensor, spec: tff.Type) -> tf.Tensor:
    return tf.raw_ops.DatasetFromGraph(graph_def=fed) if isinstance(spec, tff.SequenceType) else fed


def _encode(tensor: tf.Tensor, spec: tff.Type) -> tf.Tensor:
    if isinstance(spec, tff.SequenceType):
        return tf.raw_ops.DatasetToGraphV2(input_dataset=tensor)
    return tf.identity(tensor)
