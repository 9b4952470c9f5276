"""What the reader and the writer both know: the archive, its weights' places, and operations."""

import collections
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tff_adaptive import keras_internals

layers = tf.keras.layers
CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
TENSOR, ARRAY = "__keras_tensor__", "__numpy__"


class Operation(NamedTuple):
    """A function of `keras.ops`, which stands between layers as a TensorFlow function does here.

    Attributes:
      settings: The function's last arguments, by the names that Keras 3 has in a configuration.
    """

    function: Callable[..., Any]
    settings: tuple[str, ...] = ()
    module: str = "keras.src.ops.numpy"


OPERATIONS = {
    "Abs": Operation(tf.abs),
    "Absolute": Operation(tf.abs),
    "Add": Operation(tf.add),
    "Any": Operation(tf.reduce_any, ("axis", "keepdims")),
    "Cast": Operation(tf.cast, ("dtype",), "keras.src.ops.core"),
    "Clip": Operation(tf.clip_by_value, ("x_min", "x_max")),
    "Concatenate": Operation(tf.concat, ("axis",)),
    "Divide": Operation(tf.truediv),
    "Equal": Operation(tf.equal),
    "Exp": Operation(tf.exp),
    "ExpandDims": Operation(tf.expand_dims, ("axis",)),
    "Floor": Operation(tf.floor),
    "Isnan": Operation(tf.math.is_nan),
    "Log": Operation(tf.math.log),
    "Log1p": Operation(tf.math.log1p),
    "LogicalAnd": Operation(tf.logical_and),
    "LogicalOr": Operation(tf.logical_or),
    "Maximum": Operation(tf.maximum),
    "Mean": Operation(tf.reduce_mean, ("axis", "keepdims")),
    "Minimum": Operation(tf.minimum),
    "Multiply": Operation(tf.multiply),
    "Negative": Operation(tf.negative),
    "NotEqual": Operation(tf.not_equal),
    "Reshape": Operation(tf.reshape, ("newshape",)),
    "Subtract": Operation(tf.subtract),
    "Sum": Operation(tf.reduce_sum, ("axis", "keepdims")),
    "Take": Operation(tf.gather, ("axis",)),
    "TrueDivide": Operation(tf.truediv),
    "Where": Operation(tf.where),
    "ZerosLike": Operation(tf.zeros_like),
}


def places(parent: str, class_names: Iterable[str]) -> Iterator[str]:
    """Yields the group of the weights' file for each of a model's layers, in their order."""
    seen = collections.Counter[str]()
    for class_name in class_names:
        name = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", class_name)
        name = re.sub("([a-z])([A-Z])", r"\1_\2", name).lower()
        yield f"{parent}/layers/{name}" + (f"_{seen[name]}" if seen[name] else "")
        seen[name] += 1


def parts(layer: Any, place: str) -> Iterator[tuple[Any, str]]:
    """Yields a layer and the layers inside it, each with the group that holds its own weights."""
    yield layer, f"{place}/vars"
    names = [name for name in ("cell", "layer") if hasattr(layer, name)]
    if isinstance(layer, layers.Bidirectional):
        names = ["forward_layer", "backward_layer"]
    elif isinstance(layer, layers.MultiHeadAttention):
        names = [f"_{name}_dense" for name in ("query", "key", "value", "output")]
    for name in names:
        yield from parts(getattr(layer, name), f"{place}/{name.lstrip('_')}")


def differs(name: str, config: dict[str, Any]) -> str | None:
    """Returns what in a layer computes something else in the other version of Keras."""
    for value in config.values():
        if value in ("hard_sigmoid", "leaky_relu"):
            return f"the activation {value}"
    return f"a {name} layer" if name in ("Lambda", "RandomCrop", "Hashing") else None


def loses_mask(model: tf.keras.Model) -> str | None:
    """Names a layer that reads a mask after a recurrent layer, where Keras 3.16 drops it."""
    recurrent = (layers.RNN, layers.Bidirectional, layers.TimeDistributed)
    others = (layers.GlobalAveragePooling1D, layers.MultiHeadAttention, layers.Softmax)
    readers = (*recurrent[:2], *others, layers.Attention, layers.AdditiveAttention, tf.keras.Model)
    dropped: set[int] = set()
    for call in keras_internals.calls_in_order(model) or ():
        is_dropped = any(id(each) in dropped for each in call.keras_inputs)
        if is_dropped and isinstance(call.layer, readers):
            return call.layer.name
        if is_dropped or isinstance(call.layer, recurrent):
            dropped.update(map(id, filter(keras_internals.has_mask, tf.nest.flatten(call.outputs))))
    return None
