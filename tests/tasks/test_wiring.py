"""However a model ends and whatever its inputs are called, the task sees logits."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.wiring import wire

layers = tf.keras.layers
TWO = Classification(("no", "yes"))
X = np.float32(np.random.default_rng(0).normal(size=(5, 3)))


def softmax(z):
    return np.exp(z) / np.exp(z).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("units", "ending"),
    [
        (2, tf.identity),
        (2, tf.nn.softmax),
        (2, layers.Softmax()),
        (2, layers.Lambda(lambda z: tf.exp(z) / tf.reduce_sum(tf.exp(z), 1, keepdims=True))),
        (2, tf.nn.log_softmax),
        (2, lambda z: {"embedding": tf.tile(z, [1, 3]), "scores": z}),
        (1, tf.identity),
        (1, layers.Activation("sigmoid")),
        (1, lambda z: 1 / (1 + tf.exp(-z[:, 0]))),
    ],
)
def test_every_ending_gives_the_same_probabilities(units, ending):
    inputs, dense = tf.keras.Input((3,)), layers.Dense(units)
    model = tf.keras.Model(inputs, ending(dense(inputs)))
    z = X @ dense.kernel.numpy()
    expected = softmax(z if units == 2 else np.c_[0 * z, z])
    np.testing.assert_allclose(softmax(wire(model, TWO, (3,))(X).numpy()), expected, atol=1e-5)


def test_named_inputs_get_their_own_columns():
    inputs = {"b": tf.keras.Input((2,), name="b"), "a": tf.keras.Input((1,), name="a")}
    model = tf.keras.Model(inputs, layers.Dense(2)(inputs["b"] * inputs["a"]))
    wired = wire(model, TWO, (3,), ("b[0]", "a", "b[1]"))
    np.testing.assert_allclose(wired(X), model({"a": X[:, 1:2], "b": X[:, ::2]}))
    with pytest.raises(ValueError, match=r"input named a .* The columns are: x, y, z"):
        wire(model, TWO, (3,), tuple("xyz"))


def test_outputs_that_could_each_be_the_prediction_are_refused():
    inputs = tf.keras.Input((3,))
    model = tf.keras.Model(inputs, [layers.Dense(2, name=name)(inputs) for name in ("p", "q")])
    with pytest.raises(ValueError, match=r"several outputs \(p, q\)"):
        wire(model, TWO, (3,))
