"""Run by Keras 3: saves models into a folder, each with an input and its output.

`tabular.keras` and `tabular.npz` beside this file were written so, by Keras 3.16.
"""

import sys
from pathlib import Path

import keras
import numpy as np
from keras import layers


def tabular():
    backbone = keras.Sequential([keras.Input([4]), layers.Dense(4), layers.BatchNormalization()])
    backbone.trainable = False
    inputs, shared = keras.Input([4]), layers.Dense(4, kernel_regularizer="l2")
    x = layers.Normalization(mean=0.5, variance=2.0)(inputs)
    x = shared(layers.LeakyReLU(0.1)(shared(backbone(x)))) + 2.0 * layers.Dense(4, "gelu")(x)
    return keras.Model(inputs, layers.Dense(3, "softmax")(layers.Dropout(0.5)(x)))


def convolutions():
    stack = [keras.Input((8, 8, 2)), layers.RandomFlip(), layers.Rescaling(2.0, -1.0)]
    stack += [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(6.0)]
    stack += [layers.SeparableConv2D(4, 2), layers.DepthwiseConv2D(2), layers.PReLU()]
    stack += [layers.Conv2DTranspose(4, 2), layers.GroupNormalization(2), layers.MaxPooling2D()]
    return keras.Sequential(
        [*stack, layers.SpatialDropout2D(0.1), layers.Flatten(), layers.Dense(3)]
    )


def text():
    tokens = keras.Input([5], dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x))
    ends = layers.Bidirectional(layers.GRU(3)), layers.LSTM(4), layers.GlobalAveragePooling1D()
    x = layers.Concatenate()([end(x) for end in ends])
    return keras.Model(tokens, layers.Dense(3)(x))


def nested():
    inner, outer = keras.Input([6]), keras.Input([6])
    twice = keras.Model(inner, layers.Dense(6, "tanh")(inner))
    return keras.Model(outer, twice(twice(outer)))


rng = np.random.default_rng(0)
for build in (tabular, convolutions, text, nested):
    model, path = build(), Path(sys.argv[1], build.__name__)
    model.set_weights([w + 0.3 * rng.random(w.shape) for w in model.get_weights()])
    x = rng.random((3, *model.input_shape[1:]), np.float32)
    if build is text:
        x = np.int32([[3, 1, 8, 0, 0], [2, 2, 4, 5, 6], [7, 0, 0, 0, 0]])
    model.save(path.with_suffix(".keras"))
    np.savez(path, x=x, y=keras.ops.convert_to_numpy(model(x, training=False)))
