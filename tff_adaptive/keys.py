"""One secret, and from it a key for each use of randomness."""

import functools
import hmac
import operator

import numpy as np

from tff_adaptive.errors import UserError


def derive_key(secret: bytes, *purpose: str | int) -> np.ndarray:
    """Returns the int64[2] key for one use, such as `derive_key(secret, "sampling", 7)`.

    The key is half of an HMAC-SHA256, so it tells nothing of the secret or of any other key.
    """
    digest = hmac.digest(secret, b"".join(map(_encoded, purpose)), "sha256")
    return np.frombuffer(digest[:16], "<i8").astype(np.int64)


def generator(key: np.ndarray) -> np.random.Generator:
    """Returns a NumPy generator that depends on all 128 bits of `key`."""
    words = np.asarray(key, np.int64)
    if words.shape != (2,):
        raise UserError(f"A key is two int64 words, not an array of shape {words.shape}.")
    return np.random.Generator(np.random.Philox(key=words.astype(np.uint64)))


@functools.lru_cache(maxsize=256, typed=True)
def _encoded(part: str | int) -> bytes:
    # The tag and the length keep ("ab", "c") apart from ("a", "bc"), and 1 from "1".
    if isinstance(part, str):
        tag, body = b"s", part.encode("utf-8", "surrogatepass")
    else:
        tag, body = b"i", b"%d" % operator.index(part)
    return tag + len(body).to_bytes(8, "big") + body
