"""A frozen feature extractor is found only where safe, and running it first changes nothing."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.learning import frozen_features
from tff_adaptive.learning.traced import Trace
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.objectives import loss_for
from tff_adaptive.tasks.wiring import wire

layers = tf.keras.layers


def frozen(units=4, **options):
    return layers.Dense(units, "tanh", trainable=False, **options)


def chain(*stack):
    return tf.keras.Sequential([layers.Input((6,)), *stack, layers.Dense(3)])


def with_skip():
    x = layers.Input((6,))
    return tf.keras.Model(
        x, layers.Dense(3)(layers.Concatenate()([layers.Dense(2)(x), frozen()(x)]))
    )


def with_added_loss():
    x = layers.Input((6,))
    hidden = layers.Dense(4)(frozen()(x))
    model = tf.keras.Model(x, layers.Dense(3)(hidden))
    model.add_loss(tf.reduce_mean(hidden))
    return model


def with_backbone():
    backbone = tf.keras.Sequential(
        [layers.Input((6,)), layers.Dense(5), layers.BatchNormalization()]
    )
    backbone.trainable = False
    return chain(backbone, layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1"))


def with_dropout_in_backbone(**call):
    backbone = tf.keras.Sequential([layers.Input((6,)), frozen(5), layers.Dropout(0.5), frozen(8)])
    x = layers.Input((6,))
    return tf.keras.Model(x, layers.Dense(3)(layers.Dropout(0.5)(backbone(2 * x - 1, **call))))


class Custom(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, self.add_weight("count", (), trainable=False)

    def call(self, x, training=False):
        return self.function(self, x, training)

    def get_config(self):
        return {}


def around(function):
    return chain(frozen(5), Custom(function), frozen(4))


def centring():
    return layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))


@pytest.mark.parametrize(
    ("build", "features"),
    [
        (lambda: chain(frozen(5), frozen(4)), 4),
        (with_backbone, 5),
        (lambda: chain(frozen(5), layers.Dropout(0.5), frozen(4)), 5),
        (lambda: chain(frozen(5), centring(), frozen(4)), 5),
        (lambda: chain(layers.Rescaling(2.0)), None),
        (lambda: chain(layers.GaussianNoise(1.0), frozen()), None),
        (lambda: chain(layers.Dense(5), frozen()), None),
        (lambda: chain(frozen(7)), 7),
        (lambda: chain(frozen(activity_regularizer="l2")), None),
        (lambda: with_dropout_in_backbone(training=False), 8),
        (with_dropout_in_backbone, None),
        (lambda: around(lambda _, x, training: tf.sin(x)), 4),
        (lambda: around(lambda _, x, training: 2 * x if training else x), 5),
        (lambda: around(lambda _, x, training: x + 1e-9 * tf.random.normal(())), 5),
        (lambda: around(lambda layer, x, training: x + 0 * layer.count.assign_add(1)), 5),
        (lambda: around(lambda layer, x, training: [layer.add_loss(tf.reduce_sum(x)), x][1]), 5),
        (lambda: chain(layers.Embedding(9, 2, mask_zero=True, trainable=False)), None),
        (with_skip, None),
        (with_added_loss, None),
    ],
)
def test_the_extractor_stops_at_what_trains_draws_or_mixes_examples(build, features):
    model = build()
    config = model.to_json()
    parts = frozen_features.split(model)
    assert (parts and parts[0].output_shape[1]) == features
    assert model.to_json() == config


def test_the_trace_on_features_has_the_whole_models_loss():
    model = with_backbone()
    task = Classification(("a", "b", "c"))
    trace = Trace(wire(model, task, (6,)), loss_for(task, None, (6,)))
    copy, rng = trace.model_fn(), np.random.default_rng(0)
    assert not copy.frozen_in_use
    for variable in model.variables:
        variable.assign(rng.uniform(0.1, 1, variable.shape))
    for mine, theirs in zip(copy.trainable_variables, model.trainable_variables, strict=True):
        mine.assign(theirs)
    x, y = rng.random((9, 6), np.float32), tf.constant(rng.integers(3, size=9), tf.int32)

    losses = tf.losses.sparse_categorical_crossentropy(y, model(x, training=True), True)
    expected = float(tf.reduce_mean(losses) + tf.add_n(model.losses))
    batch = {"x": trace.extractor(tf.constant(x)), "y": y, "key": tf.constant([1, 2], tf.int64)}
    assert float(copy.forward_pass(batch).loss) == pytest.approx(expected, rel=1e-5)
