"""Unbiased random rounding, its size after entropy coding, and a compressed sum for any process."""

import collections
import math
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.aggregation import encoding, vectors
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.graph_keys import fresh_key, split_key


def round_randomly(steps: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
    """Rounds each number up or down, with the probabilities that keep its expected value."""
    below = tf.floor(steps)
    draws = tf.random.stateless_uniform(steps.shape, key, dtype=steps.dtype, alg="philox")
    return below + tf.cast(draws < steps - below, steps.dtype)


def round_to_grid(steps: tf.Tensor, grid: encoding.Grid, key: tf.Tensor) -> tf.Tensor:
    """Returns whole numbers within the grid's limit and norm bound, whatever the draws."""
    steps = tf.clip_by_value(steps, -float(grid.limit), float(grid.limit))
    rounded = round_randomly(steps, key)
    fits = tf.reduce_sum(tf.square(tf.cast(rounded, tf.float64))) <= grid.norm_bound**2
    # Rounding towards zero cannot lengthen a vector. It is biased, and almost never needed.
    return tf.where(fits, tf.cast(rounded, tf.int32), tf.cast(steps, tf.int32))


def round_to_own_scale(vector: tf.Tensor, bits: int, key: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `bits`-bit whole numbers, and the step that makes the largest of them just fit."""
    limit = float(2 ** (bits - 1) - 1)
    step = tf.reduce_max(tf.abs(vector)) / limit
    steps = tf.clip_by_value(tf.math.divide_no_nan(vector, step), -limit, limit)
    return tf.cast(round_randomly(steps, key), tf.int32), step


def entropy_coding_saves(integers: tf.Tensor, bits: int) -> tf.Tensor:
    """Returns the bytes, as float64, that arithmetic coding saves over packing `bits` a number.

    The coder learns the frequencies of the top eight bits as it goes (the Krichevsky-Trofimov
    estimate), so no table has to be sent. Lower bits are sent as they are.
    """
    coded_bits = min(bits, 8)
    symbols, size = 2**coded_bits, integers.shape[0]
    top = tf.bitwise.right_shift(integers + 2 ** (bits - 1), bits - coded_bits)
    counts = tf.cast(tf.raw_ops.Bincount(arr=top, size=symbols, weights=tf.zeros(0)), tf.float64)
    constant = math.lgamma(size + symbols / 2) - math.lgamma(symbols / 2)
    nats = constant - tf.reduce_sum(tf.math.lgamma(counts + 0.5) - math.lgamma(0.5))
    return tf.maximum(tf.floor((size * coded_bits - nats / math.log(2) - 2) / 8), 0)


class CompressedSumFactory(tff.aggregators.UnweightedAggregationFactory):
    """Sums values that each client has rotated and rounded, without bias, to `bits` a number.

    For a mean, pass it to `tff.aggregators.MeanFactory` or `UnweightedMeanFactory`. A value whose
    norm is not finite counts as zero. It measures `non_finite_values`, `upload_bytes` and
    `entropy_coded_bytes`, summed over the clients.

    Rounding can lengthen a value, so do not put it inside a differentially private aggregator:
    give `compression_bits` to a `PrivacyPlan` instead.
    """

    def __init__(self, *, bits: int = 8) -> None:
        if not isinstance(bits, int) or not 2 <= bits <= 24:
            raise UserError(f"bits={bits} must be a whole number from 2 to 24.")
        self._bits = bits

    def create(self, value_type: tff.Type) -> tff.templates.AggregationProcess:
        flattener, bits = vectors.Flattener(value_type), self._bits
        packed = -(-encoding.rotated_size(flattener.size) * bits // 8) + 4

        @tff.federated_computation
        def initialize() -> Any:
            return tff.federated_eval(tff.tensorflow.computation(fresh_key), tff.SERVER)

        @tff.tensorflow.computation
        def encode(key: tf.Tensor, value: Any) -> Any:
            vector = flattener.flatten(value)
            finite = tf.math.is_finite(tf.nn.l2_loss(vector))
            rotated = vectors.rotate(tf.where(finite, vector, 0.0), split_key(key, 2)[0])
            integers, step = round_to_own_scale(rotated, bits, fresh_key())
            totals = collections.OrderedDict(
                non_finite_values=tf.cast(~finite, tf.int32),
                upload_bytes=tf.constant(packed, tf.int64),
                entropy_coded_bytes=packed
                - tf.cast(entropy_coding_saves(integers, bits), tf.int64),
            )
            return tf.cast(integers, tf.float32) * step, totals

        @tff.tensorflow.computation
        def decode(key: tf.Tensor, total: tf.Tensor) -> Any:
            rotation_key, next_key = split_key(key, 2)
            return next_key, flattener.restore(
                vectors.unrotate(total, rotation_key, flattener.size)
            )

        @tff.federated_computation(
            initialize.type_signature.result, tff.FederatedType(value_type, tff.CLIENTS)
        )
        def next_fn(state: Any, value: Any) -> Any:
            sent = tff.federated_map(encode, (tff.federated_broadcast(state), value))
            total = tff.federated_sum(sent)
            decoded = tff.federated_map(decode, (state, total[0]))
            return tff.templates.MeasuredProcessOutput(decoded[0], decoded[1], total[1])

        return tff.templates.AggregationProcess(initialize, next_fn)
