"""A structure of tensors as one float32 vector, and a random rotation of that vector."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from scipy import linalg

from tff_adaptive.aggregation import encoding


class Flattener:
    """Turns values of one TFF type into a vector of `size` numbers, and back."""

    def __init__(self, value_type: tff.Type) -> None:
        if not tff.types.is_structure_of_floats(value_type):
            raise TypeError(f"Only floating-point tensors can be aggregated, not {value_type}.")
        self._type = value_type
        self._leaves = tff.structure.flatten(value_type)
        if not all(tff.types.is_shape_fully_defined(leaf.shape) for leaf in self._leaves):
            raise TypeError(f"Every tensor needs a fixed shape, unlike those of {value_type}.")
        self._sizes = [math.prod(leaf.shape) for leaf in self._leaves]
        self.size = sum(self._sizes)
        if not self.size:
            raise TypeError(f"There is nothing to aggregate in {value_type}.")

    def flatten(self, value: Any) -> tf.Tensor:
        tensors = _tensors(value, self._type)
        return tf.concat([tf.reshape(tf.cast(t, tf.float32), [-1]) for t in tensors], 0)

    def restore(self, vector: tf.Tensor) -> Any:
        pieces = zip(tf.split(vector, self._sizes), self._leaves, strict=True)
        tensors = [tf.cast(tf.reshape(piece, leaf.shape), leaf.dtype) for piece, leaf in pieces]
        if isinstance(self._type, tff.TensorType):
            return tensors[0]
        packed = tff.structure.pack_sequence_as(self._type, tensors)
        return tff.types.type_to_py_container(packed, self._type)


def rotate(vector: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Spreads a vector's length evenly over its coordinates, padding it a little."""
    size = vector.shape[0]
    padded = tf.pad(vector * _signs(size, key), [[0, encoding.rotated_size(size) - size]])
    return _mix(padded, size)


def unrotate(vector: tf.Tensor, key: tf.Tensor, size: int) -> tf.Tensor:
    return _mix(vector, size)[:size] * tf.cast(_signs(size, key), vector.dtype)


def _tensors(value: Any, value_type: tff.Type) -> list[tf.Tensor]:
    """Lists tensors in the order of their type, where `tf.nest` would sort a mapping's names."""
    if isinstance(value_type, tff.TensorType):
        return [value]
    if not isinstance(value, tff.structure.Struct):
        value = tff.structure.from_container(value)
    members = enumerate(tff.structure.iter_elements(value_type))
    return [t for i, (name, part) in members for t in _tensors(value[name or i], part)]


def _signs(size: int, key: tf.Tensor) -> tf.Tensor:
    # A random word gives 32 signs, at a fraction of the cost of 32 draws.
    words = tf.random.stateless_uniform(
        [-(-size // 32), 1], key, None, None, tf.int32, alg="philox"
    )
    negative = tf.bitwise.left_shift(words, np.arange(32, dtype=np.int32)) < 0
    return 1 - 2 * tf.cast(tf.reshape(negative, [-1])[:size], tf.float32)


def _mix(vector: tf.Tensor, size: int) -> tf.Tensor:
    """Applies a Kronecker product of small orthogonal matrices. It is its own inverse.

    A Hadamard matrix alone would pad to a power of two, and so send up to twice the bytes. One
    Hartley factor, which exists in every size, takes up the rest.
    """
    hartley, *powers = encoding.rotation_factors(size)
    angles = 2 * np.pi * np.outer(np.arange(hartley), np.arange(hartley)) / hartley
    for matrix in [np.cos(angles) + np.sin(angles), *map(linalg.hadamard, powers)]:
        unit = (matrix / math.sqrt(len(matrix))).astype(vector.dtype.as_numpy_dtype)
        # Each product mixes the last axis and moves it to the front.
        vector = tf.matmul(unit, tf.reshape(vector, [-1, len(matrix)]), transpose_b=True)
    return tf.reshape(vector, [-1])
