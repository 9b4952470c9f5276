import tensorflow as tf


def build(input_shape, num_classes):
    layers = tf.keras.layers
    hidden = [layers.Dense(8), layers.ReLU(negative_slope=0.1), layers.Dropout(0.25)]
    return tf.keras.Sequential([layers.Input(input_shape), *hidden, layers.Dense(num_classes)])
