"""Each client's own model, against SGD in NumPy, and what evaluation writes of it."""

import csv
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.cli.evaluate import _evaluate
from tff_adaptive.data.clients import Clients
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.personalization import personalize
from tff_adaptive.evaluation.settings import PersonalizationSettings
from tff_adaptive.models.fresh import fresh_weights
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.objectives import loss_for
from tff_adaptive.tasks.wiring import wire

layers = tf.keras.layers
TASK = Classification(("no", "yes"))


def clients(ids, each, seed):
    random, count = np.random.default_rng(seed), each * len(ids)
    x, y = np.float32(random.normal(size=(count, 3))), np.int32(random.integers(2, size=count))
    return Clients(x, y, np.arange(0, count + 1, each), np.array(ids))


@pytest.fixture(scope="module")
def model():
    frozen = layers.Dense(4, "tanh", False, trainable=False)
    stack = [layers.Input(3), frozen, layers.Dense(2, use_bias=False)]
    return wire(tf.keras.Sequential(stack), TASK, (3,))


def test_each_client_trains_from_the_start_on_its_own_examples(model):
    train, test = clients(["a", "c", "d"], 6, 0), clients(["a", "b", "d"], 2, 1)
    (frozen, released), fresh = model.keras.get_weights(), fresh_weights(model, None)
    assert not np.allclose(fresh[0], released)
    settings = PersonalizationSettings(True, 3, 0.5, 6, 4, 0.25)
    own = personalize(model, loss_for(TASK, None, (3,)), fresh, train, test, settings)

    for arm, start, steps, rate in [
        ("personalized", released, 3, 0.5),
        ("alone", fresh[0], 4, 0.25),
    ]:
        wanted = []
        for client, index in enumerate([0, None, 2]):
            kernel = start
            for _ in range(0 if index is None else steps):
                x, y = train.examples(index)
                odds = np.exp(np.tanh(x @ frozen) @ kernel)
                error = odds / odds.sum(1, keepdims=True) - np.eye(2)[y]
                kernel = kernel - rate * np.tanh(x @ frozen).T @ error / 6
            wanted += list(np.tanh(test.examples(client)[0] @ frozen) @ kernel @ [-1, 1])
        np.testing.assert_allclose(own.scores[arm].by_example["log_odds"], wanted, atol=1e-5)
    assert own.training_examples.tolist() == [6, 0, 6]
    np.testing.assert_array_equal(model.keras.get_weights()[1], released)


def test_clients_that_were_held_out_whole_are_refused(model):
    with pytest.raises(UserError, match="--test_by=example"):
        personalize(model, None, None, clients(["a"], 2, 0), clients(["b"], 2, 0), None)


def test_the_command_reports_three_models_and_a_row_for_each_client(finished, tmp_path, capsys):
    run = shutil.copytree(finished.output_dir, tmp_path / "run")
    x = np.random.default_rng(0).normal(size=(2400, 4))
    owner = np.arange(2400) // 300
    # Half of these clients call the classes by other names, which only they can teach a model.
    y = (x[:, :3].argmax(1) + owner % 2) % 3
    np.savez(tmp_path / "own.npz", x=x, y=y, client_ids=[f"={n}" for n in owner])
    flags = [f"--run_dir={run}", f"--data={tmp_path / 'own.npz'}", "--personalize"]
    _evaluate([*flags, "--personalize_learning_rate=0.1", "--alone_learning_rate=1e30"])

    report = json.loads((run / "evaluation" / "evaluation.json").read_text())
    assert report["accuracy"] < 0.6 and report["personalized_accuracy"] > 0.85
    with (run / "evaluation" / "clients.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(r["client"], r["examples"], r["training_examples"]) for r in rows] == [
        (f"'={n}", "30", "270") for n in range(8)
    ]
    before, after, alone = (
        np.array([float(row[f"{arm}accuracy"]) for row in rows])
        for arm in ("", "personalized_", "alone_")
    )
    assert after.mean() == pytest.approx(report["personalized_accuracy"])
    assert alone.mean() == pytest.approx(report["alone_accuracy"])
    about, said = report["personalization"], capsys.readouterr().out
    assert (about["clients_hurt"], about["clients_helped"]) == (
        sum(after < before),
        sum(after > before),
    )
    assert f"hurts {about['clients_hurt']}." in said
    assert "alone model diverged for 8 clients" in said
    with pytest.raises(UserError, match="has seen"):
        _evaluate([*flags, "--split=all"])
