"""Correlated noise and minimum separation in whole runs."""

import shutil

import numpy as np
import pytest

from tff_adaptive import Population, PrivacyPlan, train
from tff_adaptive.cli.train import parse_flags
from tff_adaptive.config.config import Config
from tff_adaptive.config.resolve import resolve
from tff_adaptive.data.load import load_source
from tff_adaptive.privacy import design
from tff_adaptive.runs import setup
from tff_adaptive.runs.api import loader
from tff_adaptive.store.logs import read_log
from tff_adaptive.user_code import FROM_PYTHON

FULLEST = {
    "mechanism": "blt",
    "sampling": "min_separation",
    "devices": "simulated",
    "quorum": 16,
    "compression_bits": 8,
    "secure_aggregation": True,
    "rounds": 6,
    "verbose": False,
}


@pytest.fixture(scope="module")
def whole(small, tmp_path_factory):
    return train(**small | FULLEST, output_dir=tmp_path_factory.mktemp("whole"))


def test_only_the_files_that_may_be_shared_are_open_to_other_users(whole):
    modes = {path.name: path.stat().st_mode for path in whole.output_dir.iterdir()}
    private = {name for name, mode in modes.items() if not mode & 0o077}
    assert "participation.jsonl" in private
    assert modes.keys() - private <= {"model.keras", "privacy.md", "flags.txt"}
    assert whole.summary["safe_to_share"] is False  # It has a seed.


def started(path):
    lines = read_log(path / "participation.jsonl")
    return [{*line["reported"], *line["late"], *line["failed"]} for line in lines]


def assert_keeps_to(path, summary):
    rounds = started(path)
    for client in set().union(*rounds):
        taken = np.flatnonzero([client in each for each in rounds])
        assert len(taken) <= summary["max_participations"]
        assert np.all(np.diff(taken) >= summary["min_separation"])


def test_the_summary_states_what_was_charged_and_the_clients_kept_to_it(whole):
    summary = whole.summary
    assert (summary["min_separation"], summary["max_participations"]) == (3, 2)
    assert_keeps_to(whole.output_dir, summary)
    column = np.array(summary["strategy_coefficients"])
    moved = column + np.pad(column, (3, 0))[:6]
    assert summary["zcdp"] == pytest.approx(
        moved @ moved / (2 * summary["noise_multiplier"] ** 2), abs=2e-6
    )
    assert "not whether the client took part" in (whole.output_dir / "privacy.md").read_text()


def test_a_resumed_run_keeps_its_buffers_counters_and_strategy(whole, small, tmp_path, monkeypatch):
    def interrupt(line):
        if line["round"] == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(**small | FULLEST, output_dir=tmp_path, callback=interrupt)
    monkeypatch.setattr(design, "best_strategy", lambda *_: (0.5, 0.5))  # As a later release might.
    resumed = train(resume=True, output_dir=tmp_path, verbose=False)
    assert resumed.summary["weights_sha256"] == whole.summary["weights_sha256"]
    assert started(tmp_path) == started(whole.output_dir)


def test_an_extended_run_keeps_its_noise_and_pays_for_more_participations(whole, tmp_path):
    path, before = shutil.copytree(whole.output_dir, tmp_path / "run"), whole.summary
    after = train(resume=True, output_dir=path, rounds=8, epsilon=20, verbose=False).summary
    assert after["noise_multiplier"] == before["noise_multiplier"]
    assert after["strategy_coefficients"][:6] == before["strategy_coefficients"]
    assert after["max_participations"] == 3 and after["epsilon"] > before["epsilon"]
    assert started(path)[:6] == started(whole.output_dir)
    assert_keeps_to(path, after)


def test_two_strategies_on_one_seed_share_no_noise(monkeypatch):
    x = np.random.default_rng(0).normal(size=(120, 4))
    people = Population.from_arrays(x, x.argmax(1), np.arange(120) // 2)
    flags = {"data": FROM_PYTHON, "model": "mlp", "mechanism": "banded", "sampling": "cyclic"}
    flags |= {"bands": 3, "clients_per_round": 10, "noise_multiplier": 1.0, "seed": 1}
    flags |= {"schema": "public", "feature_scaling": "none"}
    monkeypatch.setattr("tff_adaptive.graph_hash.graphs_of", lambda _: [])
    runs = (resolve(flags | {"rounds": n}, loader(load_source, people)) for n in (4, 40))
    short, long = (setup.set_up(*run, setup.Code(), None).record for run in runs)
    assert short.design["strategy"] != long.design["strategy"]
    assert short.noise_scope != long.noise_scope


def test_a_simulated_deployment_reports_both_epsilons(small, tmp_path):
    larger = {"deployment_population": 60_000, "deployment_cohort": 2000, "deployment_epsilon": 1.0}
    flags = small | larger | {"epsilon": None, "rounds": 2, "clipping": "fixed"}
    summary = train(**flags, output_dir=tmp_path, verbose=False).summary
    real = PrivacyPlan(delta=1e-5, population=60_000, clients_per_round=2000, rounds=2, epsilon=1.0)
    assert summary["noise_multiplier"] / 20 == pytest.approx(real.noise_multiplier / 2000)
    assert summary["projected_epsilon"] == real.epsilon_after(2) and summary["epsilon"] > 1000
    again = Config.from_flags(parse_flags([f"--flagfile={tmp_path / 'flags.txt'}"]))
    assert again.privacy.deployment_epsilon == 1
