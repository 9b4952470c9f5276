import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tff_adaptive import Population, PrivacyPlan, train
from tff_adaptive.cli.train import parse_flags
from tff_adaptive.store.logs import read_log


def test_it_learns_within_its_budget(finished):
    summary = finished.summary
    assert summary == json.loads((finished.output_dir / "summary.json").read_text())
    assert summary["test_accuracy"] > 0.7
    assert 7.9 < summary["epsilon"] <= 8
    assert (summary["population"], summary["rounds"], summary["algorithm"]) == (60, 12, "fadabound")
    weights = b"".join(weight.tobytes() for weight in finished.model.get_weights())
    assert summary["weights_sha256"] == hashlib.sha256(weights).hexdigest()
    assert str(summary["epsilon"]) in (finished.output_dir / "privacy.md").read_text()


def test_each_round_is_logged_with_its_epsilon_and_bytes(finished):
    lines = list(read_log(finished.output_dir / "metrics.jsonl"))
    noise = finished.summary["noise_multiplier"]
    plan = PrivacyPlan(population=60, clients_per_round=20, rounds=12, noise_multiplier=noise)
    assert [line["epsilon"] for line in lines] == [plan.epsilon_after(n) for n in range(1, 13)]
    assert [line["round"] for line in lines if "test_accuracy" in line] == [4, 8, 12]
    sizes = [line["clients"] for line in lines]
    assert len(set(sizes)) > 3
    # 131 float32 weights each way, and the clipped bit.
    assert finished.summary["download_bytes"] == lines[-1]["download_bytes"] == sum(sizes) * 524
    assert finished.summary["upload_bytes"] == sum(sizes) * 525
    assert lines[-1]["lower_bound"] > lines[0]["lower_bound"]


def test_tensorboard_keeps_exact_figures_apart_from_private_ones(finished):
    board = EventAccumulator(str(finished.output_dir / "tensorboard")).Reload()
    tags = board.Tags()["scalars"]
    private = {tag.split("/")[1] for tag in tags if "unprotected" not in tag}
    assert private == {
        "epsilon",
        "clip_norm",
        "noised_clipped_fraction",
        "noise_stddev",
        "noised_mean_norm",
    }
    names = {tag.split("/")[1] for tag in tags}
    assert {"train_loss", "test_accuracy", "update_norm", "share_at_upper_bound"} <= names
    assert b"final_learning_rate" in b"".join(board.PluginTagToContent("hparams").values())


def test_the_installed_tensorboard_starts_and_reads_the_run(finished):
    command = [sys.executable, "-m", "tensorboard.main", "--inspect", "--logdir"]
    shown = subprocess.check_output([*command, finished.output_dir], text=True)
    assert "private/epsilon" in shown


def test_the_seed_is_kept_with_the_checkpoints_alone(finished, small):
    seed = str(small["seed"]).encode()
    for file in filter(lambda path: path.is_file(), finished.output_dir.rglob("*")):
        if file.parent.name == "checkpoints" or file.suffix in (".json", ".jsonl"):
            assert file.stat().st_mode & 0o777 == 0o600
        if file.parent.name != "checkpoints":
            assert seed not in file.read_bytes()
            assert seed.hex().encode() not in file.read_bytes()


def test_flags_txt_and_the_seed_repeat_the_run_on_any_number_of_cores(finished, small, tmp_path):
    flags = parse_flags([f"--flagfile={finished.output_dir / 'flags.txt'}", "--workers=1"])
    again = train(**flags, seed=small["seed"], output_dir=tmp_path)
    assert again.summary["weights_sha256"] == finished.summary["weights_sha256"]


