"""The server's side of the protocol. It is given messages and sums of masked vectors, no more."""

import bisect
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from tff_adaptive.secagg import graph, keys, messages, sharing
from tff_adaptive.secagg.masks import Layout


class RoundAbandoned(Exception):
    """The masks cannot be removed, so the round has no sum."""


class Server:
    """The server of one round, whose methods are the protocol's steps in order."""

    def __init__(
        self, adverts: Sequence[bytes], bounds: graph.Bounds | int, layout: Layout
    ) -> None:
        """In place of `bounds`, a number of shares joins all clients, with that threshold."""
        self._adverts = [messages.ADVERT.unpack(advert) for advert in adverts]
        self._layout = layout
        if isinstance(bounds, int):
            self._max_dropped = len(adverts) - bounds
            self._shape = graph.Shape(len(adverts) - 1, bounds)
        else:
            self._max_dropped = bounds.max_dropped(len(adverts))
            self._shape = graph.choose_shape(len(adverts), bounds)
        self._neighbours = graph.draw_neighbours(len(adverts), self._shape.degree)
        self._survivors: frozenset[int] = frozenset()

    def rosters(self) -> list[bytes]:
        """Returns, for each client, who its neighbours are and their public keys."""
        entries = [
            messages.ROSTER_ENTRY.pack(client, channel_key, mask_key)
            for client, (channel_key, mask_key, _) in enumerate(self._adverts)
        ]
        return [
            messages.ROSTER_HEAD.pack(client, self._shape.threshold)
            + b"".join(entries[neighbour] for neighbour in neighbours)
            for client, neighbours in enumerate(self._neighbours)
        ]

    def forward(self, envelopes: Sequence[bytes]) -> list[bytes]:
        """Sorts the envelopes, which it cannot open, from their senders to their recipients."""
        return [
            b"".join(
                self._entry_about(client, sender, envelopes[sender], messages.ENVELOPE_BYTES)
                for sender in neighbours
            )
            for client, neighbours in enumerate(self._neighbours)
        ]

    def request_shares(self, survivors: Collection[int]) -> dict[int, bytes]:
        """Returns, for each client whose vector arrived, which of its neighbours' did too."""
        started = len(self._adverts)
        if started - len(survivors) > self._max_dropped:
            raise RoundAbandoned(
                f"{started - len(survivors)} of {started} clients dropped out, and secure "
                f"aggregation allows {self._max_dropped}."
            )
        self._survivors = frozenset(survivors)
        return {
            client: messages.pack_bits([n in self._survivors for n in self._neighbours[client]])
            for client in sorted(survivors)
        }

    def unmask(
        self, masked_sums: Sequence[np.ndarray], replies: Mapping[int, bytes]
    ) -> list[np.ndarray]:
        """Returns the sums of the survivors' vectors."""
        return self._layout.apply_masks(masked_sums, self._corrections(replies))

    def _corrections(self, replies: Mapping[int, bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yields the seed of each mask left in the sum, and whether adding it takes it out."""
        for client, (_, public_key, commitment) in enumerate(self._adverts):
            secret = self._recover(client, replies)
            if client in self._survivors:
                if keys.commitment(secret) != commitment:
                    raise RoundAbandoned(f"The shares of client {client}'s self mask are wrong.")
                yield keys.self_seed(secret), False
                continue
            key = keys.mask_key(secret)
            if keys.public_bytes(key) != public_key:
                raise RoundAbandoned(f"The shares of client {client}'s mask key are wrong.")
            # Apply the masks that the dropped client would have, to cancel its neighbours'.
            for neighbour in self._survivors.intersection(self._neighbours[client]):
                yield keys.agree(key, self._adverts[neighbour][1]), client < neighbour

    def _recover(self, client: int, replies: Mapping[int, bytes]) -> bytes:
        shares = (
            (number, self._entry_about(client, holder, replies[holder], sharing.SECRET_BYTES))
            for number, holder in enumerate([*self._neighbours[client], client])
            if holder in replies
        )
        enough = dict(itertools.islice(shares, self._shape.threshold))
        if len(enough) < self._shape.threshold:
            raise RoundAbandoned(
                f"Only {len(enough)} shares of client {client}'s secret survive, and "
                f"{self._shape.threshold} are needed."
            )
        return sharing.combine(enough)

    def _entry_about(self, client: int, sender: int, message: bytes, size: int) -> bytes:
        neighbours = self._neighbours[sender]
        place = len(neighbours) if client == sender else bisect.bisect_left(neighbours, client)
        return messages.entry(message, place, size)
