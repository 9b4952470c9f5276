"""Audits of the real round, sound and with planted faults.

Noise shared by two tensors and a divisor that follows the cohort hardly move a cosine. Those two
are planted and caught in tests/aggregation/test_private.py.
"""

import functools
import json
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tff_adaptive.aggregation import private
from tff_adaptive.audit.api import audit
from tff_adaptive.audit.canaries import flat, instrumented
from tff_adaptive.audit.run import observe
from tff_adaptive.audit.settings import AuditSettings
from tff_adaptive.cli import audit as cli
from tff_adaptive.config.resolve import resolve
from tff_adaptive.console import Console
from tff_adaptive.data.load import load_source
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError
from tff_adaptive.participation import sampling
from tff_adaptive.privacy import queries, strategies
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.samplers import min_separation
from tff_adaptive.privacy.settings import PrivacySettings
from tff_adaptive.runs import setup, trainer
from tff_adaptive.runs.api import loader, train
from tff_adaptive.store import folder
from tff_adaptive.user_code import FROM_PYTHON, name_of

RUN = {"rounds": 16, "clients_per_round": 40, "algorithm": "fedavg", "seed": 1, "workers": 1}
RUN["schema"] = "public"


def linear(input_shape, num_classes):
    dense = tf.keras.layers.Dense(num_classes, kernel_initializer="zeros")
    return tf.keras.Sequential([tf.keras.Input(input_shape), dense])


@pytest.fixture(scope="module")
def population():
    rng = np.random.default_rng(0)
    x, rows = rng.standard_normal((300, 400)), np.arange(300)
    names = [f"c{row // 3}" for row in rows]
    return Population.from_arrays(x, x[:, :10].argmax(1), names, is_test=rows % 3 == 0)


@pytest.fixture
def run(population, tmp_path):
    def audited(**flags):
        budget = {} if "noise_multiplier" in flags else {"epsilon": 4}
        flags = {**RUN, "canaries": 60, "clipping": "adaptive", **budget, **flags}
        results = audit(data=population, model=linear, output_dir=tmp_path, verbose=False, **flags)
        return results, " ".join((tmp_path / "audit.md").read_text().split())

    return audited


def test_a_sound_run_passes_every_check_and_is_reported(run, tmp_path):
    results, words = run()
    assert results["failed_checks"] == [] and "found nothing against" in words
    assert results["epsilon_lower_bound"] < results["claimed_epsilon"] <= 4
    assert 1.5 < results["estimated_epsilon"] < 6
    noise = results["noise_multiplier"]
    ran = PrivacyPlan(population=160, clients_per_round=40, rounds=16, noise_multiplier=noise)
    assert results["claimed_epsilon"] == ran.epsilon_after(16)
    assert results["measured_sampling_rate"] == pytest.approx(0.25, abs=0.05)
    assert results["energy_over_noise"] == pytest.approx(1, abs=0.05)

    assert json.loads((tmp_path / "audit.json").read_text()) == results
    assert Image.open(tmp_path / "audit.png").convert("L").getextrema() == (0, 255)
    assert "--canaries=60" in (tmp_path / "flags.txt").read_text()
    with pytest.raises(UserError, match=r"already holds audit\.json"):
        run()


def no_clipping(client, steps, public, *rest):
    return client(steps, public._replace(clip_norm=1e9), *rest)


def a_tenth_of_the_noise(noised, query, total):
    return total + noised(query, tf.zeros_like(total)) / 10


def the_same_noise_every_round(with_keys, state, _, public_key):
    return with_keys(state, np.array([1, 2]), public_key)


def twice_the_rate(poisson_cohort, rng, population, rate):
    return poisson_cohort(rng, population, 2 * rate)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "caught_by"),
    [
        (private._Steps, "client", no_clipping, {"lower_bound"}),
        (queries, "noised", a_tenth_of_the_noise, {"lower_bound", "noise"}),
        (trainer, "with_keys", the_same_noise_every_round, {"lower_bound"}),
        (sampling, "poisson_cohort", twice_the_rate, {"sampling_rate"}),
    ],
)
def test_planted_faults_are_caught(run, monkeypatch, owner, name, fault, caught_by):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: fault(sound, *args))
    results, words = run()
    assert set(results["failed_checks"]) - {"final_model_lower_bound"} == caught_by
    assert "FAILED" in words


@pytest.mark.parametrize(
    "flags",
    [
        {"server_optimizer": "momentum"},
        {"clipping": "none", "client_weighting": "examples"},
    ],
)
def test_without_noise_the_canaries_are_exposed(run, flags):
    results, words = run(noise_multiplier=0, **flags)
    assert results["claimed_epsilon"] is None and "claims no privacy" in words
    assert results["epsilon_lower_bound"] > 9 and results["estimated_epsilon"] > 100
    assert results["final_model"]["epsilon_lower_bound"] > 1


def test_distributed_noise_with_stragglers_from_a_device_file(run, population, tmp_path):
    rows = "".join(f"{name},0.1\n" for name in population.train.ids)
    (tmp_path / "devices.csv").write_text("client_id,failure_chance\n" + rows)
    secure = {"noise_at": "distributed", "secure_aggregation": True, "skip_masks": True}
    results, words = run(
        devices=tmp_path / "devices.csv", clients_per_round=100, rounds=6, **secure
    )
    assert results["failed_checks"] == [] and "server is not audited" in words
    assert results["energy_over_noise"] == pytest.approx(1, abs=0.1)


