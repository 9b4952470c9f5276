"""MR-MTL, from Liu et al., "On privacy and personalization in cross-silo federated learning"."""

import dataclasses
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.fedprox import fedprox


def mrmtl(strength: float = 1.0, averaging_power: float = 2.0) -> Algorithm:
    """Each client trains a model of its own, with the penalty `strength / 2 * ||w - mean||^2`.

    The server's model is their mean. A client predicts with the average of its own models over
    its rounds, in which its round `t` counts about as `t` to `averaging_power`.
    """
    for name, value in [("strength", strength), ("averaging_power", averaging_power)]:
        if isinstance(value, str) or not 0 <= value < float("inf"):
            raise ValueError(f"{name} must be a number from 0, not {value!r}")

    def next_state(state: Any, client: Any) -> Any:
        rounds = state["rounds"] + 1
        share = (averaging_power + 1) / (averaging_power + rounds)
        pairs = zip(state["average"], client.weights, strict=True)
        average = [old + tf.cast(share, old.dtype) * (new - old) for old, new in pairs]
        return {"latest": client.weights, "average": average, "rounds": rounds}

    return dataclasses.replace(
        fedprox(strength),
        initial_client_state=lambda w: {"latest": w, "average": w, "rounds": 0.0},
        next_client_state=next_state,
        start_weights=lambda client: client.state["latest"],
        personal_weights=lambda state: state["average"],
        server_optimizer=tff.learning.optimizers.build_sgdm(1.0),
    )
