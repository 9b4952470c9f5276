import types

import pytest

from tff_adaptive.config.config import Config
from tff_adaptive.config.resolve import resolve
from tff_adaptive.data.load import load_source


@pytest.fixture(scope="module")
def resolved():
    sample = load_source(Config.from_flags({}).data).outline

    def settings(units, **given):
        outline = types.SimpleNamespace(**vars(sample) | {"units": units, "clients": units})
        return resolve(given, lambda _: types.SimpleNamespace(outline=outline))[0]

    return settings


def test_a_runs_settings_state_the_delta_of_its_population(resolved):
    deltas = [resolved(units).flags()["delta"] for units in (500, 10**6)]
    assert deltas == [1e-5, 1e-7] and resolved(10**6, delta=1e-4).privacy.delta == 1e-4


def test_what_was_given_wins_over_a_default_and_over_what_suits_that_default():
    suited = {"algorithm": "fedavg", "client_learning_rate": 0.7, "rounds": 9, "batch_size": 3}
    config = Config.from_flags({"algorithm": "fadam", "megabytes": 5, "batch_size": 20})
    assert config.with_defaults(**suited) == config
    assert Config.from_flags({}).with_defaults(**suited).flags().items() >= suited.items()


def test_no_default_reaches_a_resumed_run():
    config = Config.from_flags({}).settled()
    assert config.with_defaults(clip_norm=9.0, quorum=3, clients_per_round=5) == config
