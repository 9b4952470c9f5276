"""An order of examples that follows from their content, so that no file format can change it.

These hashes only shuffle. They protect nothing and need no secret.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.rows import blocks


def mix(words: np.ndarray) -> np.ndarray:
    """Scrambles uint64 words with the output function of SplitMix64."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def row_hashes(array: np.ndarray) -> np.ndarray:
    """Returns a uint64 for each row. Trailing zeros, which pad NumPy's strings, do not count."""
    hashes = np.empty(len(array), np.uint64)
    size = array[:1].nbytes
    weights = mix(np.arange((size + 3) // 4, dtype=np.uint64))
    for rows in blocks(array, 1 << 19):
        data = np.ascontiguousarray(array[rows]).view(np.uint8).reshape(-1, size)
        if size % 4:
            data = np.pad(data, ((0, 0), (0, -size % 4)))
        hashes[rows] = np.einsum("ij,j->i", data.view("<u4"), weights)
    return mix(hashes)


def input_hashes(x: np.ndarray, categories: Mapping[int, Sequence[str]]) -> np.ndarray:
    """Hashes categories by name, since their numbers depend on what other clients hold."""
    if categories:
        x = np.array(x)
        for column, names in categories.items():
            hashes = row_hashes(np.array([*names, "\x1f"])) >> np.uint64(32)
            codes = np.nan_to_num(x[:, column], nan=len(names)).astype(np.int64)
            x.view(np.uint32)[:, column] = hashes[codes]
    return row_hashes(x)


def content_keys(hashes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Returns keys that sort examples by their inputs' hashes, and equal inputs by label."""
    if y.ndim > 1:
        return mix(hashes) ^ row_hashes(y)
    return (hashes & ~np.uint64(limits.CLASSES - 1)) | y.astype(np.uint64)


def sort_within(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Returns the order that sorts by group and then by key."""
    same, later = groups[1:] == groups[:-1], groups[1:] > groups[:-1]
    if (later | (same & (keys[1:] >= keys[:-1]))).all():
        return np.arange(len(keys))
    order = np.argsort(keys)
    # NumPy sorts 16-bit numbers by radix, in linear time.
    for shift in range(0, int(groups.max()).bit_length(), 16):
        order = order[np.argsort((groups[order] >> shift).astype(np.uint16), kind="stable")]
    return order
