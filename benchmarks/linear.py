"""A linear model, for timing small clients."""

import tensorflow as tf


def linear(input_shape: tuple[int, ...], num_classes: int) -> tf.keras.Model:
    head = tf.keras.layers.Dense(num_classes, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), head], name="linear")
