"""Published algorithms against hand arithmetic, and parts that try to escape the clip."""

import collections
import dataclasses
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import Algorithm, PrivacyPlan, build_learning_process
from tff_adaptive.learning import parts
from tff_adaptive.learning.fedprox import fedprox

pytestmark = pytest.mark.usefixtures("local_context")
EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"
SPEC = collections.OrderedDict(x=tf.TensorSpec([None, 4]), y=tf.TensorSpec([None, 1]))
X, Y = np.float32(np.random.default_rng(0).normal(size=(2, 6, 4)))
Y, START, RATE = Y[:, 0], np.float32([0.5, -1, 0.25, 2]), 0.1
sgdm = tff.learning.optimizers.build_sgdm


def model_fn():
    start = tf.keras.initializers.Constant(START[:, None])
    layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer=start, input_shape=(4,))
    loss = tf.keras.losses.MeanSquaredError()
    return tff.learning.models.from_keras_model(tf.keras.Sequential([layer]), loss, SPEC)


def client(count=6):
    examples = collections.OrderedDict(x=X[:count], y=Y[:count, None])
    return tf.data.Dataset.from_tensor_slices(examples).batch(2)


def process_of(algorithm, clip_norm=None):
    plain = dataclasses.replace(algorithm, client_optimizer=sgdm(RATE), server_optimizer=sgdm(1.0))
    settings = {"noise_multiplier": 0.0, "clipping": "fixed", "clip_norm": clip_norm}
    plan = clip_norm and PrivacyPlan(population=1, clients_per_round=1, rounds=1, **settings)
    return build_learning_process(model_fn, plain, plan=plan)


def one_round(process, data):
    state, metrics = process.next(process.initialize(), [data])
    return process.get_model_weights(state).trainable[0].ravel(), metrics["client_work"]


def example(name, **arguments):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))[name](**arguments)


def gradient(w, rows=slice(None)):
    return 2 * X[rows].T @ (X[rows] @ w - Y[rows]) / len(Y[rows])


def by_hand(direction):
    w = START.astype(float)
    for start in (0, 2, 4):
        w = w - RATE * direction(w, slice(start, start + 2))
    assert direction is gradient or np.abs(w - by_hand(gradient)).max() > 0.01
    return w


def test_fedprox():
    expected = by_hand(lambda w, rows: gradient(w, rows) + 2 * (w - START))
    np.testing.assert_allclose(one_round(process_of(fedprox(2)), client())[0], expected, 1e-5)


def test_dp_fedsam_here_and_on_stock_tff(on_stock_tff):
    def direction(w, rows):
        g = gradient(w, rows)
        return gradient(w + 0.3 * g / np.linalg.norm(g), rows)

    process = process_of(example("dp_fedsam", rho=0.3))
    weights, metrics = one_round(process, client())
    np.testing.assert_allclose(weights, by_hand(direction), 1e-5)
    assert metrics["train"]["num_examples"] == 6
    with on_stock_tff():
        np.testing.assert_allclose(one_round(process, client())[0], weights, 1e-5)


def test_blur_with_lus():
    clip, outside = 0.5, []

    def direction(w, rows):
        outside.append(np.linalg.norm(w - START) > clip)
        return gradient(w, rows) + 3 * (w - START) * outside[-1]

    trained = by_hand(direction)
    assert outside == [False, False, True]
    update = trained - START
    update[np.argsort(np.abs(gradient(trained) * update))[:2]] = 0
    norm = np.linalg.norm(update)
    process = process_of(example("blur_lus", strength=3, share=0.5), clip)
    weights, metrics = one_round(process, client())
    np.testing.assert_allclose(weights, START + update * min(1, clip / norm), 1e-5)
    assert metrics["scalars"]["norm_over_clip"] == pytest.approx(norm / clip, 1e-5)


def test_the_examples_are_short_and_use_public_names():
    for path in EXAMPLES.glob("*.py"):
        source = path.read_text()
        assert len(source.splitlines()) <= 40 and "from tff_adaptive" not in source


def test_no_update_moves_the_model_by_more_than_the_clip_norm():
    """The client's size picks what the part returns, so that one process serves every case."""
    cases = [
        lambda u: 1e15 * u,
        lambda u: 1e30 * u,
        lambda u: u * np.nan,
        lambda u: u * np.inf,
        lambda u: tf.concat([u, u], 0),
        lambda u: tf.reshape(u, [2, 2]),
    ]
    plain = process_of(Algorithm())
    marks = [(START - one_round(plain, client(count))[0])[0] for count in range(1, 7)]

    def misbehave(update):
        which = tf.argmin(tf.abs(update[0][0, 0] - np.float32(marks)), output_type=tf.int32)
        return [tf.switch_case(which, [lambda case=case: case(update[0]) for case in cases])]

    process = process_of(Algorithm(update_transform=misbehave), clip_norm=0.25)
    rounds = [one_round(process, client(count)) for count in range(1, 7)]
    moved = [np.linalg.norm(weights - START) for weights, _ in rounds]
    assert moved == pytest.approx([0.25, 0, 0, 0, 0, 0], abs=1e-6)
    assert [metrics["non_finite_clients"] for _, metrics in rounds] == [0, 1, 1, 1, 1, 1]


def with_a_variable(update):
    return [update[0] + tf.Variable(0.0)]


KEPT = tf.Variable(0.0)


@pytest.mark.parametrize(
    ("field", "part", "message"),
    [
        ("update_transform", lambda u: [u[0][:2]], r"shapes \(2, 1\), and must keep \(4, 1\)"),
        ("update_transform", lambda u: u + u, "must keep"),
        ("update_transform", lambda u: None, "returned no tensors"),
        ("update_transform", with_a_variable, "creates a variable"),
        ("update_transform", lambda u: [u[0] + KEPT.assign_add(1.0)], "clients would share"),
        ("update_transform", lambda u: tf.numpy_function(abs, u, ["float32"]), "PyFunc"),
        ("update_transform", lambda u: [tf.strings.to_number(tf.io.read_file("a")) + u[0]], "File"),
        ("gradient_transform", lambda g: g[1], "IndexError"),
        ("client_penalty", lambda w, w0: w[0] - w0[0], "must give a scalar"),
        ("client_penalty", lambda w: 0, "TypeError"),
        ("client_scalars", lambda u: 1.0, "dictionary"),
    ],
)
def test_a_faulty_part_is_refused_with_its_line(field, part, message):
    with pytest.raises(ValueError, match=message) as error:
        parts.checked_graphs(Algorithm(**{field: part}), [tf.TensorSpec((4, 1))])
    assert f"{field} ({__file__}, line {part.__code__.co_firstlineno})" in str(error.value)


def test_a_client_without_examples_sends_zero_whatever_its_parts_make():
    shifted = Algorithm(update_transform=lambda update, client: [part + 1 for part in update])
    weights, _ = one_round(process_of(shifted, clip_norm=1.0), client(count=0))
    np.testing.assert_array_equal(weights, START)
