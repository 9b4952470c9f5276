"""Runs a round's blocks on Ray's workers, and reruns those whose worker was lost."""

import collections
import copy
import dataclasses
import functools
import heapq
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray
import tensorflow as tf
from ray import exceptions

from tff_adaptive.errors import UserError
from tff_adaptive.runtime import blocks, graphs, values
from tff_adaptive.runtime.features import Features
from tff_adaptive.runtime.ray import node, worker
from tff_adaptive.runtime.ray.data import Store

# One runs while the next one's inputs arrive.
_BLOCKS_PER_WORKER = 2
# Finished blocks wait their turn to be merged, so only so many for each worker may be under way.
_BLOCKS_AHEAD = 3
_ATTEMPTS = 4
_PATIENCE_SECONDS = 120
_WORKER_FAILURES = (
    exceptions.RayActorError,
    exceptions.ObjectLostError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
)


@dataclasses.dataclass(eq=False)
class _Worker:
    """A worker. It is given blocks only while it has no `health_check` pending."""

    actor: Any
    health_check: Any
    graphs: set[int] = dataclasses.field(default_factory=set)
    has_answered: bool = False


class RayWorkers:
    """Runs blocks on `count` Ray actors, by default one for each of the cluster's cores.

    A block's sums follow from its inputs alone, and each block is yielded once, so it makes no
    difference which worker ran it or how often it was begun.
    """

    def __init__(self, count: int | None, say: Callable[[str], None]) -> None:
        self._count, self._say = count, say
        # In the actor's own environment, as TensorFlow reads its settings when it is imported.
        self._actor_class = ray.remote(  # type: ignore[call-overload]
            num_cpus=1,
            enable_task_events=False,
            runtime_env=node.runtime_env(worker.process_settings()),
        )(worker.Worker)
        self._workers: list[_Worker] = []
        self._graphs: dict[graphs.Graph, tuple[int, Any]] = {}
        self._store = Store()
        self._failed_starts = 0
        self._start_missing()

    def close(self) -> None:
        """Ends the workers and frees what they were sent."""
        if ray.is_initialized():  # Otherwise `ray.kill` would start a Ray.
            for member in self._workers:
                ray.kill(member.actor)
        self._workers, self._graphs, self._store = [], {}, Store(0)

    def run(
        self,
        work: graphs.Graph,
        task: blocks.Task,
        arguments: values.Arguments,
        masker: Callable[[int], Any],
    ) -> Iterator[blocks.PartialSums]:
        cut = blocks.cut(arguments.cohort_size)
        if not cut:
            return
        if not ray.is_initialized():
            raise UserError("Ray was shut down during the run. Continue with --resume.")
        self._start_missing()
        self._store.begin_round(arguments)
        zero = [worker.Zeros.in_place_of(array) for array in task.zero]
        broadcast = ray.put(dataclasses.replace(task, zero=zero))

        def send(member: _Worker, number: int) -> tuple[Any, list[Features]]:
            number_of = functools.partial(self._send_graph, member)
            given = [arguments.of_client(i) for i in cut[number]]
            inputs, sources, awaited = self._store.pack(given, number_of)
            clients = list(zip(inputs, map(masker, cut[number]), strict=True))
            return member.actor.run.remote(number_of(work), broadcast, clients, *sources), awaited

        yield from self._in_order(len(cut), send)

    def _send_graph(self, member: _Worker, graph: graphs.Graph) -> int:
        """Returns the number by which the worker knows the graph from now on."""
        if graph not in self._graphs:
            _check_portable(graph)
            self._graphs[graph] = len(self._graphs), ray.put(graph)
        number, definition = self._graphs[graph]
        if number not in member.graphs:
            member.actor.add_graph.remote(number, definition)
            member.graphs.add(number)
        return number

    def _in_order(
        self, count: int, send: Callable[[_Worker, int], tuple[Any, list[Features]]]
    ) -> Iterator[blocks.PartialSums]:
        waiting, attempts = list(range(count)), collections.Counter[int]()
        running: dict[Any, tuple[_Worker, int, list[Features]]] = {}
        finished: dict[int, blocks.PartialSums] = {}
        for turn in range(count):
            while turn not in finished:
                ready = [member for member in self._workers if member.health_check is None]
                loads = collections.Counter(member for member, *_ in running.values())
                for depth in range(_BLOCKS_PER_WORKER):
                    for member in ready:
                        due = waiting and waiting[0] < turn + _BLOCKS_AHEAD * len(ready)
                        if due and loads[member] <= depth:
                            number = heapq.heappop(waiting)
                            answer, awaited = send(member, number)
                            running[answer] = member, number, awaited
                for answer in self._answers(list(running)):
                    member, number, awaited = running.pop(answer)
                    try:
                        finished[number] = _sums(answer, awaited)
                    except _WORKER_FAILURES as loss:
                        attempts[number] += 1
                        if attempts[number] == _ATTEMPTS:
                            raise UserError(
                                f"Ray lost {_ATTEMPTS} workers in a row on the same clients. If "
                                f"memory ran out, lower --workers or --batch_size. {loss}"
                            ) from None
                        heapq.heappush(waiting, number)
                        self._replace(member)
            # A copy, since the original lies in Ray's memory and the result may outlive that.
            yield copy.deepcopy(finished.pop(turn))

    def _answers(self, running: list[Any]) -> list[Any]:
        """Waits for a reply from any worker, and returns those of `running` that have ended."""
        checked = {m.health_check: m for m in self._workers if m.health_check is not None}
        awaited, deadline = [*running, *checked], time.monotonic() + _PATIENCE_SECONDS
        while not ray.wait(awaited, timeout=1)[0]:
            if not running and time.monotonic() > deadline:
                raise UserError(
                    f"Ray has had no worker for this run in {_PATIENCE_SECONDS} seconds. Add a "
                    "node or free some of the cluster's cores, then continue with --resume."
                )
        ended = ray.wait(awaited, num_returns=len(awaited), timeout=0)[0]
        for answer in ended:
            if answer in checked:
                self._admit(checked[answer], answer)
        return [answer for answer in ended if answer not in checked]

    def _admit(self, member: _Worker, answer: Any) -> None:
        try:
            theirs = ray.get(answer)
        except exceptions.RayError as error:
            self._failed_starts += not member.has_answered
            if self._failed_starts >= _ATTEMPTS * len(self._workers) or _is_faulty_start(error):
                raise UserError(
                    "A Ray worker could not start. Every node needs this package and its "
                    f"dependencies installed. {str(error).strip()[-1000:]}"
                ) from None
            self._replace(member)
            return
        for name, version in worker.versions().items():
            if theirs.get(name) != version:
                raise UserError(
                    f"A Ray node has {name} {theirs.get(name)}, and this machine has {version}. "
                    "Install the same versions on every node."
                )
        member.health_check, member.has_answered, self._failed_starts = None, True, 0

    def _replace(self, lost: _Worker) -> None:
        if lost not in self._workers:
            return
        self._say("A Ray worker was lost. Its clients will run again, with the same result.")
        ray.kill(lost.actor)
        self._workers.remove(lost)
        # Its whole node may be gone, so the others must show that they are alive.
        for member in self._workers:
            if member.health_check is None:
                member.health_check = member.actor.versions.remote()
        self._start_missing()

    def _start_missing(self) -> None:
        """Requests the missing workers. Rounds continue without any that Ray has no core for."""
        wanted = self._count or max(1, int(ray.cluster_resources().get("CPU", 0)))
        while len(self._workers) < wanted:
            actor = self._actor_class.remote()
            self._workers.append(_Worker(actor, actor.versions.remote()))


def _sums(answer: Any, awaited: list[Features]) -> blocks.PartialSums:
    """Returns a block's sums, and keeps the features that came with them."""
    try:
        sums, computed = ray.get(answer)
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, (UserError, *_WORKER_FAILURES)):
            raise error.cause from None
        raise
    for features, found in zip(awaited, computed, strict=True):
        features.cache.keep(features.key, found)
    return sums


def _is_faulty_start(error: Exception) -> bool:
    """Whether the worker's set-up raised an error, which it would at every try."""
    return isinstance(error, exceptions.RuntimeEnvSetupError) or bool(
        getattr(error, "actor_init_failed", False)
    )


def _check_portable(work: graphs.Graph) -> None:
    graph = tf.compat.v1.GraphDef.FromString(work.definition)
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    if any("PyFunc" in step.op for body in bodies for step in body):
        raise UserError(
            "The model or loss calls tf.py_function or tf.numpy_function, whose Python cannot go "
            "to Ray's workers. Write it with TensorFlow's operations, or use --runtime=local."
        )
