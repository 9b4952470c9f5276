"""Whole runs with the kernels, without them, and where they cannot be had."""

import ctypes
import os

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive
from tff_adaptive.errors import UserError
from tff_adaptive.runtime import graphs, local
from tff_adaptive.runtime.native import libraries, rewrite
from tff_adaptive.runtime.program import Program

layers = tf.keras.layers


def residual(input_shape, num_classes):
    images = layers.Input(input_shape)
    x = layers.Conv2D(16, 3, 2, "same", activation="relu")(images)
    inner = layers.GroupNormalization(2)(layers.Conv2D(16, 3, padding="same", use_bias=False)(x))
    x = layers.Conv2D(16, 3, activation="relu")(layers.Add()([x, inner]))
    x = layers.Dropout(0.25)(layers.Flatten()(layers.MaxPool2D()(x)))
    return tf.keras.Model(images, layers.Dense(num_classes, kernel_regularizer="l2")(x))


def recurrent(input_shape, num_classes):
    rows = layers.Reshape(input_shape[:2], input_shape=input_shape)
    return tf.keras.Sequential([rows, layers.GRU(8), layers.Dense(num_classes)])


def lstm(input_shape, num_classes):
    rows = layers.Reshape(input_shape[:2], input_shape=input_shape)
    both_ways = layers.Bidirectional(layers.LSTM(5, return_sequences=True))
    return tf.keras.Sequential([rows, both_ways, layers.LSTM(8), layers.Dense(num_classes)])


@pytest.fixture
def run(tmp_path, monkeypatch, kernels_of):
    """Returns a function from flags to a short run's change of weights, and its kernels."""
    rng = np.random.default_rng(0)
    images = rng.integers(256, size=(70, 12, 12, 1), dtype=np.uint8)
    data = tff_adaptive.Population.from_arrays(images, np.arange(70) % 3, np.arange(70) // 14)
    used, original = set(), local.Threads.run

    def watched(self, work, *rest):
        used.update(kernels_of(work))
        return original(self, work, *rest)

    monkeypatch.setattr(local.Threads, "run", watched)

    def train(name, **flags):
        used.clear()
        given = {"rounds": 2, "batch_size": 5, "noise_multiplier": 0.5, "clients_per_round": 4}
        result = tff_adaptive.train(data=data, seed=1, output_dir=tmp_path / name, **given | flags)
        return np.concatenate([w.ravel() for w in result.model.get_weights()]), set(used)

    return train


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (residual, {"update", "product", "patches", "winograd", "pooled_input_gradient", "pool"}),
        (recurrent, {"update", "product"}),
        (lstm, {"lstm", "lstm_gradient"}),
    ],
)
def test_the_kernels_change_a_private_run_by_rounding_alone(run, model, expected):
    ours, kernels = run("ours", model=model)
    stock, none = run("stock", model=model, native_kernels=False)
    assert kernels >= expected and not none
    np.testing.assert_allclose(ours, stock, rtol=0, atol=2e-5)


def test_without_a_compiler_a_run_says_so_once_and_trains(run, monkeypatch, capsys):
    expected, _ = run("stock", model="mlp", native_kernels=False)
    monkeypatch.setenv("CC", "no-such-compiler")
    found, kernels = run("without", model="mlp")
    assert "".join(capsys.readouterr()).count("no C compiler `no-such-compiler`") == 1
    assert not kernels
    np.testing.assert_array_equal(found, expected)


def test_a_compiler_that_fails_is_quoted():
    with pytest.raises(libraries.Unavailable, match=r"failed: .*error.*out of luck"):
        libraries.build(["#error out of luck"])


def test_many_libraries_stay_apart_and_keep_no_file_open():
    before = len(os.listdir("/proc/self/fd"))
    libraries.build([f"int tff_adaptive_test_{i}(void) {{ return {i}; }}" for i in range(5)])
    process = ctypes.CDLL(None)
    assert [process[f"tff_adaptive_test_{i}"]() for i in range(5)] == [0, 1, 2, 3, 4]
    assert len(os.listdir("/proc/self/fd")) <= before


def test_libraries_load_in_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    libraries.build(["int tff_adaptive_test_conda(void) { return 311; }"])
    assert ctypes.CDLL(None).tff_adaptive_test_conda() == 311


def test_another_build_in_the_same_process_does_not_define_the_ops_again(pair_of):
    source = libraries.source_of("op")
    assert len(set(libraries.build([source, f"{source}\nint from_another_compiler;"]))) == 2
    x = np.arange(4, dtype=np.float32).reshape(2, 2)
    np.testing.assert_array_equal(pair_of(lambda x: x @ x, [(2, 2)]).native([x]), [x @ x])


def test_a_processor_without_avx2_runs_none_of_it(monkeypatch):
    monkeypatch.setattr(libraries, "_processor_suits", lambda: False)
    with pytest.raises(libraries.Unavailable, match="lacks AVX2"):
        libraries.build(["int not_loaded_yet;"])
    with pytest.raises(UserError, match="--native_kernels=false"):
        graphs.Runner(graphs.Graph(b"", (), ("x:0",), (b"from the driver",)))


@pytest.mark.parametrize("noise_at", ["server", "client", "distributed"])
def test_clipping_rounding_and_noise_stay_tensorflows(noise_at, kernels_of):
    plan = tff_adaptive.PrivacyPlan(
        population=1000,
        clients_per_round=100,
        rounds=5,
        noise_multiplier=1.0,
        compression_bits=16,
        secure_aggregation=True,
        noise_at=noise_at,
    )
    process = tff_adaptive.build_private_aggregator(plan).create(tff.TensorType(np.float32, [999]))
    work = Program(process.next, rewrite.with_kernels).work
    assert b"MatMul" in work.definition and not kernels_of(work) and not work.libraries
