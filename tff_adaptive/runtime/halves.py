"""One round's computation, cut into what a client runs and what the server runs.

Each party compiles the whole round itself. Between them go some of the state, and the values that
the round sums securely or under the name `sent`. Everything else that clients would sum, such as
their losses, stays with them, and is zero at the server.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow_federated as tff

from tff_adaptive.runtime import blocks, graphs, values
from tff_adaptive.runtime.program import Known, Program, Stage
from tff_adaptive.runtime.secure_sums import SecureSums

Path = tuple[str | None, ...]


class Contribution(NamedTuple):
    """One client's terms of the sums, or their totals. `secret` has those of the secure sums."""

    sent: list[np.ndarray]
    secret: list[np.ndarray]


class Halves:
    """Runs either half of `<state@SERVER, {input}@CLIENTS> -> <state, metrics>`.

    A state is passed as the list of its arrays.

    Args:
      program: `computation`, compiled.
      state: Any state, from which the secure sums' moduli follow.

    Attributes:
      zero: The contribution of no client.
      moduli: Of each vector in a contribution's `secret`.
    """

    def __init__(self, computation: tff.Computation, program: Program, state: Any) -> None:
        self._signature, self._program = computation.type_signature, program
        self._paths = list(_paths(self._signature.parameter[0].member))
        flow, known = program.flow, self._before(self.flatten(state))
        self._sent = [flow.fold.total.index(leaf) for leaf in flow.sent]
        self._secure = SecureSums(flow.secure_sums, known, 1, 0, None)
        self.moduli = [ring.modulus for ring in self._secure.rings]
        self.zero = Contribution(
            [known[flow.fold.zero[place]] for place in self._sent],
            [np.zeros(each.total.type.shape, np.int64).ravel() for each in flow.secure_sums],
        )
        self._work: graphs.Runner | None = None
        self._keep: Stage | None = None

    def flatten(self, state: Any) -> list[np.ndarray]:
        arguments = values.Arguments()
        arguments.add(state, self._signature.parameter[0])
        return arguments.server

    def places(self, *prefixes: Path) -> list[int]:
        """Returns the positions of the state's arrays whose names begin with one of `prefixes`."""
        named = enumerate(self._paths)
        return [i for i, path in named if any(path[: len(each)] == each for each in prefixes)]

    def client(
        self, state: Sequence[np.ndarray], client_input: Any, kept: Sequence[int]
    ) -> tuple[Contribution, list[np.ndarray]]:
        """Returns a client's contribution, and the arrays at `kept` after a round of it alone."""
        program, flow, known = self._program, self._program.flow, self._before(state)
        arguments = values.Arguments()
        arguments.add([client_input], self._signature.parameter[1])
        self._work = self._work or graphs.Runner(program.work)
        broadcast, zero = ([known[x] for x in each] for each in (program.broadcast, flow.fold.zero))
        task = blocks.Task(broadcast, zero, self._secure.rings)
        sums = blocks.run_block(self._work, task, [(arguments.of_client(0), None)])
        own = Contribution([sums.accumulators[place] for place in self._sent], sums.masked)
        if not kept:
            return own, []
        known |= self._totals(sums.accumulators, sums.masked)
        leaves = [flow.result[place] for place in kept]
        self._keep = self._keep or Stage(list(known), leaves)
        found = self._keep(known)
        return own, [found[leaf] for leaf in leaves]

    def server(self, state: Sequence[np.ndarray], total: Contribution) -> Any:
        """Returns the round's result, from the total of the clients' contributions."""
        flow, known = self._program.flow, self._before(state)
        sums = [known[leaf] for leaf in flow.fold.zero]
        for place, array in zip(self._sent, total.sent, strict=True):
            sums[place] = array
        with self._program.after.begun(known) as finish:
            known |= self._totals(sums, total.secret)
            known |= finish(known)
        return values.from_arrays([known[leaf] for leaf in flow.result], self._signature.result)

    def _before(self, state: Sequence[np.ndarray]) -> Known:
        known = dict(zip(self._program.server_inputs, state, strict=True))
        return known | self._program.before(known)

    def _totals(self, plain: Sequence[np.ndarray], secret: Sequence[np.ndarray]) -> Known:
        totals = dict(zip(self._program.flow.fold.total, plain, strict=True))
        return totals | self._secure.totals(secret)


def _paths(spec: tff.Type, above: Path = ()) -> Iterator[Path]:
    if not isinstance(spec, tff.StructType):
        yield above
        return
    for name, child in tff.structure.iter_elements(spec):
        yield from _paths(child, (*above, name))
