import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive import train
from tff_adaptive.evaluation import private_metrics


def test_metrics_with_noise_are_released_once_within_the_budget(small, tmp_path, monkeypatch):
    result = train(**small | {"rounds": 2}, metrics_share=0.5, output_dir=tmp_path, verbose=False)
    summary = result.summary
    found, stddev = summary["private_test_accuracy"], summary["private_test_accuracy_stddev"]
    assert 7.99 < summary["epsilon"] <= 8 and 0.005 < stddev < 0.03
    assert 1e-6 < abs(found - summary["test_accuracy"]) < 4 * stddev
    assert "private_test_*" in (tmp_path / "privacy.md").read_text()
    again = {"resume": True, "output_dir": tmp_path, "verbose": False}
    monkeypatch.setattr(private_metrics, "totals", lambda *_: np.ones(2))
    assert train(**again).summary["private_test_accuracy"] == found
    with pytest.raises(ValueError, match="cannot change with --metrics_share"):
        train(**again, rounds=3, epsilon=20)


def test_a_silos_units_are_scored_apart_by_a_model_that_mixes_rows(tmp_path, monkeypatch):
    def centring(shape, outputs):
        x = tf.keras.Input(shape)
        centred = tf.keras.layers.BatchNormalization()(tf.keras.layers.Dense(3)(x), training=True)
        return tf.keras.Model(x, tf.keras.layers.Dense(outputs)(centred))

    seen, totals = [], private_metrics.totals
    monkeypatch.setattr(private_metrics, "totals", lambda *a: seen.append(a) or totals(*a))
    rows = np.arange(80)
    data = {"client": rows % 2, "x": np.sin(rows), "label": np.cos(rows)}
    flags = {"task": "regression", "privacy_unit": "example", "schema": "public", "rounds": 1}
    flags |= {"metrics_share": 0.5, "test_fraction": 0.5, "train_alone": False, "seed": 1}
    train(data=data, model=centring, output_dir=tmp_path, verbose=False, **flags)
    # A row that is centred alone becomes 0, so every prediction is the same.
    [(_, y, found, _)] = seen
    assert len(y) > 20 and np.ptp(y + found["error"]) < 1e-4
