"""Rounds of silos through the public builders, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive
from tff_adaptive import Algorithm, PrivacyPlan
from tff_adaptive.aggregation import codecs, encoding
from tff_adaptive.errors import UserError

pytestmark = pytest.mark.usefixtures("local_context")
sgdm = tff.learning.optimizers.build_sgdm
DISTRIBUTED = {"noise_at": "distributed", "secure_aggregation": True}
SIZES = [6, 2]


def linear(width=2):
    def model_fn():
        layer = tf.keras.layers.Dense(1, None, False, "zeros", input_shape=(width,))
        spec = tf.TensorSpec([None, width]), tf.TensorSpec([None, 1])
        loss = tf.keras.losses.MeanSquaredError()
        return tff.learning.models.from_keras_model(tf.keras.Sequential([layer]), loss, spec)

    return model_fn


def silo(number, x, y):
    units = np.arange(len(y), dtype=np.int32)
    return {"silo": number, "units": units, "x": np.float32(x), "y": np.float32(y).reshape(-1, 1)}


RNG = np.random.default_rng(0)
SILOS = [silo(i, RNG.normal(size=(n, 2)), RNG.normal(size=n)) for i, n in enumerate(SIZES)]


def run(process, silos, rounds=1):
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, silos)
    return process.get_model_weights(state).trainable[0].ravel(), metrics


def clipped_sum(given, w):
    each = 2 * (given["x"] @ w - given["y"][:, 0])[:, None] * given["x"]
    return np.minimum(1, 0.7 / np.linalg.norm(each, axis=1)) @ each


class AdaBound:
    t, m, v = 0, 0, 0

    def step(self, w, g):
        self.t, self.m, self.v = self.t + 1, 0.9 * self.m + 0.1 * g, 0.999 * self.v + 1e-3 * g * g
        rate = 0.05 * np.sqrt(1 - 0.999**self.t) / (1 - 0.9**self.t) / (np.sqrt(self.v) + 1e-8)
        closed = 0.5 * self.t
        return w - np.clip(rate, 0.3 * closed / (closed + 1), 0.3 * (1 + 1 / closed)) * self.m


def fadabound(**given):
    plan = PrivacyPlan.for_silos(SIZES, rounds=3, clip_norm=0.7, noise_multiplier=1e-6, **given)
    return tff_adaptive.build_fadabound(linear(), 0.05, 0.3, 0.5, plan=plan)


def test_each_silo_keeps_its_optimizer_and_counts_by_its_units(on_stock_tff):
    w, optimizers = np.zeros(2), [AdaBound(), AdaBound()]
    for _ in range(3):
        trained = [w, w]
        for i in [0, 0, 1, 1]:
            trained[i] = optimizers[i].step(
                trained[i], clipped_sum(SILOS[i], trained[i]) / SIZES[i]
            )
        w = np.average(trained, 0, SIZES)
    process = fadabound(steps_per_round=2)
    np.testing.assert_allclose(run(process, SILOS[::-1], 3)[0], w, rtol=1e-3)
    with on_stock_tff():
        np.testing.assert_allclose(run(process, SILOS, 3)[0], w, rtol=1e-3)


def test_with_shared_noise_a_round_is_one_step_on_the_pooled_units():
    w, optimizer = np.zeros(2), AdaBound()
    for _ in range(3):
        w = optimizer.step(w, sum(clipped_sum(each, w) for each in SILOS) / 8)
    np.testing.assert_allclose(run(fadabound(noise_at="server"), SILOS, 3)[0], w, rtol=1e-3)


@pytest.mark.parametrize(
    ("given", "stddev"),
    [
        # Each silo's three steps have noise 2 * 0.5 / 10, and count for a quarter or three.
        ({"steps_per_round": 3}, 0.1 * np.sqrt(3) * np.hypot(0.25, 0.75)),
        ({"noise_at": "server"}, 2 * 0.5 / (80 / 6)),
        # A hundredth of the noise is for rounding, or more with few bits.
        ({"noise_at": "server", "compression_bits": 11}, 2 * 0.5 / (80 / 6) / (1 - 120 / 1023)),
        (DISTRIBUTED, 2 * 0.5 / (80 / 6) / 0.99),
    ],
)
def test_silos_without_rows_still_release_all_the_noise(given, stddev):
    given = given | {"noise_multiplier": 2.0, "clip_norm": 0.5, "batch_size": 10}
    plan = PrivacyPlan.for_silos([20, 60], rounds=1, **given)
    process = tff_adaptive.build_fedavg(linear(20_000), sgdm(1.0), plan=plan)
    found, _ = run(process, [silo(i, np.zeros((0, 20_000)), []) for i in range(2)])
    assert found.std() == pytest.approx(stddev, rel=0.03)


def test_units_are_sampled_independently_and_the_divisor_is_the_expected_batch():
    plan = PrivacyPlan.for_silos([400], rounds=1, batch_size=100, noise_multiplier=0)
    process = tff_adaptive.build_fedavg(linear(200), sgdm(1.0), plan=plan)
    # Each person has two rows. The other 200 units of the plan have none.
    people = silo(0, np.tile(np.eye(200), (2, 1)), np.full(400, 9))
    people["units"] %= 200
    draws = np.array([100 * run(process, [people])[0] for _ in range(60)])
    np.testing.assert_allclose(draws, draws > 0.5, atol=1e-5)
    assert draws.mean() == pytest.approx(0.25, abs=0.025)
    assert 0.2 < draws.sum(1).var() / (200 * 0.25 * 0.75) < 3


def test_rounding_to_the_grid_keeps_a_unit_within_the_bound_that_is_charged():
    given = {"noise_at": "server", "secure_aggregation": True, "batch_size": 10}
    plan = PrivacyPlan.for_silos([20, 60], rounds=1, noise_multiplier=1.0, **given)
    codec, (grid, bits) = codecs.codec_for(plan, 100), encoding.silo_grid(plan, 100)
    weight, step = plan.silos[0].weight, 1 / grid.clip_steps
    others = np.full(100, 0.499 * step)  # So every coordinate is about to round the other way.
    unit = np.arange(100) % 2 * 140.002 * step
    without, with_it = (
        codec.encode(None, tf.constant(total, tf.float32), None, None, None)[0].masked[0]
        for total in (others, others + unit)
    )
    assert np.linalg.norm(unit) <= weight
    assert weight * grid.clip_steps < np.linalg.norm(with_it - without) <= weight * grid.norm_bound
    assert sum(s.weight * s.units for s in plan.silos) * grid.norm_bound < 2 ** (bits - 1)


@pytest.mark.parametrize("given", [{"noise_at": "server"}, DISTRIBUTED], ids=["server", "shares"])
def test_a_compressed_sum_is_accurate_and_keeps_a_unit_within_the_bound(given):
    given = {**given, "batch_size": 10, "noise_multiplier": 1e-6, "rounds": 1}
    with pytest.raises(UserError, match="Give 11 or more"):
        encoding.silo_grid(PrivacyPlan.for_silos([20, 60], compression_bits=8, **given), 100)
    plan = PrivacyPlan.for_silos([20, 60], compression_bits=12, **given)
    assert encoding.upload_bytes_per_client(plan, 100) == 150
    codec, key = codecs.codec_for(plan, 100), tf.constant([1, 2], tf.int64)
    public = codecs.Round(tf.constant(1.0), key, None)

    def through(total):
        message, _ = codec.encode(public, tf.constant(total, tf.float32), None, key, None)
        return codec.decode(public, message, key)

    others, unit = np.random.default_rng(0).normal(size=(2, 100))
    unit *= plan.silos[0].weight / np.linalg.norm(unit)
    np.testing.assert_allclose(through(others).total, others, atol=0.003)
    for gain in (1, 6, 1000):  # The larger sums are cut off.
        without, with_it = through(gain * others), through(gain * others + unit)
        charged = without.stddev / plan.silos[0].noise_multiplier
        assert np.linalg.norm(with_it.total - without.total) <= charged


def test_a_gradient_transform_sees_one_unit_and_is_clipped_after():
    def longer(gradient, client):
        return [1e6 * g for g in client.gradient_at(client.weights)]

    plan = PrivacyPlan.for_silos(SIZES[:1], rounds=1, noise_multiplier=0)
    algorithm = Algorithm(sgdm(1.0), gradient_transform=longer)
    found, _ = run(tff_adaptive.build_learning_process(linear(), algorithm, plan=plan), SILOS[:1])
    each = SILOS[0]["y"] * SILOS[0]["x"]
    expected = np.mean(each / np.linalg.norm(each, axis=1, keepdims=True), 0)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_no_other_part_gets_a_gradient_without_noise():
    algorithm = Algorithm(update_transform=lambda _, client: client.gradient_at(client.weights))
    plan = PrivacyPlan.for_silos(SIZES, rounds=1)
    with pytest.raises(UserError, match="only gradient_transform may call"):
        tff_adaptive.build_learning_process(linear(), algorithm, plan=plan)
