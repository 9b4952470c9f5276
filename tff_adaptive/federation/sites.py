"""How `train` asks the sites, and waits for them."""

import secrets
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from tff_adaptive.errors import UserError
from tff_adaptive.federation import messages
from tff_adaptive.federation.messages import Malformed, Message, Reason, Refused
from tff_adaptive.federation.network import Link

T = TypeVar("T")
_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 5.0
# A connection can die unseen with a message on it. So a request is repeated, ever more seldom.
_REPEAT_SECONDS, _SLOW_BYTES_PER_SECOND = 60.0, 1e5


class Sites:
    """Sends a request until it is answered. A site answers a repeated one as it did before.

    Attributes:
      preamble: The requests that bring a restarted site back into the run.
      refusals: Why a site was left out, where it was not for being late.
      uploaded, downloaded: The bytes of all messages so far, from the sites and to them.
    """

    clock = staticmethod(time.monotonic)

    def __init__(self, link: Link, server: str, say: Callable[[str], None]) -> None:
        self._link, self._server, self.say = link, server, say
        self.refusals: dict[str, str] = {}
        self._warned: set[str] = set()
        self._number = secrets.randbits(60)
        self.preamble: list[tuple[messages.Request, bytes]] = []
        self.uploaded = self.downloaded = 0

    def ask(
        self,
        names: Collection[str],
        request: messages.Request,
        kind: type[messages.Reply],
        read: Callable[[str, Any, bytes], T] = lambda _, reply, __: reply,
        *,
        body: bytes = b"",
        until: float | None = None,
    ) -> dict[str, T]:
        """Returns what `read` makes of each site's reply, in the order of their names.

        Without `until`, a time on `clock`, it waits for every site, and a refusal or a malformed
        reply stops the run. With it, such a site is left out. So is one that has lost its keys for
        a masked round, either way.
        """
        script = [*self.preamble, (request, body)]
        first, last = self._number, len(script) - 1
        self._number += len(script)
        payloads: dict[int, bytes] = {}
        places, found = dict.fromkeys(names, last), {}
        sent_on: dict[str, object] = {}
        told, began = time.monotonic(), self.clock()
        wait = _REPEAT_SECONDS + sum(len(each) for _, each in script) / _SLOW_BYTES_PER_SECOND
        while places and (until is None or self.clock() < until):
            if self.clock() - began > wait:
                sent_on, wait = {}, 2 * wait
            connections = self._link.connections()
            due = [n for n in places if n in connections and connections[n] != sent_on.get(n)]
            for place in {places[name] for name in due}:
                if place not in payloads:
                    payloads[place] = Message(first + place, *script[place]).encode()
                to = [name for name in due if places[name] == place]
                self._link.send(payloads[place], to)
                self.downloaded += len(to) * len(payloads[place])
            sent_on |= {name: connections[name] for name in due}
            if time.monotonic() - told > _PATIENCE_SECONDS and places.keys() - connections.keys():
                self.say(self._waiting(places, connections))
                told = time.monotonic() + 60

            name, payload = self._link.receive(_POLL_SECONDS) or ("", b"")
            if name not in places:
                continue
            self.uploaded += len(payload)
            try:
                number, reply, content = Message.decode(payload, messages.REPLIES)
                if number != first + places[name]:
                    continue  # It answers a request that is no longer open.
                sent_on.pop(name, None)
                reason = reply.reason if isinstance(reply, Refused) else None
                if reason is Reason.NO_RUN and self.preamble:
                    places[name] = 0
                elif reason is Reason.NO_KEYS:
                    del places[name]
                elif reason:
                    del places[name]
                    self._leave_out(name, f"The site {name} refused: {reason.value}.", until)
                elif places[name] < last:
                    places[name] += 1
                elif isinstance(reply, kind):
                    found[name] = read(name, reply, content)
                    del places[name]
                else:
                    raise Malformed(f"it is {type(reply).__name__}, and not {kind.__name__}")
            except Malformed as error:
                del places[name]
                self._leave_out(name, f"The answer of the site {name} was refused: {error}.", until)
        return dict(sorted(found.items()))

    def _leave_out(self, name: str, why: str, until: float | None) -> None:
        if until is None:
            raise UserError(f"{why} Its operator's console may say more.")
        self.refusals[name] = why
        if why not in self._warned:
            self._warned.add(why)
            self.say(f"Warning: {why}")

    def _waiting(self, names: Collection[str], connections: Mapping[str, object]) -> str:
        if self._link.sites is None:
            return f"Waiting for the server at {self._server}."
        if self._link.is_busy:
            return "Waiting for another run on these sites to end."
        return f"Waiting for {', '.join(sorted(set(names) - set(connections)))} to connect."
