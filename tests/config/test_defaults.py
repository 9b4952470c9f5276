"""The rules for defaults. benchmarks/studies has the evidence that they train well."""

import pytest

from tff_adaptive.config import defaults
from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import scales_privately
from tff_adaptive.config.presets import PRESETS
from tff_adaptive.data.source import Outline

TABLE = {"model": "additive", "task": "regression"}
NETWORK = {"model": "own.py:build", "has_images": True}


def settled(
    flags, model="mlp", task="classification", has_images=False, units=3000, weights=50, noise=1e-3
):
    outline = Outline(units, units, task, 5, (), has_images, False, rows_are_clients=False)
    config = defaults.for_population(Config.from_flags(flags), model, outline)
    rounds = config.run.rounds or 100
    return defaults.for_model(config, model, outline, weights, rounds, noise).flags()


def noise_on_a_weight(flags, noise, clip="clip_norm"):
    gain = flags["server_learning_rate"] / (1 - flags["server_momentum"])
    return gain * flags[clip] * flags["rounds"] * noise


def test_the_more_noise_the_less_of_it_reaches_a_tables_outputs():
    reached = [
        noise_on_a_weight(settled({}, **TABLE, noise=noise), noise) * 50**0.5
        for noise in (0.01, 0.1, 1, 10)
    ]
    assert reached == sorted(reached, reverse=True)
    assert reached[0] ** 2 < 0.1  # Of the target's variance.


@pytest.mark.parametrize("flags", [{}, {"algorithm": "fedavg"}, {"server_optimizer": "sgd"}])
def test_without_noise_a_tables_steps_are_stable_for_identical_columns(flags):
    found = settled(flags | {"noise_multiplier": 0}, **TABLE, noise=0)
    rate = found["client_learning_rate" if "algorithm" in flags else "final_learning_rate"]
    weight, velocity = 1.0, 0.0
    for _ in range(100):  # Half of the inputs' squared norm lies along one direction.
        velocity = found["server_momentum"] * velocity + rate * 2 * 25 * weight
        weight -= found["server_learning_rate"] * velocity
    assert abs(weight) < 0.01


def test_a_tables_rounds_and_cohort_grow_with_the_population_and_the_budget():
    runs = [(40, 1), (1000, 1), (1000, 8), (10**6, 8)]
    found = [settled({"epsilon": epsilon}, **TABLE, units=units) for units, epsilon in runs]
    sizes = [(flags["rounds"], flags["clients_per_round"]) for flags in found]
    assert sizes == [(20, 40), (70, 150), (100, 290), (100, 300)]


@pytest.mark.parametrize(("model", "cohort"), [("mlp", 1000), ("additive", 300)])
@pytest.mark.parametrize("flags", [{}, {"noise_multiplier": 0}])
def test_a_round_takes_more_clients_where_each_is_one_row(flags, model, cohort):
    outline = Outline(60_000, 60_000, "classification", 5, (), False, False, rows_are_clients=True)
    config = defaults.for_population(Config.from_flags(flags), model, outline)
    assert config.run.clients_per_round == cohort


@pytest.mark.parametrize("kind", [TABLE, NETWORK, {}])
def test_the_models_size_changes_nothing_that_is_accounted(kind):
    small, large = (settled({}, **kind, weights=weights, noise=0.01) for weights in (10, 10**6))
    changed = {name for name in small if small[name] != large[name]}
    assert changed <= {"clip_norm", "max_clip_norm", "server_learning_rate"}


@pytest.mark.parametrize("noise", [1e-4, 1e-2, 1.0])
@pytest.mark.parametrize("kind", [TABLE, {}])
def test_an_adaptive_clip_norm_has_a_limit_that_bounds_the_noise(kind, noise):
    found = settled({"clipping": "adaptive"}, **kind, noise=noise)
    assert found["clip_norm"] <= found["max_clip_norm"]
    assert noise_on_a_weight(found, noise, "max_clip_norm") < 0.4


def test_a_larger_network_takes_steps_whose_noise_has_the_same_norm():
    small, large = (settled({}, **NETWORK, weights=weights) for weights in (10**4, 10**6))
    assert small["server_learning_rate"] / large["server_learning_rate"] == pytest.approx(10, 0.05)


