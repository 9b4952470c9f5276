"""Finds the first layers of a model that never change, so that they can run ahead of training."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import graph_hash, keras_internals, tf_internals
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
    layers.Embedding,
    layers.InputLayer,
    layers.Normalization,
    layers.Rescaling,
    layers.Resizing,
)
_GRAPHS = ("Functional", "Sequential")
# TensorFlow counts these as having state. What the last four call is checked op by op.
_READ_ONLY = {"Assert", "ReadVariableOp", "ResourceGather"}
_READ_ONLY |= {"Case", "If", "StatefulPartitionedCall", "While"}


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
    It takes in custom layers and TensorFlow's ops if it then passes a trial, and else ends at them.
    """
    if not (_is_graph(model) and len(model.inputs) == len(model.outputs) == 1):
        return None
    longest = _cut(model, _may_be_fixed)
    if longest is not None and (_is_fixed(longest[0]) or _passes_trial(longest[0])):
        return longest
    return _cut(model, lambda call: _is_fixed(call.layer))


def _cut(
    model: tf.keras.Model, is_fixed: Callable[[Any], bool]
) -> tuple[tf.keras.Model, tf.keras.Model] | None:
    (inputs,), (outputs,) = model.inputs, model.outputs
    fixed = {id(inputs)}
    handed_on: dict[int, Any] = {}
    for call in keras_internals.calls_in_order(model) or ():
        known = {id(tensor): tensor for tensor in call.keras_inputs if id(tensor) in fixed}
        if all(id(tensor) in fixed for tensor in call.keras_inputs) and is_fixed(call):
            fixed.update(map(id, tf.nest.flatten(call.outputs)))
        else:
            handed_on |= known
    if len(handed_on) != 1 or id(outputs) in fixed:
        return None
    (features,) = handed_on.values()
    if features is inputs or features.dtype != tf.float32 or not features.shape[1:].num_elements():
        return None
    extractor = tf.keras.Model(inputs, features, name="feature_extractor")
    if not extractor.weights or keras_internals.has_mask(features):
        return None
    back = tf.keras.Model(features, outputs, name="trained_part")
    # A layer that only adds a loss lies on no path to the output.
    return (extractor, back) if set(model.layers) <= {*extractor.layers, *back.layers} else None


def _may_be_fixed(call: Any) -> bool:
    layer = call.layer
    draws = keras_internals.is_random(layer) and call.call_kwargs.get("training") is not False
    return not (layer.trainable_weights or layer.activity_regularizer or draws)


def _passes_trial(extractor: tf.keras.Model) -> bool:
    """Whether it is one stateless function in training and inference, of each example alone."""
    shape = extractor.input_shape[1:]
    if None in shape:
        return False

    def traced(training: bool) -> Any:
        function = tf.function(lambda x: extractor(x, training=training), autograph=False)
        return function.get_concrete_function(tf.TensorSpec((None, *shape)))

    with keras_internals.with_stored_statistics(extractor):
        functions = traced(True), traced(False)
    x = tf.constant(np.random.default_rng(0).random((3, *shape), np.float32))
    together, alone = (extractor(rows, training=False).numpy() for rows in (x, x[:1]))

    graphs = [function.graph.as_graph_def() for function in functions]
    ops = {node.op for node in graph_hash.nodes_of(graphs[0])} - _READ_ONLY
    weights = {id(variable.handle) for variable in extractor.weights}
    return bool(
        len(set(map(graph_hash.graph_sha256, graphs))) == 1
        and not any(getattr(tf_internals.op_definition(op), "is_stateful", True) for op in ops)
        and all(id(c) in weights for c in functions[0].captured_inputs if c.dtype == tf.resource)
        and not keras_internals.has_input_losses(extractor)
        and (len(together), len(alone)) == (3, 1)
        and np.abs(together[0] - alone[0]).max() <= 1e-4 * np.abs(alone).max()
    )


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
    if type(layer) is layers.Attention:  # Without an axis of steps, it would attend to the batch.
        return not layer.dropout and all(
            n.keras_inputs[0].shape.rank > 2 for n in layer.inbound_nodes
        )
    in_package = _is_stock(layer) and type(layer).__module__.split(".")[-2] in _PLAIN_PACKAGES
    return type(layer) in _PLAIN_TYPES or (
        in_package and len(keras_internals.all_layers(layer)) == 1
    )
