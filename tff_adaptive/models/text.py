"""The built-in models for text. Their inputs are token numbers, and they hold only stock layers.

With `per_token` a model gives logits at every position, each from the tokens up to it. Without,
it gives one row of logits for the whole text.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.tasks.wiring import WiredModel
from tff_adaptive.tokens import PAD, Vocabulary

layers = tf.keras.layers
Shape = tuple[int, ...]
# Scaling an embedding by s multiplies its learning rate by s squared. A row sees few of a batch's
# tokens, so it needs a far higher rate than the last layer, and the rarer rows more so.
_SCALES = (3.0, 6.0, 10.0, 10.0, 10.0, 10.0)


def ngram(
    input_shape: Shape, num_classes: int, vocabulary: Vocabulary, per_token: bool
) -> tf.keras.Model:
    """A linear layer on summed embeddings of the last few tokens' n-grams, for private training.

    A prediction reads one row of each table, so it feels the noise of few weights.
    """
    buckets = (1024, 4096, 4096) if vocabulary.of_characters else (4096,)
    width = 48 if per_token else 8
    return _ngram("ngram", input_shape, num_classes, len(vocabulary), per_token, buckets, width)


def large_ngram(
    input_shape: Shape, num_classes: int, vocabulary: Vocabulary, per_token: bool
) -> tf.keras.Model:
    """`ngram` with more context and larger tables, for training with little or no noise."""
    buckets = (2048, 8192, 16384, 16384) if vocabulary.of_characters else (16384, 16384)
    width = 48 if per_token else 8
    size = len(vocabulary)
    return _ngram("large_ngram", input_shape, num_classes, size, per_token, buckets, width)


def lstm(
    input_shape: Shape, num_classes: int, vocabulary: Vocabulary, per_token: bool
) -> tf.keras.Model:
    """The Shakespeare model of Reddi et al. 2021: embeddings of 8, and two LSTMs of 256 units."""
    tokens = layers.Input(input_shape)
    states = layers.Embedding(len(vocabulary), 8)(tokens)
    for _ in range(2):
        states = layers.LSTM(256, kernel_initializer="he_normal", return_sequences=True)(states)
    if not per_token:
        states = _pooled(states, tokens, len(vocabulary), 1.0)
    return tf.keras.Model(tokens, layers.Dense(num_classes, name="logits")(states), name="lstm")


def check_causal(model: WiredModel, label: str) -> None:
    """Refuses a next-token model that reads later tokens, which are its own labels."""
    (length,), last = model.input_shape, len(model.task.names) - 1
    first, half = np.full((1, length), last, np.float32), length // 2
    second = np.where(np.arange(length) < half, first, first - 1)
    one, other = (model(tf.constant(x)).numpy()[:, :half] for x in (first, second))
    if not np.allclose(one, other, rtol=1e-5, atol=1e-7, equal_nan=True):
        raise UserError(
            f"{label} looks at later tokens, so it can read off what it should predict. Use "
            'padding="causal" in convolutions, use_causal_mask=True in attention, and no '
            "Bidirectional layer."
        )


def _ngram(
    name: str,
    input_shape: Shape,
    num_classes: int,
    vocabulary_size: int,
    per_token: bool,
    buckets: Sequence[int],
    width: int,
) -> tf.keras.Model:
    """`buckets` has the number of rows for 2-grams, for 3-grams, and so on."""
    tokens = layers.Input(input_shape)
    rows, sizes = _hashes(tokens, vocabulary_size, buckets), [vocabulary_size, *buckets]
    embedded = []
    for n, (row, size, scale) in enumerate(zip(rows, sizes, _SCALES, strict=False), 1):
        table = layers.Embedding(size, width, "zeros", name=f"embedding_{n}_gram")
        embedded.append(layers.Rescaling(scale)(table(row)))
    features = layers.Add()(embedded)
    if not per_token:
        features = _pooled(features, tokens, vocabulary_size, np.sqrt(input_shape[0]))
    start = tf.keras.initializers.VarianceScaling(1.0, "fan_in", "untruncated_normal")
    logits = layers.Dense(num_classes, kernel_initializer=start, name="logits")(features)
    return tf.keras.Model(tokens, logits, name=name)


def _pooled(features: Any, tokens: Any, vocabulary_size: int, scale: float) -> Any:
    """Returns `scale` times the mean over all positions, of which padding gives zeros.

    Keras's own masks would do, but Keras 3 does not pass them through the same layers.
    """
    weights = _looked_up(scale * (np.arange(vocabulary_size) != PAD), tokens)
    return layers.GlobalAveragePooling1D()(layers.Multiply()([features, weights]))


def _hashes(tokens: Any, vocabulary_size: int, buckets: Sequence[int]) -> list[Any]:
    """Returns the tokens, and for each n the bucket of the n-gram that ends at each position.

    A bucket is that of the (n-1)-gram one position earlier, plus a random code of the token, modulo
    the number of buckets. No stock layer takes a remainder, so a frozen table holds them.
    """
    random = np.random.RandomState(0)  # Its stream is the same in every version of NumPy.
    shape = tuple(tokens.shape[1:])
    hashes, size = [tokens], vocabulary_size
    shorter = layers.Reshape((*shape, 1))(tokens)
    for count in buckets:
        earlier = layers.Cropping1D((0, 1))(layers.ZeroPadding1D((1, 0))(shorter))
        codes = _looked_up(random.randint(count, size=vocabulary_size), tokens)
        sums = layers.Reshape(shape)(layers.Add()([earlier, codes]))
        shorter, size = _looked_up(np.arange(size + count) % count, sums), count
        hashes.append(layers.Reshape(shape)(shorter))
    return hashes


def _looked_up(table: np.ndarray, positions: Any) -> Any:
    """Returns `table[positions]`, with a last axis of length 1."""
    layer = layers.Embedding(len(table), 1, "zeros", trainable=False)
    found = layer(positions)
    layer.set_weights([table[:, None]])
    return found
