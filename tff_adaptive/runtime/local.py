"""The in-process TFF execution context: a client per core, folded into running sums."""

import collections
import concurrent.futures
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.runtime import blocks, graphs, process, values
from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.runtime.dataflow import Phase
from tff_adaptive.runtime.native import libraries, rewrite
from tff_adaptive.runtime.program import Known, Program, as_it_is
from tff_adaptive.runtime.secure_sums import SecureSums
from tff_adaptive.secagg.session import Bounds

_LOG = logging.getLogger(__name__)
_DEFAULT_BOUNDS = Bounds(max_dropout_fraction=1 / 3, max_colluding_fraction=0.05)


class Workers(Protocol):
    """Where blocks of clients run."""

    def run(
        self,
        work: graphs.Graph,
        task: blocks.Task,
        arguments: values.Arguments,
        masker: Callable[[int], Any],
    ) -> Iterator[blocks.PartialSums]:
        """Yields the sums of each block of `blocks.cut`, in order."""


class Threads:
    """Runs blocks on this process's threads."""

    def __init__(self, count: int | None = None) -> None:
        self._count = limits.cores() if count is None else count
        if self._count < 1:
            raise UserError(f"workers={count} must be at least 1.")
        self._pool = concurrent.futures.ThreadPoolExecutor(self._count, "client")
        self._runners = weakref.WeakKeyDictionary[graphs.Graph, graphs.Runner]()

    def run(
        self,
        work: graphs.Graph,
        task: blocks.Task,
        arguments: values.Arguments,
        masker: Callable[[int], Any],
    ) -> Iterator[blocks.PartialSums]:
        if work not in self._runners:
            self._runners[work] = graphs.Runner(work)
        runner = self._runners[work]
        pending = collections.deque[concurrent.futures.Future[blocks.PartialSums]]()
        try:
            for block in blocks.cut(arguments.cohort_size):
                clients = ((arguments.of_client(i), masker(i)) for i in block)
                pending.append(self._pool.submit(blocks.run_block, runner, task, clients))
                # Finished blocks wait their turn to be merged, so only a few may be under way.
                if len(pending) > 3 * self._count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()
            concurrent.futures.wait(pending)


class ExecutionContext(tff.framework.SyncContext):
    """Runs any computation that makes at most one pass over the clients.

    Args:
      workers: Where the clients run.
      masks: What the secure sums' masks must withstand, unless a computation states its own
        bounds, as a private aggregator does. None skips the masks.
      native_kernels: Whether clients train with compiled kernels, where those are available.
      say: Gets one warning if they are not.
    """

    def __init__(
        self,
        workers: Workers,
        masks: Bounds | None = _DEFAULT_BOUNDS,
        native_kernels: bool = True,
        say: Callable[[str], None] = _LOG.warning,
    ) -> None:
        process.configure_tensorflow()
        self._workers, self._masks = workers, masks
        self._native_kernels, self._say = native_kernels, say
        self._programs: dict[int, Program] = {}

    def invoke(self, comp: tff.Computation, arg: Any) -> Any:
        program, signature = self._program(comp), comp.type_signature
        arguments = values.Arguments()
        if signature.parameter is not None:
            arguments.add(arg, signature.parameter)
        known = dict(zip(program.server_inputs, arguments.server, strict=True))
        known |= program.before(known)
        if any(leaf.phase is Phase.AFTER for leaf in program.flow.result):
            with program.after.begun(known) as finish:
                known |= self._aggregate(program, known, arguments)
                known |= finish(known)
        return values.from_arrays([known[leaf] for leaf in program.flow.result], signature.result)

    def _program(self, computation: tff.Computation) -> Program:
        # By identity, since hashing a computation serializes it.
        key = id(computation)
        if key not in self._programs:
            self._programs[key] = Program(computation, self.with_kernels)
            weakref.finalize(computation, self._programs.pop, key)
        return self._programs[key]

    def with_kernels(self, work: tf.Graph) -> tuple[Any, tuple[bytes, ...]]:
        if self._native_kernels and not tf.config.get_visible_devices("GPU"):
            try:
                return rewrite.with_kernels(work)
            except libraries.Unavailable as reason:
                self._native_kernels = False
                self._say(f"Clients train more slowly, on TensorFlow's own kernels: {reason}.")
        return as_it_is(work)

    def _aggregate(self, program: Program, known: Known, arguments: values.Arguments) -> Known:
        fold = program.flow.fold
        cohorts = [each for each, _ in arguments.clients if isinstance(each, Cohort)]
        dropped = max((cohort.dropped for cohort in cohorts), default=0)
        masks, stated = self._masks, [known[leaf].tolist() for leaf in program.flow.mask_bounds]
        if masks is not None and stated:
            masks = Bounds(*map(max, zip(*stated, strict=True)))
        secure = SecureSums(program.flow.secure_sums, known, arguments.cohort_size, dropped, masks)
        zero = [known[leaf] for leaf in fold.zero]
        broadcast = [graphs.aligned(known[leaf]) for leaf in program.broadcast]
        task = blocks.Task(broadcast, zero, secure.rings)

        totals, masked = zero, list[Any]()
        for number, sums in enumerate(
            self._workers.run(program.work, task, arguments, secure.masker)
        ):
            masked = blocks.add_in_rings(secure.rings, masked, sums.masked)
            if number == 0:
                totals = sums.accumulators
            else:
                pair = dict(zip(fold.left + fold.right, totals + sums.accumulators, strict=True))
                merged = program.merge(known | pair)
                totals = [merged[leaf] for leaf in fold.merged]
        return dict(zip(fold.total, totals, strict=True)) | secure.totals(masked)


def set_local_execution_context(*, workers: int | None = None, native_kernels: bool = True) -> None:
    """Makes TFF run computations in this process, a client per core.

    It opens no port and starts no process. Any computation that makes one pass over the clients
    runs, as every round of `tff.learning` does; another raises a `ValueError` that says why.
    Secure sums are carried out with real masks, which withstand the fractions of dropped and
    colluding clients in the aggregator's `PrivacyPlan`, or else a third and a twentieth. For full
    speed, call this before TensorFlow computes anything.

    Args:
      workers: How many clients run at once. The default is one for each core.
      native_kernels: Whether to compile faster kernels for clients' training. They need a C
        compiler, and change the result by rounding. Without one, TensorFlow's own are used.
    """
    context = ExecutionContext(Threads(workers), native_kernels=native_kernels)
    tff.framework.set_default_context(context)
