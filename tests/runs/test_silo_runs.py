"""Whole runs in silos."""

import json

import dp_accounting
import numpy as np
import pytest

import tff_adaptive
from tff_adaptive.config.resolve import resolve
from tff_adaptive.data.load import load_source
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.runs import preparation
from tff_adaptive.user_code import FROM_PYTHON

SIZES = {"a|b": 900, "north": 500, "small": 60}


def table():
    """People with two rows each, whose label follows from a dose that is far from 1."""
    rng, silo = np.random.default_rng(0), np.repeat(list(SIZES), [2 * n for n in SIZES.values()])
    dose = rng.normal(500, 80, len(silo))
    person = np.arange(len(silo)) // 2
    return {"site": silo, "who": person, "dose": dose, "label": (dose > 500).astype(int)}


FLAGS = {"client_column": "site", "privacy_unit": "who", "class_names": ["0", "1"]}


def train(folder, data=None, **more):
    flags = FLAGS | {"epsilon": 3.0, "rounds": 6, "seed": 1, "workers": 1, "verbose": False} | more
    return tff_adaptive.train(data=data or table(), output_dir=folder, **flags)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("silos") / "run", batch_size=100)


def test_each_silo_has_its_own_epsilon_and_scores(finished):
    summary, report = finished.summary, (finished.output_dir / "privacy.md").read_text()
    design = json.loads((finished.output_dir / "checkpoints/run.json").read_text())["design"]
    assert [silo["name"] for silo in summary["silos"]] == list(SIZES)
    for silo, people in zip(summary["silos"], SIZES.values(), strict=True):
        assert 0.8 * people < silo["units"] < people  # A tenth of them is held out.
        assert (silo["sampling_rate"], silo["steps"]) == (min(1, 100 / silo["units"]), 30)
        step = dp_accounting.GaussianDpEvent(silo["noise_multiplier"])
        accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=5e-3)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(silo["sampling_rate"], step), 30)
        accountant.compose(dp_accounting.GaussianDpEvent(design["preprocessing_noise_multiplier"]))
        expected = accountant.get_epsilon(summary["delta"] - design.get("preprocessing_delta", 0))
        assert silo["epsilon"] == pytest.approx(expected, rel=5e-3)
        assert f"| {silo['units']} | " in report and f"| {silo['epsilon']:g} |" in report
    assert 2.99 < summary["epsilon"] == max(silo["epsilon"] for silo in summary["silos"]) <= 3
    accuracies = [silo["test_accuracy"] for silo in summary["silos"]]
    assert summary["test_accuracy_mean_of_clients"] == pytest.approx(np.mean(accuracies))
    assert summary["test_accuracy"] > 0.85 and summary["silos"][0]["alone_test_accuracy"] > 0.8
    assert "| a\\|b |" in report and "by each silo over its own units" in report


def test_an_interrupted_run_resumes_bit_for_bit(finished, tmp_path):
    def interrupt(line):
        if line["round"] == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, batch_size=100, callback=interrupt)
    given = {"resume": True, "train_alone": False, "verbose": False}
    resumed = tff_adaptive.train(data=table(), output_dir=tmp_path, **given).summary
    assert resumed["weights_sha256"] == finished.summary["weights_sha256"]


def test_a_person_in_more_silos_than_declared_is_refused(tmp_path):
    data = table()
    data["who"][-1] = 0
    with pytest.raises(UserError, match="a person has rows in 2 silos"):
        train(tmp_path, data)


DISTRIBUTED = {"noise_at": "distributed", "secure_aggregation": True}


def prepared(data, **flags):
    given = {"client_column": "site", "epsilon": 8.0, "test_fraction": 0.01} | flags
    given["data"] = FROM_PYTHON
    config, source = resolve(given, lambda config: load_source(config.data, data=data))
    return preparation.prepare(config, source, b"secret")


