"""The LSTM that clients train, against Keras's own."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.learning import lstm

layers = tf.keras.layers


def outputs_and_gradients(model, x):
    @tf.function(input_signature=[tf.TensorSpec((None, None, 3), tf.float64)])
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
            loss = tf.reduce_sum(tf.sin(3 * y + 1))
        return [y, *map(tf.convert_to_tensor, tape.gradient(loss, [x, *model.weights]))]

    graph = run.get_concrete_function().graph
    return run(x) + run(x[:, :1]), any(op.type == "IdentityN" for op in graph.get_operations())


def model_of(*stack):
    return tf.keras.Sequential([layers.Input((None, 3), dtype="float64"), *stack])


def plain(**options):
    return layers.LSTM(5, bias_initializer="normal", dtype="float64", **options)


@pytest.mark.parametrize(
    ("build", "is_replaced"),
    [
        (lambda: [plain(return_sequences=True, go_backwards=True), plain()], True),
        (lambda: [layers.Bidirectional(plain(return_sequences=True), dtype="float64")], True),
        (lambda: [layers.Masking(dtype="float64"), plain()], False),
        (lambda: [plain(activation="relu"), layers.RepeatVector(2), plain(use_bias=False)], False),
    ],
)
def test_outputs_and_gradients_are_those_of_keras(build, is_replaced):
    x = np.random.default_rng(0).normal(size=(4, 6, 3))
    x[0, 1:] = 0
    with keras_internals.without_cudnn_twins():
        model = model_of(*build())
        with keras_internals.with_calls(model, lstm.faster_call):
            found, replaced = outputs_and_gradients(model, x)
        expected, still_replaced = outputs_and_gradients(model, x)
    assert (replaced, still_replaced) == (is_replaced, False)
    for got, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "return_state", "stateful"])
def test_other_kinds_are_left_to_keras(option):
    assert lstm.faster_call(layers.LSTM(2, **{option: 0.5 if "drop" in option else True})) is None
