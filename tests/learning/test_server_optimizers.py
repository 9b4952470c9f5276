"""Each server optimizer against its paper's equations, on gradients that tell them all apart."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.learning import recipes
from tff_adaptive.learning.settings import ServerSettings

GRADIENTS = np.float32([[1, -0.002, 30], [0.02, 0.004, 50], [-0.3, 0.001, -20], [0.01, 0.003, 1]])
RATE, BETA = 0.05, 0.7
NAMES = ("sgd", "momentum", "adagrad", "adam", "yogi", "adabound")


def by_hand(name, cosine=False):
    w, m, v = np.zeros((3, 3))
    v += 1e-6 * (name == "yogi")
    for t, g in enumerate(GRADIENTS.astype(float), 1):
        rate = RATE * ((1 + np.cos(np.pi * (t - 1) / 4)) / 2 if cosine else 1)
        if name in ("sgd", "momentum"):
            m = BETA * m * (name == "momentum") + g
            w = w - rate * m
        elif name == "adagrad":
            v = v + g**2
            w = w - rate * g / np.sqrt(v + 1e-3)
        else:
            m = BETA * m + (1 - BETA) * g
            v = v + 0.01 * (np.sign(g**2 - v) * g**2 if name == "yogi" else g**2 - v)
            step = rate * np.sqrt(1 - 0.99**t) / (1 - BETA**t) / (np.sqrt(v) + 1e-3)
            if name == "adabound":
                step = step.clip(*rate / RATE * np.r_[1 - 1 / (0.01 * t + 1), 1 + 1 / (0.01 * t)])
            w = w - step * m
    return w


@pytest.mark.parametrize("schedule", ["constant", "cosine"])
@pytest.mark.parametrize("name", NAMES)
def test_four_steps(name, schedule):
    momentum = 0.0 if name in ("sgd", "adagrad") else BETA
    optimizer = recipes.server_optimizer(ServerSettings(name, RATE, momentum, schedule), rounds=4)
    state, weights = optimizer.initialize([tf.TensorSpec([3])]), [tf.zeros(3)]
    for gradient in GRADIENTS:
        state, weights = optimizer.next(state, weights, [tf.constant(gradient)])
    np.testing.assert_allclose(weights[0], by_hand(name, schedule == "cosine"), rtol=2e-5)


def test_no_two_optimizers_would_pass_for_each_other():
    for one, other in itertools.combinations(NAMES, 2):
        assert not np.allclose(by_hand(one), by_hand(other), rtol=2e-4), (one, other)
