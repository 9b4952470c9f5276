"""Names that a private run would publish although they are one person's."""

import dataclasses

import numpy as np
import pytest

from tff_adaptive import Population
from tff_adaptive.config.config import Config
from tff_adaptive.data.load import load_population
from tff_adaptive.errors import UserError
from tff_adaptive.preprocessing.release import Release
from tff_adaptive.runs import exposure, preparation


def prepare(**flags):
    config = Config.from_flags(flags)
    return preparation.prepare(config, load_population(config.data), b"1", None)


def test_a_column_of_addresses_is_not_published_among_simulated_clients(tmp_path):
    rows = [f"p{i % 40}@example.org,{i % 7},{'ab'[i % 3 > 0]},{i % 2}" for i in range(2000)]
    data = tmp_path / "visits.csv"
    data.write_text("\n".join(["email,age,town,label", *rows]))
    with pytest.raises(UserError, match="--client_column=email"):
        prepare(data=data)
    assert "example.org" not in str(prepare(data=data, client_column="email").as_json())
    assert "email" in prepare(data=data, client_column="none").encoding.categorical
    assert prepare(data=data, ignore_columns=["email"]).encoding.categorical == ["town"]


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_class_and_a_column_of_one_client_get_a_warning(caplog, task):
    ids = np.arange(200) // 20
    x = {"age": np.arange(200.0) % 7, "rare test": np.where(ids == 3, 1.0, np.nan)}
    y = np.where(ids == 4, "kuru", np.where(ids < 2, "flu", "cold"))
    y = y if task == "classification" else {name: y == name for name in ("kuru", "flu", "cold")}
    population = Population.from_arrays(x, y, ids, task=task)
    caplog.clear()
    exposure.warn_of_lone_names(population)
    assert "kuru" in caplog.text and "rare test" in caplog.text
    assert "flu" not in caplog.text and "age" not in caplog.text


def test_two_noise_scales_share_no_draws():
    small, large = (Release(stddev, b"1").noised(np.zeros(2000)) for stddev in (1.0, 2.0))
    assert abs(np.corrcoef(small, large)[0, 1]) < 0.1


def test_clients_without_examples_hold_no_name(caplog):
    ids = np.arange(60) // 20
    x = {"age": np.arange(60.0) % 7, "rare test": np.where(ids == 0, 1.0, np.nan)}
    population = Population.from_arrays(x, ids % 2, ids)
    train = population.train
    offsets = np.r_[0, train.offsets, train.offsets[-1]]
    padded = dataclasses.replace(train, ids=np.array([*"abcde"]), offsets=offsets)
    caplog.clear()
    exposure.warn_of_lone_names(dataclasses.replace(population, train=padded))
    assert "rare test" in caplog.text