def test_client_noise_in_a_fixed_cohort_on_the_coarsest_grid(run):
    results, words = run(noise_at="client", sampling="fixed", compression_bits=2, rounds=4)
    assert results["failed_checks"] == [] and "sees only their sum" in words


LIMITED = {"sampling": "min_separation", "min_separation": 3, "max_participations": 4}


@pytest.mark.parametrize(
    "flags",
    [
        {"mechanism": "banded", "sampling": "cyclic", "bands": 3},
        {"mechanism": "blt", "devices": "simulated", "quorum": 30, **LIMITED},
    ],
)
def test_correlated_noise_passes_and_its_estimate_is_near_the_claim(run, flags):
    results, _ = run(epsilon=8, rounds=12, **flags)
    assert results["failed_checks"] == []
    assert results["estimated_epsilon"] == pytest.approx(8, rel=0.35)
    assert results["energy_over_noise"] == pytest.approx(1, abs=0.05)
    if "quorum" in flags:
        assert 0.95 * 4 * 60 <= results["canary_reports"] <= 4 * 60


def test_a_broken_separation_and_a_sensitivity_that_is_too_small_are_caught(run, monkeypatch):
    queue, sensitivity = min_separation._Queue, strategies.sensitivity

    def eager(order, cohort, limits):
        return queue(np.arange(2 * cohort), cohort, limits._replace(separation=2))

    monkeypatch.setattr(min_separation, "_Queue", eager)
    monkeypatch.setattr(strategies, "sensitivity", lambda *args: sensitivity(*args) / 6)
    results, words = run(mechanism="banded", bands=3, rounds=7, **LIMITED)
    assert {"participation", "lower_bound"} <= set(results["failed_checks"])
    assert "sooner or more often" in words and "returned every 3 rounds" in words


def test_without_canaries_the_audit_sees_the_model_that_training_exports(
    population, tmp_path, local_context
):
    flags = {**RUN, "rounds": 3, "epsilon": 4}
    trained = train(data=population, model=linear, output_dir=tmp_path, verbose=False, **flags)
    given = flags | {"model": name_of(linear), "data": FROM_PYTHON}
    with folder.claim(tmp_path, resume=True) as same_keys:
        config, source = resolve(given, loader(load_source, population), same_keys)
    code = setup.Code(linear, instrument=functools.partial(instrumented, config))
    ready = setup.set_up(config, source, code, same_keys)
    with tempfile.TemporaryFile() as store:
        seen = observe(ready, 0, store, Console(False))
    np.testing.assert_allclose(-seen.final_change, flat(trained.model.get_weights()), atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "named"),
    [({"canaries": 3}, "--canaries=3"), ({"resume": True}, "--resume"), ({"rounds": 5001}, "5001")],
)
def test_refusals_name_the_cause_and_write_nothing(run, tmp_path, flags, named):
    with pytest.raises(UserError, match=named):
        run(**flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("failed", "status"), [([], 0), (["noise"], 3)])
def test_the_command_passes_on_its_flags_and_the_verdict(monkeypatch, failed, status):
    given = {}
    monkeypatch.setattr(cli.startup, "prepare", lambda: None)
    monkeypatch.setattr("sys.argv", ["audit", "--canaries=9", "--epsilon=2"])
    monkeypatch.setattr(
        "tff_adaptive.audit.api.audit",
        lambda typed, **flags: given.update(flags) or {"failed_checks": failed},
    )
    with pytest.raises(SystemExit) as exit:
        cli.main()
    assert (exit.value.code, given) == (status, {"canaries": 9, "epsilon": 2})


@pytest.mark.parametrize(("quantile", "canaries"), [(0.5, 650), (0.8, 199), (0.2, 650)])
def test_by_default_canaries_cannot_drive_an_adaptive_clip_norm_up(quantile, canaries):
    found = AuditSettings().canaries_among(1300, PrivacySettings(clip_quantile=quantile))
    assert found == pytest.approx(canaries, abs=1) and found / (1300 + found) < 1 - quantile


def test_an_initial_models_columns_are_matched_by_name(tmp_path, monkeypatch):
    rows = np.c_[np.arange(200) % 50, np.random.default_rng(0).integers(0, 2, (200, 3))]
    rows[:, 2] += 7
    for name, order in [("first", [0, 1, 2, 3]), ("swapped", [0, 2, 1, 3])]:
        header = ",".join(np.array(["client", "a", "b", "label"])[order])
        np.savetxt(tmp_path / f"{name}.csv", rows[:, order], "%d", ",", header=header, comments="")
    flags = {"model": linear, "rounds": 1, "noise_multiplier": 0, "verbose": False}
    first = train(data=tmp_path / "first.csv", output_dir=tmp_path / "run", **flags).output_dir

    def look(ready, *_):
        raise InterruptedError(ready.population.train.x[:100])

    monkeypatch.setattr("tff_adaptive.audit.run.observe", look)
    with pytest.raises(InterruptedError) as stopped:
        audit(data=tmp_path / "swapped.csv", initial_model=first, output_dir=tmp_path, **flags)
    assert stopped.value.args[0].min(axis=0).tolist() == [0, 7]
