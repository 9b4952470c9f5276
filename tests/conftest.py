import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

import pytest

from tff_adaptive.runtime.process import tune_process

# The settings that the commands use. TF_ENABLE_ONEDNN_OPTS=0 runs the tests without oneDNN.
tune_process()
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
NEUTRAL = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def pytest_configure():
    """Moves the tests into a network of their own, with loopback alone, where Linux allows it."""
    if is_offline():
        return
    user, group = os.geteuid(), os.getegid()
    unshare = ctypes.CDLL(None).unshare
    if unshare(CLONE_NEWNET) != 0:
        # Ubuntu grants the namespace but not the right to raise its loopback.
        restricted = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")
        if restricted.exists() and restricted.read_text().strip() == "1":
            return
        if unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
            return
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def is_offline():
    """Whether there is no route to another machine."""
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    ipv6 = Path("/proc/self/net/if_inet6")
    addresses = ipv6.read_text().splitlines() if ipv6.exists() else []
    return not routes and all(line.split()[-1] == "lo" for line in addresses)


@pytest.fixture(scope="session")
def private_network():
    """For tests that start a server which listens on every interface, as TFF's worker does."""
    if not is_offline():
        pytest.skip("needs a network namespace, which this system does not allow")


@pytest.fixture(scope="session")
def local_context():
    """Runs TFF in this process, so that no test starts TFF's worker by accident."""
    from tff_adaptive.runtime.local import set_local_execution_context

    set_local_execution_context()


@pytest.fixture(scope="session")
def on_stock_tff(private_network):
    """Returns a function whose `with` block runs computations on TFF's own worker."""
    import tensorflow_federated as tff

    from tff_adaptive.runtime.stock import stock_context

    with stock_context() as context:
        yield lambda: tff.framework.get_context_stack().install(context)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the features that runs store out of the user's cache."""
    os.environ["TFF_ADAPTIVE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_encoders(tmp_path_factory):
    """The folders of a BERT and a ResNet with random weights, laid out as PyTorch saves them."""
    import json

    import numpy as np
    from safetensors.numpy import save_file

    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("encoders")

    def write(name, shapes, norms, **files):
        arrays = {key: rng.normal(0, shape[1] ** -0.5, shape) for key, shape in shapes.items()}
        arrays |= {f"{key}.{part}": np.full(16, n) for key in norms for part, n in NEUTRAL.items()}
        arrays = {key: array * (8 if "word" in key else 1) for key, array in arrays.items()}
        (root / name).mkdir()
        save_file({k: np.float32(v) for k, v in arrays.items()}, root / name / "model.safetensors")
        for stem, content in files.items():
            (root / name / f"{stem}.json").write_text(json.dumps(content))

    linear = [f"attention.self.{name}" for name in ("query", "key", "value")]
    linear += ["attention.output.dense", "intermediate.dense", "output.dense"]
    shapes = {f"encoder.layer.0.{name}.weight": (16, 16) for name in linear}
    shapes |= {f"embeddings.{name}_embeddings.weight": (24, 16) for name in ("word", "position")}
    norms = ["embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"]
    config = {"model_type": "bert", "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"max_position_embeddings": 24}
    write("bert", shapes, [f"{name}.LayerNorm" for name in norms], config=config)
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] good fine great bad poor awful the a film was it very"
    (root / "bert" / "vocab.txt").write_text(words.replace(" ", "\n"))

    parts = ["embedder.embedder", *(f"encoder.stages.0.layers.0.layer.{i}" for i in range(2))]
    shapes = {f"{name}.convolution.weight": (16, 16, 3, 3) for name in parts}
    shapes["embedder.embedder.convolution.weight"] = (16, 3, 7, 7)
    config = {"model_type": "resnet", "layer_type": "basic", "depths": [1]}
    norms = [f"{name}.normalization" for name in parts]
    write("resnet", shapes, norms, config=config, preprocessor_config={"size": 16})
    return root
