"""The warnings that noise swamps the updates."""

from types import SimpleNamespace

import numpy as np
import pytest

from tff_adaptive import PrivacyPlan
from tff_adaptive.privacy.accumulated import noise_to_signal
from tff_adaptive.runs import noise_check
from tff_adaptive.store.logs import read_log

FIXED = dict(population=3000, clients_per_round=100, rounds=100, clipping="fixed")


def test_the_ratio_is_that_of_the_accumulated_noise():
    plan = PrivacyPlan(**FIXED, noise_multiplier=1.5)
    assert noise_to_signal(plan, 40_000) == pytest.approx(1.5 * 200 * 10 / 10_000)
    banded = PrivacyPlan(
        **FIXED, noise_multiplier=1.5, mechanism="banded", sampling="cyclic", bands=4
    )
    strategy = sum(c * np.eye(100, k=-i) for i, c in enumerate(banded.strategy_coefficients(100)))
    wanted = 1.5 * 200 * np.linalg.norm(np.linalg.inv(strategy).sum(0)) / 10_000
    assert noise_to_signal(banded, 40_000) == pytest.approx(wanted)


def test_the_advice_names_what_would_help():
    plan = PrivacyPlan(**FIXED, noise_multiplier=1.0)
    assert noise_check.before_training(plan, 350_000) == []
    (warning,) = noise_check.before_training(plan, 10**6)
    assert "Use a larger --clients_per_round, or --epsilon=" in warning
    assert "about 5,000 clients, or a model with about 360,000 " in warning
    everyone = PrivacyPlan(**FIXED | {"population": 100}, noise_multiplier=20.0)
    (warning,) = noise_check.before_training(everyone, 10**4)
    assert "--clients_per_round" not in warning and "--epsilon=" in warning
    # A ratio of 2 on 10,000 weights is 2,000 times what a table's model learns well at.
    (warning,) = noise_check.before_training(everyone, 10**4, is_additive=True)
    assert "about 200,000 clients, or fewer columns" in warning
    assert noise_check.before_training(PrivacyPlan(**FIXED, noise_multiplier=0), 10**9) == []


def test_the_advised_epsilon_lowers_the_noise_by_about_as_much_as_asked():
    sizes = FIXED | {"population": 100}
    plan = PrivacyPlan(**sizes, epsilon=1.0)
    silos, advice, _ = noise_check.remedies(plan, 5)
    assert silos.startswith("--privacy_unit=example")
    advised = PrivacyPlan(**sizes, epsilon=float(advice.removeprefix("--epsilon=")))
    assert plan.noise_multiplier / advised.noise_multiplier == pytest.approx(5, rel=0.15)
    assert noise_check.remedies(plan, 50) == [silos, "about 5,000 clients"]


@pytest.mark.parametrize(("length", "warns"), [(0.01, True), (0.4, False)])
def test_updates_far_below_the_clip_norm_are_noticed_from_noised_means(length, warns):
    watch = noise_check.NoiseWatch(PrivacyPlan(**FIXED, noise_multiplier=1.0), 40_000)
    means = length / 200 + np.random.default_rng(0).normal(size=(20, 40_000)) / 100
    rounds = (SimpleNamespace(noised_mean_norm=np.linalg.norm(m), noise_stddev=1) for m in means)
    said = [watch.after_round(n, metrics) for n, metrics in enumerate(rounds, 1)]
    assert [n for n, lines in enumerate(said, 1) if lines] == [10] * warns


@pytest.mark.parametrize(
    ("clipped", "weights", "warns"),
    [(0.02, 40_000, True), (0.5, 40_000, False), (0.02, 100, False)],
)
def test_an_adaptive_clip_norm_that_starts_far_too_high_is_noticed(clipped, weights, warns):
    plan = PrivacyPlan(**FIXED | {"clipping": "adaptive"}, noise_multiplier=1.0)
    watch, metrics = (
        noise_check.NoiseWatch(plan, weights),
        SimpleNamespace(noised_clipped_fraction=clipped),
    )
    assert [n for n in range(1, 20) if watch.after_round(n, metrics)] == [10] * warns


def test_a_run_measures_its_noised_mean(finished):
    lines = list(read_log(finished.output_dir / "metrics.jsonl"))
    noise = np.array([line["noise_stddev"] * 131**0.5 / 20 for line in lines])
    norms = np.array([line["noised_mean_norm"] for line in lines])
    most = np.array([line["clip_norm"] * line["clients"] / 20 for line in lines])
    assert (norms > 0.75 * noise).all() and (norms < 1.25 * noise + most).all()
