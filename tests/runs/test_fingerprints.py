"""Models that differ in one argument of one layer must not share noise."""

import functools

import pytest
import tensorflow as tf

from tff_adaptive.learning.traced import Trace
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.objectives import loss_for
from tff_adaptive.tasks.wiring import WiredModel

layers, TASK = tf.keras.layers, Classification(("a", "b"))
IMAGE, STEPS = (4, 4, 2), (4, 2)


def of(kind, *arguments, **fixed):
    return lambda name: lambda value: kind(*arguments, **fixed, **{name: value})


def nested(value):
    return tf.keras.Sequential([tf.keras.Sequential([layers.LeakyReLU(value)])])


PAIRS = {
    "slope": (STEPS, layers.LeakyReLU, 0.1, 0.3),
    "elu": (STEPS, layers.ELU, 1.0, 0.5),
    "relu's cap": (STEPS, of(layers.ReLU)("max_value"), 1.0, 2.0),
    "softmax axis": (STEPS, layers.Softmax, 1, 2),
    "activation": (STEPS, of(layers.Dense, 2)("activation"), "tanh", "sigmoid"),
    "regularizer": (STEPS, of(layers.Dense, 2)("kernel_regularizer"), "l1", "l2"),
    "activity": (STEPS, of(layers.ActivityRegularization)("l1"), 0.1, 0.2),
    "constraint": (STEPS, of(layers.Dense, 2)("bias_constraint"), "non_neg", None),
    "frozen": (STEPS, of(layers.Dense, 2)("trainable"), True, False),
    "dropout": (STEPS, layers.Dropout, 0.1, 0.2),
    "noise": (STEPS, layers.GaussianNoise, 0.1, 0.2),
    "batch norm": (STEPS, of(layers.BatchNormalization)("epsilon"), 1e-3, 1e-2),
    "layer norm": (STEPS, of(layers.LayerNormalization)("epsilon"), 1e-3, 1e-2),
    "groups": (STEPS, layers.GroupNormalization, 1, 2),
    "rescaling": (STEPS, of(layers.Rescaling, 2.0)("offset"), 0.0, 1.0),
    "flip": (IMAGE, layers.RandomFlip, "horizontal", "vertical"),
    "rotation": (IMAGE, of(layers.RandomRotation, 0.1)("fill_mode"), "reflect", "wrap"),
    "padding": (IMAGE, of(layers.Conv2D, 2, 3)("padding"), "same", "valid"),
    "strides": (IMAGE, of(layers.Conv2D, 2, 1)("strides"), 1, 2),
    "dilation": (IMAGE, of(layers.Conv2D, 2, 2, padding="same")("dilation_rate"), 1, 2),
    "pool": (IMAGE, of(layers.MaxPool2D, strides=1, padding="same")("pool_size"), 2, 3),
    "upsampling": (IMAGE, of(layers.UpSampling2D)("interpolation"), "nearest", "bilinear"),
    "backwards": (STEPS, of(layers.SimpleRNN, 2, return_sequences=True)("go_backwards"), 0, 1),
    "nested": (STEPS, nested, 0.1, 0.3),
    "distributed": (STEPS, lambda v: layers.TimeDistributed(layers.LeakyReLU(v)), 0.1, 0.3),
    "in a loop": (
        STEPS,
        lambda v: layers.RNN(
            layers.SimpleRNNCell(2, lambda x: tf.nn.leaky_relu(x, v)), return_sequences=True
        ),
        0.1,
        0.3,
    ),
    "in a branch": (
        STEPS,
        lambda v: layers.Lambda(lambda x: tf.cond(x[0, 0, 0] > 0, lambda: v * x, lambda: x)),
        0.1,
        0.3,
    ),
    "order": (STEPS, lambda v: layers.Lambda(lambda x: x - x**2 if v else x**2 - x), 0, 1),
}


def fingerprint(shape, make, value):
    pool = layers.GlobalAveragePooling2D() if shape == IMAGE else layers.GlobalAveragePooling1D()
    stack = [tf.keras.Input(shape), layers.Dense(2), make(value), pool, layers.Dense(2)]
    wired = WiredModel(tf.keras.Sequential(stack), TASK, shape, lambda x: x, lambda z: z)
    return Trace(wired, loss_for(TASK, None, shape)).sha256()


@functools.cache
def fingerprints(name):
    shape, make, *values = PAIRS[name]
    return [fingerprint(shape, make, value) for value in values]


@pytest.mark.parametrize("name", PAIRS)
def test_one_argument_changes_the_fingerprint(name):
    one, other = fingerprints(name)
    assert one != other


@pytest.mark.parametrize("name", ["nested", "in a loop", "in a branch", "dropout"])
def test_building_a_model_again_does_not(name):
    shape, make, value, _ = PAIRS[name]
    assert fingerprint(shape, make, value) == fingerprints(name)[0]
