"""Rounds on Ray, all on one Ray that these tests start as a caller would."""

import collections
import dataclasses
import os
import signal
import sys

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive
from tff_adaptive.errors import UserError
from tff_adaptive.learning.scaffold import scaffold
from tff_adaptive.runtime import blocks, values
from tff_adaptive.runtime.choice import running_on
from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.runtime.features import FeatureCache, Features
from tff_adaptive.runtime.graphs import Graph
from tff_adaptive.runtime.local import ExecutionContext, Threads
from tff_adaptive.runtime.settings import RuntimeSettings

ray = pytest.importorskip("ray")
from tff_adaptive.runtime.ray import connection, worker  # noqa: E402
from tff_adaptive.runtime.ray import pool as pools  # noqa: E402
from tff_adaptive.runtime.ray.data import Store  # noqa: E402

ROWS = tff.TensorType(np.float32, [None])


@pytest.fixture(scope="module", autouse=True)
def callers_ray(private_network, local_context):
    # Two cores for the shared workers, and one for a whole run beside them.
    with connection.connected(None, 3), pytest.MonkeyPatch.context() as patch:
        patch.setattr(pools, "_PATIENCE_SECONDS", 600)  # The machine may be busy.
        yield


@pytest.fixture(scope="module")
def said():
    return []


@pytest.fixture(scope="module")
def pool(callers_ray, said):
    pool = pools.RayWorkers(2, said.append)
    yield pool
    pool.close()


def on(workers):
    return tff.framework.get_context_stack().install(ExecutionContext(workers))


def in_worker(member, function):
    return ray.get(member.actor.__ray_call__.remote(lambda _: function()))


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    table: np.ndarray

    def __call__(self, ticket):
        return self.table[ticket]


@tff.federated_computation(tff.FederatedType(ROWS, tff.CLIENTS))
def total(rows):
    add_up = tff.tensorflow.computation(lambda row: tf.reduce_sum(row))
    return tff.federated_sum(tff.federated_map(add_up, rows))


@tff.federated_computation(tff.FederatedType(tff.TensorType(np.int32, [40]), tff.CLIENTS))
def secure_total(vectors):
    return tff.federated_secure_sum(vectors, 1)


def test_float_sums_equal_the_local_ones_bit_for_bit(pool):
    table = np.random.default_rng(0).standard_cauchy((300, 7)).astype(np.float32)
    for tickets in (range(300), range(299, 0, -7), [5], []):
        with on(Threads(1)):
            expected = total(Cohort(Rows(table), tickets))
        with on(pool):
            assert total(Cohort(Rows(table), tickets)) == expected
            assert total([table[i] for i in tickets]) == expected


def test_a_kernel_with_state_gives_the_bits_of_one_thread(pool):
    @tff.tensorflow.computation(ROWS)
    def normalized(row):
        """oneDNN's kernel for this keeps a call's sizes and statistics in its own fields."""
        x = tf.reshape(row, [1, -1, 64, 1])
        ones = tf.ones(tf.shape(x)[1:2])
        y, mean, _ = tf.compat.v1.nn.fused_batch_norm(x, ones, ones, data_format="NCHW")
        return tf.reduce_sum(y[..., :8, :]) + tf.reduce_sum(mean)

    @tff.federated_computation(tff.FederatedType(ROWS, tff.CLIENTS))
    def summed(rows):
        return tff.federated_sum(tff.federated_map(normalized, rows))

    random = np.random.default_rng(0)
    rows = [random.normal(n, 1, 64 * n).astype(np.float32) for n in range(1, 200)]
    with on(Threads(1)):
        expected = summed(rows)
    with on(pool):
        assert summed(rows) == expected


