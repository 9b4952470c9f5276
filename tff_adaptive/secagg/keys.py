"""X25519 key agreement, and the keys and commitments that HKDF-SHA-256 derives."""

import functools
from collections.abc import Iterable

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PUBLIC_KEY_BYTES = 32
COMMITMENT_BYTES = 32
_AES_KEY_BYTES = 16


def mask_key(secret: bytes) -> X25519PrivateKey:
    """Returns the private key that a secret stands for. Sharing the secret shares the key."""
    return X25519PrivateKey.from_private_bytes(_derive(secret, b"mask key", 32))


def public_bytes(key: X25519PrivateKey) -> bytes:
    """Returns the public half of a key, as it is sent."""
    return key.public_key().public_bytes_raw()


def agree(key: X25519PrivateKey, their_public_key: bytes) -> bytes:
    """Returns the AES key that both ends of an edge arrive at."""
    return _derive(key.exchange(_public_key(their_public_key)), b"edge", _AES_KEY_BYTES)


@functools.lru_cache(maxsize=4096)  # Each of a client's neighbours reads its keys.
def _public_key(sent: bytes) -> X25519PublicKey:
    return X25519PublicKey.from_public_bytes(sent)


class Agreements:
    """`agree` for clients that one process simulates: an edge's second end gets the first's key.

    Both ends would arrive at that key, and key agreement is most of the protocol's time.
    """

    def __init__(self) -> None:
        self._waiting: dict[tuple[bytes, bytes], bytes] = {}

    def with_each(self, key: X25519PrivateKey, their_public_keys: Iterable[bytes]) -> list[bytes]:
        """Returns `agree(key, theirs)` for each of the public keys."""
        ours, agreed = public_bytes(key), []
        for theirs in their_public_keys:
            found = self._waiting.pop((theirs, ours), None)
            if found is None:
                found = self._waiting[ours, theirs] = agree(key, theirs)
            agreed.append(found)
        return agreed


def self_seed(secret: bytes) -> bytes:
    """Returns the AES key of a client's self mask."""
    return _derive(secret, b"self mask", _AES_KEY_BYTES)


def commitment(secret: bytes) -> bytes:
    """Returns a one-way digest, by which the server knows that it recovered the right secret."""
    return _derive(secret, b"commitment", COMMITMENT_BYTES)


def _derive(material: bytes, purpose: bytes, length: int) -> bytes:
    return HKDF(hashes.SHA256(), length, salt=None, info=purpose).derive(material)
