"""The stock layers that are known to treat each example alone, and the factors of their gradients.

A model of these layers can run on many units at once. Any other runs on one unit at a time.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.learning.silos.factors import Factors, Lookups, Products, Terms

layers = tf.keras.layers
Layer: TypeAlias = tf.keras.layers.Layer
# Gives a tensor with rows on its first axis the shape (units, terms, *last).
ByUnit = Callable[..., tf.Tensor]

# Copying a few channels at a time is slower than a product with a matrix of zeros and ones.
_MOST_FOR_A_PRODUCT = 300
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_NORMALIZATIONS = (layers.BatchNormalization, layers.GroupNormalization, layers.LayerNormalization)
_ROW_WISE_PACKAGES = ["activation", "convolutional", "merging", "pooling", "regularization"]
_ROW_WISE_PACKAGES += ["normalization", "reshaping"]
_ROW_WISE_TYPES = [layers.Activation, layers.Dense, layers.Embedding, layers.InputLayer]
_ROW_WISE_TYPES += [layers.Normalization, layers.Rescaling, layers.Resizing, layers.Attention]
_ROW_WISE_ACTIVATIONS = [
    *filter(inspect.isfunction, vars(tf.keras.activations).values()),
    *(tf.nn.elu, tf.nn.gelu, tf.nn.leaky_relu, tf.nn.relu, tf.nn.relu6, tf.nn.selu),
    *(tf.nn.sigmoid, tf.nn.softmax, tf.nn.softplus, tf.nn.swish, tf.nn.tanh),
]


def mixing_layer(model: Layer) -> Layer | None:
    """Returns a layer that is not known to treat each example alone, if there is one."""
    if type(model).__module__.startswith("keras.") and isinstance(model, tf.keras.Model):
        calls = keras_internals.calls_in_order(model)
        if calls is None:
            return model
        for call in calls:
            if _acts_along_the_batch(call):
                return call.layer
            if (found := mixing_layer(call.layer)) is not None:
                return found
        return None
    package = type(model).__module__.split(".")
    is_known = type(model) in _ROW_WISE_TYPES or (
        package[0] == "keras" and package[-2] in _ROW_WISE_PACKAGES
    )
    activation = getattr(model, "activation", tf.keras.activations.linear)
    is_plain = any(activation is each for each in _ROW_WISE_ACTIVATIONS)
    return None if is_known and is_plain and len(keras_internals.all_layers(model)) == 1 else model


def _acts_along_the_batch(call: Any) -> bool:
    axes = [axis for axis in tf.nest.flatten(getattr(call.layer, "axis", ())) if axis is not None]
    ranks = [tensor.shape.rank for tensor in call.keras_inputs]
    if isinstance(call.layer, layers.Softmax) and call.layer.axis is None:
        return True
    mask = getattr(call.layer, "noise_shape", None)
    if mask is not None and (len(mask) != ranks[0] or mask[0] is not None):
        return True  # Dropout would give several rows one mask.
    if isinstance(call.layer, layers.Attention):
        axes = [-2]
    return any(rank is None or rank < 2 or any(a % rank == 0 for a in axes) for rank in ranks)


def slow_layer(model: tf.keras.Model) -> Layer | None:
    """Returns a layer because of which the model must run on one unit at a time, if any."""
    if (mixing := mixing_layer(model)) is not None:
        return mixing
    owned: set[int] = set()
    for layer in keras_internals.all_layers(model):
        own = {id(weight) for weight in keras_internals.own_weights(layer)}
        is_trained = not own.isdisjoint(map(id, model.trainable_weights))
        if layer.activity_regularizer or owned & own or (is_trained and not _has_factors(layer)):
            return layer
        owned |= own
    return model if model.losses else None


def _has_factors(layer: Layer) -> bool:
    if type(layer) in _CONVOLUTIONS and (layer.groups, layer.data_format) != (1, "channels_last"):
        return False
    known = (layers.Dense, layers.Embedding, *_CONVOLUTIONS, *_NORMALIZATIONS)
    is_sparse = getattr(layer, "sparse", False)
    return (
        type(layer) in known and layer.compute_dtype == layer.dtype == "float32" and not is_sparse
    )


class Tap(NamedTuple):
    """One call of a layer. From the gradient of `output`, `factors` gives those of its weights."""

    output: tf.Tensor
    factors: Callable[[tf.Tensor, ByUnit], list[tuple[tf.Variable | None, Factors]]]


@contextlib.contextmanager
def tapped(model: tf.keras.Model, tape: tf.GradientTape) -> Iterator[list[Tap]]:
    """Within the block, each call of a trained layer adds a tap, whose output the tape watches."""
    taps: list[Tap] = []
    trained = set(map(id, model.trainable_weights))

    def record(tap: Tap) -> tf.Tensor:
        tape.watch(tap.output)
        taps.append(tap)
        return tap.output

    def call_for(layer: Layer) -> Callable[..., tf.Tensor] | None:
        if trained.isdisjoint(map(id, keras_internals.own_weights(layer))):
            return None
        kind = {layers.Embedding: _embedding} | dict.fromkeys(_NORMALIZATIONS, _normalization)
        tapping, original = kind.get(type(layer), _linear), layer.call
        return lambda inputs, *more, **options: tapping(
            layer, inputs, lambda: original(inputs, *more, **options), record
        )

    with keras_internals.with_calls(model, call_for):
        yield taps


def _linear(layer: Layer, x: tf.Tensor, call: Callable[[], tf.Tensor], record: Any) -> tf.Tensor:
    def factors(g: tf.Tensor, by_unit: ByUnit) -> Any:
        *_, width = shape = layer.kernel.shape
        a = tf.cast(x, tf.float32) if type(layer) is layers.Dense else _patches(layer, x)
        a, g = by_unit(a, shape.num_elements() // width), by_unit(g, width)
        bias = Terms(tf.TensorShape([width]), g)
        return [(layer.kernel, Products(shape, a, g)), (layer.bias, bias)]

    with keras_internals.with_attributes(layer, activation=tf.identity):
        output = call()
    return layer.activation(record(Tap(output, factors)))


def _patches(layer: Layer, x: tf.Tensor) -> tf.Tensor:
    """Returns what a convolution's kernel meets at each position, in the kernel's order."""
    rank, sizes = layer.rank, x.shape[1:-1]
    windows, margins = [], []
    for size, taps, stride, dilation in zip(
        sizes, layer.kernel_size, layer.strides, layer.dilation_rate, strict=True
    ):
        reach = (taps - 1) * dilation
        spare = max((size - 1) // stride * stride + reach + 1 - size, 0)
        margin = {"valid": (0, 0), "causal": (reach, 0), "same": (spare // 2, spare - spare // 2)}
        margins.append(margin[layer.padding])
        starts = np.arange(0, size + sum(margins[-1]) - reach, stride)
        windows.append(starts[:, None] + np.arange(taps) * dilation)
    # The last axis first. The others then copy whole rows of the kernel, which is far quicker.
    x = _along_last_axis(x, windows[-1], margins[-1])
    if rank == 1:
        return x
    x = tf.pad(x, [(0, 0), *margins[:-1], (0, 0), (0, 0)])
    grid = np.arange(math.prod(x.shape[1:-1])).reshape(x.shape[1:-1])
    for axis in reversed(range(rank - 1)):
        grid = np.take(grid, windows[axis], axis)
    grid = grid.transpose([*range(0, grid.ndim, 2), *range(1, grid.ndim, 2)])
    rows = tf.reshape(x, [-1, math.prod(x.shape[1:-1]), x.shape[-1]])
    return tf.gather(rows, grid.ravel(), axis=1)


def _along_last_axis(x: tf.Tensor, windows: np.ndarray, margins: tuple[int, int]) -> tf.Tensor:
    """Returns the windows along the last axis of space, each with its channels as one vector."""
    *leading, size, channels = x.shape[1:]
    if size * channels**2 <= _MOST_FOR_A_PRODUCT:
        picks = np.kron(np.arange(size)[:, None] == windows.ravel() - margins[0], np.eye(channels))
        x = tf.reshape(x, [-1, size * channels]) @ np.float32(picks)
    else:
        x = tf.pad(x, [(0, 0)] * (len(leading) + 1) + [margins, (0, 0)])
        x = tf.gather(x, windows, axis=len(leading) + 1)
    return tf.reshape(x, [-1, *leading, len(windows), windows.shape[1] * channels])


def _embedding(layer: Layer, x: tf.Tensor, call: Callable[[], tf.Tensor], record: Any) -> tf.Tensor:
    def factors(g: tf.Tensor, by_unit: ByUnit) -> Any:
        rows, g = by_unit(tf.cast(x, tf.int64)), by_unit(g, layer.output_dim)
        return [(layer.embeddings, Lookups(layer.embeddings.shape, rows, g))]

    return record(Tap(call(), factors))


def _normalization(
    layer: Layer, x: tf.Tensor, call: Callable[[], tf.Tensor], record: Any
) -> tf.Tensor:
    gain, offset = layer.gamma, layer.beta
    shape = (offset if gain is None else gain).shape
    neutral = {"gamma": tf.ones(shape), "beta": tf.zeros(shape)}
    used = {name: value for name, value in neutral.items() if getattr(layer, name) is not None}
    with keras_internals.with_attributes(layer, **used):
        output = normalized = call()
    axes = sorted(axis % x.shape.rank for axis in tf.nest.flatten(layer.axis))
    others = [axis for axis in range(x.shape.rank) if axis not in axes]
    spread = [1 if axis in others else size for axis, size in enumerate(x.shape)]

    def factors(g: tf.Tensor, by_unit: ByUnit) -> Any:
        terms = (tf.transpose(each, others + axes) for each in (g * normalized, g))
        of_gain, of_offset = (Terms(shape, by_unit(each, shape.num_elements())) for each in terms)
        return [(gain, of_gain), (offset, of_offset)]

    if gain is not None:
        output *= tf.reshape(gain, spread)
    if offset is not None:
        output += tf.reshape(offset, spread)
    return record(Tap(output, factors))
