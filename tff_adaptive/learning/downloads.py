"""Step 2 of a round: the trainable weights, quantized for the broadcast.

Each weight tensor is cut into blocks. A block travels as its lowest value and a step, both float32,
and a whole number of steps for each weight. Rounding is stochastic, so it has no bias. The weights
are already noised, so this costs no privacy and its draws are public.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.aggregation.compression import round_randomly

MOST_BITS = 16
# A block's scale costs an eighth of a bit for each weight, and an outlier coarsens only its block.
_BLOCK = 512


def message_bytes(sizes: Sequence[int], bits: int) -> int:
    """Returns the length of the messages for tensors with these numbers of weights."""
    return sum(8 * math.ceil(size / _BLOCK) + math.ceil(size * bits / 8) for size in sizes)


def encode(weight: tf.Tensor, bits: int, seed: tf.Tensor) -> tf.Tensor:
    """Returns the bytes that are sent for one tensor."""
    values = tf.reshape(tf.cast(weight, tf.float32), [-1])
    size, top = values.shape[0], float(2**bits - 1)
    filled = tf.concat([values, tf.tile(values[-1:], [-size % _BLOCK])], 0)
    blocks = tf.reshape(filled, [-1, _BLOCK])
    low = tf.reduce_min(blocks, 1, keepdims=True)
    step = (tf.reduce_max(blocks, 1, keepdims=True) - low) / top
    steps = tf.reshape(tf.math.divide_no_nan(blocks - low, step), [-1])[:size]
    levels = tf.cast(round_randomly(tf.minimum(steps, top), seed), tf.int32)
    scales = tf.bitcast(tf.concat([low, step], 1), tf.uint8)
    return tf.concat([tf.reshape(scales, [-1]), tf.cast(_repack(levels, bits, 8), tf.uint8)], 0)


def decode(message: tf.Tensor, bits: int, like: tf.TensorSpec) -> tf.Tensor:
    """Returns the tensor that a client gets from `encode`'s bytes."""
    size = like.shape.num_elements()
    header = 8 * math.ceil(size / _BLOCK)
    scales = tf.bitcast(tf.reshape(message[:header], [-1, 2, 4]), tf.float32)
    levels = _repack(tf.cast(message[header:], tf.int32), 8, bits)[:size]
    blocks = tf.reshape(tf.pad(tf.cast(levels, tf.float32), [[0, -size % _BLOCK]]), [-1, _BLOCK])
    values = tf.reshape(scales[:, :1] + scales[:, 1:] * blocks, [-1])[:size]
    return tf.cast(tf.reshape(values, like.shape), like.dtype)


def _repack(numbers: tf.Tensor, bits: int, new_bits: int) -> tf.Tensor:
    """Reads numbers of `bits` bits as a stream, and cuts that into numbers of `new_bits`."""
    stream = tf.reshape(tf.bitwise.right_shift(numbers[:, None], tf.range(bits)) & 1, [-1])
    stream = tf.pad(stream, [[0, -numbers.shape[0] * bits % new_bits]])
    digits = tf.reshape(stream, [-1, new_bits])
    return tf.reduce_sum(tf.bitwise.left_shift(digits, tf.range(new_bits)), 1)


def build_distributor(weights_type: tff.Type, bits: int) -> Any:
    """Returns the broadcast. With `bits`, its state counts rounds and it measures its message."""
    if not isinstance(bits, int | np.integer) or not 0 <= bits <= MOST_BITS:
        raise ValueError(f"download_bits must be a whole number from 0 to {MOST_BITS}, not {bits}.")
    if not bits:
        return tff.learning.templates.build_broadcast_process(weights_type)

    @tff.federated_computation
    def initialize() -> Any:
        return tff.federated_value(0, tff.SERVER)

    # Every client decodes the same bytes to the same weights, so the simulation does it once.
    @tff.tensorflow.computation(np.int32, weights_type.trainable)
    def send(number: tf.Tensor, trainable: Any) -> Any:
        received, length = [], 0
        for position, weight in enumerate(tf.nest.flatten(trainable)):
            message = encode(weight, bits, tf.stack([number, position]))
            received.append(decode(message, bits, tf.TensorSpec(weight.shape, weight.dtype)))
            length += tf.size(message, tf.int64)
        return number + 1, tf.nest.pack_sequence_as(trainable, received), length

    @tff.federated_computation(
        initialize.type_signature.result, tff.FederatedType(weights_type, tff.SERVER)
    )
    def next_round(state: Any, weights: Any) -> Any:
        sent = tff.federated_map(send, (state, weights.trainable))
        received = tff.learning.models.ModelWeights(sent[1], weights.non_trainable)
        return tff.templates.MeasuredProcessOutput(
            sent[0],
            tff.federated_broadcast(tff.federated_zip(received)),
            tff.federated_zip(collections.OrderedDict(message_bytes=sent[2])),
        )

    return tff.learning.templates.DistributionProcess(initialize, next_round)
