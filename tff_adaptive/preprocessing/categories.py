"""Finds the categories that enough clients hold, by a Gaussian histogram with a threshold.

This is the weighted Gaussian mechanism for private set union: a client spreads a vector of norm 1
evenly over its categories, and a category is released if its noised total passes a threshold.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.special

from tff_adaptive.preprocessing.release import Release

# A client names at most this many categories of a column: its own commonest.
PER_CLIENT = 16
# Each category is an input of the model, and adds to the noise that training must overcome.
MOST_PER_COLUMN = 200


def threshold(stddev: float, columns: int, delta: float) -> float:
    """Returns a total that any category of one client alone passes with probability `delta`.

    Such a category's true total is at most 1, and a client names few enough for a union bound.
    """
    return 1 - stddev * float(scipy.special.ndtri(delta / (PER_CLIENT * columns)))


def totals(columns: Sequence[np.ndarray], owners: np.ndarray) -> list[np.ndarray]:
    """Returns the sum of the clients' vectors, as a total for each category of each column.

    `columns` hold positions among sorted names, with NaN for gaps.
    """
    named = [_commonest(column, owners) for column in columns]
    sizes = np.bincount(np.concatenate([clients for clients, _ in named]))
    return [np.bincount(codes, 1 / np.sqrt(sizes[clients])) for clients, codes in named]


def _commonest(column: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns pairs of a client and a category. Names break ties, so other clients play no part."""
    known = ~np.isnan(column)
    width = int(column[known].max(initial=0)) + 1
    pairs, counts = np.unique(
        owners[known] * width + column[known].astype(np.int64), return_counts=True
    )
    clients, codes = np.divmod(pairs[np.lexsort((-counts, pairs // width))], width)
    ranks = np.arange(len(clients)) - np.searchsorted(clients, clients)
    return clients[ranks < PER_CLIENT], codes[ranks < PER_CLIENT]


def select(
    x: np.ndarray,
    names: Mapping[int, Sequence[str]],
    owners: np.ndarray,
    release: Release,
    delta: float,
) -> dict[int, tuple[str, ...]]:
    """Returns the categories that may be published, for each column of `x` that `names` has.

    Where one client replaces another, each may hold categories alone. So each gets half of `delta`.
    """
    least = threshold(release.stddev, len(names), delta / 2) if release.stddev else 0.0
    each = totals([x[:, column] for column in names], owners)
    noised = np.split(release.noised(np.concatenate(each)), np.cumsum(list(map(len, each)))[:-1])
    chosen = {}
    for column, true, total in zip(names, each, noised, strict=True):
        # A name that no client gave, such as one of the test split alone, is no candidate.
        passed = np.flatnonzero((true > 0) & (total > least))
        passed = passed[np.argsort(-total[passed], kind="stable")[:MOST_PER_COLUMN]]
        chosen[column] = tuple(names[column][i] for i in np.sort(passed))
    return chosen
