"""MimeLite with momentum, from Karimireddy et al., "Breaking the centralized barrier", 2021.

    bin/train.py --algorithm=examples/algorithms/mimelite.py:mimelite --client_optimizer=sgd \\
        --server_optimizer=sgd
"""

import tff_adaptive


def mimelite(beta=0.9, scale=0.5):
    """Every step uses the server's momentum, which follows the gradient at the broadcast weights.

    That gradient is the second sum, times `scale`, which sets its share of a clipped message.
    """

    def with_momentum(gradient, momentum):
        return [(1 - beta) * g + beta * m for g, m in zip(gradient, momentum, strict=True)]

    def full_gradient(client):
        return [scale * g for g in client.gradient_at(client.broadcast_weights)]

    def next_momentum(momentum, server):
        return with_momentum([mean / scale for mean in server.second_mean], momentum)

    return tff_adaptive.Algorithm(
        gradient_transform=lambda gradient, client: with_momentum(gradient, client.server_state),
        second_sum=full_gradient,
        initial_server_state=lambda zeros: zeros,
        next_server_state=next_momentum,
    )
