"""Centres updates, as gradient centralization (Yong et al. 2020) does gradients.

Where a layer's inputs share a large mean, as pixels on a white background do, nearly all of an
update moves a unit's weights together. That part uses up the clip norm, and a step along it can
switch a ReLU unit off for good.
"""

import copy
import dataclasses
import math
from typing import Any

import tensorflow as tf

from tff_adaptive.learning import parts
from tff_adaptive.learning.algorithm import Algorithm


def centred(update: Any) -> Any:
    """Divides the mean of each unit's `n` incoming weights by `sqrt(n)`, and keeps the rest."""

    def of_kernel(kernel: tf.Tensor) -> tf.Tensor:
        inputs = math.prod(kernel.shape[:-1])
        if inputs < 2:
            return kernel
        mean = tf.reduce_mean(kernel, list(range(kernel.shape.rank - 1)), keepdims=True)
        return kernel - (1 - inputs**-0.5) * mean

    return tf.nest.map_structure(of_kernel, update)


def with_centring(algorithm: Algorithm) -> Algorithm:
    """Centres before the clip, and again after the noise, which has a mean of its own.

    The two together divide the mean by `n`, which is about how much more the loss curves along it.
    """
    server: Any = copy.copy(algorithm.server_optimizer)
    step = server.next

    @tf.autograph.experimental.do_not_convert
    def centred_step(state: Any, weights: Any, mean_update: Any) -> Any:
        return step(state, weights, centred(mean_update))

    def transform(update: Any, client: Any) -> Any:
        return centred(parts.transformed_update(algorithm, update, client))

    server.next = centred_step
    return dataclasses.replace(algorithm, update_transform=transform, server_optimizer=server)
