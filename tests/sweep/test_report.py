import json
import shutil

import numpy as np
import pytest
from matplotlib import image

from tff_adaptive.errors import UserError
from tff_adaptive.sweep import plots

pytestmark = pytest.mark.usefixtures("pool", "charts")


def points(chart, panel=""):
    (line,) = chart.panels[panel]
    return np.array(line.points, float)


def test_curves_hold_the_mean_and_deviation_of_the_fresh_seeds(sweep, charts):
    sweep("--client_learning_rate=0.01,0.1", "--epsilon=2")
    for name, (first, last) in {"rounds": (1, 2), "megabytes": (3, 6), "epsilon": (1, 2)}.items():
        expected = [(first, 0.36, 0.005), (last, 0.72, 0.01)]
        np.testing.assert_allclose(points(charts[f"accuracy_by_{name}"]), expected)


def test_a_setting_is_plotted_through_the_best_with_its_failures(sweep, pool, charts):
    pool.fails = lambda flags: flags["client_learning_rate"] == 1
    sweep("--client_learning_rate=1,0.1,0.01", "--gamma=0.1,0.5", "--seeds=1")
    by_rate = points(charts["accuracy_over_client_learning_rate"])
    np.testing.assert_allclose(by_rate[:, :2], [(0.01, 0.8), (0.1, 0.7), (1, np.nan)])
    by_gamma = points(charts["accuracy_over_gamma"])
    np.testing.assert_allclose(by_gamma[:, :2], [(0.1, 0.8), (0.5, 0.8)])


def test_budgets_are_joined_and_no_privacy_is_a_level(sweep, charts):
    sweep("--algorithm=fedavg", "--client_learning_rate=0.1", "--epsilon=8,2,inf", "--seeds=1")
    (line,) = charts["accuracy_by_budget"].panels[""]
    assert [x for x, _, _ in line.points] == [2, 8] and line.level == pytest.approx(0.81)
    assert len(charts["accuracy_by_epsilon"].panels[""]) == 2


def test_names_stay_text_in_tables_and_plots(sweep, table, out, charts, tmp_path):
    name = "=A1|<b>$\\oops{$\n_x"
    sweep("--seeds=1,2", arms={name: {"client_learning_rate": [0.01, 0.1]}}, conditions={name: {}})
    assert table("results")[0]["arm"] == "'=A1|<b>$\\oops{$ _x"
    assert r"| =A1\|\<b\>\$\\oops{\$ \_x |" in (out / "report.md").read_text()
    (tmp_path / "accuracy_stale.png").touch()
    plots.save_plots(tmp_path, [charts["accuracy_by_rounds"]])
    assert not (tmp_path / "accuracy_stale.png").exists()
    assert (tmp_path / "accuracy_by_rounds.pdf").read_bytes().startswith(b"%PDF")
    pixels = np.round(255 * image.imread(tmp_path / "accuracy_by_rounds.png")[..., :3])
    line = np.array([0x00, 0x72, 0xB2])
    for colour in (line, 0.18 * line + 0.82 * 255):
        assert (np.abs(pixels - colour).max(axis=-1) < 2).sum() > 500


def test_a_moved_sweep_is_redrawn_without_training(sweep, pool, out, tmp_path):
    sweep("--client_learning_rate=0.01,0.1")
    before, pool.started = (out / "report.md").read_text(), []
    sweep(out.rename(tmp_path / "moved"))
    assert (out / "report.md").read_text() == before and not pool.started


