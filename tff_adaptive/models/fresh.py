"""Untrained weights for a model that has been trained."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tff_adaptive.models import loading
from tff_adaptive.tasks.wiring import WiredModel


def fresh_weights(
    model: WiredModel, build: Callable[[], tf.keras.Model] | None
) -> list[np.ndarray] | None:
    """Returns newly initialized trainable weights, from a clone of the layers or from `build`.

    Returns None if neither gives the same shapes. The values are the same at every call.
    """
    shapes = [weight.shape for weight in model.keras.trainable_weights]
    for make in filter(None, (lambda: tf.keras.models.clone_model(model.keras), build)):
        try:
            with loading.seeded(np.ones(2, np.int64)):
                other = make()
                other(model.to_inputs(tf.zeros((2, *model.input_shape))))
        except Exception:  # A user's layers fail to be cloned in many ways.
            continue
        if [weight.shape for weight in other.trainable_weights] == shapes:
            return [weight.numpy() for weight in other.trainable_weights]
    return None
