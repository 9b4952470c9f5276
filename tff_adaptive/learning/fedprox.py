"""FedProx, from Li et al., "Federated optimization in heterogeneous networks", MLSys 2020."""

import tensorflow as tf

from tff_adaptive.learning.algorithm import Algorithm


def fedprox(mu: float = 0.01) -> Algorithm:
    """Adds `mu / 2 * ||w - w0||^2` to the loss, which keeps clients near the broadcast `w0`."""
    if isinstance(mu, str) or not 0 <= mu < float("inf"):
        raise ValueError(f"mu must be a number from 0, not {mu!r}")

    def proximal(weights: list[tf.Tensor], broadcast_weights: list[tf.Tensor]) -> tf.Tensor:
        pairs = zip(weights, broadcast_weights, strict=True)
        return mu * tf.add_n([tf.cast(tf.nn.l2_loss(w - w0), tf.float32) for w, w0 in pairs])

    return Algorithm(client_penalty=proximal)
