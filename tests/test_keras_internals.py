"""Each test fails if an upgrade of Keras changes a private API that the package relies on."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive import AdaBound, keras_internals

layers = tf.keras.layers


def test_layers_weights_and_calls_are_found_in_order():
    first, second = layers.Dense(2), layers.BatchNormalization()
    inner = tf.keras.Sequential([second])
    model = tf.keras.Sequential([tf.keras.Input((2,)), first, inner])
    found = keras_internals.all_layers(model)
    assert [layer for layer in found if layer in (first, second)] == [first, second]
    assert [node.layer for node in keras_internals.calls_in_order(model)][1:] == [first, inner]
    assert keras_internals.calls_in_order(first) is None
    second.trainable = False
    names = [re.split("[/:]", weight.name)[-2] for weight in keras_internals.own_weights(second)]
    assert names == ["gamma", "beta", "moving_mean", "moving_variance"]
    assert not keras_internals.own_weights(inner)


def test_random_layers_masks_and_added_losses_are_seen():
    assert keras_internals.is_random(layers.Dropout(0.5))
    assert not keras_internals.is_random(layers.Dense(1))
    for masks in (False, True):
        embedded = layers.Embedding(3, 2, mask_zero=masks)(tf.keras.Input((2,)))
        assert keras_internals.has_mask(embedded) == masks
    for kind in ("kernel", "activity"):
        model = tf.keras.Sequential([layers.Dense(1, **{f"{kind}_regularizer": "l2"})])
        model(tf.ones((1, 2)))
        assert keras_internals.has_input_losses(model) == (kind == "activity")


def test_a_softmax_remembers_its_logits():
    logits = tf.constant([[1.0, 2.0]])
    assert keras_internals.logits_behind(tf.keras.activations.softmax(logits)) is logits
    assert keras_internals.logits_behind(logits) is None


def test_the_global_seed_can_be_forgotten():
    def seed_of_a_new_layer():
        random.seed()
        return tf.keras.initializers.GlorotUniform()((4,)).numpy().tolist()

    draws = []
    for _ in range(2):
        tf.keras.utils.set_random_seed(1)
        tf.random.set_seed(None)
        keras_internals.forget_global_seed()
        draws.append(seed_of_a_new_layer())
    assert draws[0] != draws[1]


@pytest.mark.parametrize("kind", [tf.keras.optimizers.Adam, tf.keras.optimizers.legacy.Adam])
def test_an_optimizer_gets_its_state_before_its_first_step(kind):
    optimizer = kind()
    keras_internals.build_optimizer(optimizer, [tf.Variable(tf.zeros(3))])
    assert [v.shape.as_list() for v in optimizer.variables()].count([3]) == 2


def test_a_subclassed_optimizer_decays_once_and_only_what_it_should():
    optimizer = AdaBound(0.1, weight_decay=1.0)
    decayed, kept = tf.Variable([1.0]), tf.Variable([1.0])
    optimizer.exclude_from_weight_decay([kept])
    optimizer.apply_gradients([(tf.zeros(1), decayed), (tf.zeros(1), kept)])
    np.testing.assert_allclose([decayed[0], kept[0]], [0.9, 1], 1e-5)
    assert optimizer.get_config()["learning_rate"] == pytest.approx(0.1)


def test_random_layers_draw_from_the_given_seeds():
    model, x = (
        tf.keras.Sequential([layers.GaussianNoise(1.0), layers.Dropout(0.5)]),
        tf.zeros([1, 4]),
    )
    with keras_internals.drawing_from(model, lambda: [1, 2], lambda x, *_, **__: 2 * x):
        found = model(x, training=True)
    np.testing.assert_array_equal(found, 2 * tf.random.stateless_normal([1, 4], [1, 2]))
    assert not np.array_equal(model(x, training=True), found)


def test_batch_normalisation_can_be_held_to_its_stored_statistics():
    model, x = tf.keras.Sequential([layers.BatchNormalization(epsilon=0)]), tf.ones([2, 1])
    with keras_internals.with_stored_statistics(model):
        np.testing.assert_allclose(model(x, training=True), x)
    assert not model.layers[0].moving_mean.numpy().any()


def test_the_package_patches_nothing():
    sources = (Path(__file__).parents[1] / "tff_adaptive").rglob("*.py")
    assert not [path for path in sources if re.search(r"\bmock\b", path.read_text())]


def test_an_lstm_can_be_traced_without_its_cudnn_twin():
    def has_twin():
        function = tf.function(layers.LSTM(2)).get_concrete_function(tf.TensorSpec((1, 3, 2)))
        return "CudnnRNN" in str(function.graph.as_graph_def())

    with keras_internals.without_cudnn_twins():
        assert has_twin() == bool(tf.config.get_visible_devices("GPU"))
    assert has_twin()
