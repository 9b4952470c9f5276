"""One weight's gradient for each unit of a batch, kept in factors that are cheaper than it is.

A kernel's gradient is a sum of outer products of the layer's inputs and its outputs' gradients. Its
norm can be had from those two alone (Goodfellow 2015; the ghost norms of Li et al. 2022), and so
can the sum of the clipped gradients, with no second backward pass (Bu et al. 2023).

Every tensor here has the units on its first axis, and the terms of a unit's sum on its second: the
positions of an image or a text, a person's rows, and the calls of a shared layer.
"""

import abc
import functools
from collections.abc import Sequence

import tensorflow as tf

# Where terms cancel, rounding can hide part of a norm. This much of their size is added back.
_ROUNDING = 2.0**-20
# Stands in for the squares that underflow.
_TINY = 1e-24


class Factors(abc.ABC):
    """The gradients of one weight. Nothing of one unit, not even a NaN, reaches another's terms."""

    def __init__(self, shape: tf.TensorShape, *tensors: tf.Tensor) -> None:
        self._shape, self._tensors = shape, tensors

    @staticmethod
    def joined(uses: Sequence["Factors"]) -> "Factors":
        """Returns the factors of a weight that is used several times, in the same way."""
        columns = zip(*(use._tensors for use in uses), strict=True)
        return type(uses[0])(uses[0]._shape, *(tf.concat(column, 1) for column in columns))

    @abc.abstractmethod
    def squared_norms(self) -> tf.Tensor:
        """Returns each unit's, or a little more."""

    @abc.abstractmethod
    def weighted_sum(self, scales: tf.Tensor) -> tf.Tensor:
        """Returns the sum over units, in the weight's shape. A scale of 0 leaves a unit out."""


class Terms(Factors):
    """Takes the terms themselves, each as large as the weight: for a bias or a layer's gain."""

    @functools.cached_property
    def _gradients(self) -> tf.Tensor:
        return tf.reduce_sum(self._tensors[0], 1)

    def squared_norms(self) -> tf.Tensor:
        return _squares(self._gradients)

    def weighted_sum(self, scales: tf.Tensor) -> tf.Tensor:
        return tf.reshape(_weighted_sum(self._gradients, scales), self._shape)


class Products(Factors):
    """Takes a kernel's inputs and the gradients of its outputs."""

    @functools.cached_property
    def _gradients(self) -> tf.Tensor:
        return self._multiplied()

    def _multiplied(self) -> tf.Tensor:
        """Returns the gradients of the kernel's transpose: turning the outputs' is the cheaper."""
        products = tf.matmul(*reversed(self._tensors), transpose_a=True)
        return tf.reshape(products, [-1, self._shape.num_elements()])

    def _ghost_is_cheaper(self, terms: int | tf.Tensor) -> bool | tf.Tensor:
        inputs, outputs = (tensor.shape[-1] for tensor in self._tensors)
        return terms <= max(1, inputs * outputs // (2 * (inputs + outputs)))

    @property
    def _is_multiplied_out(self) -> bool:
        terms = self._tensors[0].shape[1]
        return terms is not None and not self._ghost_is_cheaper(terms)

    def _ghost_norms(self) -> tf.Tensor:
        a, g = self._tensors
        sizes = (_squares(a) + _TINY) * (_squares(g) + _TINY)
        if a.shape[1] == 1:
            return sizes[:, 0]
        grams = tf.matmul(a, a, transpose_b=True) * tf.matmul(g, g, transpose_b=True)
        return tf.reduce_sum(grams, [1, 2]) + _ROUNDING * tf.reduce_sum(tf.sqrt(sizes), 1) ** 2

    def squared_norms(self) -> tf.Tensor:
        a = self._tensors[0]
        if a.shape[1] is None:
            is_cheaper = self._ghost_is_cheaper(tf.shape(a)[1])
            return tf.cond(is_cheaper, self._ghost_norms, self._direct_norms)
        return _squares(self._gradients) if self._is_multiplied_out else self._ghost_norms()

    def _direct_norms(self) -> tf.Tensor:
        """For a sum that is then taken from the factors, and so is rounded otherwise."""
        a, g = self._tensors
        sizes = tf.sqrt((_squares(a) + _TINY) * (_squares(g) + _TINY))
        return (tf.sqrt(_squares(self._multiplied())) + _ROUNDING * tf.reduce_sum(sizes, 1)) ** 2

    def weighted_sum(self, scales: tf.Tensor) -> tf.Tensor:
        if self._is_multiplied_out:
            turned = tf.reshape(_weighted_sum(self._gradients, scales), [self._shape[-1], -1])
            return tf.reshape(tf.transpose(turned), self._shape)
        a, g = (_without_left_out(tensor, scales) for tensor in self._tensors)
        a, g = (tf.reshape(t, [-1, t.shape[-1]]) for t in (a, g * scales[:, None, None]))
        return tf.reshape(tf.matmul(a, g, transpose_a=True), self._shape)


class Lookups(Factors):
    """Takes the rows that an embedding looked up, as int64, and the gradients of what it found."""

    @functools.cached_property
    def _rows(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """For each row that a unit looked up: the unit, the row, and its gradient."""
        rows, g = self._tensors
        size, width = self._shape
        units = tf.range(tf.shape(rows, tf.int64)[0])[:, None]
        pairs, places = tf.unique(tf.reshape(units * size + rows, [-1]))
        sums = tf.math.unsorted_segment_sum(tf.reshape(g, [-1, width]), places, tf.size(pairs))
        return pairs // size, pairs % size, sums

    def squared_norms(self) -> tf.Tensor:
        units, _, sums = self._rows
        return tf.math.unsorted_segment_sum(_squares(sums), units, tf.shape(self._tensors[0])[0])

    def weighted_sum(self, scales: tf.Tensor) -> tf.Tensor:
        units, rows, sums = self._rows
        scaled = tf.math.multiply_no_nan(sums, tf.gather(scales, units)[:, None])
        return tf.math.unsorted_segment_sum(scaled, rows, self._shape[0])


def _squares(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(tensor), -1)


def _weighted_sum(gradients: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
    return tf.matmul(scales[None], _without_left_out(gradients, scales))


def _without_left_out(tensor: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
    """Zeroes the units whose scale is 0, since 0 times their NaN would spoil the whole sum."""
    kept = tf.reshape(scales > 0, [-1] + [1] * (tensor.shape.rank - 1))
    return tf.cond(tf.reduce_all(kept), lambda: tensor, lambda: tf.where(kept, tensor, 0.0))
