"""The fast path for a model that TFF's `from_keras_model` made."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tff_adaptive import keras_internals, tf_internals
from tff_adaptive.learning.silos import layers
from tff_adaptive.learning.silos.layerwise import Clipped, Network, Passes

_MEANS = (tf.keras.losses.Reduction.AUTO, tf.keras.losses.Reduction.SUM_OVER_BATCH_SIZE)


def fast_path(model: Any) -> Passes | None:
    """Returns it if a unit's loss is the mean of its rows', and each row is treated alone."""
    keras, losses = tf_internals.keras_parts(model)
    if keras is None or len(losses) != 1 or layers.slow_layer(keras) is not None:
        return None
    spec, (loss,) = model.input_spec, losses
    x, y = (spec["x"], spec["y"]) if isinstance(spec, Mapping) else spec
    is_mean = type(loss).__module__.startswith("keras.") and loss.reduction in _MEANS
    is_fixed = len(keras.outputs) == 1 and all(
        isinstance(each, tf.TensorSpec) and each.shape[1:].is_fully_defined() for each in (x, y)
    )
    # Here batch normalization takes a batch's own statistics, and a mask reweighs the loss.
    is_plain = not any(
        isinstance(layer, tf.keras.layers.BatchNormalization) or getattr(layer, "mask_zero", False)
        for layer in keras_internals.all_layers(keras)
    )
    if not (is_mean and is_fixed and is_plain):
        return None
    x, y = (tf.TensorSpec((None, *each.shape[1:]), each.dtype) for each in (x, y))
    network = Network(
        keras,
        lambda x, _: keras(x, training=True),
        loss,
        lambda *both: both,
        x,
        y,
        keras.trainable_variables,
    )
    return _InOwnGraph(network, one_row_each=False)


class _InOwnGraph(Passes):
    def __call__(
        self, model: Any, x: Any, y: Any, is_real: tf.Tensor, key: tf.Tensor, clip_norm: tf.Tensor
    ) -> Clipped:
        x = tf.cast(x, self._network.x.dtype)
        clipped, _, outputs = self._function(x, y, is_real, key, clip_norm)
        for metric in model.get_metrics():
            metric.update_state(*self._counted(y, outputs, is_real, clipped))
        return clipped
