"""Computes fixed_cnn's features once, so that a sweep of hundreds of trials need not.

    python benchmarks/studies/features.py DATA OUT.npz

`linear` on the table OUT.npz is the same model as `fixed_cnn` on the images. A twentieth of each
client's training examples is set aside for validation.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import tensorflow as tf

from tff_adaptive.data.export import write_npz
from tff_adaptive.data.load import load_population
from tff_adaptive.data.population import model_input
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.learning import frozen_features
from tff_adaptive.models.architectures import fixed_cnn

BATCH = 128


def linear(input_shape: tuple[int, ...], num_classes: int) -> tf.keras.Model:
    """The trainable part of `fixed_cnn`."""
    head = tf.keras.layers.Dense(num_classes, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), head], name="linear")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="what --data takes")
    parser.add_argument("out", type=Path)
    given = parser.parse_args()
    population = load_population(DataSettings(data=given.data, validation_fraction=0.05))
    parts = frozen_features.split(fixed_cnn(population.input_shape, population.num_classes))
    assert parts is not None
    features = tf.function(parts[0], reduce_retracing=True)

    tables = {}
    for name, clients in population.splits.items():
        batches = np.split(clients.x, range(BATCH, len(clients.x), BATCH))
        x = np.concatenate([features(model_input(batch)) for batch in batches])
        tables[name] = dataclasses.replace(clients, x=x)
    write_npz(dataclasses.replace(population, **tables), given.out, compress=False)


if __name__ == "__main__":
    main()