@pytest.mark.parametrize(
    ("flags", "mechanism"),
    [
        ({}, "banded"),
        ({"clients_per_round": 500}, "gaussian"),
        ({"sampling": "poisson"}, "gaussian"),
        ({"noise_multiplier": 1.0}, "gaussian"),
        ({"noise_at": "client"}, "gaussian"),
        ({"devices": "simulated", "quorum": 100}, "gaussian"),
    ],
)
def test_correlated_noise_is_a_default_only_where_it_holds(flags, mechanism):
    found = settled(flags, **NETWORK)
    assert (found["mechanism"], found["sampling"] == "cyclic") == (mechanism, mechanism == "banded")


def test_a_single_rows_error_is_not_clipped_within_a_spread_of_the_target():
    outline = Outline(200, 200, "regression", 5, (), False, False, rows_are_clients=True)
    found = defaults.for_model(Config.from_flags({}), "additive", outline, 50, 100, 0.01)
    gradient = 2 * 50**0.5  # Of the squared error, for an error of 1 and inputs of usual norm.
    expected = gradient * found.client.final_learning_rate
    assert found.privacy.clip_norm == pytest.approx(expected, 0.05)


def test_only_a_new_network_of_the_users_has_its_updates_centred():
    assert settled({}, **NETWORK)["centre_updates"]
    assert not settled({"centre_updates": False}, **NETWORK)["centre_updates"]
    assert not settled({"initial_model": "runs/first"}, **NETWORK)["centre_updates"]
    assert not settled({}, has_images=True)["centre_updates"]


def test_given_flags_win_and_the_rest_suit_them():
    usual = settled({}, **TABLE, noise=0.01)
    given = settled({"clip_norm": 10 * usual["clip_norm"], "rounds": 100}, **TABLE, noise=0.01)
    assert given["server_learning_rate"] == pytest.approx(usual["server_learning_rate"] / 10, 0.1)
    assert settled({"clip_quantile": 0.5}, **TABLE)["clipping"] == "adaptive"
    assert settled({"max_clip_norm": 0.01})["clip_norm"] == 0.01
    own_rate = settled({"server_learning_rate": 50}, **NETWORK)
    assert (own_rate["final_learning_rate"], own_rate["clipping"]) == (0.2, "adaptive")
    assert noise_on_a_weight(own_rate, 1e-3) < 0.4


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "hospitals"])
def test_presets_keep_their_recipes(preset):
    recipe = Config.from_flags({"preset": preset})
    found = settled({"preset": preset}, **NETWORK, noise=1.0)
    assert found == recipe.flags()


@pytest.mark.parametrize(
    ("flags", "model", "expected"),
    [
        ({}, "auto", (1.0, 8, 0.3, "fixed")),
        ({"batch_size": 20, "clip_quantile": 0.9}, "auto", (1.0, 20, 0.3, "adaptive")),
        ({"server_optimizer": "adam"}, "ngram", (1.0, 8, 0.01, "fixed")),
        ({}, "lstm", (0.2, 20, 0.6, "adaptive")),
        ({"noise_multiplier": 0.0}, "auto", (0.2, 20, 0.6, "adaptive")),
    ],
)
def test_private_n_gram_runs_have_their_own_defaults(flags, model, expected):
    found = settled(flags, model, "next_token", noise=1e-4)
    names = "final_learning_rate", "batch_size", "server_learning_rate", "clipping"
    assert tuple(map(found.get, names)) == expected


@pytest.mark.parametrize("task", ["classification", "multilabel", "regression"])
def test_a_head_on_an_encoder_steps_as_far_as_its_noise_allows(task):
    flags = {"model": "hf:encoder", "task": task}
    found = [settled(flags, **flags, weights=20_000, noise=noise) for noise in (2e-3, 1e-7)]
    usual = (0.005, 0.03) if task == "regression" else (0.1, 0.3)
    assert usual[0] < noise_on_a_weight(found[0], 2e-3) < usual[1]
    assert noise_on_a_weight(found[1], 1 / found[1]["rounds"]) < 31  # The length of a step.
    assert scales_privately(Config.from_flags(flags))
