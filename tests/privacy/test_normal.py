"""The Gaussian noise has neither the edge nor the grid of TensorFlow's own samplers."""

import math

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from tff_adaptive.privacy import normal, queries

KEY = tf.constant([3, 4], tf.int64)


def share_on_the_grid(noise):
    """TensorFlow's float32 pairs have a radius r for which 2^23 exp(-r^2 / 2) is whole."""
    noise = np.asarray(noise, float)
    shares = []
    for pairs in (noise.reshape(-1, 2), noise.reshape(2, -1).T):
        uniform = 2**23 * np.exp(-np.sum(pairs**2, axis=1) / 2)
        far = uniform[uniform < 2**14]
        shares.append(np.mean(abs(far - np.round(far)) < 0.05))
    return max(shares)


def test_a_release_does_not_lie_on_a_grid():
    zeros = tf.zeros(400_000)
    assert share_on_the_grid(tf.random.stateless_normal(zeros.shape, KEY, alg="philox")) > 0.95
    release = queries.noised(queries.KeyedGaussianSumQuery(1.0, 1.0, KEY), zeros)
    assert release.dtype == tf.float32 and share_on_the_grid(release) < 0.17


@pytest.mark.parametrize(
    ("high", "low", "uniform"),
    [(2**62, 0, 0.5), (2**20, 0, 2.0**-43), (0, 0, 2.0**-64), (0, -(2**63), 2.0**-128), (-1, 0, 1)],
)
def test_the_radius_follows_the_uniform_without_a_cut(high, low, uniform):
    words = (tf.constant([word], tf.int64) for word in (high, low, 2**61))
    expected = math.sqrt(-math.log(uniform))  # At 45 degrees.
    np.testing.assert_allclose(normal.box_muller(*words), [[expected]] * 2, rtol=1e-6)


def test_the_values_are_independent_and_normal():
    values = normal.standard_normal(tf.TensorShape([200_001]), KEY).numpy()
    assert values.dtype == np.float64 and stats.kstest(values, "norm").pvalue > 0.01
    first, second = values[:100_000], values[100_001:]
    assert stats.kstest(first**2 + second**2, "chi2", [2]).pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


def test_noise_is_added_before_rounding_and_leaves_no_last_bits():
    value = tf.constant([1.0, 1.0])
    noise = tf.constant([-1 + 2.0**-30, -1 + 2.0**-30 + 2.0**-50], tf.float64)
    np.testing.assert_array_equal(normal.add_noise(value, 1.0, noise), [2.0**-30] * 2)
