"""A command imports Keras on one thread while it reads large data, and saves on another."""

import zipfile
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from tff_adaptive.models import storage


def test_another_thread_saves_the_same_format_every_time(tmp_path):
    model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(2)])
    path = tmp_path / "model.keras"
    with ThreadPoolExecutor(1) as pool:
        for number in (1, 2):
            pool.submit(storage.save, model, path, {"number": str(number)}).result()
            assert zipfile.Path(path, "number").read_text() == str(number)
            assert pool.submit(storage.load, path).result().count_params() == 8
