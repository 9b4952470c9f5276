"""How a client's input becomes batches."""

import abc
import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.privacy.graph_keys import fresh_key

Step = Callable[[Any, Any], Any]


class Feed(abc.ABC):
    """The type of a client's input, and the loop over its batches.

    Attributes:
      has_keys: Whether the input has a `ticket`, the client's keys for the private aggregator.
    """

    has_keys = False
    is_numbered = False

    @abc.abstractmethod
    def input_type(self, batch_spec: Any) -> tff.Type:
        """Returns the type of one client's input, for a model that takes `batch_spec`."""

    @abc.abstractmethod
    def fold(self, client_input: Any, state: Any, step: Step) -> Any:
        """Returns `state` after `state = step(state, batch)` for every batch."""

    def key(self, client_input: Any) -> tf.Tensor:
        """Returns a key for the draws of an algorithm's own parts."""
        return fresh_key()

    def finish(self, client_input: Any, update: Any, weight: Any, clip_norm: Any) -> Any:
        """Returns the update to send, and its weight. The audit's canaries replace them here."""
        return update, weight


class DatasetFeed(Feed):
    """A `tf.data.Dataset` of batches, as TFF's own algorithms take."""

    def input_type(self, batch_spec: Any) -> tff.Type:
        return tff.SequenceType(tff.types.tensorflow_to_type(batch_spec))

    def fold(self, client_input: tf.data.Dataset, state: Any, step: Step) -> Any:
        # An iterator, since `Dataset.reduce` runs each step several times more slowly.
        iterator = iter(client_input)

        def next_batch() -> Any:
            # Skips empty batches: oneDNN's convolution and pooling gradients abort on one.
            return tf.while_loop(
                lambda batch: tf.cond(
                    batch.has_value(), lambda: _is_empty(batch.get_value()), lambda: False
                ),
                lambda _: [iterator.get_next_as_optional()],
                [iterator.get_next_as_optional()],
                parallel_iterations=1,
            )[0]

        return tf.while_loop(
            lambda batch, _: batch.has_value(),
            lambda batch, state: (next_batch(), step(state, batch.get_value())),
            (next_batch(), state),
            parallel_iterations=1,
        )[1]


def _is_empty(batch: Any) -> tf.Tensor:
    parts = [part for part in tf.nest.flatten(batch) if part.shape.rank]
    return tf.reduce_all([bool(parts), *(tf.equal(tf.shape(part)[0], 0) for part in parts)])


@dataclasses.dataclass(frozen=True)
class ArrayFeed(Feed):
    """A client's examples as arrays, with the keys that make its work repeatable.

    Building and starting a dataset takes longer than a small model's whole training, so the
    client shuffles and batches the arrays itself. `ticket` is for the aggregator.

    Attributes:
      dtype: Of the stored examples. Bytes are pixels, and are divided by 255.
      batch_size: 0 is the client's whole data.
      epochs: Passes over the data, each in a new order.
      most_examples: A client with more trains on a random subset of this size. 0 is no limit.
      is_numbered: Whether the input also has the `client`'s number, by which its state is kept.
    """

    dtype: np.dtype
    batch_size: int
    epochs: int
    most_examples: int = 0
    is_numbered: bool = dataclasses.field(default=False, kw_only=True)

    has_keys = True

    def input_type(self, batch_spec: Any) -> tff.Type:
        return tff.to_type(self.input_fields(batch_spec))

    def input_fields(self, batch_spec: Any) -> collections.OrderedDict[str, Any]:
        key = tff.TensorType(np.int64, [2])
        return collections.OrderedDict(
            x=tff.TensorType(self.dtype, batch_spec["x"].shape.as_list()),
            y=tff.types.tensorflow_to_type(batch_spec["y"]),
            shuffle_key=key,
            model_key=key,
            ticket=collections.OrderedDict(key=key, asked=np.int32),
            **({"client": np.int32} if self.is_numbered else {}),
        )

    def key(self, client_input: Any) -> tf.Tensor:
        return client_input["model_key"]

    def fold(self, client_input: Any, state: Any, step: Step) -> Any:
        x, y = client_input["x"], client_input["y"]
        if self.most_examples:
            draws = tf.random.stateless_uniform(tf.shape(y)[:1], client_input["shuffle_key"] + 1)
            subset = tf.argsort(draws, stable=True)[: self.most_examples]
            x, y = tf.gather(x, subset), tf.gather(y, subset)
        count = tf.shape(y)[0]
        size = self.batch_size or tf.maximum(count, 1)
        batches = -(-count // size)
        draws = tf.random.stateless_uniform([self.epochs, count], client_input["shuffle_key"])
        order = tf.reshape(tf.argsort(draws, stable=True), [-1])
        # Worked out here, since an op in the loop costs as much as a small model's arithmetic.
        firsts = tf.range(0, count, size)[:, None]
        starts = tf.reshape(tf.range(self.epochs)[:, None, None] * count + firsts, [-1, 1])
        lengths = tf.tile(tf.minimum(count - firsts, size), [self.epochs, 1])
        keys = tf.random.stateless_uniform(
            [self.epochs * batches, 2], client_input["model_key"], None, None, tf.int64
        )

        def body(number: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
            rows = tf.slice(order, tf.gather(starts, number), tf.gather(lengths, number))
            examples = {"x": as_float(tf.gather(x, rows))}
            batch = collections.OrderedDict(examples, y=tf.gather(y, rows), key=keys[number])
            return number + 1, step(state, batch)

        steps = self.epochs * batches
        return tf.while_loop(lambda n, _: n < steps, body, (0, state), parallel_iterations=1)[1]


def as_float(examples: tf.Tensor) -> tf.Tensor:
    """Returns stored examples as a model takes them."""
    floats = tf.cast(examples, tf.float32)
    return floats / 255 if examples.dtype == tf.uint8 else floats