def test_existing_runs_are_grouped_by_their_settings(sweep, made_up_run, table, charts, tmp_path):
    runs = tmp_path / "runs"
    for name, rate, seed in [("a", 0.01, 1), ("b", 0.01, 3), ("c", 0.1, 0), ("d", 0.1, 5)]:
        made_up_run(runs / name, client_learning_rate=rate, seed=seed, eval_every=seed)
    shutil.copytree(runs / "a", runs / "copy")
    (runs / "d/summary.json").write_text("{")
    sweep(runs, runs / "b")
    assert [(r["finished"], r["runs"], r["test_accuracy_mean"]) for r in table("results")] == [
        ("2", "2", "0.72"),
        ("1", "2", "0.8"),
    ]
    assert "damaged" in table("trials")[-1]["error"]
    assert {row["chosen"] for row in table("configurations")} == {"false"}
    assert len(charts["accuracy_by_rounds"].panels[""]) == 2


def test_other_runs_do_not_overwrite_a_sweeps_report(sweep, made_up_run, tmp_path):
    sweep("--seeds=1")
    made_up_run(tmp_path / "run", seed=1)
    with pytest.raises(UserError, match="holds a sweep"):
        sweep(tmp_path / "run")


def test_tensorboard_shows_every_trial_with_its_metrics(sweep, pool, out):
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import hparams_plugin
    from werkzeug.test import Client

    pool.fails = lambda flags: flags["client_learning_rate"] == 1
    sweep("--client_learning_rate=0.001,0.01,0.1,1", "--seeds=1,2")
    sweep("--client_learning_rate=0.01,0.1,1", "--seeds=1")
    events = plugin_event_multiplexer.EventMultiplexer()
    events.AddRunsFromDirectory(str(out / "hparams")).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(out / "hparams"))
    plugin = hparams_plugin.HParamsPlugin(base_plugin.TBContext(data_provider=provider))
    statuses = ["STATUS_SUCCESS", "STATUS_FAILURE"]
    request = {"experimentName": "", "allowedStatuses": statuses, "sliceSize": 99}
    answer = Client(plugin.get_plugin_apps()["/session_groups"]).post(data=json.dumps(request))
    shown = {
        (group["hparams"]["client_learning_rate"], group["hparams"]["stage"]): [
            round(metric["value"], 4)
            for metric in group["metricValues"]
            if metric["name"]["tag"] == "results_unprotected/validation_accuracy"
        ]
        for group in answer.json["sessionGroups"]
    }
    assert shown == {
        (0.01, "search"): [0.8],
        (0.1, "search"): [0.7],
        (1, "search"): [],
        (0.01, "final"): [0.81],
    }


@pytest.mark.parametrize("key", ["model_sha256", "algorithm_sha256"])
def test_runs_with_equal_flags_and_other_code_are_not_seeds(
    sweep, made_up_run, table, tmp_path, key
):
    for seed, code in enumerate("aab"):
        made_up_run(tmp_path / f"runs/{seed}", seed=seed)
        file = tmp_path / f"runs/{seed}/summary.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: code * 64}))
    sweep(tmp_path / "runs")
    rows = [(row["runs"], row[f"setting_{key}"]) for row in table("results")]
    assert rows == [("2", "aaaaaaaa"), ("1", "bbbbbbbb")]


def test_a_task_is_chosen_and_reported_by_its_own_metric(sweep, pool, table, charts, out):
    def as_regression():
        path, error = wait()
        for file in (path / "summary.json", path / "metrics.jsonl"):
            text = file.read_text().replace("tenth_accuracy", "tenth_rmse")
            text = text.replace("accuracy", "r2").replace('{"test', '{"main_metric": "r2", "test')
            file.write_text(text.replace('{"main', '{"test_baseline_r2": 0, "main'))
        return path, error

    wait, pool.wait = pool.wait, as_regression
    sweep("--client_learning_rate=0.001,0.01,0.1")
    (row,) = table("results")
    assert (row["setting_client_learning_rate"], row["test_r2_mean"]) == ("0.01", "0.72")
    page = " ".join((out / "report.md").read_text().split())
    assert "test R² | trivial baseline | worst tenth (rmse)" in page and "0.72 ± 0.01 | 0 |" in page
    np.testing.assert_allclose(points(charts["r2_by_rounds"])[:, 1], [0.36, 0.72])
