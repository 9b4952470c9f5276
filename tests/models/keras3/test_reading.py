"""Files that Keras 3 wrote give the same outputs here, or are refused by name."""

import os
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.models import storage
from tff_adaptive.models.keras3 import writer
from tff_adaptive.models.settings import ModelSettings
from tff_adaptive.store.models import starting_model

HERE = Path(__file__).parent


def assert_same(path):
    given = np.load(path.with_suffix(".npz"))
    np.testing.assert_allclose(
        storage.load(path)(given["x"], training=False), given["y"], 1e-4, 1e-5, err_msg=path.name
    )


def test_it_starts_a_run_with_its_frozen_layers_and_can_be_saved_again(tmp_path):
    settings, given = (
        ModelSettings(initial_model=str(HERE / "tabular.keras")),
        np.load(HERE / "tabular.npz"),
    )
    same, other = (
        starting_model(settings, Schema(form="array", shape=(4,), classes=tuple(names)), None)
        for names in ("abc", "ab")
    )
    np.testing.assert_allclose(same.wired.keras(given["x"]), given["y"], atol=1e-6)
    assert len(same.wired.keras.trainable_weights) == 6
    assert other.wired(given["x"]).shape == (3, 2)
    storage.save(same.wired.keras, tmp_path / "model.keras", {})
    np.testing.assert_allclose(
        storage.load(tmp_path / "model.keras")(given["x"]), given["y"], atol=1e-6
    )


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"LeakyReLU"', '"RMSNormalization"', "it has RMSNormalization"),
        (
            '"keras.layers", "class_name": "Dropout"',
            '"os", "class_name": "system"',
            "custom system",
        ),
        ('"class_name": "Dropout"', '"class_name": "Lambda"', "a Lambda layer"),
        ('"gelu"', '"hard_sigmoid"', "the activation hard_sigmoid"),
        ('"units": 3', '"units": 3, "lora_rank": 2', "a Dense with lora_rank=2"),
        ('"class_name": "Multiply"', '"class_name": "Power"', "the operation Power"),
        ('"units": 3', '"units": 5', "cannot be used"),
    ],
)
def test_what_would_compute_something_else_is_refused(tmp_path, old, new, named):
    path = tmp_path / "model.keras"
    with zipfile.ZipFile(HERE / "tabular.keras") as source, zipfile.ZipFile(path, "w") as changed:
        for name in source.namelist():
            content = source.read(name)
            changed.writestr(
                name, content.replace(old.encode(), new.encode()) if "json" in name else content
            )
    with pytest.raises(UserError, match=named):
        storage.load(path)


def test_a_mask_that_keras_3_would_drop_is_not_written(tmp_path):
    layers, path = tf.keras.layers, tmp_path / "model.keras"
    stack = [layers.Input([3]), layers.Embedding(4, 2, mask_zero=True)]
    stack += [layers.SimpleRNN(2, return_sequences=True), layers.Dense(2)]
    writer.write(tf.keras.Sequential(stack), path)
    with pytest.raises(UserError, match="through a recurrent layer to last"):
        writer.write(tf.keras.Sequential([*stack, layers.SimpleRNN(2, name="last")]), path)


@pytest.mark.skipif("KERAS3_PYTHON" not in os.environ, reason="needs Keras 3, in KERAS3_PYTHON")
def test_we_read_what_was_saved_in_keras_3(tmp_path):
    command = [os.environ["KERAS3_PYTHON"], "-I", HERE / "write_in_keras_3.py", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-2000:]
    paths = sorted(tmp_path.glob("*.keras"))
    assert len(paths) == 4
    for path in paths:
        assert_same(path)
