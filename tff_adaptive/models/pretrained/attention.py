"""Self-attention, with low-rank adapters (Hu et al. 2022)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.models.pretrained.weights import Weights, dense

layers = tf.keras.layers
# An adapter's learning rate, relative to the head's, is the square of this.
_GAIN = 1.0


def attention(
    weights: Weights, x: Any, names: Sequence[str], rank: int, bias: Sequence[Any] = ()
) -> Any:
    """Returns what the heads attend to, side by side.

    Args:
      names: Those of the layers that give queries, keys and values.
      rank: That of the adapters on queries and values, or 0.
      bias: More channels for the queries and for the keys, each of shape (heads, tokens, n). Their
        product is added to the scores, which Keras's layer has no other way to do.
    """
    config, width = weights.config, x.shape[-1]
    heads = config.get("num_attention_heads", config.get("n_heads", 12))
    parts = []
    for name, gain, adapts in zip(names, [(width / heads) ** -0.5, 1, 1], [1, 0, 1], strict=True):
        part = weights.dense(name, x, gain)
        if rank and adapts:
            part = layers.Add()([part, _adapter(x, weights.kernel(name), rank, gain)])
        parts.append(layers.Permute((2, 1, 3))(layers.Reshape((-1, heads, width // heads))(part)))
    for i, channels in enumerate(bias):
        parts[i] = layers.Concatenate()([parts[i], channels])
    query, key, value = parts
    attended = layers.Attention()([query, value, key])
    return layers.Reshape((-1, width))(layers.Permute((2, 1, 3))(attended))


def _adapter(x: Any, kernel: np.ndarray, rank: int, gain: float) -> Any:
    """Only the second factor is trained, so noise is never multiplied by noise."""
    first = np.random.RandomState(0).normal(size=(len(kernel), rank)) / np.sqrt(len(kernel) * rank)
    second = layers.Dense(kernel.shape[1], use_bias=False, kernel_initializer="zeros")
    return second(dense(x, _GAIN * gain * first))
