"""Gaussian noise whose floating-point form does not reveal what it was added to.

TensorFlow's normal samplers cut their uniform input at 1e-7, in float64 too, so no pair of values
lies beyond radius 5.678. In float32 the radii also fall on a visible grid. A release that passes
that edge, or leaves that grid, proves that something was added to the noise.
"""

import math
from typing import Any

import tensorflow as tf

from tff_adaptive.privacy.draws import PHILOX, Philox

# The noised value is rounded to this fraction of the noise's standard deviation.
_RESOLUTION = 2.0**-32


def standard_normal(shape: tf.TensorShape, key: tf.Tensor, draws: Philox = PHILOX) -> tf.Tensor:
    """Returns independent standard normal float64 values, by the Box-Muller transform."""
    size = math.prod(shape)
    words = draws.words([3, -(-size // 2)], key)
    return tf.reshape(tf.concat(box_muller(*tf.unstack(words, 3)), 0)[:size], shape)


def box_muller(high: tf.Tensor, low: tf.Tensor, turn: tf.Tensor) -> list[tf.Tensor]:
    """Turns three random int64 words into two normal values.

    The radius comes from a uniform of 127 bits, so it reaches 13.3. A true pair of normal values
    lies beyond that with probability 2^-128.
    """
    whole = tf.cast(tf.bitwise.bitwise_and(high, 2**63 - 1), tf.float64)
    fraction = tf.cast(low, tf.float64) * 2.0**-64 + 0.5
    radius = tf.sqrt(-2 * tf.math.log((whole + fraction + 2.0**-65) * 2.0**-63))
    angle = tf.cast(turn, tf.float64) * (math.pi * 2.0**-63)
    return [radius * tf.cos(angle), radius * tf.sin(angle)]


def add_noise(value: tf.Tensor, stddev: Any, unit_noise: tf.Tensor) -> tf.Tensor:
    """Returns `value + stddev * unit_noise`, added in float64 and only then rounded to float32."""
    stddev = tf.cast(stddev, tf.float64)
    noised = tf.cast(value, tf.float64) + stddev * unit_noise
    # Where the noise nearly cancels the value, float32 would keep the last bits of the float64
    # sum, and those show the value's size. Rounding to a public step first removes them.
    step = stddev * _RESOLUTION
    return tf.cast(tf.math.rint(noised / step) * step, tf.float32)
