"""The built-in model for tables."""

import collections
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_adaptive.models.settings import SQUARED_NORM_FOR_LOGITS, SQUARED_NORM_FOR_VALUES

layers = tf.keras.layers
# Beside a scaled number. A step moves the outputs by the square of these, so bends are learned
# last, and only as far as the noise allows.
_GAIN_OF_CATEGORIES, _GAIN_OF_BENDS = 1.7, 0.5
# The mean and the variance of a standard normal number's absolute value.
_MEAN_BEND, _BEND_VARIANCE = 0.8, 0.36


def additive(
    input_shape: tuple[int, ...],
    num_classes: int,
    columns: Sequence[str] = (),
    gives_logits: bool = True,
) -> tf.keras.Model:
    """A linear model of each input and of each number's absolute value, so its effect can bend.

    It has few weights to take the noise, and a convex loss. Its inputs are centred, and scaled to
    the same expected norm for every table, so that one learning rate and clip norm suit them all.
    `columns` names the inputs: `town=Leeds` is a category, and `age[gap]` marks gaps.
    """
    names = columns or [""] * math.prod(input_shape)
    owners = _owners(names)
    sizes = collections.Counter(filter(None, owners))
    is_number = np.array(["=" not in name and not name.endswith("[gap]") for name in names])
    squared_norm = is_number.sum() * (1 + _GAIN_OF_BENDS**2 * _BEND_VARIANCE)
    squared_norm += _GAIN_OF_CATEGORIES**2 * len(sizes)
    wanted = SQUARED_NORM_FOR_LOGITS if gives_logits else SQUARED_NORM_FOR_VALUES
    gain = math.sqrt(wanted / max(squared_norm, 1))
    gains = gain * np.array([_GAIN_OF_CATEGORIES if owner else 1 for owner in owners])
    means = np.array([1 / sizes[owner] if owner and sizes[owner] > 1 else 0 for owner in owners])
    slopes = gain * _GAIN_OF_BENDS * is_number

    inputs = layers.Input(input_shape)
    flat = layers.Flatten()(inputs)
    x = layers.Rescaling(gains.tolist(), (-gains * means).tolist())(flat)
    offsets = (-_MEAN_BEND * slopes).tolist()
    sides = [layers.Rescaling((sign * slopes).tolist(), offsets)(flat) for sign in (1, -1)]
    return _with_head(inputs, x, layers.Maximum()(sides), num_classes)


def uncentred_additive(
    input_shape: tuple[int, ...],
    num_classes: int,
    columns: Sequence[str] = (),
    gives_logits: bool = True,
) -> tf.keras.Model:
    """`additive` as release 0.2.0 built it, so that its runs resume."""
    owners = _owners(columns) or [None] * math.prod(input_shape)
    load = owners.count(None) + 9.0 * len(set(owners) - {None})
    gain = 1.3 * (2.3 if gives_logits else 1) * math.sqrt(min(1, 40 / load))
    gains = [gain * (1 if owner is None else 3.0) for owner in owners]

    inputs = layers.Input(input_shape)
    x = layers.Rescaling(gains if any(owners) else gain)(layers.Flatten()(inputs))
    bends = layers.Maximum()([layers.Rescaling(sign * _GAIN_OF_BENDS)(x) for sign in (1, -1)])
    return _with_head(inputs, x, bends, num_classes)


def _owners(columns: Sequence[str]) -> list[str | None]:
    """Returns the table's column for each input that is a category."""
    return [name.partition("=")[0] if "=" in name else None for name in columns]


def _with_head(inputs: tf.Tensor, x: tf.Tensor, bends: tf.Tensor, outputs: int) -> tf.keras.Model:
    head = layers.Dense(outputs, kernel_initializer="zeros", name="output")
    return tf.keras.Model(inputs, head(layers.Concatenate()([x, bends])), name="additive")
