"""Whole runs without noise, against the same arithmetic in NumPy."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import Algorithm, Population, train

X = np.float32(np.random.default_rng(0).normal(size=(40, 3)))
DATA = Population.from_arrays(X, X.argmax(1), np.repeat(["a", "b", "c", "d"], 10))
RUN = {"rounds": 4, "batch_size": 0, "client_epochs": 3, "server_optimizer": "sgd"}
RUN |= {"client_learning_rate": 0.05, "final_learning_rate": 2.0, "gamma": 0.1}
RUN |= {"noise_multiplier": 0.0, "clipping": "none", "eval_every": 0, "verbose": False}


def linear(input_shape, num_classes):
    layer = tf.keras.layers.Dense(num_classes, use_bias=False, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), layer])


def trained_alone(w, x, y, epochs, clock, beta):
    m = v = 0
    for t in range(1, epochs + 1):
        p = np.exp(x @ w)
        g = x.T @ (p / p.sum(1, keepdims=True) - np.eye(3)[y]) / len(y)
        m, v = beta * m + (1 - beta) * g, 0.999 * v + 0.001 * g**2
        step = 0.05 * np.sqrt(1 - 0.999**t) / (1 - beta**t) / (np.sqrt(v) + 1e-8)
        closing = 0.1 * (t + clock)
        w = w - step.clip(2 * (1 - 1 / (closing + 1)), 2 * (1 + 1 / closing)) * m
    return w


def by_hand(epochs=3, steps_per_round=10, power=2, beta=0.9):
    """Round t's share of the average is proportional to t (t + 1) ... (t + power - 1)."""
    w, history = np.zeros((3, 3)), []
    for done in range(4):
        clients = map(DATA.train.examples, range(4))
        w = np.mean(
            [trained_alone(w, *c, epochs, done * steps_per_round, beta) for c in clients], 0
        )
        history.append(w)
    shares = [np.prod(np.arange(t, t + power)) for t in range(1, 5)]
    return np.average(history, 0, shares)


@pytest.mark.parametrize(("clock", "steps"), [("global", 10), ("local", 0)])
def test_epochs_the_bound_clock_and_the_average_over_rounds(tmp_path, clock, steps):
    flags = {"bound_clock": clock, "averaging_power": 2, "output_dir": tmp_path}
    (found,) = train(**RUN, **flags, data=DATA, model=linear).model.get_weights()
    np.testing.assert_allclose(found, by_hand(3, steps), atol=1e-5)
    for wrong in (by_hand(2, steps), by_hand(3, 10 - steps), by_hand(3, steps, power=3)):
        assert np.abs(found - wrong).max() > 1e-3


def test_clients_without_momentum(tmp_path):
    flags = {"client_momentum": 0, "averaging_power": 2, "output_dir": tmp_path}
    (found,) = train(**RUN, **flags, data=DATA, model=linear).model.get_weights()
    np.testing.assert_allclose(found, by_hand(beta=0), atol=1e-5)
    assert np.abs(found - by_hand()).max() > 1e-3


def test_a_diverged_model_stops_the_run_and_names_the_rates(tmp_path):
    blow_up = Algorithm(server_optimizer=tff.learning.optimizers.build_sgdm(1e38))
    noise = {"noise_multiplier": 1e6, "clipping": "fixed", "clip_norm": 1e10}
    with pytest.raises(ValueError, match=r"diverged in round 1.*--server_learning_rate"):
        train(**RUN | noise, data=DATA, model=linear, algorithm=blow_up, output_dir=tmp_path)
    assert not (tmp_path / "summary.json").exists()
