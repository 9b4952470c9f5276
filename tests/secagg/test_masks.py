import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from tff_adaptive.secagg.masks import Layout

SEED = bytes(range(16))


def test_vectors_take_their_masks_from_separate_parts_of_one_aes_stream():
    size = 70_000  # More than one piece.
    layout = Layout.of([2**20, 2**20], [size, 3])
    stream = Cipher(algorithms.AES(SEED), modes.CTR(bytes(16))).encryptor()
    expected = np.frombuffer(stream.update(bytes(4 * (size + 3))), "<u4") % 2**20
    masks = layout.apply_masks(layout.zeros(), [(SEED, True)])
    np.testing.assert_array_equal(np.concatenate(masks), expected)


# Without rejection, the last modulus would make the lower half of its range 6/5 as likely.
@pytest.mark.parametrize("modulus", [8, 2**9, 2**33, 2**62, 24, 2**65 // 11])
def test_masks_are_uniform(modulus):
    layout = Layout.of([modulus], [40_000])
    (mask,) = layout.apply_masks(layout.zeros(), [(SEED, False)])
    assert 0 <= mask.min() <= mask.max() < modulus
    for bins in ((mask / modulus * 8).astype(int), mask % 8):
        assert stats.chisquare(np.bincount(bins, minlength=8)).pvalue > 1e-3


@pytest.mark.parametrize("modulus", [10, 16, 2**62 - 1, 2**62])
def test_any_integers_are_taken_modulo_the_modulus(modulus):
    left, right = np.array([2**64 - 1, 3], np.uint64), np.array([-1, -128], np.int8)
    layout = Layout.of([modulus], [2])
    assert layout.add([left], [right])[0].tolist() == [(2**64 - 2) % modulus, -125 % modulus]
    for vector in (left, right):
        (same,) = layout.apply_masks([vector], [(SEED, True), (SEED, False)])
        assert same.tolist() == [value % modulus for value in vector.tolist()]


@pytest.mark.parametrize(
    "vectors", [[], [np.zeros(3, int)], [np.zeros(2)], [np.zeros((2, 1), int)]]
)
def test_wrong_vectors_are_refused(vectors):
    with pytest.raises(ValueError, match=r"sizes|integers"):
        Layout.of([16], [2]).apply_masks(vectors, [])


@pytest.mark.parametrize(
    ("moduli", "sizes"), [([0], [1]), ([2**62 + 1], [1]), ([2], []), ([2], [-1])]
)
def test_wrong_layouts_are_refused(moduli, sizes):
    with pytest.raises(ValueError, match="modulus"):
        Layout.of(moduli, sizes)
