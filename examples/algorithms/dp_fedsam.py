"""DP-FedSAM: Shi et al., "Make landscape flatter in differentially private federated learning",
CVPR 2023.

Clients use sharpness-aware minimization. Each step follows the gradient at `w + rho * g / ||g||`,
on the same batch, which leads to flat minima where noise does less harm.

    python bin/train.py --algorithm=examples/algorithms/dp_fedsam.py:dp_fedsam \
        --algorithm_args=rho=0.5 --client_optimizer=sgd
"""

import tensorflow as tf

import tff_adaptive


def dp_fedsam(rho: float = 0.5) -> tff_adaptive.Algorithm:
    def sharpness_aware(gradient, client):
        scale = tf.math.divide_no_nan(float(rho), tf.linalg.global_norm(gradient))
        pairs = zip(client.weights, gradient, strict=True)
        return client.gradient_at([w + scale * g for w, g in pairs])

    return tff_adaptive.Algorithm(gradient_transform=sharpness_aware)
