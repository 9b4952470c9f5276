"""Models meet data of other shapes, and columns in another order."""

import numpy as np
import tensorflow as tf

import tff_adaptive

layers = tf.keras.layers
FLAGS = dict(noise_multiplier=0, clients_per_round=10, seed=0, verbose=False)


def test_a_warm_start_matches_columns_by_name(tmp_path):
    points = np.random.default_rng(0).normal(size=(400, 2)).round(2)
    for name, step in (("ab", 1), ("ba", -1)):
        rows = [",".join(map(str, [i % 10, *p[::step], p[0] > p[1]])) for i, p in enumerate(points)]
        (tmp_path / f"{name}.csv").write_text("\n".join([f"client,{','.join(name)},y", *rows]))
    first = tff_adaptive.train(
        data=tmp_path / "ab.csv", rounds=8, output_dir=tmp_path / "1", **FLAGS
    )
    second = tff_adaptive.train(
        data=tmp_path / "ba.csv",
        initial_model=first.output_dir,
        rounds=1,
        output_dir=tmp_path / "2",
        **FLAGS,
    )
    assert second.summary["data_sha256"] == first.summary["data_sha256"]
    assert second.summary["test_accuracy"] > 0.85


def test_series_train_with_a_built_in_model(tmp_path):
    y = np.arange(400) % 2
    x = np.random.default_rng(0).normal(size=(400, 40, 3))
    x[:, :, 0] += 2 * np.sin(np.arange(40) * (0.3 + y[:, None]))
    data = tff_adaptive.Population.from_arrays(x, y, np.arange(400) // 40)
    result = tff_adaptive.train(data=data, rounds=10, output_dir=tmp_path, **FLAGS)
    assert result.model.name == "cnn_1d" and result.summary["test_accuracy"] > 0.85
