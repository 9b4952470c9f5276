"""A run on a cluster of real nodes, whose workers can see none of the driver's files."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tff_adaptive

ray = pytest.importorskip("ray")
from tff_adaptive.runtime.ray import connection, data, node, pool  # noqa: E402

NODE = [sys.executable, "-m", node.__name__]
# Killing this process kills all within it at once, as a power cut would.
ANOTHER_MACHINE = [
    *("unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"),
    *('mount -t tmpfs none "$TMPDIR" && mount -t tmpfs none /dev/shm && exec "$@"', "sh"),
]
MODEL = """
import tensorflow as tf

class Doubling(tf.keras.layers.Layer):
    def call(self, x):
        return 2 * x

def build(input_shape, num_classes):
    layers = tf.keras.layers
    hidden = [layers.Dense(4), Doubling(), layers.Dropout(0.2)]
    return tf.keras.Sequential([layers.Input(input_shape), *hidden, layers.Dense(num_classes)])
"""


@pytest.fixture
def drivers_files(private_network, monkeypatch):
    """The folder of the data, the model, the run and the head node. Other nodes find it empty."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setenv("PYTHONPATH", node.python_path())
        if subprocess.call(["env", *ANOTHER_MACHINE, "true"]):
            pytest.skip("needs `unshare` and a mount namespace, which this system does not allow")
        random, rows = np.random.default_rng(0), np.arange(2000)
        features = random.normal(size=(len(rows), 30)).astype(np.float32)
        np.savez(f"{folder}/data.npz", features=features, labels=rows % 3, client_ids=rows // 20)
        Path(folder, "model.py").write_text(MODEL)
        yield Path(folder)


@pytest.fixture
def start(drivers_files):
    """Returns a function that starts a node, and returns its process and the cluster's address."""
    with connection._token_of_our_own(), contextlib.ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill if command[0] == "unshare" else process.terminate)
            ready = next(line for line in map(bytes.decode, process.stdout) if node.READY in line)
            return process, ready.partition(node.READY)[2].strip()

        yield start


def test_a_node_lost_in_mid_round_leaves_the_local_weights(
    drivers_files, start, monkeypatch, capsys
):
    def weights(name, **flags):
        return tff_adaptive.train(
            data=str(drivers_files / "data.npz"),
            model=f"{drivers_files}/model.py:build",
            algorithm=f"{Path(__file__).parents[2]}/examples/algorithms/blur_lus.py:blur_lus",
            rounds=2,
            clients_per_round=30,
            sampling="min_separation",
            mechanism="blt",
            noise_multiplier=0.5,
            accountant="rdp",
            compression_bits=12,
            secure_aggregation=True,
            seed=1,
            output_dir=str(drivers_files / name),
            **flags,
        ).summary["weights_sha256"]

    def add_node(ip):
        return start(*ANOTHER_MACHINE, *NODE, f"--ip={ip}", f"--join={address}", "--workers=1")[0]

    # The head has no worker, so every client runs on another node.
    _, address = start(*NODE, "--ip=127.0.0.1", "--port=0", "--workers=0")
    first = add_node("127.0.0.2")
    pack, sent = data.Store.pack, itertools.count(1)

    def pack_and_cut_the_power(store, *arguments):
        if next(sent) == 15 + 8:  # A round has 15 blocks.
            first.kill()
            add_node("127.0.0.3")
        return pack(store, *arguments)

    monkeypatch.setattr(data.Store, "pack", pack_and_cut_the_power)
    monkeypatch.setattr(connection, "_JOIN_SECONDS", 120)  # The machine may be busy.
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 600)
    assert weights("ray", runtime="ray", ray_address=address) == weights("local")
    assert "worker was lost" in capsys.readouterr().out
    assert not ray.is_initialized()
