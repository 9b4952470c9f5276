"""Several clients in one call give what a call for each gives."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive
from tff_adaptive.runtime import blocks
from tff_adaptive.runtime.client_loop import ClientLoop

pytestmark = pytest.mark.usefixtures("local_context")


@pytest.fixture
def calls(monkeypatch):
    """The number of clients in each call of a loop. Blocks have 8 clients."""
    counts, call = [], ClientLoop.__call__

    def counted(self, broadcast, clients, sums):
        counts.append(len(clients))
        return call(self, broadcast, clients, sums)

    monkeypatch.setattr(ClientLoop, "__call__", counted)
    monkeypatch.setattr(blocks, "cut", lambda n: [range(n)[i : i + 8] for i in range(0, n, 8)])
    return counts


def sum_of(function, member):
    @tff.federated_computation(tff.FederatedType(member, tff.CLIENTS))
    def total(values):
        return tff.federated_sum(tff.federated_map(tff.tensorflow.computation(function), values))

    return total


def test_each_client_has_its_own_rows_and_new_variables(calls):
    def square_of_sum(rows):
        total = tf.Variable(0.0)
        with tf.control_dependencies([total.assign_add(tf.reduce_sum(rows))]):
            return total.read_value() ** 2

    clients = [np.full((rows, 2), 0.5, np.float32) for rows in (3, 0, 1, 7, 2, 2**15, 4, 5, 6)]
    found = sum_of(square_of_sum, tff.TensorType(np.float32, [None, 2]))(clients)
    assert found == pytest.approx(sum(len(rows) ** 2 for rows in clients), rel=2e-7)
    assert calls == [5]  # Then come a large client, and too few small ones.
    assert sum_of(square_of_sum, tff.TensorType(np.float32, [None, 2]))(clients[:5]) == 63


def test_an_op_that_onednn_replaces_has_the_same_bits(calls, monkeypatch):
    total = sum_of(lambda rows: tf.nn.softmax(rows)[0], tff.TensorType(np.float32, [None, 300]))
    clients = list(np.random.default_rng(0).normal(size=(4, 9, 300)).astype(np.float32))
    together = total(clients)
    monkeypatch.setattr(blocks, "_FEWEST_IN_A_CALL", 9)
    np.testing.assert_array_equal(total(clients), together)
    assert calls == [4]


@pytest.mark.parametrize("shape", [None, [None, None], [2, None]])
def test_arguments_that_cannot_be_joined_take_a_call_each(calls, shape):
    total = sum_of(lambda x: tf.reduce_sum(x), tff.TensorType(np.int32, shape))
    assert total([np.ones((2, n), np.int32) for n in range(6)]) == 30
    assert not calls


@pytest.mark.parametrize("flags", [{}, {"noise_at": "client", "compression_bits": 8}])
def test_a_private_run_has_the_same_bits_even_beside_a_diverged_client(
    calls, tmp_path, monkeypatch, flags
):
    rng = np.random.default_rng(0)
    x, ids = rng.normal(size=(400, 3)).astype(np.float32), rng.integers(24, size=400)
    x[ids == 5] *= 1e30
    data = tff_adaptive.Population.from_arrays(x, x.argmax(1), ids)

    def model(shape, classes):
        layers = tf.keras.layers
        grown = layers.Activation(tf.keras.activations.exponential, input_shape=shape)
        return tf.keras.Sequential([grown, layers.Dropout(0.25), layers.Dense(classes)])

    def run(name):
        lines = []
        given = {"rounds": 2, "noise_multiplier": 0.5, "clients_per_round": 24, "batch_size": 5}
        given |= {"output_dir": tmp_path / name, "seed": 1, "feature_scaling": "none"}
        given |= {"schema": "public"} | flags
        result = tff_adaptive.train(data=data, model=model, callback=lines.append, **given)
        measured = [(line["update_norm"], line["non_finite_clients"]) for line in lines]
        return result.summary["weights_sha256"], measured

    together = run("together")
    assert calls == [8] * 6 and [diverged for _, diverged in together[1]] == [1, 1]
    monkeypatch.setattr(blocks, "_FEWEST_IN_A_CALL", 9)
    assert run("apart") == together and len(calls) == 6
