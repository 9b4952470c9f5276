"""Starts a model from another's weights, with a new last layer where the classes differ."""

import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.errors import UserError


def copy_weights(source: tf.keras.Model, target: tf.keras.Model, new_head: bool) -> bool:
    """Copies layer by layer. Returns whether the last layer kept its own, new weights."""
    sources, targets = _weighted_layers(source), _weighted_layers(target)
    if len(sources) != len(targets):
        raise UserError(
            f"--initial_model has {len(sources)} layers with weights and --model has "
            f"{len(targets)}. Leave out --model to use the initial model's own layers."
        )
    for old, new in zip(sources, targets, strict=True):
        old_shapes, new_shapes = ([w.shape.as_list() for w in ws] for ws in (old, new))
        if new is targets[-1] and (new_head or old_shapes[-1][-1:] != new_shapes[-1][-1:]):
            return True
        if old_shapes != new_shapes:
            raise UserError(
                f"--initial_model does not fit --model: {old[0].name} and its layer have the "
                f"shapes {old_shapes}, where {new_shapes} are needed."
            )
        for value, variable in zip(old, new, strict=True):
            variable.assign(value)
    return False


def with_new_head(model: tf.keras.Model, num_classes: int) -> tf.keras.Model:
    """Returns a model that shares all of `model`'s layers but its last, a Dense layer."""
    activations = tf.keras.layers.Activation, tf.keras.layers.Softmax
    head = model.layers[-2 if isinstance(model.layers[-1], activations) else -1]
    if not isinstance(head, tf.keras.layers.Dense) or not getattr(model, "inputs", None):
        raise UserError(
            f"--initial_model needs a new last layer for these {num_classes} classes, and does not "
            "end in a plain Dense layer. Name the function that builds it with --model."
        )
    config = {**head.get_config(), "units": num_classes, "activation": None, "trainable": True}
    features = head.get_input_at(len(head.inbound_nodes) - 1)
    return tf.keras.Model(model.inputs, tf.keras.layers.Dense.from_config(config)(features))


def _weighted_layers(model: tf.keras.Model) -> list[list[tf.Variable]]:
    """Returns each layer's own weights, in an order that freezing a layer does not change."""
    owned = (
        keras_internals.own_weights(layer)
        for layer in keras_internals.all_layers(model)
        if not isinstance(layer, tf.keras.metrics.Metric)
    )
    return [weights for weights in owned if weights]
