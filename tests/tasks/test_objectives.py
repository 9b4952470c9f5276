"""Each Keras loss and metric gets the form that it expects, or is refused by name."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.tasks import objectives
from tff_adaptive.tasks.classification import Classification

losses, metrics = tf.keras.losses, tf.keras.metrics
TWO, THREE = Classification(("a", "b")), Classification(("a", "b", "c"))
Z = np.float32(np.random.default_rng(0).normal(size=(40, 3)))
Y = np.int32((Z + np.random.default_rng(1).normal(size=Z.shape)).argmax(1))


def batch(task):
    classes = len(task.names)
    return Y % classes, Z[:, :classes]


def cross_entropy(y, z):
    return np.mean(np.log(np.exp(z).sum(1)) - z[np.arange(len(y)), y])


@pytest.mark.parametrize(
    ("task", "loss"),
    [
        (THREE, None),
        (THREE, "sparse_categorical_crossentropy"),
        (THREE, "CategoricalCrossentropy"),
        (THREE, losses.SparseCategoricalCrossentropy()),
        (THREE, losses.SparseCategoricalCrossentropy(from_logits=True)),
        (THREE, losses.CategoricalCrossentropy(from_logits=True)),
        (THREE, losses.kl_divergence),
        (THREE, lambda y, logits: tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)),
        (TWO, "binary_crossentropy"),
        (TWO, "bce"),
        (TWO, losses.BinaryCrossentropy(from_logits=True)),
    ],
)
def test_every_spelling_of_cross_entropy_gives_it(task, loss):
    y, z = batch(task)
    found = objectives.loss_for(task, loss, (4,))(tf.constant(y), tf.constant(z))
    assert float(found) == pytest.approx(cross_entropy(y, z), abs=1e-4)


def by_hand(y, z):
    said, odds = z.argmax(1), z[:, 1] - z[:, 0]
    hits = [np.sum((said == c) & (y == c)) for c in range(z.shape[1])]
    f1 = [2 * hit / (np.sum(said == c) + np.sum(y == c)) for c, hit in enumerate(hits)]
    return {
        "accuracy": np.mean(said == y),
        "precision": hits[1] / np.sum(said == 1),
        "recall": hits[1] / np.sum(y == 1),
        "f1": np.mean(f1),
        "cross_entropy": cross_entropy(y, z),
        "auc": np.mean(odds[y == 1, None] > odds[y == 0]),
    }


@pytest.mark.parametrize(
    ("task", "metric", "name"),
    [
        (THREE, metrics.CategoricalAccuracy(), "accuracy"),
        (THREE, "sparse_categorical_accuracy", "accuracy"),
        (THREE, metrics.Accuracy(), "accuracy"),
        (THREE, metrics.F1Score(), "f1"),
        (THREE, "ce", "cross_entropy"),
        (TWO, "bce", "cross_entropy"),
        (TWO, "binary_accuracy", "accuracy"),
        (TWO, "Precision", "precision"),
        (TWO, metrics.Recall(), "recall"),
        (TWO, "f1_score", "f1"),
        (TWO, metrics.AUC(2000, from_logits=True), "auc"),
        (TWO, metrics.AUC(2000), "auc"),
    ],
)
def test_a_metric_has_its_value(task, metric, name):
    y, z = batch(task)
    wrapped = objectives.metric_for(task, metric, (4,))
    wrapped.update(tf.constant(y), tf.constant(z))
    assert wrapped.result() == pytest.approx(by_hand(y, z)[name], abs=2e-3)


def test_the_tasks_own_metrics_include_the_baseline_and_auc():
    y, z = batch(TWO)
    expected = {name: by_hand(y, z)[name] for name in ("accuracy", "auc")}
    expected["baseline_accuracy"] = max(y.mean(), 1 - y.mean())
    assert TWO.metrics(y, TWO.summarize(y, z)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("find", "given", "message"),
    [
        (objectives.loss_for, "cross", "--loss=cross is not in"),
        (objectives.loss_for, metrics.sparse_categorical_accuracy, "has no gradient"),
        (objectives.metric_for, "MeanIoU", "--metrics=MeanIoU needs arguments"),
        (objectives.metric_for, metrics.Precision(class_id=7), "metric precision.* does not fit"),
    ],
)
def test_one_that_cannot_work_is_refused_by_name(find, given, message):
    with pytest.raises(ValueError, match=message):
        find(THREE, given, (4,))
