"""The built-in model for tables."""

import math
from collections.abc import Sequence

import tensorflow as tf

layers = tf.keras.layers
# A step moves the outputs by the square of the inputs' size, so these gains are learning rates.
# They suit the default optimizers. Cross-entropy curves less than squared error, and can take more.
_GAIN, _GAIN_FOR_LOGITS, _GAIN_OF_CATEGORIES, _GAIN_OF_BENDS = 1.3, 2.3, 3.0, 0.5
# Above this squared norm of an example, a client's steps could diverge, so the gain falls.
_LOAD = 40


def additive(
    input_shape: tuple[int, ...],
    num_classes: int,
    columns: Sequence[str] = (),
    gives_logits: bool = True,
) -> tf.keras.Model:
    """A linear model of each input and its absolute value, so each effect can bend at the centre.

    It has few weights to take the noise, and a convex loss. `columns` names the inputs, of which
    those such as `town=Leeds` are categories.
    """
    size = math.prod(input_shape)
    owners = [name.partition("=")[0] if "=" in name else None for name in columns] or [None] * size
    load = owners.count(None) + _GAIN_OF_CATEGORIES**2 * len(set(owners) - {None})
    gain = _GAIN * (_GAIN_FOR_LOGITS if gives_logits else 1) * math.sqrt(min(1, _LOAD / load))
    gains = [gain * (1 if owner is None else _GAIN_OF_CATEGORIES) for owner in owners]

    inputs = layers.Input(input_shape)
    x = layers.Rescaling(gains if any(owners) else gain)(layers.Flatten()(inputs))
    bends = layers.Maximum()([layers.Rescaling(sign * _GAIN_OF_BENDS)(x) for sign in (1, -1)])
    head = layers.Dense(num_classes, kernel_initializer="zeros", name="output")
    return tf.keras.Model(inputs, head(layers.Concatenate()([x, bends])), name="additive")
