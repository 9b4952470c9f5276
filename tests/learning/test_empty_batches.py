import collections

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive

SPEC = collections.OrderedDict(x=tf.TensorSpec([None, 6, 6, 24]), y=tf.TensorSpec([None, 1]))


def model_fn():
    # Too many channels for the native kernels, so that TensorFlow's own convolution runs.
    layers = tf.keras.layers
    start = {"kernel_initializer": tf.keras.initializers.Constant(0.01)}
    stack = [layers.Input((6, 6, 24)), layers.Conv2D(24, 2, **start), layers.Conv2D(1, 5, **start)]
    model = tf.keras.Sequential([*stack, layers.Flatten()])
    return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), SPEC)


def test_an_empty_batch_in_a_clients_dataset_is_skipped(local_context):
    x = np.random.default_rng(0).random((3, 6, 6, 24), np.float32)
    y = np.ones((3, 1), np.float32)
    process = tff_adaptive.build_fedavg(model_fn, lambda: tf.keras.optimizers.SGD(0.01, 0.9))

    def weights_after(batch_sizes):
        sizes = tf.data.Dataset.from_tensor_slices(batch_sizes)
        data = sizes.map(
            lambda n: collections.OrderedDict(x=tf.identity(x)[:n], y=tf.identity(y)[:n])
        )
        state = process.next(process.initialize(), [data]).state
        return process.get_model_weights(state).trainable[0]

    assert np.all(weights_after([0]) == np.float32(0.01))
    assert np.all(weights_after([3, 2]) != np.float32(0.01))
    np.testing.assert_array_equal(weights_after([0, 3, 0, 0, 2, 0]), weights_after([3, 2]))
