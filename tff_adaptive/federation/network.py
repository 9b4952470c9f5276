"""How messages travel. Sites and `train` connect to the server, which relays between them.

A message may be lost when a connection breaks. Each connection has a random token, so `train`
sees when that may have happened, and asks again.
"""

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from tff_adaptive.federation.kits import ADMIN, SERVER, Kit

Headers = Mapping[str, Any]
Send = Callable[[str, Headers, bytes], None]
_BEAT_SECONDS = 0.5
# A party that is silent for this long has been cut off.
_SILENT_SECONDS = 120.0


class Party(Protocol):
    """What a network tells a party, on any thread. It has authenticated the peer's name."""

    def received(self, peer: str, headers: Headers, payload: bytes) -> None: ...

    def changed(self, peer: str, is_connected: bool) -> None: ...


# Joins a party under a name, at the server's address, and keeps it connected.
Network = Callable[[Kit, str, Party, str], AbstractContextManager[Send]]


class Relay:
    """The server. It stores nothing, and lets one `train` at a time reach the sites."""

    def __init__(self, kit: Kit, say: Callable[[str], None]) -> None:
        self._kit, self._say = kit, say
        self._send: Send = lambda *_: None
        self._lock = threading.Lock()
        self._tokens: dict[str, str] = {}
        self._heard: dict[str, float] = {}
        self._trainer: str | None = None

    @contextlib.contextmanager
    def serving(self, address: str, network: Network) -> Iterator[None]:
        with network(self._kit, SERVER, self, address) as self._send:
            yield

    def received(self, peer: str, headers: Headers, payload: bytes) -> None:
        is_admin = peer.partition(".")[0] == ADMIN
        if not is_admin and peer not in self._kit.sites:
            return
        with self._lock:
            self._heard[peer] = time.monotonic()
            if "token" in headers:
                self._greet(peer, is_admin, headers)
                return
            trainer = self._trainer
        if peer == trainer:
            for site in set(headers["to"]).intersection(self._kit.sites):
                self._send(site, {}, payload)
        elif trainer and not is_admin:
            self._send(trainer, {"from": peer}, payload)

    def changed(self, peer: str, is_connected: bool) -> None:
        if not is_connected:
            with self._lock:
                self._forget(peer)

    def _greet(self, peer: str, is_admin: bool, headers: Headers) -> None:
        now = time.monotonic()
        for silent in [name for name, at in self._heard.items() if now - at > _SILENT_SECONDS]:
            self._forget(silent)
        if is_admin:
            if headers.get("trains") and self._trainer is None:
                self._trainer = peer
            is_busy = self._trainer not in (None, peer)
            self._send(peer, {"sites": dict(self._tokens), "busy": is_busy}, b"")
            return
        if peer not in self._tokens:
            self._say(f"{peer} has connected.")
        self._tokens[peer] = str(headers["token"])[:32]

    def _forget(self, peer: str) -> None:
        self._heard.pop(peer, None)
        if self._tokens.pop(peer, None) is not None:
            self._say(f"{peer} has gone.")
        if peer == self._trainer:
            self._trainer = None


class Link:
    """A site's or the admin's connection to the server.

    Attributes:
      token: Of this connection, or None while there is none.
      sites: For the admin, the token of each connected site, once the server has said.
      is_busy: For the admin, whether another `train` is running.
    """

    def __init__(self, trains: bool) -> None:
        self.token: str | None = None
        self.sites: dict[str, str] | None = None
        self.is_busy = False
        self._trains = trains
        self._send: Send = lambda *_: None
        self._inbox = queue.SimpleQueue[tuple[str, bytes]]()

    @staticmethod
    @contextlib.contextmanager
    def opened(kit: Kit, network: Network, trains: bool = False) -> Iterator["Link"]:
        link, closed = Link(trains), threading.Event()
        # `status` must not take the place of a running `train`.
        name = f"{ADMIN}.{secrets.token_hex(8)}" if kit.role == ADMIN else kit.name
        with network(kit, name, link, kit.server) as link._send:
            beat = threading.Thread(target=link._beat, args=[closed], daemon=True)
            beat.start()
            try:
                yield link
            finally:
                closed.set()
                beat.join()

    def send(self, payload: bytes, to: Sequence[str] = ()) -> None:
        """Sends the admin's message to some sites, or a site's to the admin."""
        self._send(SERVER, {"to": list(to)}, payload)

    def receive(self, seconds: float) -> tuple[str, bytes] | None:
        """Returns the next message and its sender, if one comes in time."""
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return None

    def connections(self) -> dict[str, tuple[str | None, str]]:
        """Returns the sites that can be reached, each with what changes if a message is lost."""
        own, sites = self.token, self.sites
        if own is None or sites is None or self.is_busy:
            return {}
        return {name: (own, token) for name, token in sites.items()}

    def received(self, peer: str, headers: Headers, payload: bytes) -> None:
        if "sites" in headers:
            self.is_busy, self.sites = bool(headers["busy"]), dict(headers["sites"])
        else:
            with contextlib.suppress(queue.Empty):
                while not self._trains:  # Nobody waits for a site's answer to an older request.
                    self._inbox.get_nowait()
            self._inbox.put((str(headers.get("from", ADMIN)), payload))

    def changed(self, peer: str, is_connected: bool) -> None:
        self.token, self.sites = secrets.token_hex(8) if is_connected else None, None

    def _beat(self, closed: threading.Event) -> None:
        while True:
            if token := self.token:
                self._send(SERVER, {"token": token, "trains": self._trains}, b"")
            if closed.wait(_BEAT_SECONDS if token else _BEAT_SECONDS / 10):
                return
