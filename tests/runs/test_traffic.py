"""Frozen weights and quantized downloads in a run's bytes, length and simulated time."""

import numpy as np
import pytest
import tensorflow as tf

import tff_adaptive
from tff_adaptive.config.config import Config
from tff_adaptive.runs.planning import make_schedule
from tff_adaptive.runs.traffic import Download
from tff_adaptive.store.logs import read_log

layers = tf.keras.layers
FROZEN = 4 * (4 * 100 + 100)
# A kernel of 300 weights and a bias of 3 at four bits, each with one block's 8 bytes of scale.
ROUNDED, EXACT = 8 + 150 + 8 + 2, 4 * 303


def model(shape=(4,), classes=3):
    frozen = layers.Dense(100, "relu", trainable=False)
    return tf.keras.Sequential([layers.Input(shape), frozen, layers.Dense(classes)])


@pytest.fixture(scope="module")
def population():
    x = np.random.default_rng(0).normal(size=(400, 4))
    return tff_adaptive.Population.from_arrays(x, x[:, :3].argmax(1), np.arange(400) // 10)


def schedule(population, **flags):
    flags = {"model": "mine:build", "noise_multiplier": 0, "clipping": "none"} | flags
    config = Config.from_flags(flags | {"clients_per_round": 10})
    return make_schedule(config, population, 303, Download.of(model(), config), None)


@pytest.mark.parametrize(
    ("flags", "rounds"),
    [
        ({"frozen_weights": "shipped"}, 10**6 // (10 * 2 * EXACT)),
        ({"model": "fixed_cnn"}, 10**6 // (10 * 2 * EXACT)),
        ({}, (10**6 - 40 * FROZEN) // (10 * 2 * EXACT)),  # By then nearly all 40 have been met.
        ({"download_bits": 4}, (10**6 - 40 * FROZEN) // (10 * (EXACT + ROUNDED))),
    ],
)
def test_megabytes_buy_rounds(population, flags, rounds):
    assert schedule(population, megabytes=1, **flags).plan.rounds == rounds


def test_the_simulated_clock_follows_the_download(population):
    seconds = [
        schedule(population, devices="simulated", **flags).fleet.nominal_seconds
        for flags in ({"download_bits": 8}, {}, {"download_bits": 4})
    ]
    ratio = (seconds[0] - seconds[1]) / (seconds[1] - seconds[2])
    np.testing.assert_allclose(ratio, (8 + 300 + 8 + 3 - EXACT) / (EXACT - ROUNDED), rtol=1e-6)


def test_each_client_gets_the_frozen_weights_once_even_across_a_resume(
    population, tmp_path, capsys
):
    flags = dict(data=population, model=model, output_dir=tmp_path, seed=1)
    settings = dict(noise_multiplier=0, clients_per_round=20, devices="simulated", download_bits=4)
    tff_adaptive.train(**flags, **settings, rounds=3)
    assert "2,000 bytes of frozen weights go to each client once" in capsys.readouterr().out
    summary = tff_adaptive.train(**flags, rounds=12, resume=True).summary

    rounds = read_log(tmp_path / "participation.jsonl")
    started = [client for r in rounds for client in r["reported"] + r["late"] + r["failed"]]
    assert len(set(started)) < len(started)
    assert summary["frozen_download_bytes"] == FROZEN * len(set(started))
    assert summary["download_bytes"] == ROUNDED * len(started) + summary["frozen_download_bytes"]
    assert (summary["frozen_weights"], summary["frozen_weight_bytes"]) == ("once", FROZEN)
