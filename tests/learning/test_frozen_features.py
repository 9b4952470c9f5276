"""A frozen feature extractor is found only where safe, and running it first changes nothing."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.learning import frozen_features
from tff_adaptive.learning.feeds import ArrayFeed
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
        (lambda: chain(frozen(7)), None),
        (lambda: chain(frozen(activity_regularizer="l2")), None),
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


@pytest.mark.parametrize("count", [0, 1, 128, 300])
def test_every_batch_has_the_whole_models_loss(count):
    tf.keras.utils.set_random_seed(0)
    model = with_backbone()
    task = Classification(("a", "b", "c"))
    trace = Trace(wire(model, task, (6,)), loss_for(task, None, (6,)))
    copy = trace.model_fn()
    for mine, theirs in zip(
        copy.trainable_variables + copy.non_trainable_variables,
        model.trainable_variables + model.non_trainable_variables,
        strict=True,
    ):
        theirs.assign(np.random.default_rng(0).uniform(0.1, 1, theirs.shape))
        mine.assign(theirs)
    rng, key = np.random.default_rng(1), tf.constant([1, 2], tf.int64)
    x, y = rng.integers(256, size=(count, 6), dtype=np.uint8), rng.integers(3, size=count)
    specs = tf.TensorSpec((None, 6), tf.uint8), tf.TensorSpec((None,), tf.int32)

    def total(loss_of, front):
        def step(state, batch):
            return 0.9 * state + loss_of(batch)

        def run(x, y):
            client = {"x": x, "y": y, "shuffle_key": key, "model_key": key}
            feed = ArrayFeed(np.uint8, 50, 2)
            return feed.fold(feed.prepare(client, front), 1.0, step)

        return float(tf.function(run, specs, autograph=False)(x, y.astype(np.int32)))

    def keras_loss(batch):
        logits = model(batch["x"], training=True)
        return tf.reduce_mean(
            tf.losses.sparse_categorical_crossentropy(batch["y"], logits, True)
        ) + tf.add_n(model.losses)

    def traced_loss(batch):
        return copy.forward_pass(batch).loss

    assert copy.frozen_features is not None
    expected = pytest.approx(total(keras_loss, None), rel=1e-5)
    assert total(traced_loss, copy.frozen_features) == expected
    assert total(traced_loss, None) == expected
