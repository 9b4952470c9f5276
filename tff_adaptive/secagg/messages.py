"""The protocol's messages as bytes, in the order in which they are sent.

Entries follow the order of the client's neighbours, so only the roster carries their numbers.
"""

import struct
from collections.abc import Sequence

from tff_adaptive.secagg.keys import COMMITMENT_BYTES, PUBLIC_KEY_BYTES
from tff_adaptive.secagg.sharing import SECRET_BYTES

_GCM_TAG_BYTES = 16

# Up: the public keys for the channel and for masks, and the commitment to the self mask.
ADVERT = struct.Struct(f"<{PUBLIC_KEY_BYTES}s{PUBLIC_KEY_BYTES}s{COMMITMENT_BYTES}s")
# Down: the client's number and the threshold, then each neighbour's number and public keys.
ROSTER_HEAD = struct.Struct("<II")
ROSTER_ENTRY = struct.Struct(f"<I{PUBLIC_KEY_BYTES}s{PUBLIC_KEY_BYTES}s")
# Up, then down: for each neighbour, an encrypted share of each of the sender's two secrets.
ENVELOPE_BYTES = 2 * SECRET_BYTES + _GCM_TAG_BYTES
# After the masked vectors, to and from survivors only.
# Down: a bit for each neighbour, set if its vector arrived.
# Up: one share for each neighbour, then the client's share of its own self mask.


def pack_bits(bits: Sequence[bool]) -> bytes:
    """Returns the bits, eight to a byte."""
    return sum(bit << place for place, bit in enumerate(bits)).to_bytes(
        _bytes_for_bits(len(bits)), "little"
    )


def unpack_bits(message: bytes, count: int) -> list[bool]:
    """Returns the `count` bits that `pack_bits` was given."""
    number = int.from_bytes(message, "little")
    return [bool(number >> place & 1) for place in range(count)]


def entry(message: bytes, place: int, size: int) -> bytes:
    """Returns one of a message's entries of `size` bytes."""
    return message[place * size : (place + 1) * size]


def setup_bytes(degree: int) -> tuple[int, int]:
    """Returns what a client sends and receives before it masks."""
    envelopes = degree * ENVELOPE_BYTES
    return ADVERT.size + envelopes, ROSTER_HEAD.size + degree * ROSTER_ENTRY.size + envelopes


def recovery_bytes(degree: int) -> tuple[int, int]:
    """Returns what a survivor sends and receives after it masks."""
    return (degree + 1) * SECRET_BYTES, _bytes_for_bits(degree)


def _bytes_for_bits(count: int) -> int:
    return (count + 7) // 8
