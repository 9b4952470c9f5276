"""Dropout that draws from a batch's key."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.learning.traced import Trace, _byte_dropout
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.wiring import WiredModel

layers = tf.keras.layers


def trace_of(*stack):
    model = tf.keras.Sequential(stack)
    wired = WiredModel(model, Classification(()), model.input_shape[1:], tf.identity, tf.identity)
    return Trace(wired, lambda y, outputs: tf.reduce_mean(outputs))


@pytest.mark.parametrize("rate", [0.25, 0.5, 0.3])
def test_dropout_drops_its_share_by_the_key_and_keeps_the_mean(rate):
    trace = trace_of(layers.Input((33_333,)), layers.Dropout(rate))

    def dropped_out(*key):
        batch = {"x": tf.ones((3, 33_333)), "y": tf.zeros(3, tf.int32), "key": np.array(key)}
        return trace.call(tf.nest.map_structure(tf.constant, batch), {})[1].numpy()

    first, other = dropped_out(1, 2), dropped_out(3, 4)
    np.testing.assert_allclose(np.unique(first), [0, 1 / (1 - rate)], rtol=1e-6)
    assert np.mean(first == 0) == pytest.approx(rate, abs=0.005)
    assert np.mean((first == 0) & (other == 0)) == pytest.approx(rate**2, abs=0.005)
    np.testing.assert_array_equal(first, dropped_out(1, 2))


def test_dropout_of_a_byte_is_exact_at_its_threshold():
    kept = _byte_dropout(tf.ones(1_000_000), 1 / 256, tf.constant([0, 1], tf.int64))
    assert np.mean(kept == 0) == pytest.approx(1 / 256, rel=0.1)


def test_spatial_dropout_drops_whole_channels():
    trace = trace_of(layers.Input((4, 4, 50)), layers.SpatialDropout2D(0.5))
    batch = {"x": tf.ones((2, 4, 4, 50)), "y": tf.zeros(2, tf.int32), "key": np.array([1, 2])}
    y = trace.call(tf.nest.map_structure(tf.constant, batch), {})[1].numpy()
    assert set(y.sum(axis=(1, 2)).ravel()) == {0, 32}
