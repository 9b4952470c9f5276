"""Bounded local update regularization (BLUR) with local update sparsification (LUS): Cheng et al.,
"Differentially private federated learning with local regularization and sparsification", CVPR 2022.

BLUR penalizes an update that outgrows the clip norm. LUS then keeps, in each weight tensor, the
`share` of entries that matter most to the loss. Both leave less for the clip to cut.

    python bin/train.py --algorithm=examples/algorithms/blur_lus.py:blur_lus \
        --algorithm_args=strength=0.4,share=0.3 --client_optimizer=sgd
"""

import tensorflow as tf

import tff_adaptive


def blur_lus(strength: float = 0.4, share: float = 0.3) -> tff_adaptive.Algorithm:
    def blur(weights, broadcast_weights, client):
        pairs = zip(weights, broadcast_weights, strict=True)
        squared_norm = tf.add_n([tf.reduce_sum((w - w0) ** 2) for w, w0 in pairs])
        return strength / 2 * tf.nn.relu(squared_norm - client.clip_norm**2)

    def most_useful(change, gradient):
        utility = tf.reshape(tf.abs(gradient * change), [-1])
        kept = tf.math.top_k(utility, max(1, round(share * utility.shape[0])), sorted=False).indices
        mask = tf.scatter_nd(kept[:, None], tf.ones_like(kept, change.dtype), utility.shape)
        return change * tf.reshape(mask, change.shape)

    def lus(update, client):
        return list(map(most_useful, update, client.gradient_at(client.weights)))

    def scalars(update, client):
        return {"norm_over_clip": tf.linalg.global_norm(update) / client.clip_norm}

    return tff_adaptive.Algorithm(client_penalty=blur, update_transform=lus, client_scalars=scalars)
