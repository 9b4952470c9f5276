"""One round of secure aggregation: the clients, the server, and the wire between them.

    session = Session(3, [1], Bounds(0.4, 0.0), moduli=[16], sizes=[2])
    total = session.zeros()
    for client, vector in [(0, [1, 2]), (2, [3, 15])]:
        total = add(total, session.masker(client).mask([np.array(vector)]), [16])
    session.unmask(total)  # [array([4, 1])]

Keys come from the operating system. The masks cancel exactly, so results repeat all the same.
"""

import operator
from collections.abc import Iterable, Sequence

import numpy as np

from tff_adaptive.secagg import keys, messages
from tff_adaptive.secagg.client import Client, Masker
from tff_adaptive.secagg.graph import Bounds, choose_shape
from tff_adaptive.secagg.masks import Layout
from tff_adaptive.secagg.server import RoundAbandoned, Server

__all__ = ["Bounds", "Masker", "RoundAbandoned", "Session", "add", "protocol_bytes"]


class Session:
    """Runs the protocol among clients 0 to `started - 1`, for one vector of each modulus and size.

    The `dropped` clients share their keys like the rest and then fall silent, which the server
    learns only in `unmask`. `upload_bytes` and `download_bytes` count the messages sent so far,
    without the masked vectors.
    """

    def __init__(
        self,
        started: int,
        dropped: Sequence[int],
        bounds: Bounds,
        moduli: Sequence[int],
        sizes: Sequence[int],
    ) -> None:
        started = operator.index(started)
        self._survivors = set(range(started)).difference(map(operator.index, dropped))
        if len(self._survivors) + len(dropped) != started:
            raise ValueError(f"Dropped clients must be distinct and below {started}: {dropped}.")
        self._layout = Layout.of(moduli, sizes)
        self.upload_bytes = 0
        self.download_bytes = 0

        agreements = keys.Agreements()
        self._clients = [Client(self._layout, agreements) for _ in range(started)]
        adverts = self._up(client.advertise() for client in self._clients)
        self._server = Server(adverts, bounds, self._layout)
        rosters = self._down(self._server.rosters())
        envelopes = self._up(map(Client.share, self._clients, rosters))
        forwarded = self._down(self._server.forward(envelopes))
        for client, mail in zip(self._clients, forwarded, strict=True):
            client.receive(mail)

    def masker(self, client: int) -> Masker:
        """Returns a survivor's masker. It holds that client's secrets: keep it from the server."""
        if client not in self._survivors:
            raise ValueError(f"Client {client} dropped out or never started, so it sends nothing.")
        return self._clients[client].masker()

    def zeros(self) -> list[np.ndarray]:
        """Returns the sum of no vectors."""
        return self._layout.zeros()

    def unmask(self, masked_sums: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the exact modular sums, as int64, or raises `RoundAbandoned`. Call it once.

        `masked_sums` must hold each survivor's masked vectors exactly once.
        """
        requests = self._server.request_shares(self._survivors)
        survivors = [self._clients[client] for client in requests]
        replies = self._up(map(Client.reveal, survivors, self._down(requests.values())))
        return self._server.unmask(masked_sums, dict(zip(requests, replies, strict=True)))

    def _up(self, sent: Iterable[bytes]) -> list[bytes]:
        delivered = list(sent)
        self.upload_bytes += sum(map(len, delivered))
        return delivered

    def _down(self, sent: Iterable[bytes]) -> list[bytes]:
        delivered = list(sent)
        self.download_bytes += sum(map(len, delivered))
        return delivered


def add(
    left: Sequence[np.ndarray], right: Sequence[np.ndarray], moduli: Sequence[int]
) -> list[np.ndarray]:
    """Returns the modular sums of two lists of vectors, masked or not, as new int64 arrays."""
    return Layout.of(moduli, [np.size(vector) for vector in left]).add(left, right)


def protocol_bytes(started: int, dropped_count: int, bounds: Bounds) -> tuple[int, int]:
    """Returns a `Session`'s final `(upload_bytes, download_bytes)` without running one.

    With too many dropouts the round is abandoned before any share is requested.
    """
    started, dropped_count = operator.index(started), operator.index(dropped_count)
    if not 0 <= dropped_count <= started:
        raise ValueError(f"{dropped_count} of {started} clients cannot drop out.")
    degree = choose_shape(started, bounds).degree
    replies = started - dropped_count if dropped_count <= bounds.max_dropped(started) else 0
    setup_up, setup_down = messages.setup_bytes(degree)
    recovery_up, recovery_down = messages.recovery_bytes(degree)
    return (
        started * setup_up + replies * recovery_up,
        started * setup_down + replies * recovery_down,
    )
