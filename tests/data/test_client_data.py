"""To and from TFF's `ClientData`."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError


@pytest.fixture(params=["images", "table"])
def population(request, writers):
    x = writers.images if request.param == "images" else writers.images[:, 9, 9:12] - 99.5
    return Population.from_arrays(x, writers.labels, writers.ids, is_test=writers.is_test)


def test_round_trip(population):
    train, test = population.to_client_data(), population.to_client_data("test")
    assert isinstance(train, tff.simulation.datasets.ClientData)
    assert Population.from_client_data(train, test).sha256 == population.sha256
    with pytest.raises(UserError, match="one of train, test"):
        population.to_client_data("validation")


def test_the_serializable_function_gives_the_same_examples(population):
    data = population.to_client_data()
    traced = tf.function(data.serializable_dataset_fn)(tf.constant("Zoë"))
    x, y = population.train.examples(2)
    for dataset in (traced, data.create_tf_dataset_for_client("Zoë")):
        batch = next(dataset.batch(100).as_numpy_iterator())
        np.testing.assert_array_equal(batch["x"], x / np.float32(255) if x.ndim == 4 else x)
        np.testing.assert_array_equal(batch["y"], y)


def test_batched_pairs(population):
    def batched(split):
        data = population.to_client_data(split)
        return data.preprocess(lambda rows: rows.map(lambda row: (row["x"], row["y"])).batch(3))

    assert (
        Population.from_client_data(batched("train"), batched("test")).sha256 == population.sha256
    )


def test_named_features_and_text_labels():
    data = tff.simulation.datasets.TestClientData(
        {"a": {"age": [1, 2], "label": ["né", "ok"], "size": [0.5, 1.5]}}
    )
    wanted = Population.from_arrays([[1, 0.5], [2, 1.5]], ["né", "ok"], ["a", "a"])
    population = Population.from_client_data(data)
    assert (population.sha256, population.class_names) == (wanted.sha256, ("né", "ok"))
