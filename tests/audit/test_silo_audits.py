"""Audits of silos, sound and with planted faults."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.audit.api import audit
from tff_adaptive.learning.silos import layerwise, work


def linear(input_shape, num_classes):
    dense = tf.keras.layers.Dense(num_classes, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), dense])


@pytest.fixture
def run(tmp_path):
    x = np.random.default_rng(0).standard_normal((300, 200))
    data = x, x[:, :10].argmax(1), ["large", "large", "small"] * 100
    flags = {"privacy_unit": "example", "schema": "public", "algorithm": "fedavg", "epsilon": 4}
    flags |= {"canaries": 100, "batch_size": 50, "seed": 1, "workers": 1, "verbose": False}
    return lambda **more: audit(data=data, model=linear, output_dir=tmp_path, **flags | more)


@pytest.mark.parametrize("given", [{"rounds": 3}, {"rounds": 15, "noise_at": "server"}])
def test_canary_records_leak_about_as_much_as_is_claimed(run, given):
    results = run(**given)
    assert results["failed_checks"] == [] and results["steps"] == 15
    assert 2 < results["estimated_epsilon"] < 6 and 3.9 < results["claimed_epsilon"] <= 4
    assert results["sampling_rate"] == 50 / results["silo_units"] < 0.3
    assert results["measured_sampling_rate"] == pytest.approx(results["sampling_rate"], abs=0.04)
    assert results["energy_over_noise"] == pytest.approx(1, abs=0.05)


def test_a_missing_clip_and_too_little_noise_are_caught(run, monkeypatch):
    noised = work.noised
    monkeypatch.setattr(layerwise, "scales_for", lambda norms, _: 0.15 + 0 * norms)
    monkeypatch.setattr(work, "noised", lambda sums, z, *rest: noised(sums, z / 5, *rest))
    assert {"clipping", "noise", "lower_bound"} <= set(run(rounds=3)["failed_checks"])
