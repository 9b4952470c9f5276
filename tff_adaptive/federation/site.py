"""A site: it judges each request, and answers from its data only with what its ledger has paid for.

It takes the server for an adversary. So it checks the order of the requests too, and a refusal
names a reason from a fixed list and nothing else.
"""

import contextlib
import json
import secrets
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.federation import masking, messages, site_data, terms
from tff_adaptive.federation.budget import FREE, Curve, Filter
from tff_adaptive.federation.code import Allowed
from tff_adaptive.federation.kits import Kit
from tff_adaptive.federation.ledger import METRICS, ROUNDS, SCALES, Ledger, Step
from tff_adaptive.federation.messages import Malformed, Message, Reason, Refusal, sha256
from tff_adaptive.federation.network import Link
from tff_adaptive.federation.scaling import SiteScaling
from tff_adaptive.federation.settings import SiteSettings
from tff_adaptive.federation.site_data import SiteData
from tff_adaptive.federation.site_run import NOISE_ALONE, SiteRun
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy.accounting import format_epsilon

Answer = tuple[messages.Reply, bytes]
_DONE = messages.Done(), b""


class Site:
    def __init__(
        self, kit: Kit, settings: SiteSettings, ledger: Ledger, say: Callable[[str], None]
    ) -> None:
        self._kit, self._settings, self._ledger = kit, settings, ledger
        # What the server wrote reaches the console too, and must not steer a terminal.
        self._say = lambda text: say(
            "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
        )
        self._allowed = Allowed(settings.allow)
        self._stamps = site_data.stamps(str(settings.data))
        self._data = site_data.checked_at_start(kit.name, settings)
        self._pinned = self._data and self._data.schema
        self._judged: terms.Judged | None = None
        self._filter: Filter | None = None
        self._scaling: SiteScaling | None = None
        self._run: SiteRun | None = None
        self._attempt: masking.Attempt | None = None
        self._frozen = ""
        self._last: tuple[int, bytes] = -1, b""

    def serve(self, link: Link, stopped: threading.Event) -> None:
        """Answers until it is stopped."""
        was_connected = False
        while not stopped.is_set():
            if was_connected != (was_connected := link.token is not None):
                self._say("Connected." if was_connected else "Lost the server. Trying again.")
            if request := link.receive(0.2):
                link.send(self.answer(request[1]))

    def answer(self, payload: bytes) -> bytes:
        """Returns the reply to a request. Nothing else leaves a site."""
        number = 0
        try:
            number, request, body = Message.decode(payload, messages.REQUESTS)
            if number != self._last[0]:
                handler = getattr(self, f"_{type(request).__name__.lower()}")
                self._last = number, Message(number, *handler(request, body)).encode()
            return self._last[1]
        except Refusal as refusal:
            reason, detail = refusal.reason, str(refusal)
        except Malformed as error:
            reason, detail = Reason.PROTOCOL, f"It broke the protocol: {error}."
        except Exception as error:
            is_told = isinstance(error, UserError | OSError)
            reason, detail = Reason.FAILED, str(error) if is_told else traceback.format_exc()
        if reason not in (Reason.NO_RUN, Reason.NO_KEYS):
            self._say(f"Refused a request. {detail}")
        return Message(number, messages.Refused(reason=reason)).encode()

    # Before the rounds.

    def _describe(self, request: messages.Describe, _: bytes) -> Answer:
        terms.check_unit(request.privacy_unit, self._settings)
        return messages.Described(units=self._read(request.data_schema).units), b""

    def _read(self, stored: dict[str, Any]) -> SiteData:
        try:
            schema = site_data.without_scales(self._allowed.schema(stored))
            if self._data is None or self._data.schema != schema:
                if self._pinned and not site_data.reads_alike(self._pinned, schema):
                    raise UserError(f"Its schema is not that of --schema={self._settings.schema}.")
                reading = self._settings.for_reading()
                # Or the server could watch units come and go, in a file that nobody has checked.
                if site_data.stamps(reading.data) != self._stamps:
                    raise UserError(f"{reading.data} has changed. Restart the site to use it.")
                self._forget_run()
                self._data = SiteData(self._kit.name, reading, schema, bool(self._pinned))
                if self._data.fault:
                    why = self._data.fault
                    self._say(f"Warning: no row fits the run's schema. {why}\n{NOISE_ALONE}")
        except UserError as error:
            raise Refusal(Reason.DATA, str(error)) from None
        return self._data

    def _offer(self, request: messages.Offer, _: bytes) -> Answer:
        known = self._judged
        if known and (known.terms, known.plan.rounds) == (request.terms, request.rounds):
            return _DONE
        self._forget_run()
        try:
            judged = terms.Judged.of(request.terms, request.rounds, self._kit, self._settings)
        except UserError as error:
            raise Refusal(Reason.SETTINGS, str(error)) from None
        units, name = self._read(request.terms.data_schema).units, request.terms.name
        if units != request.terms.units[self._kit.name]:
            raise Refusal(Reason.DATA, f"It is for another number of units than {units:,}.")
        left = {
            SCALES: judged.has_scales and not self._ledger.last(name, SCALES),
            ROUNDS: max(0, request.rounds - self._ledger.last(name, ROUNDS)),
            METRICS: judged.has_metrics and not self._ledger.last(name, METRICS),
        }
        due = [(judged.costs[part], count) for part, count in left.items() if count]
        cost: Curve = {order: sum(each[order] * n for each, n in due) for order in FREE}
        self._filter, self._judged = self._ledger.admit(cost, units), judged
        return _DONE

    def _forget_run(self) -> None:
        if self._scaling:
            self._scaling.close()
        self._judged = self._scaling = self._run = self._attempt = None

    def _accepted(self, request: messages.InRun) -> terms.Judged:
        if self._judged is None or self._judged.digest != request.run:
            raise Refusal(Reason.NO_RUN)
        return self._judged

    def _estimate(self, request: messages.Estimate, _: bytes) -> Answer:
        judged, totals = self._accepted(request), request.totals
        step = Step(judged.terms.name, SCALES, len(totals) + 1)

        def digest(count: int) -> str:
            return sha256(request.run.encode(), json.dumps(totals[:count]).encode())

        def compute() -> tuple[bytes, bytes]:
            assert self._data is not None
            # The budget is shared out along one line of totals, so the server must keep to it.
            before = step._replace(number=len(totals))
            if totals and self._ledger.answer(before, digest(len(totals) - 1)) is None:
                raise Malformed("it skips a total")
            if self._scaling and self._scaling.totals != totals[: len(self._scaling.totals)]:
                self._scaling.close()
                self._scaling = None
            noise = judged.plan.preprocessing_noise_multiplier or 0.0
            population = self._data.among(judged.members)
            self._scaling = self._scaling or SiteScaling(population, noise, self._ledger.secret)
            return messages.pack([self._scaling.part_after(totals)]), b""

        cost = FREE if totals else judged.costs[SCALES]
        return messages.Noised(), self._released(step, digest(len(totals)), cost, compute)

    def _begin(self, request: messages.Begin, frozen: bytes) -> Answer:
        judged, self._attempt = self._accepted(request), None
        assert self._data is not None
        if self._run is None or self._frozen != sha256(frozen):
            self._run = None
            try:
                run = SiteRun(judged, self._kit.name, frozen)
            except UserError as error:
                raise Refusal(Reason.SETTINGS, str(error)) from None
            if run.wire.model != request.model:
                raise Refusal(Reason.SETTINGS, "Its model is not ours. Install the same release.")
            run.take(self._data.among(judged.members))
            self._run, self._frozen = run, sha256(frozen)
            plan, done = judged.plan, self._ledger.last(judged.terms.name, ROUNDS)
            self._say(
                f"{'Rejoined' if done else 'Joined'} run {judged.terms.name}: {plan.rounds} rounds "
                f"with {', '.join(judged.members.names)}, {terms.guarantee_of(plan)}."
            )
        return _DONE

    # A round.

    def _in_run(self, request: messages.InRun) -> tuple[terms.Judged, SiteRun]:
        judged = self._accepted(request)
        if self._run is None:
            raise Refusal(Reason.NO_RUN)
        if isinstance(request, messages.InRound) and request.round > judged.plan.rounds:
            raise Refusal(Reason.NO_RUN)  # It may have been extended, on an offer that we missed.
        return judged, self._run

    def _train(self, request: messages.Train, broadcast: bytes) -> Answer:
        judged, run = self._in_run(request)
        step, attempt = Step(judged.terms.name, ROUNDS, request.round), None
        if run.wire.layout.sizes:
            attempt = self._attempt_at(request)
            attempt.receive(request.mail or {})

        def compute() -> tuple[bytes, bytes]:
            return run.train(broadcast, self._ledger.kept(step.run), self._keys(step))

        digest = sha256(request.run.encode(), self._frozen.encode(), broadcast)
        body = self._released(step, digest, judged.costs[ROUNDS], compute)
        if attempt is not None:
            own = run.wire.unpack(body)
            body = run.wire.pack(own._replace(secret=attempt.mask(own.secret)))
        return messages.Noised(), body

    def _advertise(self, request: messages.Advertise, _: bytes) -> Answer:
        judged, run = self._in_run(request)
        if not run.wire.layout.sizes:
            raise Malformed("this run has no secure aggregation")
        least = masking.fewest_survivors(judged.plan)
        group = masking.Group(self._kit, request.run, request.round, judged.members.names, least)
        self._attempt = masking.Attempt(group, run.wire.layout)
        earlier = self._ledger.survivors(Step(judged.terms.name, ROUNDS, request.round))
        return messages.Advert(signed=self._attempt.signed, survivors=earlier), b""

    def _attempt_at(self, request: messages.InRound) -> masking.Attempt:
        attempt = self._attempt
        if not attempt or (attempt.group.run, attempt.group.round) != (request.run, request.round):
            raise Refusal(Reason.NO_KEYS)
        return attempt

    def _share(self, request: messages.Share, _: bytes) -> Answer:
        return messages.Envelopes(by_site=self._attempt_at(request).share(request.adverts)), b""

    def _confirm(self, request: messages.Confirm, _: bytes) -> Answer:
        attempt, name = self._attempt_at(request), self._accepted(request).terms.name
        attempt.check_survivors(request.survivors)
        self._ledger.confirm(Step(name, ROUNDS, request.round), request.survivors)
        return messages.Confirmed(signature=attempt.confirm(request.survivors)), b""

    def _unmask(self, request: messages.Unmask, _: bytes) -> Answer:
        return messages.Shares(shares=self._attempt_at(request).reveal(request.signatures)), b""

    # After the rounds.

    def _finish(self, request: messages.Finish, weights: bytes) -> Answer:
        (judged, run), body = self._in_run(request), b""
        step = Step(judged.terms.name, METRICS, 1)
        path = self._kit.folder / "runs" / step.run
        digest = sha256(request.run.encode(), self._frozen.encode(), weights)
        self._ledger.answer(step, digest)  # A finished run's model is not replaced.
        if not (judged.has_metrics or self._ledger.last(step.run, ROUNDS)):
            raise Malformed("this site has had no round of the run")
        with self._on_rows():
            scores = run.finish(weights, self._ledger.kept(step.run), path)
        if judged.has_metrics:
            body = self._released(
                step,
                digest,
                judged.costs[METRICS],
                lambda: (run.noised_metrics(scores, self._keys(step)("metrics")), b""),
            )
        value = scores.metrics.get(run.metric) if scores else None
        score = "no score" if value is None else f"{run.metric} {value:.4g}"
        self._say(
            f"Run {step.run} has finished, with {score} on this site's test rows. Its model is in "
            f"{path}. All runs have spent epsilon {format_epsilon(self._ledger.account().spent)}."
        )
        return messages.Noised(), body

    # Every release.

    def _released(
        self, step: Step, request: str, cost: Curve, compute: Callable[[], tuple[bytes, bytes]]
    ) -> bytes:
        """Returns the stored answer to a step, or else computes one, pays for it and stores it."""
        assert self._filter is not None
        if (body := self._ledger.answer(step, request)) is None:
            self._ledger.check(self._filter, cost)
            with self._on_rows():
                body, kept = compute()
            self._ledger.record(step, request, self._filter, cost, body, kept)
        return body

    @contextlib.contextmanager
    def _on_rows(self) -> Iterator[None]:
        """A row may cause an error, so after one the server must not get to try variations."""
        if failure := self._ledger.failure():
            raise Refusal(Reason.FAILED, failure)
        try:
            yield
        except (Malformed, Refusal, OSError):
            raise
        except Exception as error:
            self._ledger.note_failure(f"{type(error).__name__}: {error!s:.200}")
            raise

    def _keys(self, step: Step) -> Callable[[str], np.ndarray]:
        """New each time, so not even a ledger from a backup can lead to the same noise twice."""
        fresh = secrets.token_hex(16)
        return lambda use: derive_key(self._ledger.secret, *step, use, fresh)
