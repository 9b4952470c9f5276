"""Stored runs check their data's hash. These are the hashes that format version 1 gave."""

import numpy as np
import pytest
from PIL import Image

Y = np.arange(24) % 2


def numbers(*shape, below):
    """Spread-out values that depend on no random generator."""
    return (np.arange(np.prod(shape)) ** 2 * 7919 % 104729 % below).reshape(shape)


def arrays(**named):
    def write(folder):
        np.savez(folder / "data.npz", y=Y, **named)
        return folder / "data.npz"

    return write


def pictures(images, suffixes=("png",)):
    def write(folder):
        for i, image in enumerate(images):
            path = folder / f"c{i % 3}" / str(i % 2) / f"{i}.{suffixes[i % len(suffixes)]}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)
        return folder

    return write


def letters(folder):
    path = folder / "emnist-letters-train.csv"
    np.savetxt(path, np.c_[1 + np.arange(24), numbers(24, 784, below=256)], "%d", ",")
    return path


GREY = np.uint8(numbers(24, 8, 8, below=256))
TWELVE, SIXTEEN = (np.uint16(numbers(24, 8, 8, below=2**bits)) for bits in (12, 16))
CLEAR = np.stack([GREY * 0 + 255] * 3 + [GREY], axis=3)
READINGS = 36 + numbers(24, 16, 3, below=1000) / 400
# Each case has its writer, its flags, and whether version 1 read it correctly.
CASES = {
    "readings": (arrays(x=READINGS), {}, False),
    "12-bit arrays": (arrays(x=TWELVE), {}, False),
    "12-bit files": (pictures(TWELVE), {}, False),
    "12-bit files with a range": (pictures(TWELVE), {"pixel_range": ("0", "4095")}, False),
    "skipped files": (pictures(GREY, ("png", "bmp", "tga", "png", "png")), {}, False),
    "white on clear": (pictures(CLEAR), {}, False),
    "letters": (letters, {}, False),
    "test by client": (
        arrays(x=GREY, user=np.arange(24) // 2, is_test=Y),
        {"test_by": "client", "test_fraction": 0.5},
        False,
    ),
    "features with a shape": (arrays(features=READINGS), {}, True),
    "float images": (arrays(images=READINGS / 40), {}, True),
    "floats on the grid": (arrays(x=GREY / 255), {}, True),
    "16-bit arrays": (arrays(x=SIXTEEN), {}, True),
    "16-bit files, resized": (pictures(SIXTEEN), {"image_shape": ("5", "6")}, True),
    "black on clear": (pictures(CLEAR * np.uint8([0, 0, 0, 1])), {}, True),
}
HASHES = {
    "readings": "5461a0533b456c95",
    "12-bit arrays": "f9b7875398ec83e9",
    "12-bit files": "8dfc3ace2b9f234f",
    "12-bit files with a range": "f97e0721d8fadd4f",
    "skipped files": "aa5513737a200e0d",
    "white on clear": "576f9d130a90b168",
    "letters": "49a4f4e11cc31a91",
    "test by client": "21b3f8e4868b4d79",
    "features with a shape": "38750eb704d55209",
    "float images": "090e41c6eb574819",
    "floats on the grid": "551bb0845cf587ae",
    "16-bit arrays": "6db53e82135f05cf",
    "16-bit files, resized": "0a15ad624d674c8b",
    "black on clear": "a3d0cd35777c9f50",
}


@pytest.mark.parametrize("name", CASES)
def test_version_1s_reading_remains_and_is_the_default_where_it_was_right(name, load, tmp_path):
    write, flags, was_right = CASES[name]
    path = write(tmp_path)
    assert load(path, reading_version=1, **flags).sha256.startswith(HASHES[name])
    assert load(path, **flags).sha256.startswith(HASHES[name]) == was_right