def test_workers_compute_features_and_the_driver_keeps_what_fits(pool, on_stock_tff):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None])
        names = (x.name,), ((x * x).name,)
    squares = Graph(graph.as_graph_def().SerializeToString(), *names)
    table = np.arange(3, dtype=np.float32)[:, None] + np.ones(10_000, np.float32)
    cache = FeatureCache(squares, (), budget=90_000)
    cohort = Cohort(lambda client: Features(cache, client, table[client]), range(3))
    runner, cache._runner = cache._runner, None  # The driver must not compute any.
    with on(pool):
        assert total(cohort) == total(cohort) == 10_000 * (1 + 4 + 9)
    kept = {client: cache.kept(client) for client in range(3) if cache.kept(client) is not None}
    assert len(kept) == 2 and all(np.array_equal(kept[i], table[i] ** 2) for i in kept)
    cache._runner = runner
    with on_stock_tff():
        assert total(cohort) == 10_000 * (1 + 4 + 9)


def test_datasets_reach_the_workers(pool):
    @tff.federated_computation(tff.FederatedType(tff.SequenceType(np.int64), tff.CLIENTS))
    def examples(datasets):
        add = tff.tensorflow.computation(lambda data: data.reduce(np.int64(0), lambda a, b: a + b))
        return tff.federated_sum(tff.federated_map(add, datasets))

    with on(pool):
        assert examples([tf.data.Dataset.range(4), tf.data.Dataset.range(5)]) == 6 + 10


def test_workers_compute_as_the_driver_does_without_tff(pool):
    with on(pool):
        total([[1.0]])
    for member in pool._workers:
        assert not in_worker(member, lambda: "tensorflow_federated" in sys.modules)
        assert worker.process_settings().items() <= (
            in_worker(member, worker.process_settings).items()
        )


def test_other_tools_secrets_stay_on_the_driver(monkeypatch):
    monkeypatch.setenv("TF_TOKEN_example", "hidden")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    settings = worker.process_settings()
    assert "TF_TOKEN_example" not in settings and settings["ONEDNN_MAX_CPU_ISA"] == "AVX2"


def test_a_clients_error_arrives_as_it_is_and_spoils_no_later_round(pool):
    with on(pool):
        with pytest.raises(UserError, match=r"^A secure sum takes values from 0 to 1"):
            secure_total([np.full(40, 2, np.int32)] * 9)
        np.testing.assert_array_equal(secure_total([np.ones(40, np.int32)] * 9), np.full(40, 9))


def test_blocks_are_begun_only_a_little_ahead_of_the_merge(pool):
    begun, leads = [], []

    class Watching:
        def run(self, work, task, arguments, masker):
            for merged, sums in enumerate(pool.run(work, task, arguments, begun.append), 1):
                leads.append(len(begun) // len(blocks.cut(400)[0]) - merged)
                yield sums

    with on(Watching()):
        assert total([[1.0]] * 400) == 400
    assert len(leads) == len(blocks.cut(400)) and max(leads) < 6


def test_a_killed_worker_changes_nothing_and_each_client_counts_once(pool, said):
    victims = [in_worker(member, os.getpid) for member in pool._workers[:1]]
    loads = collections.Counter()

    def one_hot(client):
        if client == 20 and victims:
            os.kill(victims.pop(), signal.SIGKILL)
        loads[client] += 1
        return np.eye(40, dtype=np.int32)[client]

    with on(pool):
        counts = secure_total(Cohort(one_hot, range(40), dropped=3))
    np.testing.assert_array_equal(counts, np.ones(40))
    assert max(loads.values()) > 1 and "was lost" in said[-1]


def test_a_node_with_other_versions_is_refused(pool, monkeypatch):
    member = pool._workers[0]
    monkeypatch.setattr(tff_adaptive, "__version__", "99")
    with pytest.raises(UserError, match="this machine has 99"):
        pool._admit(member, member.actor.versions.remote())


def test_a_cluster_without_a_free_core_is_an_error(monkeypatch):
    monkeypatch.setattr(pools, "_PATIENCE_SECONDS", 0)
    remote = ray.remote
    monkeypatch.setattr(ray, "remote", lambda **options: remote(**options | {"num_cpus": 99}))
    starved = pools.RayWorkers(1, print)
    with on(starved), pytest.raises(UserError, match="no worker"):
        total([[1.0]])
    starved.close()


def packed(store, table, tickets):
    """Returns the bytes of the objects that the clients need, having checked what they hold."""
    arguments = values.Arguments()
    arguments.add(Cohort(Rows(table), tickets), tff.FederatedType(ROWS, tff.CLIENTS))
    store.begin_round(arguments)
    inputs, sources, _ = store.pack([arguments.of_client(i) for i in range(len(tickets))], None)
    objects = ray.get(sources)
    for ticket, (part,) in zip(tickets, inputs, strict=True):
        np.testing.assert_array_equal(part.read(objects), table[ticket])
    return {source: data.nbytes for source, data in zip(sources, objects, strict=True)}


def test_a_small_population_is_sent_once():
    table, store = np.arange(5000, dtype=np.float32).reshape(50, 100), Store()
    first = packed(store, table, [3, 9])
    assert list(first.values()) == [table.nbytes]
    assert packed(store, table, [49, 0, 7]) == first


def test_of_a_large_population_only_the_clients_asked_are_sent_and_kept_within_budget(tmp_path):
    table = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (10_000, 10_000))
    table[:5] = np.arange(50_000).reshape(5, -1)
    store = Store(budget=3 * 40_000)
    first = packed(store, table, [0, 1])
    assert list(first.values()) == [40_000, 40_000]
    assert packed(store, table, [1]).keys() < first.keys()
    packed(store, table, [2, 3])
    assert packed(store, table, [1]).keys() < first.keys()
    assert not packed(store, table, [0]).keys() & first.keys()


