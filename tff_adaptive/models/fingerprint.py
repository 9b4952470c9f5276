"""Hashes of a model that are the same in every process."""

import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals


def weights_sha256(weights: Iterable[np.ndarray]) -> str:
    """Hashes the bytes of the weights, in order."""
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(np.asarray(weight).tobytes())
    return digest.hexdigest()


def outline_sha256(
    model: tf.keras.Model, input_shape: tuple[int, ...], loss: Callable[[Any, Any], Any]
) -> str:
    """Returns a weak hash of a model and its loss, which skips most attributes of ops.

    It serves only to check, on resuming, a stored run whose record has no better one.
    """

    def run(x: tf.Tensor, y: tf.Tensor) -> Any:
        return loss(y, tf.cast(model(x, training=False), tf.float32)), model.losses

    specs = tf.TensorSpec((None, *input_shape), tf.float32), tf.TensorSpec((None,), tf.int32)
    graph = tf.function(run, autograph=False).get_concrete_function(*specs).graph.as_graph_def()
    definition = {
        "weights": [(weight.shape.as_list(), weight.dtype.name) for weight in model.weights],
        "trainable": [weight.shape.as_list() for weight in model.trainable_weights],
        "layers": [_numeric_settings(layer) for layer in keras_internals.all_layers(model)],
        "graph": _operations(graph.node),
        "functions": sorted(_operations(each.node_def) for each in graph.library.function),
    }
    for place, weight in enumerate(model.trainable_weights):
        if rule := weight.constraint:
            numbers = {k: v for k, v in vars(rule).items() if isinstance(v, int | float)}
            definition[f"constraint {place}"] = [
                getattr(rule, "__name__", type(rule).__name__),
                numbers,
            ]
    return hashlib.sha256(json.dumps(definition, sort_keys=True).encode()).hexdigest()


def _numeric_settings(layer: tf.keras.layers.Layer) -> dict[str, Any]:
    try:
        config = layer.get_config()
    except NotImplementedError:
        config = {}
    return {name: value for name, value in config.items() if isinstance(value, int | float)}


def _operations(nodes: Iterable[Any]) -> list[str]:
    described = []
    for node in nodes:
        attributes = [
            node.attr[name] for name in ("value", "strides", "ksize") if name in node.attr
        ]
        is_text = "dtype" in node.attr and node.attr["dtype"].type == tf.string.as_datatype_enum
        if not is_text:  # Messages of assertions name layers.
            content = b"".join(each.SerializeToString(deterministic=True) for each in attributes)
            described.append(node.op + hashlib.sha256(content).hexdigest()[:16])
    return described
