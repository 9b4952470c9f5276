"""The server's half of a round, around the sites' answers."""

import math
import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tff_adaptive.aggregation.private import with_keys
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation import private_metrics
from tff_adaptive.federation import masking, messages
from tff_adaptive.federation.kits import Kit
from tff_adaptive.federation.messages import Malformed
from tff_adaptive.federation.sites import Sites
from tff_adaptive.federation.wire import Wire
from tff_adaptive.runs.round_metrics import RoundMetrics
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import Round, Trainer
from tff_adaptive.runtime.halves import Contribution
from tff_adaptive.secagg import sharing
from tff_adaptive.secagg.messages import ENVELOPE_BYTES
from tff_adaptive.secagg.server import RoundAbandoned, Server
from tff_adaptive.store.checkpoints import Progress

# Building the round and scoring the final model take longer than the deadline of a round may be.
_BUILDING_SECONDS = 60.0


class Summed(NamedTuple):
    """The total of these sites' contributions."""

    sites: Collection[str]
    total: Contribution


class SitesTrainer(Trainer):
    """Runs rounds on real sites. One that too few sites finish is tried again, at no cost.

    Args:
      deadline: How long to wait at each step of a round, or None to wait for every site.
    """

    def __init__(
        self, setup: Setup, kit: Kit, sites: Sites, offer: messages.Offer, deadline: float | None
    ) -> None:
        super().__init__(setup)
        self._kit, self._sites, self._deadline, self._say = kit, sites, deadline, sites.say
        self._offer, self._run = offer, offer.terms.digest
        self._names, self._plan = sorted(offer.terms.units), setup.schedule.plan
        self._absent: list[str] = []

    def begin(self, progress: Progress) -> None:
        """Has the sites build the round. A new run waits for them all."""
        wire = self._wire = Wire(self._setup, progress.state)
        arrays = wire.halves.flatten(progress.state)
        begin = messages.Begin(run=self._run, model=wire.model)
        frozen = messages.pack([arrays[place] for place in wire.frozen])
        names, self._sites.preamble = self._names, []
        for request, body in [(self._offer, b""), (begin, frozen)]:
            deadline = self._closing(_BUILDING_SECONDS) if progress.round else None
            names = list(self._sites.ask(names, request, messages.Done, body=body, until=deadline))
            self._sites.preamble.append((request, body))

    def conclude(self) -> dict[str, Any]:
        """Hands the sites the final model. Returns the metrics that they release, if any."""
        task, plan = self._setup.task, self._plan
        size = task.statistics.size if plan.metrics_stddev else 0

        def read(site: str, reply: Any, body: bytes) -> np.ndarray:
            (totals,) = messages.unpack(body, messages.specs_of([np.zeros(size)]))
            if not np.all(np.abs(totals) < 1e30):
                raise Malformed("it is not finite")
            return totals

        weights = messages.pack([v.numpy() for v in self._setup.model.trainable_variables])
        finish = messages.Finish(run=self._run)
        until = self._closing(_BUILDING_SECONDS)
        found = self._sites.ask(
            self._names, finish, messages.Noised, read, body=weights, until=until
        )
        if absent := sorted(set(self._names) - set(found)):
            self._say(f"Warning: {', '.join(absent)} may lack the final model. --resume sends it.")
        if not (size and found):
            return {}
        stddev = plan.metrics_stddev * math.sqrt(len(found) / len(self._names))
        estimates = private_metrics.estimates(task, np.sum([*found.values()], 0), stddev)
        return {f"private_test_{name}": value for name, value in estimates.items()}

    def round(self, state: Any, number: int) -> Round:
        began, wire, sites = time.perf_counter(), self._wire, self._sites
        keys = self._noise_key("noise", number), self._key("public", number)
        arrays = wire.halves.flatten(state._replace(aggregator=with_keys(state.aggregator, *keys)))
        broadcast = messages.pack([arrays[place] for place in wire.broadcast])
        before, attempt = (sites.uploaded, sites.downloaded), self._plain
        if wire.layout.sizes:
            attempt = self._masked
        sites.refusals.clear()
        if (summed := attempt(number, broadcast)) is None and self._deadline:
            self._say(f"Too few sites finished round {number} in time. Trying until enough do.")
        while summed is None:
            if sites.refusals:
                raise UserError(f"Round {number} cannot go on. {' '.join(sites.refusals.values())}")
            summed = attempt(number, broadcast)
        if self._absent != (absent := sorted(set(self._names) - set(summed.sites))):
            self._absent, who = absent, ", ".join(absent)
            self._say(
                f"Round {number} is without {who}." if who else f"Round {number} has all sites."
            )

        state, measured = wire.halves.server(arrays, summed.total)
        private = measured["aggregator"]["private"]
        metrics = RoundMetrics(
            train_loss=None,
            train_accuracy=None,
            clients=len(summed.sites),
            non_finite_clients=None,
            upload_bytes=sites.uploaded - before[0],
            download_bytes=sites.downloaded - before[1],
            abandoned=not summed.sites if wire.layout.sizes else None,
            noise_stddev=private.get("noise_stddev"),
            noised_mean_norm=measured["mean_norm"] if self._plan.is_private else None,
        )
        return Round(state, self._select(number), metrics, time.perf_counter() - began)

    def _ask(self, names: Collection[str], *arguments: Any, body: bytes = b"") -> dict[str, Any]:
        return self._sites.ask(names, *arguments, body=body, until=self._closing())

    def _closing(self, at_least: float = 0.0) -> float | None:
        """Returns when an exchange that begins now goes on without those who have not answered."""
        return self._deadline and self._sites.clock() + max(self._deadline, at_least)

    def _contributions(
        self, names: Collection[str], request: messages.Train, broadcast: bytes
    ) -> dict[str, Contribution]:
        def read(site: str, reply: Any, body: bytes) -> Contribution:
            return self._wire.unpack(body)

        return self._ask(names, request, messages.Noised, read, body=broadcast)

    def _total(self, contributions: Mapping[str, Contribution]) -> Contribution:
        sent, secret = self._wire.halves.zero
        for each in contributions.values():
            sent = list(map(np.add, sent, each.sent))
            secret = self._wire.layout.add(secret, each.secret)
        return Contribution(sent, secret)

    def _plain(self, number: int, broadcast: bytes) -> Summed | None:
        request = messages.Train(run=self._run, round=number)
        found = self._contributions(self._names, request, broadcast)
        return Summed(found, self._total(found)) if found else None

    def _masked(self, number: int, broadcast: bytes) -> Summed | None:
        at: dict[str, Any] = {"run": self._run, "round": number}
        least = masking.fewest_survivors(self._plan)
        group = masking.Group(self._kit, self._run, number, self._names, least)

        def advert(site: str, reply: messages.Advert, _: bytes) -> messages.Advert:
            group.check_keys(site, reply.signed)
            return reply

        replies = self._ask(self._names, messages.Advertise(**at), messages.Advert, advert)
        confirmed = {tuple(each.survivors) for each in replies.values() if each.survivors}
        if len(confirmed) > 1 or any(not set(each) <= replies.keys() for each in confirmed):
            # Some sites will unmask no other sum for this round, and theirs cannot be had.
            return Summed((), self._wire.halves.zero)
        roster = sorted(*confirmed or [replies])
        if len(roster) < least:
            return None
        adverts = {site: replies[site].signed for site in roster}
        server = Server([each.keys for each in adverts.values()], least, self._wire.layout)

        def envelopes(site: str, reply: messages.Envelopes, _: bytes) -> dict[str, bytes]:
            sizes = {other: len(envelope) for other, envelope in reply.by_site.items()}
            if sizes != dict.fromkeys(set(roster) - {site}, ENVELOPE_BYTES):
                raise Malformed("it lacks shares for some site")
            return reply.by_site

        share = messages.Share(**at, adverts=adverts)
        mail = self._ask(roster, share, messages.Envelopes, envelopes)
        if len(mail) < len(roster):
            return None
        found = self._contributions(roster, messages.Train(**at, mail=mail), broadcast)
        # Without a deadline, only a site that has restarted is missing, and it is waited for.
        if len(found) < (least if self._deadline and not confirmed else len(roster)):
            return None
        statement = group.of_survivors(adverts, survivors := sorted(found))

        def signature(site: str, reply: messages.Confirmed, _: bytes) -> bytes:
            if not self._kit.is_signed_by(site, statement, reply.signature):
                raise Malformed("its signature is wrong")
            return reply.signature

        def shares(site: str, reply: messages.Shares, _: bytes) -> bytes:
            if len(reply.shares) != len(roster) * sharing.SECRET_BYTES:
                raise Malformed("its shares have the wrong size")
            return reply.shares

        confirm = messages.Confirm(**at, survivors=survivors)
        signatures = self._ask(survivors, confirm, messages.Confirmed, signature)
        if len(signatures) < least:
            return None
        unmask = messages.Unmask(**at, signatures=signatures)
        revealed = self._ask(signatures, unmask, messages.Shares, shares)
        if len(revealed) < least:
            return None
        total = self._total(found)
        server.request_shares(list(map(roster.index, survivors)))
        try:
            sums = server.unmask(total.secret, {roster.index(s): v for s, v in revealed.items()})
        except RoundAbandoned:
            raise UserError(f"A site sent wrong shares in round {number}.") from None
        return Summed(survivors, total._replace(secret=sums))
