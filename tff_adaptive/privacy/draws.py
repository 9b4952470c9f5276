"""Where sampling and noise get their random numbers. Each draw follows from its key alone.

A simulation uses TensorFlow's Philox, which is fast and not cryptographic. A real site's server
sees noised values round after round, so a site uses ChaCha20.
"""

import functools
import hashlib
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.graph_hash import KEYED_DRAW


class Philox:
    def words(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        """Returns int64 values of which every bit is random."""
        return tf.random.stateless_uniform(shape, key, None, None, tf.int64, alg="philox")

    def uniform(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        """Returns float64 values from 0 to below 1."""
        return tf.random.stateless_uniform(shape, key, dtype=tf.float64)

    def poisson(self, shape: Any, key: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_poisson(shape, key, rate, tf.int64)


class ChaCha(Philox):
    """Calls Python, so a graph that holds its draws runs only in the process that built it."""

    def words(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        return _called(shape, key, tf.constant(-1, tf.float64))

    def uniform(self, shape: Any, key: tf.Tensor) -> tf.Tensor:
        return (
            tf.cast(tf.bitwise.bitwise_and(self.words(shape, key), 2**53 - 1), tf.float64) / 2**53
        )

    def poisson(self, shape: Any, key: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        return _called(shape, key, rate)


PHILOX, CHACHA = Philox(), ChaCha()


def for_plan(plan: Any) -> Philox:
    return CHACHA if plan.real_sites else PHILOX


def cryptographic(shape: np.ndarray, key: np.ndarray, rate: float = -1.0) -> np.ndarray:
    """Returns int64 Poisson draws at `rate`, or random words if that is negative."""
    import randomgen

    # Hashing also undoes any relation between keys that Philox has split from one.
    digest = hashlib.sha256(np.asarray(key, "<i8").tobytes()).digest()
    bits = randomgen.ChaCha(key=int.from_bytes(digest, "little"), rounds=20)
    if rate < 0:
        return bits.random_raw(tuple(shape)).view(np.int64)
    return np.random.Generator(bits).poisson(rate, tuple(shape))


@functools.cache
def _registered() -> tf.Operation:
    """TensorFlow forgets a Python function with the graph that first named it, so we keep one."""
    with tf.Graph().as_default():
        return tf.numpy_function(cryptographic, [], tf.int64, stateful=False).op


def _called(shape: Any, key: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    shape = tf.convert_to_tensor(shape, tf.int32)
    (drawn,) = tf.raw_ops.PyFuncStateless(
        input=[shape, key, rate],
        token=_registered().get_attr("token"),
        Tout=[tf.int64],
        name=KEYED_DRAW,
    )
    return tf.reshape(drawn, shape)
