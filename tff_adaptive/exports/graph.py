"""A trained model between what its schema does to raw inputs and its task does to outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.data import features, pixels
from tff_adaptive.data.schema import Images, Schema
from tff_adaptive.exports.inputs import UNKNOWN, Input, numeric_codes
from tff_adaptive.targets import Target
from tff_adaptive.tasks.wiring import WiredModel

layers = tf.keras.layers
_LARGEST = float(np.finfo(np.float32).max)


def output_name(schema: Schema) -> str:
    return "prediction" if schema.predicts is Target.NUMBERS else "probabilities"


def whole_model(
    wired: WiredModel, schema: Schema, inputs: Sequence[Input], reads_strings: bool
) -> tf.keras.Model:
    """Without `reads_strings`, it takes the number that a string's spelling stands for."""
    given, values = [], []
    for each in inputs:
        looks_up = each.spellings is not None and reads_strings
        dtype = "float32" if each.spellings is not None and not looks_up else each.dtype
        given.append(layers.Input(each.shape, dtype=dtype))
        values.append(_looked_up(given[-1], each) if looks_up else tf.cast(given[-1], tf.float32))
    x = layers.Concatenate()(values) if len(values) > 1 else values[0]
    if schema.images:
        x = _pixels(x, schema.images)
    elif schema.form != "text":
        x = _numbers(x, schema)
    # Unless told otherwise, Keras 3 augments images in every call.
    y = wired(x, training=False)
    if wired.task.link:
        y = layers.Activation(wired.task.link)(y)
    elif schema.target_scale:
        y = layers.Rescaling(list(schema.target_scale), list(schema.target_offset))(y)
    return tf.keras.Model(given if len(given) > 1 else given[0], y, name="exported")


def _looked_up(strings: Any, column: Input) -> Any:
    spellings = column.spellings or {}
    lookup = layers.StringLookup(
        vocabulary=list(spellings), oov_token="\N{REPLACEMENT CHARACTER}" * 9
    )
    table = np.array([UNKNOWN, *spellings.values()], np.float32)[:, None]
    numbers = layers.Embedding(*table.shape, "zeros", trainable=False, weights=[table])
    return layers.Flatten()(numbers(lookup(strings)))


def _pixels(x: Any, images: Images) -> Any:
    """Follows `pixels.read`, and then scales to 0 to 1 as training does."""
    if (images.black, images.white) != (0, 255):
        gain = 255 / (images.white - images.black)
        x = layers.Rescaling(gain, 0.5)(tf.subtract(x, images.black))
        x = tf.floor(tf.clip_by_value(x, 0.0, 255.0))
    if images.inverted:
        x = layers.Rescaling(-1.0, 255.0)(x)
    elif images.inverted is None and x.shape[3] == 1:
        corners = tf.gather(x, [0, x.shape[1] - 1], axis=1)
        corners = tf.gather(corners, [0, x.shape[2] - 1], axis=2)
        brightest = layers.GlobalMaxPooling2D(keepdims=True)(corners)
        is_dark = tf.clip_by_value(layers.Rescaling(-1.0, float(pixels.BLACK))(brightest), 0.0, 1.0)
        x = tf.add(x, tf.multiply(is_dark, layers.Rescaling(-2.0, 255.0)(x)))
    if images.orientation == "transpose":
        x = layers.Permute((2, 1, 3))(x)
    return layers.Rescaling(1 / 255)(x)


def _is_gap(x: Any) -> Any:
    """Finds NaN and infinity. After any other test, tf2onnx turns `where` into a product."""
    return tf.math.is_nan(tf.subtract(x, x))


def _numbers(x: Any, schema: Schema) -> Any:
    """Follows `features.read` and `encoding.encode`."""
    offset, scale = features.public_constants(schema, schema.shape)
    if offset.any() or (scale != 1).any():
        is_number = np.array([not each.is_categorical for each in schema.columns] or [True])
        offset, scale = np.where(is_number, offset, 0), np.where(is_number, scale, 1)
        x = tf.truediv(tf.subtract(x, np.float32(offset)), np.float32(scale))
    if not schema.is_encoded:
        return tf.where(_is_gap(x), 0.0, x)

    # For each of the model's inputs: its column, its kind, and the code that it stands for.
    made: list[tuple[int, str, float]] = []
    for i, column in enumerate(schema.columns):
        codes = numeric_codes(column) or range(len(column.categories or ()))
        made += [(i, "code", n) for n in codes] if column.is_categorical else [(i, "number", 0)]
        made += [(i, "gap", 0)] * bool(schema.marks_gaps)
    sources, kinds, values = map(np.array, zip(*made, strict=True))
    constants = [(each.centre, each.spread or 1, each.limit or _LARGEST) for each in schema.columns]
    centre, spread, limit = np.array(constants, float)[sources].T

    x = tf.gather(x, sources.tolist(), axis=1)
    is_gap = _is_gap(x)
    # A centre that is far larger than its spread has more digits than float32 keeps.
    number = tf.truediv(tf.subtract(x, np.float32(centre)), np.float32(spread))
    number = tf.subtract(number, np.float32((centre - np.float32(centre)) / spread))
    number = tf.minimum(tf.maximum(number, np.float32(-limit)), np.float32(limit))
    found = {
        "number": tf.where(is_gap, 0.0, number),
        "code": tf.cast(tf.equal(x, np.float32(values)), tf.float32),
        "gap": tf.cast(is_gap, tf.float32),
    }
    return layers.Add()([tf.multiply(each, np.float32(kinds == k)) for k, each in found.items()])
