"""The model of the studies in silos: `--model=benchmarks/studies/linear.py:linear`."""

import tensorflow as tf


def linear(input_shape: tuple[int, ...], outputs: int) -> tf.keras.Model:
    """It leaves the inputs as they are, so their uneven scales are the optimizer's problem."""
    head = tf.keras.layers.Dense(outputs, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.layers.Input(input_shape), head])
