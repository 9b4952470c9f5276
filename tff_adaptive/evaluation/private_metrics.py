"""Metrics that the guarantee covers: a clipped sum over units, noise, and an error bar."""

import numpy as np
import tensorflow as tf
from scipy import sparse, special

from tff_adaptive.privacy import normal
from tff_adaptive.tasks.task import ByExample, Task

# How many numbers the simulation of the error bar may draw, and its fewest and most repeats.
_NUMBERS, _REPEATS = 2_000_000, (100, 4000)


def totals(task: Task, y: np.ndarray, found: ByExample, units: np.ndarray) -> np.ndarray:
    """Returns a sum to which each unit adds the mean over its own rows, of norm at most 1.

    `units` numbers each row's unit. A row's outputs must not depend on another unit's rows.
    """
    statistics = task.statistics
    if not len(y):
        return np.zeros(statistics.size)
    _, owners = np.unique(units, return_inverse=True)
    counts = np.maximum(np.bincount(owners, statistics.counts(y, found)), 1)
    means = sparse.csr_matrix((1 / counts[owners], (owners, np.arange(len(y)))))
    each = means @ sparse.csr_matrix(statistics.terms(y, found), dtype=np.float64)
    each.data[~np.isfinite(each.data)] = 0
    norms = np.sqrt(np.asarray(each.power(2).sum(1)).ravel())
    return each.T @ (1 / np.maximum(norms, 1))


def noised(exact: np.ndarray, stddev: float, key: np.ndarray) -> np.ndarray:
    noise = normal.standard_normal(exact.shape, tf.constant(key))
    return normal.add_noise(exact, np.float64(stddev), noise).numpy().astype(np.float64)


def estimates(task: Task, noised_totals: np.ndarray, stddev: float) -> dict[str, float | None]:
    """Returns each metric, and as `<metric>_stddev` the error that the noise gives it.

    The error comes from adding such noise again many times, which costs no privacy. It is half the
    width of the middle 68% of the results, since a ratio with noise has long tails.
    """
    statistics, found = task.statistics, {}
    repeats = int(np.clip(_NUMBERS // statistics.size, *_REPEATS))
    again = np.random.default_rng(0).normal(noised_totals, stddev, (repeats, statistics.size))
    for name, values in statistics.metrics(np.vstack([noised_totals, again])).items():
        low, high = np.quantile(values[1:], special.ndtr([-1, 1]))
        least, most = statistics.ranges[name]
        found[name] = float(np.clip(values[0], least, most))
        # Where the noise swamps the count, the ratio has no scale at all.
        found[f"{name}_stddev"] = float(min((high - low) / 2, most - least))
    return dict.fromkeys(found) if statistics.is_cut_off(noised_totals, stddev) else dict(found)
