import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive

pytestmark = pytest.mark.usefixtures("local_context")
SPEC = collections.OrderedDict(x=tf.TensorSpec([None, 2]), y=tf.TensorSpec([None, 1]))
sgdm = tff.learning.optimizers.build_sgdm


def linear():
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", input_shape=(2,))
    return tf.keras.Sequential([layer])


def model_fn():
    return tff.learning.models.from_keras_model(linear(), tf.keras.losses.MeanSquaredError(), SPEC)


def client(x, y, batch=2):
    x, y = np.float32(x).reshape(-1, 2), np.float32(y).reshape(-1, 1)
    return tf.data.Dataset.from_tensor_slices(collections.OrderedDict(x=x, y=y)).batch(batch)


def cohort():
    random = np.random.default_rng(0)
    return [client(random.normal(size=(n, 2)), random.normal(size=n)) for n in (1, 4, 7)]


def run(process, clients, rounds):
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, clients)
    return process.get_model_weights(state).trainable[0].ravel(), metrics


@pytest.fixture(scope="module")
def fedavg():
    return tff_adaptive.build_fedavg(model_fn, lambda: tf.keras.optimizers.SGD(0.1))


def test_fedavg_matches_tffs_own_on_tffs_own_worker(fedavg, on_stock_tff):
    with on_stock_tff():
        theirs = tff.learning.algorithms.build_unweighted_fed_avg(model_fn, sgdm(0.1))
        expected, expected_metrics = run(theirs, cohort(), 3)
        ours_there, _ = run(fedavg, cohort(), 3)
    ours_here, metrics = run(fedavg, cohort(), 3)
    for found in (ours_there, ours_here, run(theirs, cohort(), 3)[0]):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    train = dict(expected_metrics["client_work"]["train"])
    assert dict(metrics["client_work"]["train"]) == pytest.approx(train)


def test_diverged_clients_are_left_out_and_counted(fedavg):
    # One step from zero on (x, y) = ([1, 0], 1) gives 0.1 * 2 * y * x.
    weights, metrics = run(fedavg, [client([1, 0], 1), client([np.nan, 0], 1)], 1)
    np.testing.assert_allclose(weights, [0.2, 0])
    assert metrics["client_work"]["non_finite_clients"] == 1
    assert metrics["client_work"]["train"]["loss"] == 1


def test_an_empty_client_and_an_empty_cohort_do_no_harm(fedavg):
    np.testing.assert_allclose(run(fedavg, [client([1, 0], 1), client([], [])], 1)[0], [0.1, 0])
    np.testing.assert_array_equal(run(fedavg, [], 1)[0], [0, 0])


def adabound_by_hand(clients, rounds, steps_per_round):
    weights = np.zeros(2)
    for completed in range(rounds):
        trained = []
        for dataset in clients:
            w, m, v = weights, 0, 0
            for t, batch in enumerate(dataset.as_numpy_iterator(), start=1):
                g = 2 * batch["x"].T @ (batch["x"] @ w - batch["y"].ravel()) / len(batch["x"])
                m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
                closed = 0.05 * (t + completed * steps_per_round)
                rate = 0.001 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) / (np.sqrt(v) + 1e-8)
                w = w - np.clip(rate, 0.1 * (1 - 1 / (closed + 1)), 0.1 * (1 + 1 / closed)) * m
            trained.append(w)
        weights = np.mean(trained, axis=0)
    return weights


@pytest.mark.parametrize("steps_per_round", [0, 10])
def test_fadabound_restarts_its_moments_and_not_its_clock(steps_per_round):
    process = tff_adaptive.build_fadabound(model_fn, gamma=0.05, steps_per_round=steps_per_round)
    expected = adabound_by_hand(cohort(), 3, steps_per_round)
    np.testing.assert_allclose(run(process, cohort(), 3)[0], expected, rtol=1e-4)


def test_a_functional_model_and_a_tff_optimizer_give_the_same():
    model = tff.learning.models.functional_model_from_keras(
        linear(), tf.keras.losses.MeanSquaredError(), SPEC
    )
    process = tff_adaptive.build_fedavg(model, tff_adaptive.build_adabound(gamma=0.05))
    expected = adabound_by_hand(cohort(), 3, 10)
    np.testing.assert_allclose(run(process, cohort(), 3)[0], expected, rtol=1e-4)


@pytest.mark.parametrize("kind", [tff_adaptive.AdaBound, tf.keras.optimizers.Adam])
def test_a_clients_keras_optimizer_follows_its_schedule(kind):
    def new_optimizer():
        return kind(tf.keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5))

    data = client([[3, -4], [1, 2], [2, 5]], [1, 2, -3], batch=1)
    kernel, optimizer = tf.Variable(tf.zeros((2, 1))), new_optimizer()
    for batch in data:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(batch["x"] @ kernel - batch["y"]))
        optimizer.minimize(loss, [kernel], tape=tape)
    weights, _ = run(tff_adaptive.build_fedavg(model_fn, new_optimizer), [data], 1)
    np.testing.assert_allclose(weights, kernel.numpy().ravel(), rtol=1e-4)


def test_fadams_first_step_is_its_rate():
    weights, _ = run(tff_adaptive.build_fadam(model_fn, 0.01), [client([3, -4], 1)], 1)
    np.testing.assert_allclose(weights, [0.01, -0.01], rtol=1e-4)


def test_a_plan_clips_and_divides_by_a_constant():
    plan = tff_adaptive.PrivacyPlan(
        population=9, clients_per_round=4, rounds=1, noise_multiplier=1e-6, clipping="fixed",
        clip_norm=0.5,
    )  # fmt: skip
    process = tff_adaptive.build_fedavg(model_fn, sgdm(1.0), plan=plan)
    np.testing.assert_allclose(run(process, [client([3, 4], 1)], 1)[0], [0.075, 0.1], atol=1e-5)


def test_a_private_process_refuses_a_stream_that_clients_would_share():
    def jittered():
        jitter = tf.keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), seed=1))
        model = tf.keras.Sequential([linear(), jitter])
        return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), SPEC)

    plan = tff_adaptive.PrivacyPlan(population=9, clients_per_round=3, rounds=1, noise_multiplier=1)
    with pytest.raises(ValueError, match="with a fixed seed"):
        tff_adaptive.build_fedavg(jittered, sgdm(0.1), plan=plan)


def test_an_optimizer_instance_is_refused_with_advice():
    with pytest.raises(TypeError, match="lambda"):
        tff_adaptive.build_fedavg(model_fn, tf.keras.optimizers.Adam())
