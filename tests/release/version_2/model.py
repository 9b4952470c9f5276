import tensorflow as tf

layers = tf.keras.layers


def build(input_shape, num_classes):
    hidden = [layers.Flatten(), layers.Dense(4, "tanh"), layers.Dropout(0.25)]
    return tf.keras.Sequential([layers.Input(input_shape), *hidden, layers.Dense(num_classes)])


def for_text(input_shape, num_classes, vocabulary_size):
    stack = [layers.Input(input_shape), layers.Embedding(vocabulary_size, 3)]
    return tf.keras.Sequential([*stack, layers.Dense(num_classes)])
