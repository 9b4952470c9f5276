"""Algorithms with state, in whole runs."""

import json

import numpy as np
import pytest

from tff_adaptive import train
from tff_adaptive.config import silo_defaults
from tff_adaptive.config.config import Config
from tff_adaptive.data.load import load_population
from tff_adaptive.data.settings import DataSettings

WEIGHTS = 4 * 16 + 16 + 16 * 3 + 3


def stop_after_round_2(line):
    if line["round"] == 2:
        raise KeyboardInterrupt


@pytest.fixture
def quick(small):
    return small | {"rounds": 4, "eval_every": 0, "verbose": False}


def test_scaffold_resumes_exactly_and_its_state_counts_as_traffic(quick, tmp_path):
    flags = quick | {"algorithm": "scaffold"}
    whole = train(**flags, output_dir=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(**flags, output_dir=tmp_path / "cut", callback=stop_after_round_2)
    resumed = train(resume=True, output_dir=tmp_path / "cut", verbose=False)
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    line = json.loads((tmp_path / "whole/metrics.jsonl").read_text().splitlines()[0])
    assert line["download_bytes"] == line["clients"] * 2 * 4 * WEIGHTS
    assert line["upload_bytes"] == line["clients"] * (2 * 4 * WEIGHTS + 1)


def test_each_client_is_scored_by_its_own_model(quick, tmp_path):
    flags = quick | {"algorithm": "mrmtl", "final_learning_rate": 1.0, "rounds": 2}
    result = train(**flags, output_dir=tmp_path)
    population = load_population(DataSettings(data=flags["data"]))
    stored, test = np.load(tmp_path / "personal_weights.npz"), population.test
    names, right = stored["client_ids"].tolist(), 0
    assert 20 < len(names) < 50
    for number, name in enumerate(test.ids):
        weights = result.model.get_weights()
        if name in names:
            weights = [stored[f"weight_{i}"][names.index(name)] for i in range(4)]
        x, y = test.examples(number)
        logits = 2 * np.maximum(x @ weights[0] + weights[1], 0) @ weights[2] + weights[3]
        right += (logits.argmax(1) == y).sum()
    assert result.summary["test_accuracy"] == pytest.approx(right / len(test.y))
    shared = result.model(test.x).numpy().argmax(1) == test.y
    assert result.summary["shared_model_test_accuracy"] == pytest.approx(shared.mean())
    assert shared.sum() != right


def test_fedadam_is_sgd_on_the_clients_and_adam_on_the_server():
    config = Config.from_flags({"algorithm": "fedadam"})
    assert (config.client.optimizer, config.server.server_optimizer) == ("sgd", "adam")


def test_personal_models_are_clipped_for_one_silos_noise():
    flags = {"privacy_unit": "example", "task": "regression", "clients_per_round": 16}
    config = Config.from_flags(flags | {"algorithm": "mrmtl", "noise_at": "client"})
    shared, personal = (
        silo_defaults.for_model(config, "additive", 100, 200, 3e-4, is_personal).privacy.clip_norm
        for is_personal in (False, True)
    )
    assert shared / personal == pytest.approx(16**0.5, rel=0.05)
