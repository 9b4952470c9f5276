"""Gaussian noise on an update and its clipped bit, or on their sums."""

from collections import OrderedDict
from typing import Any

import tensorflow as tf

from tff_adaptive.privacy import queries
from tff_adaptive.privacy.graph_keys import split_key
from tff_adaptive.privacy.plan import PrivacyPlan

Buffers = OrderedDict[str, tf.Tensor]


def initial_buffers(plan: PrivacyPlan, size: int) -> Buffers:
    """Returns what correlated noise keeps between rounds. It is empty for independent noise."""
    rows = plan.noise.buffers
    shapes = {"update": [rows, size], "count": [rows]} if rows else {}
    return OrderedDict((name, tf.zeros(shape, tf.float64)) for name, shape in shapes.items())


def add_noise(
    plan: PrivacyPlan,
    update: tf.Tensor,
    count: tf.Tensor,
    stddev: tf.Tensor,
    key: tf.Tensor,
    buffers: Buffers | None = None,
) -> tuple[tf.Tensor, tf.Tensor, Buffers]:
    """Returns both with noise, and the next buffers. `stddev` scales the update's noise."""
    following = OrderedDict(buffers or {})

    def noised(name: str, value: tf.Tensor, bound: Any, stddev: Any, key: tf.Tensor) -> tf.Tensor:
        if not plan.noise.buffers:
            return queries.noised(queries.KeyedGaussianSumQuery(bound, stddev, key), value)
        query = queries.KeyedCorrelatedSumQuery(plan.noise, bound, stddev, key, following[name])
        value, state, _ = query.get_noised_result(value, query.initial_global_state())
        following[name] = state.buffers
        return value

    update_key, count_key = split_key(key, 2)
    update = noised("update", update, stddev / plan.update_noise_multiplier, stddev, update_key)
    if plan.clipping == "adaptive":
        count = noised("count", count, 0.5, plan.count_noise, count_key)
    return update, count, following
