"""When a warm start's clients may be other groups of the earlier run's examples."""

import json
import types

import numpy as np
import pytest

from tff_adaptive.data.load import load_population
from tff_adaptive.data.population import Population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.privacy.lineage import REGROUPED
from tff_adaptive.store.lineage import Division, Lineage
from tff_adaptive.user_code import FROM_PYTHON

SIMULATED = {"num_clients": 20, "ignore_columns": ("ward", "doctor")}
BY_WARD = {"client_column": "ward", "ignore_columns": ("doctor",)}


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """Has so few distinct rows that nearly every client holds each of them."""
    rows = np.random.default_rng(0).integers(0, [20, 20, 2, 2, 2], (2000, 5))
    path = tmp_path_factory.mktemp("survey") / "survey.csv"
    np.savetxt(path, rows, "%d", ",", header="ward,doctor,a,b,label", comments="")
    return str(path)


def regroups(earlier, later):
    first, second = (DataSettings(**flags) for flags in (earlier, later))
    grouping = Division(load_population(first), first).grouping
    return Division(load_population(second), second).regroups(grouping)


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        (SIMULATED, SIMULATED, False),
        (SIMULATED, SIMULATED | {"validation_fraction": 0.2}, False),
        (SIMULATED, SIMULATED | {"split_seed": 1}, True),
        (SIMULATED, SIMULATED | {"partition": "shards"}, True),
        (SIMULATED, SIMULATED | {"split_seed": 1, "feature_scale": ("3",)}, True),
        (SIMULATED, BY_WARD, True),
        (BY_WARD, SIMULATED | {"feature_scale": ("3",)}, True),
        (BY_WARD, BY_WARD | {"split_seed": 1}, False),
        (BY_WARD, {"client_column": "doctor", "ignore_columns": ("ward",)}, True),
        (BY_WARD, {"client_column": "doctor"}, True),
    ],
)
def test_a_table_of_repeated_rows(survey, earlier, later, expected):
    assert regroups(earlier | {"data": survey}, later | {"data": survey}) == expected


@pytest.mark.parametrize("clients", [50, 30_000])
def test_new_names_are_no_new_division_even_where_the_data_has_changed(clients):
    rng, settings = np.random.default_rng(0), DataSettings(data=FROM_PYTHON)
    x, owners = rng.normal(size=(4 * clients, 2)), np.arange(4 * clients) // 4

    def division(x, owners):
        return Division(Population.from_arrays(x, np.arange(len(x)) % 2, owners), settings)

    earlier = division(x, owners).grouping
    x[0] += 1
    assert not division(x, rng.permutation(clients)[owners]).regroups(earlier)
    assert division(x, rng.permutation(owners)).regroups(earlier)


def test_pictures_that_were_turned_and_dealt_anew():
    assert regroups({}, {"split_seed": 1, "orientation": "transpose"})


def test_a_lone_model_file_and_its_descendants_notice_another_client_column(survey, tmp_path):
    settings = [DataSettings(data=survey, client_column=name) for name in ("ward", "doctor")]
    wards, doctors = (Division(load_population(each), each) for each in settings)
    record = types.SimpleNamespace(
        privacy_plans=[{"rounds": 1}],
        schema=load_population(settings[0]).schema,
        simulated_clients=False,
        from_elsewhere=False,
        not_safe_because=(),
    )
    lone = Lineage.of(tmp_path / "model.keras", record)
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/clients.json").write_text(json.dumps(lone.with_run(wards)))
    descendant = Lineage.of(tmp_path / "model.keras", record)
    for lineage in (lone, descendant):
        assert REGROUPED not in lineage.plans_on(wards, True)[0]
        assert REGROUPED in lineage.plans_on(doctors, True)[0]
