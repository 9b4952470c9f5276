"""Delayed preconditioners, after DP2 (Li et al., ICLR 2023).

    bin/train.py --algorithm=examples/algorithms/dp2.py:dp2 --client_optimizer=sgd \\
        --privacy_unit=example --steps_per_round=40
"""

import tensorflow as tf

import tff_adaptive


def dp2(floor=1.0, beta=0.5):
    """Plain rounds and scaled rounds take turns, and the plain ones give the second moments.

    A scaled round divides each gradient by their root before the clip. Unlike the paper's, the
    roots are relative to their mean, so that both kinds of round can share a rate and a clip norm.
    `floor` is added to them.
    """

    def next_state(state, server):
        was_plain = state["rounds"] % 2 == 0
        pairs = zip(state["moments"], server.mean_update, strict=True)
        moments = [tf.where(was_plain, beta * v + (1 - beta) * u**2, v) for v, u in pairs]
        return {"moments": moments, "rounds": state["rounds"] + 1}

    def scales(state):
        roots = [tf.sqrt(v) for v in state["moments"]]
        mean = tf.reduce_mean(tf.concat([tf.reshape(root, [-1]) for root in roots], 0))
        scaled = [(1 + floor) / (tf.math.divide_no_nan(root, mean) + floor) for root in roots]
        return [tf.where(state["rounds"] % 2 == 0, 1.0, scale) for scale in scaled]

    def precondition(gradient, client):
        return [g * scale for g, scale in zip(gradient, client.server_state, strict=True)]

    return tff_adaptive.Algorithm(
        gradient_transform=precondition,
        initial_server_state=lambda zeros: {"moments": zeros, "rounds": 0},
        next_server_state=next_state,
        broadcast=scales,
    )
