"""A built round as both sides see it: which arrays travel, and in what layout."""

import math
from typing import Any

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.federation import masking, messages
from tff_adaptive.models.pretrained.model import has_encoder
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runtime.halves import Contribution, Halves
from tff_adaptive.runtime.program import Finish, Program, as_it_is
from tff_adaptive.secagg.masks import Layout

_WEIGHTS = "global_model_weights"
# FLARE's largest frame, less room for a message's head.
_LARGEST_BODY = 2 * 10**9
# A row of the ledger has an answer and the optimizer's state, and SQLite allows it 1 GB.
_LARGEST_ANSWER = 150 * 10**6


class Wire:
    """Attributes `broadcast`, `frozen` and `kept` are positions among the state's arrays.

    A site takes the broadcast from the server in each round, and the frozen weights once, unless
    they are a pretrained encoder's. It keeps `kept` to itself, and has its own values for the rest,
    the clip norm among them.
    """

    def __init__(self, setup: Setup, state: Any, speed_up: Finish = as_it_is) -> None:
        computation, fingerprints = setup.process.next, setup.record.fingerprints
        halves = self.halves = Halves(computation, Program(computation, speed_up), state)
        self.broadcast = halves.places(
            (_WEIGHTS, "trainable"),
            ("distributor",),
            ("client_work", "server"),
            ("aggregator", "public_key"),
        )
        self.frozen = [] if has_encoder(setup.model) else halves.places((_WEIGHTS, "non_trainable"))
        self.kept = halves.places(("client_work", "kept"))
        self.layout = Layout.of(halves.moduli, [vector.size for vector in halves.zero.secret])
        self._specs = messages.specs_of(halves.zero.sent) + masking.specs_of(self.layout)
        self.model = messages.sha256(*(fingerprints[n].encode() for n in ("model", "algorithm")))
        arrays = halves.flatten(state)
        sizes = [sum(arrays[i].nbytes for i in each) for each in (self.broadcast, self.frozen)]
        answer = sum(spec.bytes for spec in self._specs)
        for size, limit in [(max(sizes), _LARGEST_BODY), (answer, _LARGEST_ANSWER)]:
            if size > limit:
                raise UserError(
                    f"A message would take {size / 1e6:,.0f} MB, and the limit on real sites is "
                    f"{limit / 1e6:,.0f} MB. Use a model with fewer weights."
                )

    def pack(self, contribution: Contribution) -> bytes:
        pairs = zip((*contribution.sent, *contribution.secret), self._specs, strict=True)
        return messages.pack([np.asarray(array, spec.dtype) for array, spec in pairs])

    def unpack(self, body: bytes) -> Contribution:
        """Reads one site's contribution, whose first value counts it."""
        arrays, plain = messages.unpack(body, self._specs), len(self.halves.zero.sent)
        sent, secret = arrays[:plain], arrays[plain:]
        if sent[0] != 1 or not all(math.isfinite(np.abs(array).max(initial=0)) for array in sent):
            raise messages.Malformed("it does not count as one site, or is not finite")
        return Contribution(sent, secret)
