"""Finds the first layers of a model that never change, so that they can run ahead of training."""

import dataclasses
from typing import Any

import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.tasks.wiring import WiredModel

layers = tf.keras.layers

# Stock layers that draw no randomness and treat each example alone. Batch normalisation is among
# them because clients always use its stored statistics.
_PLAIN_PACKAGES = (
    "activation",
    "convolutional",
    "merging",
    "normalization",
    "pooling",
    "reshaping",
)
_PLAIN_TYPES = (
    layers.Activation,
    layers.Dense,
    layers.InputLayer,
    layers.Normalization,
    layers.Rescaling,
    layers.Resizing,
)
_GRAPHS = ("Functional", "Sequential")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TrainedPart(WiredModel):
    """It takes features. `input_shape` is still that of an example, which labels may follow."""

    feature_shape: tuple[int, ...]

    @property
    def batch_specs(self) -> tuple[tf.TensorSpec, tf.TensorSpec]:
        return tf.TensorSpec((None, *self.feature_shape), tf.float32), super().batch_specs[1]


def split_wired(wired: WiredModel) -> tuple[tf.keras.Model | None, WiredModel]:
    """Returns the frozen feature extractor, or None, and the model of what comes after it."""
    parts = split(wired.keras)
    if parts is None:
        return None, wired
    extractor, rest = parts
    fields = vars(wired) | {"keras": rest, "feature_shape": extractor.output_shape[1:]}
    return extractor, _TrainedPart(**fields)


def split(model: tf.keras.Model) -> tuple[tf.keras.Model, tf.keras.Model] | None:
    """Returns a frozen feature extractor and the rest, which share their layers with `model`.

    There is a split only if the extractor has weights and gives one float32 tensor of fixed shape.
    """
    if not (_is_graph(model) and len(model.inputs) == len(model.outputs) == 1):
        return None
    (inputs,), (outputs,) = model.inputs, model.outputs
    fixed, rest = {id(inputs)}, set()
    handed_on: dict[int, Any] = {}
    for node in keras_internals.calls_in_order(model) or ():
        known = {id(tensor): tensor for tensor in node.keras_inputs if id(tensor) in fixed}
        if all(id(tensor) in fixed for tensor in node.keras_inputs) and _is_fixed(node.layer):
            fixed.update(map(id, tf.nest.flatten(node.outputs)))
        else:
            handed_on |= known
            rest.add(node.layer)
    if len(handed_on) != 1 or id(outputs) in fixed:
        return None
    (features,) = handed_on.values()
    if features is inputs or features.dtype != tf.float32 or not features.shape[1:].num_elements():
        return None
    extractor = tf.keras.Model(inputs, features, name="feature_extractor")
    if not extractor.weights:
        return None
    back = tf.keras.Model(features, outputs, name="trained_part")
    # A layer that only adds a loss lies on no path to the output.
    return (extractor, back) if rest <= set(back.layers) else None


def _is_graph(layer: Any) -> bool:
    is_model = _is_stock(layer) and type(layer).__name__ in _GRAPHS
    return is_model and keras_internals.calls_in_order(layer) is not None


def _is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def _is_fixed(layer: Any) -> bool:
    if layer.trainable_weights or layer.activity_regularizer:
        return False
    if _is_graph(layer):
        return all(map(_is_fixed, layer.layers))
    in_package = _is_stock(layer) and type(layer).__module__.split(".")[-2] in _PLAIN_PACKAGES
    return type(layer) in _PLAIN_TYPES or (
        in_package and len(keras_internals.all_layers(layer)) == 1
    )
