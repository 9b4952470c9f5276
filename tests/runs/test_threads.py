"""One thread and several give the same bits, whatever stock layers a model holds."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import tff_adaptive
from tff_adaptive import tf_internals
from tff_adaptive.data.clients import Clients
from tff_adaptive.evaluation.evaluator import Evaluator
from tff_adaptive.evaluation.personalization import personalize
from tff_adaptive.evaluation.settings import PersonalizationSettings
from tff_adaptive.runtime import local
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.objectives import loss_for
from tff_adaptive.tasks.wiring import wire

layers = tf.keras.layers
SHAPE, TASK, THREADS = (12, 12, 1), Classification(("0", "1", "2")), 6


def many_layers(shape, classes):
    x = inputs = layers.Input(shape)
    for layer in (
        layers.Conv2D(16, 3, trainable=False),
        layers.LayerNormalization([1, 2, 3], trainable=False),
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        *(layers.LayerNormalization(axis) for axis in ([1, 2, 3], [2, 3], [3])),
        layers.DepthwiseConv2D(3, padding="same", activation="elu"),
        layers.BatchNormalization(),
        layers.LeakyReLU(),
        layers.Conv2DTranspose(8, 3, activation="gelu"),
        layers.GroupNormalization(2),
    ):
        x = layer(x)
    x = layers.Concatenate()([layers.MaxPool2D(4)(x), layers.AveragePooling2D(4)(x)])
    x = layers.Conv1D(8, 3, activation="tanh")(layers.Reshape((9, 16))(x))
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4)(x, x)]))
    x = layers.Dropout(0.25)(layers.LSTM(8)(x))
    return tf.keras.Model(inputs, layers.Dense(classes)(x))


def examples(clients, each):
    random = np.random.default_rng(0)
    x = random.integers(256, size=(clients * each, *SHAPE), dtype=np.uint8)
    y = np.int32(random.integers(3, size=len(x)))
    return Clients(x, y, np.arange(0, len(x) + 1, each), np.arange(clients).astype(str))


def on_cores(monkeypatch, count, function):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(count))
    return function()


@pytest.fixture(scope="module")
def model():
    return wire(many_layers(SHAPE, 3), TASK, SHAPE)


def test_training_and_its_frozen_features(tmp_path, monkeypatch):
    alone, together, sums = local.Threads(1), local.Threads(THREADS), []

    class Both:
        def run(self, *arguments):
            sums.append([list(workers.run(*arguments)) for workers in (alone, together)])
            return iter(sums[-1][0])

    class WithAndWithoutKernels(local.ExecutionContext):
        def invoke(self, comp, arg):
            stock.invoke(comp, arg)
            return native.invoke(comp, arg)

    stock, native = (local.ExecutionContext(Both(), native_kernels=on) for on in (False, True))
    monkeypatch.setattr(local, "ExecutionContext", WithAndWithoutKernels)
    # Batches of many sizes, since a kernel may keep the size too.
    data, owners = examples(1, 1600), np.repeat(np.arange(40), np.arange(1, 80, 2))
    np.savez(tmp_path / "data.npz", images=data.x, labels=data.y, client_ids=owners)
    tff_adaptive.train(
        data=tmp_path / "data.npz",
        model=many_layers,
        output_dir=tmp_path / "run",
        rounds=1,
        sampling="fixed",
        clients_per_round=30,
        client_epochs=4,
        batch_size=0,
        algorithm="fedavg",
        feature_cache_mb=0,
        seed=1,
        verbose=False,
    )
    assert [len(one) for one, _ in sums] == [15, 15]
    for pair in sums:
        np.testing.assert_equal(*([block.accumulators for block in blocks] for blocks in pair))


def test_evaluation(model, monkeypatch):
    evaluator, data = Evaluator(model, loss_for(TASK, None, SHAPE)), examples(1, 6000)
    one, several = (
        on_cores(monkeypatch, count, lambda: evaluator(data.x, data.y)) for count in (1, THREADS)
    )
    np.testing.assert_equal(vars(one), vars(several))


def test_prediction(model, monkeypatch):
    from tff_adaptive.evaluation.evaluator import outputs_in_batches

    x = examples(1, 6000).x
    found = on_cores(monkeypatch, THREADS, lambda: list(outputs_in_batches(model, x)))
    one = on_cores(monkeypatch, 1, lambda: list(outputs_in_batches(model, x)))
    np.testing.assert_equal(found, one)
    np.testing.assert_allclose(found[1][1], model(np.float32(found[1][0]) / 255), atol=1e-4)


def test_personalization(model, monkeypatch):
    data, loss = examples(24, 40), loss_for(TASK, None, SHAPE)
    settings = PersonalizationSettings(True, personalize_epochs=1, personalize_batch_size=10)
    one, several = (
        on_cores(monkeypatch, count, lambda: personalize(model, loss, None, data, data, settings))
        for count in (1, THREADS)
    )
    np.testing.assert_equal(*(vars(each.scores["personalized"]) for each in (one, several)))


def test_the_same_with_onednn_switched(request):
    """TensorFlow reads that setting once, so it takes another process."""
    other = {"TF_ENABLE_ONEDNN_OPTS": str(int(not tf_internals.is_onednn_enabled()))}
    command = [sys.executable, "-m", "pytest", "-n0", __file__, "-k", "training or evaluation"]
    done = subprocess.run(
        command, cwd=request.config.rootpath, env=os.environ | other, capture_output=True, text=True
    )
    assert "2 passed" in done.stdout, done.stdout
