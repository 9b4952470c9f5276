"""SCAFFOLD, from Karimireddy et al., "Stochastic controlled averaging for federated learning"."""

from typing import Any

import tensorflow as tf

from tff_adaptive.learning.algorithm import Algorithm


def scaffold(scale: float = 0.5) -> Algorithm:
    """Corrects each step by `c - c_i`, the mean gradient of all clients less the client's own.

    `c_i` is the mean gradient of the client's last round, which is the paper's option II. Its
    change is the second sum, times `scale`, which sets its share of a clipped message.
    """
    if isinstance(scale, str) or not 0 < scale < float("inf"):
        raise ValueError(f"scale must be a number above 0, not {scale!r}")

    def correction(weights: list[tf.Tensor], _: Any, client: Any) -> tf.Tensor:
        terms = zip(weights, client.server_state, client.state, strict=True)
        return sum(tf.cast(tf.reduce_sum(w * (c - own)), tf.float32) for w, c, own in terms)

    def change(client: Any) -> list[tf.Tensor]:
        return [g - own for g, own in zip(client.mean_gradient, client.state, strict=True)]

    def plus(state: list[tf.Tensor], factor: Any, changes: list[tf.Tensor]) -> list[tf.Tensor]:
        return [c + tf.cast(factor, c.dtype) * d for c, d in zip(state, changes, strict=True)]

    return Algorithm(
        client_penalty=correction,
        second_sum=lambda client: [scale * each for each in change(client)],
        initial_client_state=lambda weights: list(map(tf.zeros_like, weights)),
        # A client moves only as far as the clip lets the server follow, so c stays their mean.
        next_client_state=lambda own, client: plus(own, client.clip_factor, change(client)),
        initial_server_state=lambda zeros: zeros,
        next_server_state=lambda c, server: plus(c, server.fraction / scale, server.second_mean),
    )
