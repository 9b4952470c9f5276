"""Models that version 1 trained predict from raw data, and take the inputs that they took."""

import csv

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import tff_adaptive
from tff_adaptive.data.load import load_population
from tff_adaptive.data.settings import DataSettings


def test_a_table_with_the_runs_public_constants(stored):
    with (stored / "table.csv").open() as file:
        x = np.array([row[1:4] for row in list(csv.reader(file))[1:]], np.float32)
    with (stored / "finished/flags.txt").open("a") as file:
        file.write("--feature_offset=x2=3\n")
    model = tf.keras.models.load_model(stored / "finished/model.keras", compile=False)
    wanted = tf.nn.softmax(model(x - np.float32([0, 3, 0]))).numpy()
    for data in ("table.csv", x, {"x3": x[:, 2], "x1": x[:, 0], "x2": x[:, 1]}):
        found = tff_adaptive.predict("finished", data)
        assert found["prediction"].tolist() == ["abc"[i] for i in wanted.argmax(1)]
        assert found["probability_b"] == pytest.approx(wanted[:, 1], abs=1e-6)


def test_images_in_each_form(stored):
    images = load_population(DataSettings()).test.x[:3]
    model = tf.keras.models.load_model(stored / "default_model/model.keras", compile=False)
    wanted = tf.nn.softmax(model(images / 255)).numpy()[:, 7]
    (stored / "scans").mkdir()
    for i, image in enumerate(images[..., 0]):
        Image.fromarray(image).convert("RGB").save(stored / f"scans/{i}.png")
    np.save("dark.npy", 255 - images[..., 0])
    np.savez("rows.npz", pixels=images.reshape(3, -1) / 255)
    np.savetxt("rows.csv", images.reshape(3, -1), "%d", ",")
    dark = tff_adaptive.predict("default_model", "dark.npy", polarity="invert")
    assert dark["probability_7"] == pytest.approx(wanted, abs=1e-5)
    for data in ("rows.npz", "rows.csv", images, "scans/0.png", "scans"):
        found = tff_adaptive.predict("default_model", data)
        count = 1 if data is not images and data.endswith("png") else 3
        assert found["probability_7"] == pytest.approx(wanted[:count], abs=1e-5)
    assert found["file"].tolist() == ["0.png", "1.png", "2.png"]
