"""A frozen feature extractor runs once on each example, and the cache changes no bit."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import tff_adaptive
from tff_adaptive.data.population import Population
from tff_adaptive.runs.features import FrozenFeatures, cached_bytes
from tff_adaptive.runtime import features, graphs
from tff_adaptive.runtime.settings import RuntimeSettings

layers = tf.keras.layers
WIDTH = 1000
FLAGS = {"rounds": 3, "clients_per_round": 4, "noise_multiplier": 0.0, "clipping": "none"}


def widening(input_shape, num_classes=3, seed=0):
    start = tf.keras.initializers.RandomNormal(stddev=0.3, seed=seed)
    backbone = layers.Dense(WIDTH, "tanh", kernel_initializer=start, trainable=False)
    return tf.keras.Sequential([layers.Input(input_shape), backbone, layers.Dense(num_classes)])


def people():
    """Four clients with 150 training examples each, which is more than one call takes."""
    x = np.random.default_rng(0).normal(size=(800, 3)).astype(np.float32)
    return Population.from_arrays(
        x, x.argmax(1), np.arange(800) // 200, is_test=np.arange(800) % 4 == 0
    )


def features_of(population, seed=0, **settings):
    model = widening((3,), seed=seed)
    extractor = tf.function(model.layers[0]).get_concrete_function(tf.TensorSpec((None, 3)))
    return FrozenFeatures(extractor, population, RuntimeSettings(**settings)), model.get_weights()[
        0
    ]


def test_runs_share_features_and_the_budget_changes_no_bit(tmp_path, monkeypatch):
    population, counts, extract = people(), [], features.extract

    def counted(runner, x, shape):
        counts[-1] += len(x)
        return extract(runner, x, shape)

    def run(**flags):
        counts.append(0)
        flags |= {"output_dir": tmp_path / str(len(counts)), "seed": 5, "eval_every": 1}
        return tff_adaptive.train(data=population, model=widening, verbose=False, **FLAGS, **flags)

    monkeypatch.setattr(features, "extract", counted)
    first, *others = run(), run(), run(feature_cache_mb=1)
    # A megabyte holds one client. The rest runs in every round.
    assert counts == [800, 0, 150 + 3 * (800 - 150)]
    for other in others:
        assert other.summary["test_loss"] == first.summary["test_loss"]
        for mine, theirs in zip(other.model.get_weights(), first.model.get_weights(), strict=True):
            np.testing.assert_array_equal(mine, theirs)
    logits = first.model(population.test.x)
    losses = tf.losses.sparse_categorical_crossentropy(population.test.y, logits, True)
    assert first.summary["test_loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert first.summary["test_accuracy"] > 0.8


def test_the_extractor_meets_few_batch_sizes_and_every_example_keeps_its_features():
    sizes = set()

    def doubled(arrays):
        sizes.add(len(arrays[0]))
        return [2 * arrays[0]]

    for count in range(300):
        x = np.arange(3 * count, dtype=np.float32).reshape(count, 3)
        np.testing.assert_array_equal(features.extract(doubled, x, (3,)), 2 * x)
    assert sizes == {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128}


def test_kept_features_do_not_overlap(monkeypatch):
    monkeypatch.setattr(features, "_SLAB", 2**12)
    cache = features.FeatureCache(graphs.Graph(b"", (), ()), (3,), budget=10**6)
    for count in range(99):
        cache.keep(count, np.full((count % 30, 3), count, np.float32))
    for count in range(99):
        np.testing.assert_array_equal(cache.kept(count), np.full((count % 30, 3), count))


def test_features_follow_the_extractors_weights_and_go_with_the_data():
    gc.collect()
    population, before = people(), cached_bytes()
    x = population.train.examples(0)[0]
    for seed in (0, 1):
        found, kernel = features_of(population, seed)
        np.testing.assert_allclose(found.of_client(0, x), np.tanh(x @ kernel), atol=1e-5)
    assert np.asarray(found.of_client(9, x[:0])).shape == (0, WIDTH)
    assert 150 * WIDTH * 4 < cached_bytes() - before < 151 * WIDTH * 4
    del population, found
    gc.collect()
    assert cached_bytes() == before


def test_a_client_too_large_for_memory_gets_the_same_features_from_a_file(monkeypatch):
    population = people()
    found, x = features_of(population, feature_cache_mb=0)[0], population.train.x
    in_memory = np.asarray(found.of_client(0, x))
    monkeypatch.setattr(features, "_LARGEST_IN_MEMORY", 1000)
    on_disk = found.cache.get(0, x)
    assert isinstance(on_disk, np.memmap) and found.cache.size == 0
    np.testing.assert_array_equal(on_disk, in_memory)