def test_tffs_own_worker_agrees_to_rounding(finished, small, tmp_path, private_network, capsys):
    def children():
        tasks = Path("/proc/self/task").iterdir()
        return {pid for task in tasks for pid in (task / "children").read_text().split()}

    before = children()
    stock = train(**small, runtime="tff", output_dir=tmp_path)
    for ours, theirs in zip(finished.model.get_weights(), stock.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert "opens a port" in capsys.readouterr().out
    assert children() <= before


def silent_model(input_shape, num_classes):
    """Its gradient is zero, so all that reaches its 5,000 weights is noise."""
    inputs = tf.keras.Input(input_shape)
    wide = tf.keras.layers.Dense(1250, use_bias=False, kernel_initializer="zeros")(inputs)
    return tf.keras.Model(inputs, 0 * wide[:, :num_classes])


@pytest.fixture(scope="module")
def noise_of(small, tmp_path_factory):
    def run(**changes):
        flags = {
            "data": small["data"], "model": silent_model, "algorithm": "fedavg", "rounds": 4,
            "clients_per_round": 10, "noise_multiplier": 2.0, "clipping": "fixed", "clip_norm": 0.5,
            "server_optimizer": "sgd", "server_learning_rate": 1.0, "weight_averaging": "none",
            "seed": 1,
        }  # fmt: skip
        result = train(**flags | changes, output_dir=tmp_path_factory.mktemp("noise"))
        sizes = [line["clients"] for line in read_log(result.output_dir / "metrics.jsonl")]
        return result.model.get_weights()[0].ravel(), sizes

    return run


def test_the_stated_noise_lands_in_the_weights_and_no_two_runs_share_it(noise_of):
    (first, sizes), (other_settings, other_sizes) = noise_of(), noise_of(batch_size=7)
    assert sizes != other_sizes
    unseeded = [noise_of(seed=None)[0] for _ in range(2)]
    # Four independent rounds, each of deviation 2.0 * 0.5 / 10.
    assert first.std() == pytest.approx(0.2, rel=0.04)
    correlations = np.corrcoef([first, other_settings, *unseeded])
    assert np.abs(correlations - np.eye(4)).max() < 0.08


def test_python_callers_give_data_a_loss_metrics_and_a_callback(tmp_path):
    x = np.float32([[1, 0]] * 3 + [[0, 1]] + [[1, 0], [0, 1]])
    population = Population.from_arrays(
        x, [0, 0, 0, 1, 0, 1], list("aaabab"), is_test=[False] * 4 + [True] * 2
    )

    def linear(input_shape, num_classes):
        layer = tf.keras.layers.Dense(num_classes, use_bias=False, kernel_initializer="zeros")
        return tf.keras.Sequential([tf.keras.Input(input_shape), layer])

    lines = []
    result = train(
        data=population, model=linear, loss=lambda y, logits: -tf.gather(logits, y, batch_dims=1),
        metrics=[tf.keras.metrics.SparseTopKCategoricalAccuracy(1, name="top")],
        callback=lines.append, algorithm="fedavg", client_learning_rate=1.0, batch_size=0, rounds=1,
        server_learning_rate=1.0, noise_multiplier=0, clipping="none", client_weighting="examples",
        output_dir=tmp_path,
    )  # fmt: skip
    np.testing.assert_allclose(result.model.get_weights()[0], [[0.75, 0], [0, 0.25]])
    assert (result.summary["test_top"], result.summary["test_loss"]) == (1, -0.5)
    assert result.summary["epsilon"] is None
    assert [(line["round"], line["train_accuracy"]) for line in lines] == [(1, 0.75)]


def test_the_whole_scheme_runs_and_skipping_masks_changes_nothing(small, tmp_path):
    flags = small | {
        "devices": "simulated", "device_availability": 0.99, "clients_per_round": 60, "quorum": 45,
        "clipping": "fixed", "compression_bits": 8, "secure_aggregation": True, "rounds": None,
        "megabytes": 1.5,
    }  # fmt: skip
    masked = train(**flags, output_dir=tmp_path / "masked").summary
    skipped = train(**flags, skip_masks=True, output_dir=tmp_path / "skipped").summary
    for name in ("weights_sha256", "upload_bytes", "download_bytes", "epsilon", "fairness"):
        assert masked[name] == skipped[name]
    spent = (masked["upload_bytes"] + masked["download_bytes"]) / 1e6
    assert 1.5 * masked["rounds"] / (masked["rounds"] + 1.1) < spent < 1.55
    assert "masks were skipped" in (tmp_path / "skipped" / "privacy.md").read_text()
    for line in read_log(tmp_path / "masked" / "participation.jsonl"):
        fates = line["reported"] + line["late"] + line["failed"] + line["unavailable"]
        assert (len(line["reported"]), sorted(fates)) == (45, line["asked"])
    fastest, *_, slowest = masked["fairness"]["groups"]
    assert fastest["report_rate"] > slowest["report_rate"]


def test_divergence_is_explained(small, tmp_path, capsys):
    flags = {"noise_multiplier": 1e6, "epsilon": None, "clipping": "fixed", "clip_norm": 1e10}
    lines = []
    flags |= {"server_learning_rate": 1e12, "callback": lines.append}
    with pytest.raises(ValueError, match=r"no update was finite for 5 rounds.*--final_learning"):
        train(**small | flags, output_dir=tmp_path)
    assert len(lines) < 8 and not (tmp_path / "summary.json").exists()
    assert lines[-1]["non_finite_clients"] == lines[-1]["clients"]
    assert lines[-1]["train_loss"] is None
    assert capsys.readouterr().out.count("clients diverged") == 1


def test_evaluation_rebuilds_custom_layers_and_matches_classes_by_name(
    finished, tmp_path, write_table, capsys, caplog
):
    from tff_adaptive.cli.evaluate import _evaluate

    run = shutil.copytree(finished.output_dir, tmp_path / "run")
    _evaluate([f"--run_dir={run}"])
    report = json.loads((run / "evaluation" / "evaluation.json").read_text())
    assert report["accuracy"] == finished.summary["test_accuracy"]
    assert report["over_clients"]["worst_tenth"] < report["over_clients"]["mean"]
    assert (run / "evaluation" / "confusion.png").read_bytes().startswith(b"\x89PNG")
    assert "worst tenth" in capsys.readouterr().out

    other = write_table(tmp_path / "other.npz", classes=2, seed=1)
    _evaluate([f"--run_dir={run}", f"--data={other}"])
    report = json.loads((run / "evaluation" / "evaluation.json").read_text())
    with np.load(other) as table:
        right = finished.model(table["features"]).numpy().argmax(1) == table["labels"]
    assert (report["examples"], report["accuracy"]) == (1200, right.mean())
    assert report["by_class"][2] == {"class": "2", "examples": 0, "accuracy": None}
    _evaluate([f"--run_dir={run}", f"--data={write_table(tmp_path / 'more.npz', classes=4)}"])
    assert "the label is '3', and not one of the classes '0', '1', '2'" in caplog.text
