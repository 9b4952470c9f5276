"""The client's side of the protocol. A client lives for one round, and its secrets with it."""

import dataclasses
import struct
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tff_adaptive.secagg import keys, messages, sharing
from tff_adaptive.secagg.masks import Layout


@dataclasses.dataclass(frozen=True)
class Masker:
    """What one client needs to mask its vectors: plain data, which can go to another process."""

    layout: Layout
    # Each mask's seed, and whether the mask is added or subtracted.
    seeds: tuple[tuple[bytes, bool], ...] = dataclasses.field(repr=False)

    def mask(self, vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns int64 vectors that are uniform below their moduli, whatever the input.

        The masks are the same at every call. A retry is safe, but two different inputs would
        show the server their difference.
        """
        return self.layout.apply_masks(vectors, self.seeds)


class Client:
    """One client, whose methods are the protocol's steps in order."""

    def __init__(self, layout: Layout, agreements: keys.Agreements) -> None:
        self._layout, self._agreements = layout, agreements
        # Two key pairs, so that recovering a dropped client's mask key opens none of its mail.
        self._channel_key = X25519PrivateKey.generate()
        self._key_secret = sharing.new_secret()
        self._mask_key = keys.mask_key(self._key_secret)
        self._self_secret = sharing.new_secret()
        self._number = 0
        self._neighbours: list[tuple[int, bytes]] = []
        self._channels: list[bytes] = []
        self._own_share = b""
        self._mail = self._context = b""
        self._has_revealed = False

    def advertise(self) -> bytes:
        """Returns the client's public keys and its commitment."""
        return messages.ADVERT.pack(
            keys.public_bytes(self._channel_key),
            keys.public_bytes(self._mask_key),
            keys.commitment(self._self_secret),
        )

    def share(self, roster: bytes, context: bytes = b"") -> bytes:
        """Returns shares of both secrets, encrypted for each neighbour on the roster.

        Only a neighbour that gave the same `context` can open them.
        """
        self._context = context
        self._number, threshold = messages.ROSTER_HEAD.unpack_from(roster)
        entries = list(messages.ROSTER_ENTRY.iter_unpack(roster[messages.ROSTER_HEAD.size :]))
        self._neighbours = [(number, mask_key) for number, _, mask_key in entries]
        publics = (public for _, public, _ in entries)
        self._channels = self._agreements.with_each(self._channel_key, publics)
        # The last share stays here. Nobody needs that of the key: it is wanted only if we drop out.
        *key_shares, _ = sharing.split(self._key_secret, threshold, len(entries) + 1)
        *self_shares, self._own_share = sharing.split(
            self._self_secret, threshold, len(entries) + 1
        )
        return b"".join(
            AESGCM(channel).encrypt(_nonce(self._number, number), of_key + of_self, context)
            for (number, _), channel, of_key, of_self in zip(
                self._neighbours, self._channels, key_shares, self_shares, strict=True
            )
        )

    def receive(self, envelopes: bytes) -> None:
        """Keeps the neighbours' encrypted shares."""
        self._mail = envelopes

    def masker(self) -> Masker:
        """Returns the part of this client that masks."""
        publics = (public for _, public in self._neighbours)
        seeds = self._agreements.with_each(self._mask_key, publics)
        # The lower number of an edge adds its mask and the higher subtracts it.
        adds = (self._number < number for number, _ in self._neighbours)
        own = keys.self_seed(self._self_secret), True
        return Masker(self._layout, (own, *zip(seeds, adds, strict=True)))

    def reveal(self, request: bytes) -> bytes:
        """Returns a share of each surviving neighbour's self mask, and of each dropped one's key.

        Both kinds for one neighbour would unmask it, so a client answers only once.
        """
        if self._has_revealed:
            raise RuntimeError(f"Client {self._number} has already revealed its shares.")
        self._has_revealed = True
        survived = messages.unpack_bits(request, len(self._neighbours))
        shares = []
        for place, (number, _) in enumerate(self._neighbours):
            envelope = messages.entry(self._mail, place, messages.ENVELOPE_BYTES)
            channel = AESGCM(self._channels[place])
            both = channel.decrypt(_nonce(number, self._number), envelope, self._context)
            shares.append(messages.entry(both, 1 if survived[place] else 0, sharing.SECRET_BYTES))
        return b"".join([*shares, self._own_share])


def _nonce(sender: int, recipient: int) -> bytes:
    """A channel's key encrypts one envelope each way, so the direction is a unique nonce."""
    return struct.pack("<II4x", sender, recipient)
