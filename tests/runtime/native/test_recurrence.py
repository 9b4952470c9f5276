"""The LSTM's kernels, against the same functions in TensorFlow's ops."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.learning import lstm


def with_gradients(driven, kernel, upstream):
    h = lstm._recurrence(driven, kernel)
    return [h, *tf.gradients(h, [driven, kernel], upstream)]


def build(pair_of, units, dtype=tf.float32):
    shapes = [(None, None, 4 * units), (units, 4 * units), (None, None, units)]
    return pair_of(with_gradients, shapes, dtype=dtype)


def inputs(steps, batch, units, scale=1.0):
    rng = np.random.default_rng([steps, batch, units])
    driven = scale * rng.normal(size=(steps, batch, 4 * units))
    kernel = rng.normal(size=(units, 4 * units)) / np.sqrt(units)
    return [x.astype(np.float32) for x in (driven, kernel, rng.normal(size=(steps, batch, units)))]


@pytest.mark.parametrize("units", [1, 16, 21, 72, 256])
def test_outputs_and_gradients_are_tensorflows(pair_of, units):
    pair = build(pair_of, units)
    assert pair.kernels == ["lstm", "lstm_gradient", "product"]
    for steps, batch, scale in [(1, 1, 1), (2, 3, 1e-4), (9, 4, 1), (4, 50, 3), (3, 7, 200)]:
        arrays = inputs(steps, batch, units, scale)
        pair.native([np.full_like(array, np.nan) for array in arrays])  # Nothing of it may stay.
        for got, wanted in zip(pair.native(arrays), pair.stock(arrays), strict=True):
            assert got.shape == wanted.shape
            tolerance = 1e-5 * np.abs(wanted).max() + 1e-6 * (scale > 100)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)


def test_a_nan_reaches_the_rest_of_its_own_sequence_and_no_other(pair_of):
    arrays = inputs(4, 3, 21)
    arrays[0][1, 2, 5] = np.nan
    h, *_ = build(pair_of, 21).native(arrays)
    assert np.isnan(h[2:, 2]).all()
    assert np.isfinite(h[:, :2]).all() and np.isfinite(h[0]).all()


def test_float64_is_left_to_tensorflow(pair_of):
    assert build(pair_of, 8, tf.float64).kernels == []