@pytest.mark.parametrize(
    ("trust", "noises"),
    [({}, 3), (DISTRIBUTED, 3), ({"noise_at": "server"}, 1)],
    ids=["client", "distributed", "server"],
)
def test_the_schema_protects_the_same_unit_as_the_rounds(trust, noises, monkeypatch):
    """One person has 600 rows, with a class and a ward of their own."""
    data = table()
    data["who"][:600], data["label"][:600] = 0, 2
    data["ward"] = np.where(data["who"] == 0, "rare", "usual")
    stddevs, add_noise = [], preparation.add_noise

    def recorded(total, stddev, key):
        stddevs.append(stddev)
        return add_noise(total, stddev, key)

    monkeypatch.setattr(preparation, "add_noise", recorded)
    by_person = prepared(data, privacy_unit="who", categories=["ward=usual"], **trust)
    assert by_person.schema.classes == ("0", "1")
    # Each silo that trusts nobody adds the whole noise, so all but the names' totals hold three.
    names = stddevs.pop(int(np.argmin(stddevs)))
    spent = names**-2 + noises * np.sum(np.array(stddevs) ** -2.0)
    assert 0.5 < spent * by_person.charge["preprocessing_noise_multiplier"] ** 2 <= 1 + 1e-9
    assert prepared(data, privacy_unit="who", **trust).schema.columns[-1].categories == ("usual",)
    by_row = prepared(data, privacy_unit="example", ignore_columns=["who"], **trust).schema
    assert (by_row.classes, by_row.columns[-1].categories) == (("0", "1", "2"), ("rare", "usual"))


def test_a_few_whole_clients_are_advised_to_be_silos_and_are_not_made_so(tmp_path):
    with pytest.raises(UserError, match=r"(?s)Among 3 units.*--privacy_unit=example"):
        train(tmp_path, privacy_unit="client", class_names=[], ignore_columns=["who"])


def test_people_are_not_taken_for_silos_whose_names_are_public(tmp_path):
    data = table()
    data["patient_id"] = data.pop("who")
    with pytest.raises(UserError, match="seems to name people"):
        train(tmp_path, data, client_column="patient_id", privacy_unit="example")


def test_the_preset_has_four_hospitals_of_patients():
    config, source = resolve({"preset": "hospitals"}, lambda config: load_source(config.data))
    assert (config.privacy.noise_at, config.privacy.epsilon) == ("client", 2)
    assert source.units.clients.values.tolist() == ["central", "coast", "hills", "north"]
    assert np.bincount(source.units.client).tolist() == [1400, 450, 150, 800]


def test_silos_regress_on_a_compressed_secure_sum(tmp_path):
    data = table()
    data["label"] = 3 * data["dose"] + 100
    given = DISTRIBUTED | {"task": "regression", "class_names": [], "compression_bits": 18}
    summary = train(tmp_path, data, rounds=25, train_alone=False, skip_masks=True, **given).summary
    assert summary["test_r2"] > 0.8 and summary["epsilon_against_server"] <= 3
    errors = [silo["test_rmse"] for silo in summary["silos"]]
    assert summary["test_rmse_mean_of_clients"] == pytest.approx(np.mean(errors))


def test_simulated_silos_keep_a_person_whole():
    settings = DataSettings(privacy_unit="who", num_clients=4, ignore_columns=("site",))
    source = load_source(settings, data=table())
    population = tff_adaptive.Population.of(source, source.exact_schema())
    held_out = len(population.test.y) // 2
    assert population.num_units.sum() + held_out == sum(SIZES.values())


@pytest.mark.parametrize(
    "given",
    [{"devices": "simulated"}, {"clipping": "adaptive"}, {"clients_per_round": 2}],
    ids=lambda given: next(iter(given)),
)
def test_what_silos_do_not_take_is_refused_by_name(tmp_path, given):
    with pytest.raises(UserError, match=f"--{next(iter(given))}"):
        train(tmp_path, **given)
