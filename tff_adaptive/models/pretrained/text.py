"""BERT and its relatives: from a text's tokens to one vector."""

import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.models.pretrained.attention import attention
from tff_adaptive.models.pretrained.weights import Weights, dense, looked_up, positions

layers = tf.keras.layers
NAME = "pretrained_text_encoder"
# A block's layers: queries, keys, values, their output and its norm, and the same for the rest.
_REST = ("intermediate.dense", "output.dense", "output.LayerNorm")
_BERT = [f"attention.self.{name}" for name in ("query", "key", "value")]
_BERT += ["attention.output.dense", "attention.output.LayerNorm", *_REST]
_MPNET = [*(f"attention.attn.{name}" for name in "qkvo"), "attention.LayerNorm", *_REST]
_DISTILBERT = [f"attention.{name}_lin" for name in ("q", "k", "v", "out")]
_DISTILBERT += ["sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"]
_MASKED = -1e4
_STEP = 8


def encoded(weights: Weights, tokens: Any, rank: int) -> Any:
    """Returns the mean of the tokens' last states, or the first token's if the encoder says so."""
    return _encoder(weights, tokens.shape[1], rank)([tokens, positions(tokens)])


def _encoder(weights: Weights, length: int, rank: int) -> tf.keras.Model:
    """It takes tokens and their positions, of any length up to `length`."""
    encoder, config = weights.encoder, weights.config
    if (kind := config.get("position_embedding_type", "absolute")) != "absolute":
        raise encoder.refusal(f"its positions are {kind}, not absolute")
    tokens, places = layers.Input([None]), layers.Input([None])
    words = weights["embeddings.word_embeddings.weight"]
    table = weights["embeddings.position_embeddings.weight"][encoder.first_position :][:length]
    if (types := "embeddings.token_type_embeddings.weight") in weights:
        table = table + weights[types][0]
    x = layers.Add()([looked_up(words, tokens), looked_up(table, places)])
    x = weights.normalized("embeddings.LayerNorm", x)
    is_real = looked_up((np.arange(len(words)) != encoder.pad_id)[:, None], tokens)
    bias = _bias(weights, is_real, places, length)

    stack, names = "encoder", _MPNET if encoder.kind == "mpnet" else _BERT
    if encoder.kind == "distilbert":
        stack, names = "transformer", _DISTILBERT
    for i in range(config.get("num_hidden_layers", config.get("n_layers", 12))):
        *three, out, norm, up, down, last = (f"{stack}.layer.{i}.{name}" for name in names)
        attended = weights.dense(out, attention(weights, x, three, rank, bias))
        x = weights.normalized(norm, layers.Add()([x, attended]))
        hidden = weights.dense(up, x, activation=weights.activation("gelu"))
        x = weights.normalized(last, layers.Add()([x, weights.dense(down, hidden)]))

    if encoder.settings("1_Pooling/config.json").get("pooling_mode_cls_token"):
        is_real = looked_up(np.eye(length, 1), places)
    # The sum has the mean's direction, whatever the padding.
    total = layers.Flatten()(layers.Dot(1)([is_real, x]))
    return tf.keras.Model([tokens, places], layers.UnitNormalization()(total), name=NAME)


def _bias(weights: Weights, is_real: Any, places: Any, length: int) -> list[Any]:
    """Returns channels for queries and keys that hide padding, and add MPNet's relative bias."""
    heads = weights.config.get("num_attention_heads", weights.config.get("n_heads", 12))
    ones = np.ones((1, heads))
    sides = [dense(is_real, 0 * ones, ones[0]), dense(is_real, -_MASKED * ones, _MASKED * ones[0])]
    sides = [layers.Permute((2, 1, 3))(layers.Reshape((-1, heads, 1))(side)) for side in sides]
    if weights.encoder.kind != "mpnet":
        return sides
    # A query gets its row of the bias, and a key the row of the identity that picks from it.
    rows, columns = layers.Reshape((-1, 1))(places), layers.Reshape((1, -1))(places)
    offsets = layers.Rescaling(1.0, length - 1.0)(layers.Subtract()([columns, rows]))
    distances = np.arange(1 - length, length)
    tables = weights["encoder.relative_attention_bias.weight"][_buckets(distances)]
    more = [looked_up(table, offsets) for table in (tables, (distances == 0)[:, None] * ones)]
    return [
        layers.Concatenate()([side, layers.Permute((3, 1, 2))(channels)])
        for side, channels in zip(sides, more, strict=True)
    ]


def _buckets(distances: np.ndarray) -> np.ndarray:
    """Each direction has 8 buckets for exact distances, and 8 whose edges grow by the root of 2."""
    edges = [*range(1, 8), *(8 * 2 ** (n / 2) for n in range(8))]
    return np.searchsorted(edges, np.abs(distances), "right") + 16 * (distances > 0)


def widths(x: Any, pad_id: Any) -> tf.Tensor:
    """Returns how many of each row's tokens to read: one of a few sizes that holds all its text."""
    length = x.shape[1]
    used = tf.reduce_max(tf.where(tf.not_equal(x, pad_id), tf.range(1, length + 1), 1), axis=1)
    growing = (round(_STEP * 1.25**n / 4) * 4 for n in itertools.count())
    sizes = [*itertools.takewhile(lambda size: size < length, growing), length]
    return tf.gather(sizes, tf.searchsorted(sizes, used))


def padding_of(model: tf.keras.Model) -> int | None:
    """Returns the token with which a model's text encoder pads, or None if it has none."""
    for encoder in _encoders_in(model):
        for layer in encoder.layers:
            is_table = isinstance(layer, layers.Embedding) and layer.output_dim == 1
            if is_table and layer.input is encoder.inputs[0]:
                return int(np.argmin(layer.embeddings))
    return None


def skip_padding(model: tf.keras.Model) -> None:
    """Makes a model's text encoder spend no time on padding, other than in training its adapters.

    The results stay the same, and so does the model's file.
    """
    for encoder in _encoders_in(model):
        keras_internals.set_call(encoder, _by_width(encoder, encoder.call, padding_of(model)))


def read_padding(model: tf.keras.Model) -> None:
    """Undoes `skip_padding`, whose loop not every format can hold."""
    for encoder in _encoders_in(model):
        keras_internals.set_call(encoder, type(encoder).call.__get__(encoder))


def _encoders_in(model: tf.keras.Model) -> list[tf.keras.Model]:
    return [layer for layer in model.layers if layer.name == NAME]


def _by_width(encoder: tf.keras.Model, call: Any, pad_id: int | None) -> Any:
    size = encoder.output_shape[1]

    def by_width(inputs: Any, training: Any = None, mask: Any = None) -> tf.Tensor:
        if training and encoder.trainable_weights:
            return call(inputs, training=training)
        own = widths(inputs[0], tf.cast(pad_id, inputs[0].dtype))
        distinct = tf.unique(own).y

        def add(i: tf.Tensor, found: tf.Tensor) -> Any:
            rows = tf.where(own == distinct[i])
            cut = [tf.gather_nd(each[:, : distinct[i]], rows) for each in inputs]
            return i + 1, tf.tensor_scatter_nd_update(found, rows, call(cut, training=False))

        start = 0, tf.zeros([tf.size(own), size])
        found = tf.while_loop(lambda i, _: i < tf.size(distinct), add, start, parallel_iterations=1)
        return tf.ensure_shape(found[1], [inputs[0].shape[0], size])

    return by_width
