"""`--bfloat16` changes clients' convolutions, and nothing else."""

import numpy as np
import pytest
import tensorflow as tf

import tff_adaptive
from tff_adaptive import graph_hash, tf_internals
from tff_adaptive.errors import UserError
from tff_adaptive.runtime import bfloat16, local
from tff_adaptive.runtime.native import libraries

layers = tf.keras.layers


def strided(input_shape, num_classes):
    def start(seed):
        return {"kernel_initializer": tf.keras.initializers.GlorotUniform(seed)}

    convolutions = [layers.Conv2D(24, 2, 2, activation="tanh", **start(seed)) for seed in (1, 2)]
    head = [layers.Flatten(), layers.Dense(num_classes, **start(3))]
    return tf.keras.Sequential([layers.Input(input_shape), *convolutions, *head])


@pytest.fixture
def train(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(60, 8, 8, 1), dtype=np.uint8)
    data = tff_adaptive.Population.from_arrays(images, np.arange(60) % 3, np.arange(60) // 15)
    given = {"data": data, "model": strided, "seed": 1, "rounds": 1, "clients_per_round": 4}
    given |= {"noise_multiplier": 1.0}
    return lambda name, **flags: tff_adaptive.train(output_dir=tmp_path / name, **given | flags)


@pytest.fixture
def supported(monkeypatch):
    """On a processor without the instructions, TensorFlow emulates them for this small model."""
    try:
        libraries.build([libraries.source_of("op")])
    except libraries.Unavailable as reason:
        pytest.skip(str(reason))
    monkeypatch.setattr(bfloat16, "check_supported", lambda: None)


def test_an_update_changes_by_bfloat16s_rounding(train, supported):
    # One step on each client's whole data, so that no random order plays a part.
    plain = {"noise_multiplier": 0.0, "clipping": "none", "algorithm": "fedavg", "batch_size": 0}
    start, full, half = (
        np.concatenate([weight.ravel() for weight in model.get_weights()])
        for model in (
            strided((8, 8, 1), 3),
            train("full", **plain).model,
            train("half", bfloat16=True, **plain).model,
        )
    )
    assert 1e-4 < np.linalg.norm(half - full) / np.linalg.norm(full - start) < 0.05


def test_clipping_rounding_and_noise_have_no_bfloat16(train, supported, monkeypatch):
    seen, run = [], local.Threads.run
    monkeypatch.setattr(local.Threads, "run", lambda *a: seen.append(a[1]) or run(*a))
    train("run", bfloat16=True, noise_at="client", compression_bits=8)
    halved = [
        node.op
        for node in graph_hash.nodes_of(tf.compat.v1.GraphDef.FromString(seen[0].definition))
        if any(value.type == tf.bfloat16.as_datatype_enum for value in node.attr.values())
    ]
    assert set(halved) == {"Cast", "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"}


def test_it_says_when_it_has_no_effect_and_cannot_change_on_a_resume(train, supported, capsys):
    train("run", model="mlp", bfloat16=True)
    assert capsys.readouterr().out.count("--bfloat16 has no effect") == 1
    with pytest.raises(UserError, match="bfloat16"):
        train("run", model="mlp", bfloat16=False, resume=True)


def test_the_kernels_cannot_change_what_is_bfloat16(train, supported, monkeypatch):
    with pytest.raises(UserError, match="needs the native kernels"):
        train("off", bfloat16=True, native_kernels=False)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(UserError, match=r"needs the native kernels: .*no-such-compiler"):
        train("missing", bfloat16=True)


def test_it_is_refused_where_it_would_be_emulated(train, monkeypatch):
    monkeypatch.setattr(tf_internals, "is_onednn_enabled", lambda: False)
    with pytest.raises(UserError, match=r"--bfloat16 (needs|is for)"):
        train("run", bfloat16=True)
