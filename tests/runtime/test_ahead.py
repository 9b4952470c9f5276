"""The server's work that needs no client is done while they train."""

import numpy as np
import pytest
import tensorflow as tf

import tff_adaptive
from tff_adaptive.runtime import ahead


def test_only_large_tensors_without_state_or_late_inputs_are_chosen():
    with tf.Graph().as_default() as graph:
        key = tf.compat.v1.placeholder(tf.int64, [2])
        total = tf.compat.v1.placeholder(tf.float32, [2**17])
        noise = 2 * tf.random.stateless_normal([2**17], key)
        with tf.control_dependencies([total.op]):
            waiting = tf.random.stateless_normal([2**17], key)
        fresh, small = tf.random.normal([2**17]), tf.random.stateless_normal([1], key)
        _ = (total + noise + waiting + fresh) * small
    assert ahead.independent_of(graph, [total.name]) == [noise.name]


@pytest.mark.parametrize("flags", [{}, {"mechanism": "banded", "sampling": "cyclic"}])
def test_noise_drawn_ahead_has_the_same_bits(tmp_path, monkeypatch, flags):
    x = np.random.default_rng(0).normal(size=(120, 3)).astype(np.float32)
    data = tff_adaptive.Population.from_arrays(x, x.argmax(1), np.arange(120) // 10)
    chosen, choose = [], ahead.independent_of
    monkeypatch.setattr(ahead, "independent_of", lambda *a: chosen.extend(r := choose(*a)) or r)

    def run(smallest):
        monkeypatch.setattr(ahead, "_SMALLEST", smallest)
        given = {"rounds": 3, "noise_multiplier": 1.0, "clients_per_round": 4, "seed": 1} | flags
        result = tff_adaptive.train(data=data, output_dir=tmp_path / str(smallest), **given)
        return result.summary["weights_sha256"]

    afterwards = run(2**30)
    assert not chosen
    assert run(1) == afterwards and chosen
