"""`model.keras` loads in Keras 2.14 and in Keras 3, with equal logits.

Set KERAS3_PYTHON to a Python that has Keras 3 and a backend, as `.ci/run keras3` does.
"""

import json
import os
import subprocess
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.models import architectures, storage
from tff_adaptive.models import text as text_models
from tff_adaptive.tokens import CHARACTERS

layers = tf.keras.layers
IN_KERAS_3 = """
import pathlib, sys, keras, numpy as np
assert keras.__version__.startswith("3.")
for path in pathlib.Path(sys.argv[1]).glob("*.keras"):
    if path.stem != "fixed_cnn_shrinking" or keras.backend.backend() == "tensorflow":
        found, given = keras.saving.load_model(path), np.load(path.with_suffix(".npz"))
        logits = keras.ops.convert_to_numpy(found(given["x"]))
        np.testing.assert_allclose(logits, given["logits"], atol=1e-4, err_msg=path.name)
        print(path.stem)
for path in pathlib.Path(sys.argv[1]).glob("differing/*.keras"):
    try:
        keras.saving.load_model(path)
    except (TypeError, ValueError) as error:
        print(path.stem * ("dynamic" in str(error)))
"""


def text():
    stack = [layers.Embedding(9, 4, input_length=5), layers.LSTM(4, return_sequences=True)]
    stack += [layers.Bidirectional(layers.GRU(3, return_sequences=True))]
    stack += [layers.SimpleRNN(3, return_sequences=True), layers.LayerNormalization()]
    stack += [layers.Conv1D(3, 2, padding="causal"), layers.TimeDistributed(layers.Dense(9))]
    return tf.keras.Sequential(stack)


def convolutions():
    stack = [layers.Conv2D(4, 3, input_shape=(8, 8, 2)), layers.BatchNormalization()]
    stack += [layers.SeparableConv2D(4, 2), layers.DepthwiseConv2D(2), layers.PReLU()]
    stack += [layers.Conv2DTranspose(4, 2), layers.GroupNormalization(2), layers.LeakyReLU(0.1)]
    stack += [layers.SpatialDropout2D(0.1), layers.GlobalAveragePooling2D(), layers.Dense(3)]
    return tf.keras.Sequential(stack)


def nested():
    inner, outer = layers.Input([6]), layers.Input([6])
    backbone = tf.keras.Model(inner, layers.BatchNormalization()(layers.Dense(6)(inner)))
    backbone.trainable = False
    shared, head = layers.Dense(6), tf.keras.Sequential([layers.Input([6]), layers.Dense(3)])
    return tf.keras.Model(outer, head(layers.Add()([shared(backbone(outer)), shared(outer)])))


def built_in(name, shape=(28, 28, 1)):
    return lambda: getattr(architectures, name)(shape, 10)


def for_text(name, per_token):
    return lambda: getattr(text_models, name)((6,), 10, CHARACTERS, per_token)


MODELS = {name: built_in(name) for name in ("uncentred_mlp", "cnn", "small_cnn", "fixed_cnn")}
MODELS |= {name: built_in(name) for name in ("centred_mlp", "normalized_cnn")}
MODELS["colour_cnn"] = built_in("colour_cnn", (70, 100, 3))
MODELS["fixed_cnn_enlarging"] = built_in("fixed_cnn", (12, 12, 3))
MODELS["fixed_cnn_shrinking"] = built_in("fixed_cnn", (32, 32, 1))
MODELS |= {f"text_{name}_{n}": for_text(name, n) for name in ("ngram", "lstm") for n in (0, 1)}
MODELS |= {"text": text, "convolutions": convolutions, "nested": nested}
# Keras 3 computes something else for these, so it must not load them.
DIFFERING = {
    "activation": lambda: layers.Dense(2, "hard_sigmoid"),
    "recurrent": lambda: layers.ConvLSTM1D(2, 2),
    "crop": lambda: layers.RandomCrop(3, 3),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with each model's file, some inputs, and the logits from before it was saved."""
    folder, rng = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    for name, build in MODELS.items():
        model = build()
        for weight in model.weights if name == "nested" else model.trainable_weights:
            weight.assign_add(rng.normal(0, 0.03, weight.shape).astype(np.float32))
        x = rng.random((3, *model.input_shape[1:]), np.float32)
        x = (9 * x).astype(np.int32) if name.startswith("text") else x
        if name.startswith("text_"):
            x[0, 3:] = 0  # Padding.
        np.savez(folder / f"{name}.npz", x=x, logits=model(x).numpy())
        storage.save(model, folder / f"{name}.keras", {"name": name})
    (folder / "differing").mkdir()
    for name, layer in DIFFERING.items():
        model = tf.keras.Sequential([layers.Input((4, 4, 1)), layer()])
        storage.save(model, folder / f"differing/{name}.keras", {})
        x = rng.random((2, 4, 4, 1), np.float32)
        found = storage.load(folder / f"differing/{name}.keras")
        np.testing.assert_array_equal(found(x, training=False), model(x, training=False))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_keras_2_gives_the_same_logits(saved, name):
    path, given = saved / f"{name}.keras", np.load(saved / f"{name}.npz")
    np.testing.assert_array_equal(tf.keras.models.load_model(path)(given["x"]), given["logits"])
    assert zipfile.Path(path, "name").read_text() == name


@pytest.mark.parametrize("name", MODELS)
def test_the_file_holds_nothing_that_keras_3_is_known_to_refuse(saved, name):
    entries = []
    with zipfile.ZipFile(saved / f"{name}.keras") as archive:
        json.loads(archive.read("config.json"), object_hook=lambda e: entries.append(e) or e)
    objects = [entry for entry in entries if "class_name" in entry]
    assert len(objects) > 4
    for entry in objects:
        kind, config = entry["class_name"], entry["config"]
        assert ".src" not in entry["module"] and "time_major" not in config
        assert ("batch_input_shape" in config) == (kind == "InputLayer")
        assert ("groups" in config) == (kind in ("Conv1D", "Conv2D", "GroupNormalization"))
        assert kind != "BatchNormalization" or isinstance(config["axis"], int)


def test_arguments_that_change_the_result_are_kept(tmp_path):
    stack = [layers.Input((3, 2)), layers.LSTM(2, time_major=True, return_sequences=True)]
    storage.save(tf.keras.Sequential(stack), tmp_path / "model.keras", {})
    assert storage.load(tmp_path / "model.keras").layers[0].time_major


@pytest.mark.skipif("KERAS3_PYTHON" not in os.environ, reason="needs Keras 3, in KERAS3_PYTHON")
def test_the_logits_are_the_same_in_keras_3(saved):
    command = [os.environ["KERAS3_PYTHON"], "-I", "-c", IN_KERAS_3, saved]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-2000:]
    assert set(ended.stdout.split()) >= {*MODELS, *DIFFERING} - {"fixed_cnn_shrinking"}
