"""Vectors of integers modulo a modulus, and the uniform masks that AES-CTR expands a seed into.

AES and NumPy both release the GIL, so clients on different threads mask at the same time.
"""

import dataclasses
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

# The sum of two residues must fit in int64.
MAX_MODULUS = 2**62
# A mask is made and used in pieces that stay in the processor's cache.
_PIECE_BYTES = 2**18
_ZEROS = memoryview(bytes(_PIECE_BYTES))
_AES_BLOCK_BYTES = 16
# A seed keys one stream only, so the counter can start at zero.
_COUNTER = modes.CTR(bytes(_AES_BLOCK_BYTES))


@dataclasses.dataclass(frozen=True)
class Layout:
    """The modulus and length of each vector that a round sums."""

    moduli: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, moduli: Sequence[int], sizes: Sequence[int]) -> "Layout":
        """Checks the numbers and makes them Python's, which cannot overflow."""
        layout = cls(tuple(map(operator.index, moduli)), tuple(map(operator.index, sizes)))
        if len(moduli) != len(sizes) or any(size < 0 for size in sizes):
            raise ValueError(f"Each modulus of {moduli} needs a size of 0 or more, not {sizes}.")
        if not all(1 <= modulus <= MAX_MODULUS for modulus in layout.moduli):
            raise ValueError(f"Each modulus must be from 1 to 2**62, not {moduli}.")
        return layout

    def zeros(self) -> list[np.ndarray]:
        """Returns the sum of no vectors."""
        return [np.zeros(size, np.int64) for size in self.sizes]

    def add(self, left: Sequence[np.ndarray], right: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the modular sums of two lists of vectors, as new int64 arrays."""
        pairs = zip(self._congruent(left), self._congruent(right), self.moduli, strict=True)
        return [_reduce(a + b, modulus) for a, b, modulus in pairs]

    def apply_masks(
        self, vectors: Sequence[np.ndarray], seeds: Iterable[tuple[bytes, bool]]
    ) -> list[np.ndarray]:
        """Adds the mask of each `(seed, True)` and subtracts that of each `(seed, False)`."""
        totals = [
            vector.astype(_word(modulus))
            for vector, modulus in zip(self._congruent(vectors), self.moduli, strict=True)
        ]
        scratch = np.empty(_PIECE_BYTES + _AES_BLOCK_BYTES, np.uint8)
        pieces = [
            (total[start : start + _PIECE_BYTES // total.itemsize], modulus)
            for total, modulus in zip(totals, self.moduli, strict=True)
            for start in range(0, total.size, _PIECE_BYTES // total.itemsize)
        ]
        for seed, adding in seeds:
            stream = Cipher(algorithms.AES(seed), _COUNTER).encryptor()
            for piece, modulus in pieces:
                if _is_power_of_two(modulus):
                    # The modulus divides the word's range, so overflow is harmless.
                    mask = _words(stream, piece.size, piece.dtype, scratch)
                    (np.add if adding else np.subtract)(piece, mask, out=piece)
                else:
                    limit = np.uint64(modulus)
                    mask = _uniform_below(stream, piece.size, modulus, scratch)
                    piece += mask if adding else limit - mask
                    # Below the modulus the difference wraps round, and is the larger.
                    np.minimum(piece, piece - limit, out=piece)
        return [
            _reduce(total.astype(np.int64), modulus)
            for total, modulus in zip(totals, self.moduli, strict=True)
        ]

    def _congruent(self, vectors: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the vectors as int64, reduced wherever an overflow would change a residue."""
        arrays = [np.asarray(vector) for vector in vectors]
        shapes = [array.shape for array in arrays]
        if shapes != [(size,) for size in self.sizes]:
            raise ValueError(f"Expected vectors of sizes {self.sizes}, not of shapes {shapes}.")
        congruent = []
        for array, modulus in zip(arrays, self.moduli, strict=True):
            if array.dtype.kind not in "iu":
                raise ValueError(f"Only integers can be summed securely, not {array.dtype}.")
            if not _is_power_of_two(modulus):
                array = array % np.array([modulus], f"{array.dtype.kind}8")
            congruent.append(array.astype(np.int64, copy=False))
        return congruent


def _is_power_of_two(modulus: int) -> bool:
    return modulus & (modulus - 1) == 0


def _reduce(vector: np.ndarray, modulus: int) -> np.ndarray:
    """Works in place, as fresh memory costs more than the arithmetic."""
    if _is_power_of_two(modulus):
        vector &= modulus - 1
    else:
        vector %= modulus
    return vector


def _word(modulus: int) -> np.dtype:
    """Returns the narrowest word that serves, in a byte order that all machines agree on."""
    widest = modulus - 1 if _is_power_of_two(modulus) else MAX_MODULUS
    return np.min_scalar_type(widest).newbyteorder("<")


def _words(stream: CipherContext, count: int, word: np.dtype, scratch: np.ndarray) -> np.ndarray:
    """Returns the stream's next words, which last until `scratch` is used again."""
    length = count * word.itemsize
    stream.update_into(_ZEROS[:length], scratch.data)
    return scratch[:length].view(word)


def _uniform_below(
    stream: CipherContext, count: int, modulus: int, scratch: np.ndarray
) -> np.ndarray:
    """Skips the words past the last whole multiple of the modulus, which would bias the mask."""
    limit, divisor = np.uint64(2**64 // modulus * modulus), np.uint64(modulus)
    parts = []
    while count:
        words = _words(stream, count, np.dtype("<u8"), scratch)
        if words.max() >= limit:
            words = words[words < limit]
        # NumPy vectorizes division by a constant, but not the remainder.
        parts.append(words - words // divisor * divisor)
        count -= words.size
    return np.concatenate(parts)
