"""A user's algorithm in whole runs."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive
from tff_adaptive import Algorithm, train
from tff_adaptive.audit.api import audit
from tff_adaptive.config.resolve import resolve
from tff_adaptive.data.load import load_source
from tff_adaptive.runs import setup
from tff_adaptive.runs.api import without_objects
from tff_adaptive.runs.trainer import Trainer

BLUR = Path(__file__).parents[2] / "examples/algorithms/blur_lus.py"
JITTER = """
import tensorflow as tf
import tff_adaptive

def jitter(scale=1.0):
    def transform(update, client):
        return [u + scale * tf.random.stateless_normal(u.shape, client.seed()) for u in update]

    scalars = lambda update: {"size": tf.linalg.global_norm(update)}
    return tff_adaptive.Algorithm(update_transform=transform, client_scalars=scalars)

def mistaken():
    def penalty(weights, broadcast_weights):
        return tf.no_such_op(weights)

    return tff_adaptive.Algorithm(client_penalty=penalty)
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(JITTER)
    return tmp_path / "mine.py"


@pytest.fixture
def quick(small):
    return small | {"rounds": 3, "eval_every": 0, "verbose": False}


def stop_after_round_1(line):
    raise KeyboardInterrupt


def test_it_resumes_with_compression_and_masks_and_logs_its_scalars(quick, mine, tmp_path):
    flags = quick | {"algorithm": f"{mine}:jitter", "algorithm_args": "scale=0.5"}
    flags |= {"compression_bits": 8, "secure_aggregation": True, "clients_per_round": 30}
    whole = train(**flags, output_dir=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(**flags, output_dir=tmp_path / "cut", callback=stop_after_round_1)
    again = {"resume": True, "output_dir": tmp_path / "cut", "verbose": False}

    mine.write_text(JITTER.replace("u + scale", "u - scale"))
    with pytest.raises(ValueError, match=r"--algorithm=.* has changed"):
        train(**again)
    mine.write_text(JITTER + "# A comment changes nothing.")
    assert train(**again).summary["weights_sha256"] == whole.summary["weights_sha256"]
    assert whole.summary["epsilon"] <= 8 and whole.summary["algorithm"] == "mine.py:jitter"

    line = json.loads((tmp_path / "whole/metrics.jsonl").read_text().splitlines()[0])
    assert line["client_size"] == pytest.approx(0.5 * np.sqrt(whole.model.count_params()), 0.1)
    events = b"".join(path.read_bytes() for path in tmp_path.glob("whole/tensorboard/**/events*"))
    assert b"unprotected_algorithm/client_size" in events


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("mistaken", "", r"no_such_op.*mine.py, line 14\)"),
        ("jitter", "scael=1", "unexpected keyword argument 'scael'"),
        ("absent", "", "has no function called absent"),
    ],
)
def test_a_mistake_is_reported_before_round_1(quick, mine, tmp_path, function, arguments, message):
    flags = {"algorithm": f"{mine}:{function}", "algorithm_args": [arguments] * bool(arguments)}
    with pytest.raises(ValueError, match=message):
        train(**quick, **flags, output_dir=tmp_path / "run")
    assert not list(tmp_path.glob("run/*.*"))


def test_an_aggregator_of_ones_own_claims_no_privacy(quick, tmp_path):
    algorithm = Algorithm(aggregator=tff.learning.robust_aggregator())
    with pytest.raises(ValueError, match=r"--epsilon=8.0 cannot be promised"):
        train(**quick, algorithm=algorithm, output_dir=tmp_path / "a")
    result = train(**quick | {"epsilon": None}, algorithm=algorithm, output_dir=tmp_path / "b")
    assert result.summary["epsilon"] is None and result.summary["test_accuracy"] > 0.5
    assert "own aggregator" in (tmp_path / "b/privacy.md").read_text()


def test_the_audit_runs_it(quick, tmp_path):
    found = audit(**quick, algorithm=f"{BLUR}:blur_lus", canaries=20, output_dir=tmp_path)
    assert found["rounds"] == 3 and "blur_lus" in (tmp_path / "flags.txt").read_text()


def test_train_and_a_loop_over_the_public_process_give_the_same_weights(quick, tmp_path):
    def linear(input_shape=(4,), num_classes=3):
        layer = tf.keras.layers.Dense(num_classes, kernel_initializer="zeros")
        return tf.keras.Sequential([tf.keras.Input(input_shape), layer])

    def model_fn():
        spec = collections.OrderedDict(x=tf.TensorSpec([None, 4]), y=tf.TensorSpec([None], "int32"))
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(linear(), loss, spec)

    flags = {name: quick[name] for name in ("data", "rounds", "clients_per_round", "epsilon")}
    flags |= {"batch_size": 0, "weight_averaging": "none", "seed": 1}
    algorithm = Algorithm(update_transform=lambda update: [3 * part for part in update])
    result = train(**flags, model=linear, algorithm=algorithm, output_dir=tmp_path, verbose=False)
    expected = result.model.get_weights()

    # The run's cohorts and keys, as its trainer would hand them to the round.
    given, _, _ = without_objects(flags | {"model": linear, "algorithm": algorithm})
    (config, source), calls = resolve(given, lambda config: load_source(config.data)), []
    ready = setup.set_up(config, source, setup.Code(linear, algorithm), None)
    trainer = Trainer(ready)

    class Recorder:
        def next(self, state, cohort):
            calls.append((state.aggregator, [keys.client for keys in cohort.tickets]))
            return ready.process.next(state, cohort)

    with trainer.running(print):
        start, trainer.process = trainer.start().state, Recorder()
        for number in (1, 2, 3):
            trainer.round(start, number)

        process = tff_adaptive.build_learning_process(model_fn, algorithm, plan=ready.schedule.plan)
        state = process.initialize()
        for keyed, clients in calls:
            keys = {name: keyed[name] for name in ("noise_key", "public_key")}
            state = state._replace(aggregator=state.aggregator | keys)
            batches = map(ready.population.train.examples, clients)
            data = [
                tf.data.Dataset.from_tensors(collections.OrderedDict(x=x, y=y)) for x, y in batches
            ]
            state, _ = process.next(state, data)
    pairs = zip(process.get_model_weights(state).trainable, expected, strict=True)
    for ours, theirs in pairs:
        assert np.abs(theirs).max() > 1e-3
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
