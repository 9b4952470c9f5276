import numpy as np
import pytest

MODEL = """
import tensorflow as tf


class Double(tf.keras.layers.Layer):
    def call(self, x):
        return 2 * x


def build(input_shape, num_classes):
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [layers.Input(input_shape), layers.Dense(16, "relu"), Double(), layers.Dropout(0.25),
         layers.Dense(num_classes)]
    )
"""


@pytest.fixture(scope="session")
def write_table():
    """Returns a function that writes 60 clients' rows, whose class is their largest feature."""

    def write(path, classes=3, seed=0, prefix="c"):
        features = np.random.default_rng(seed).normal(size=(1200, 4)).astype(np.float32)
        ids = np.repeat([f"{prefix}{n:02}" for n in range(60)], 20)
        np.savez(path, features=features, labels=features[:, :classes].argmax(1), client_ids=ids)
        return str(path)

    return write


@pytest.fixture(scope="session")
def small(tmp_path_factory, write_table):
    """The flags of a quick run of a user's own model, with dropout and a custom layer."""
    folder = tmp_path_factory.mktemp("my données")
    (folder / "model.py").write_text(MODEL)
    return {
        "data": write_table(folder / "table.npz"),
        "model": f"{folder / 'model.py'}:build",
        "rounds": 12,
        "schema": "public",
        "clients_per_round": 20,
        "batch_size": 5,
        "epsilon": 8.0,
        "client_learning_rate": 0.01,
        "final_learning_rate": 0.3,
        "server_optimizer": "momentum",
        "server_learning_rate": 1.0,
        "server_momentum": 0.5,
        "eval_every": 4,
        "seed": 731_946_285,
    }


@pytest.fixture(scope="session")
def finished(small, tmp_path_factory):
    """An uninterrupted run of `small`. Copy its folder before changing it."""
    import tff_adaptive

    return tff_adaptive.train(**small, output_dir=tmp_path_factory.mktemp("run"), verbose=False)