def test_a_run_leaves_the_callers_ray_alone():
    kept = ray.put("the caller's")
    with running_on(RuntimeSettings(runtime="ray", workers=1), None, print):
        assert total([[1.0], [2.0, 3.0]]) == 6
    assert ray.is_initialized() and ray.get(kept) == "the caller's"


def test_python_in_a_graph_is_refused(pool):
    @tff.federated_computation(tff.FederatedType(np.float32, tff.CLIENTS))
    def in_python(numbers):
        call = tff.tensorflow.computation(
            lambda x: tf.reshape(tf.numpy_function(np.sqrt, [x], tf.float32), [])
        )
        return tff.federated_sum(tff.federated_map(call, numbers))

    with on(pool), pytest.raises(UserError, match="numpy_function"):
        in_python([4.0])


def test_another_address_than_the_callers_is_refused():
    with connection.connected(ray.get_runtime_context().gcs_address, None):
        pass
    with pytest.raises(UserError, match="already uses"), connection.connected("127.0.0.1:1", 1):
        pass


def test_clients_and_the_server_keep_their_state_as_they_do_locally(pool):
    def model_fn():
        layer = tf.keras.layers.Dense(1, kernel_initializer="zeros", input_shape=(2,))
        spec, loss = (tf.TensorSpec([None, 2]), tf.TensorSpec([None, 1])), tf.keras.losses.Huber()
        return tff.learning.models.from_keras_model(tf.keras.Sequential([layer]), loss, spec)

    plan = tff_adaptive.PrivacyPlan.for_silos([4] * 3, rounds=2, noise_multiplier=0)
    process = tff_adaptive.build_learning_process(model_fn, scaffold(), plan=plan)
    rows, units = np.random.default_rng(0).random((3, 4, 3), np.float32), np.arange(4, dtype="i4")
    silos = [{"silo": i, "units": units, "x": r[:, :2], "y": r[:, 2:]} for i, r in enumerate(rows)]

    def two_rounds():
        state = process.next(process.next(process.initialize(), silos).state, silos).state
        return tf.nest.flatten([state.global_model_weights, state.client_work])

    with on(pool):
        found = two_rounds()
    for remote, local in zip(found, two_rounds(), strict=True):
        np.testing.assert_array_equal(remote, local)
