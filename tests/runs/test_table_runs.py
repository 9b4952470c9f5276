"""Raw tables from a file to predictions, with the defaults."""

import csv
import json
import shutil
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import tff_adaptive
from tff_adaptive.cli.evaluate import _evaluate
from tff_adaptive.cli.predict import _predict
from tff_adaptive.data.release import Release
from tff_adaptive.errors import UserError
from tff_adaptive.store.record import read_record

QUICK = dict(rounds=12, clients_per_round=40, eval_every=0, seed=3, verbose=False)


def houses(count, seed):
    rng = np.random.default_rng(seed)
    year, town = rng.integers(1980, 2021, count), rng.choice(["Leeds", "York"], count)
    area = rng.normal(9e-5, 2e-5, count)
    price = 3e5 + 4e3 * (year - 2000) + 2e9 * (area - 9e-5) + 8e4 * (town == "York")
    return {
        "year": year,
        "town": town,
        "area": np.where(rng.random(count) < 0.05, None, area),
    }, price


def write(path, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    x, price = houses(12_000, 0)
    x["town"] = np.where(np.arange(12_000) < 40, "Atlantis", x["town"])
    x["year"][:40] = 10**12
    columns = {"user": np.arange(12_000) // 40, **x, "price": price}
    data = write(tmp_path_factory.mktemp("houses") / "t.csv", columns)
    return QUICK | dict(
        data=data, task="regression", label_column="price", metrics=["MeanAbsoluteError"]
    )


@pytest.fixture(scope="module")
def run(flags, tmp_path_factory):
    return tff_adaptive.train(**flags, output_dir=tmp_path_factory.mktemp("run"))


def test_regression_reports_in_the_users_units(run, tmp_path):
    summary = run.summary
    assert (summary["main_metric"], summary["epsilon"] <= 8) == ("r2", True)
    assert summary["test_r2"] > 0.6
    assert summary["test_mean_absolute_error"] == pytest.approx(summary["test_mae"], rel=1e-4)
    assert summary["test_baseline_rmse"] == pytest.approx(7.4e4, rel=0.1)
    _evaluate([f"--run_dir={run.output_dir}", f"--output_dir={tmp_path}"])
    report = json.loads((tmp_path / "evaluation.json").read_text())
    assert report["r2"] == pytest.approx(summary["test_r2"], abs=1e-5)
    assert (tmp_path / "predictions.png").exists()


def test_preprocessing_is_charged_and_a_lone_category_is_in_no_file(run):
    plan = read_record(run.output_dir / "model.keras").privacy_plans[-1]
    assert plan["preprocessing_noise_multiplier"] > 0 and plan["preprocessing_delta"] > 0
    assert "% of the privacy spent" in (run.output_dir / "privacy.md").read_text()
    with zipfile.ZipFile(run.output_dir / "model.keras") as archive:
        contents = [archive.read(name) for name in archive.namelist()]
    assert any(b"York" in content for content in contents)
    contents += [path.read_bytes() for path in run.output_dir.rglob("*") if path.is_file()]
    assert not any(b"Atlantis" in content for content in contents)
    assert run.model.input_shape == (None, 7)


def test_resuming_and_warm_starts_release_nothing_again(run, flags, tmp_path, monkeypatch):
    def stop(line):
        if line["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tff_adaptive.train(**flags, output_dir=tmp_path / "a", callback=stop)
    with monkeypatch.context() as patch:
        patch.delattr(Release, "_noised")
        resumed = tff_adaptive.train(resume=True, output_dir=tmp_path / "a", verbose=False)
    assert resumed.summary["weights_sha256"] == run.summary["weights_sha256"]
    texts = [(each.output_dir / "privacy.md").read_text() for each in (run, resumed)]
    assert texts[0] == texts[1]

    more = flags | dict(rounds=1, initial_model=run.output_dir, output_dir=tmp_path / "b")
    warm = tff_adaptive.train(**more)
    before, after = (read_record(each.output_dir / "model.keras") for each in (run, warm))
    assert after.schema == before.schema
    assert not after.privacy_plans[-1].get("preprocessing_delta")
    assert warm.summary["epsilon"] > 8 and warm.summary["test_r2"] > 0.6


def test_predictions_from_the_model_file_alone(run, tmp_path, caplog):
    shutil.copy(run.output_dir / "model.keras", tmp_path)
    x, price = houses(300, 1)
    x["town"][0] = "Hull"
    new = write(
        tmp_path / "new.csv",
        {"Area": x["area"], "note": ["hi"] * 300} | {n: x[n] for n in ("town", "year")},
    )
    _predict([f"--run_dir={tmp_path}", f"--data={new}", f"--output={tmp_path / 'out.csv'}"])
    found = np.array([float(row["prediction"]) for row in read(tmp_path / "out.csv")])
    assert np.mean((found - price) ** 2) < 0.4 * price.var()
    assert "In 1 row, 'town' is a category" in caplog.text
    np.testing.assert_allclose(tff_adaptive.predict(tmp_path, x)["prediction"], found, rtol=1e-6)
    with pytest.raises(UserError, match="lacks the model's columns 'year'"):
        tff_adaptive.predict(tmp_path, {"town": ["York"], "area": [1]})
    tff_adaptive.predict(tmp_path, {"town": ["York"], "area": [1], "year": ["old"]})
    assert "'old' is not a finite number" in caplog.text


def test_multilabel_with_named_inputs_and_outputs(tmp_path):
    def build(input_shape, num_classes):
        inputs = {"pair": tf.keras.Input((2,)), "kind": tf.keras.Input((2,))}
        joined = tf.keras.layers.Concatenate()(list(inputs.values()))
        heads = {name: tf.keras.layers.Dense(1, "sigmoid")(joined) for name in ("=big", "odd")}
        return tf.keras.Model(inputs, heads)

    rng = np.random.default_rng(0)
    x = {"kind": rng.choice(["p", "q"], 4000), "pair": rng.normal(size=(4000, 2))}
    y = {"odd": x["kind"] == "q", "=big": x["pair"][:, 1] > 0.5}
    data = tff_adaptive.Population.from_arrays(x, y, np.arange(4000) // 80, task="multilabel")
    own = dict(data=data, model=build, categories={"kind": ["p", "q"]}, batch_size=10)
    run = tff_adaptive.train(**QUICK, **own, noise_multiplier=0.01, output_dir=tmp_path / "run")
    assert run.summary["test_auc"] > 0.95
    assert run.summary["test_baseline_accuracy"] == pytest.approx(0.6, abs=0.04)

    new = {"pair[0]": [0, 0, 0], "pair[1]": [3, 3, -3], "kind": ["p", "q", "p"]}
    paths = f"--data={write(tmp_path / 'new.csv', new)}", f"--output={tmp_path / 'out.csv'}"
    _predict([f"--run_dir={run.output_dir}", *paths])
    rows = read(tmp_path / "out.csv")
    assert [row["prediction"] for row in rows] == ["'=big", "odd|=big", ""], rows
    assert list(rows[0]) == ["prediction", "probability_odd", "probability_=big"]
