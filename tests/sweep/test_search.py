import numpy as np
import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.store import folder

pytestmark = pytest.mark.usefixtures("pool", "charts")
RATES = "--client_learning_rate=0.001,0.01,0.1"


def tried(pool):
    started, pool.started = pool.started, []
    return [(flags["client_learning_rate"], flags["seed"]) for flags in started]


def test_the_best_on_validation_data_is_repeated_on_fresh_seeds(sweep, pool, table, capsys):
    sweep(RATES)
    assert tried(pool) == [(0.001, 0), (0.01, 0), (0.1, 0), (0.01, 1), (0.01, 2), (0.01, 3)]
    (row,) = table("results")
    assert float(row["test_accuracy_mean"]) == pytest.approx(0.72)  # Of 0.71, 0.72 and 0.73.
    assert float(row["test_accuracy_std"]) == pytest.approx(0.01)
    assert row["megabytes_mean"] == "6"
    assert [row["chosen"] for row in table("configurations")] == ["false", "true", "false"]
    said = capsys.readouterr().out
    assert "72.00% ± 1.00" in said and "outside the privacy guarantee" in said
    assert "edge" not in said


@pytest.mark.parametrize(
    ("flag", "warned"),
    [
        ("--client_learning_rate=0.01,0.1,1", True),
        ("--client_learning_rate=0.0001,0.001", True),
        # These all tie, so the first wins.
        ("--server_momentum=0,0.9", False),
        ("--batch_size=10,20,0", True),
        ("--batch_size=20,10,0", False),
        ("--bound_clock=local,global", False),
    ],
)
def test_a_best_at_the_edge_is_pointed_out(sweep, out, flag, warned):
    sweep(flag, "--seeds=1")
    assert ("edge of its grid" in (out / "report.md").read_text()) == warned


def test_a_grown_grid_trains_only_what_is_new(sweep, pool):
    sweep("--client_learning_rate=0.001,0.1000001", "--seeds=1")
    assert tried(pool) == [(0.001, 0), (0.1000001, 0), (0.001, 1)]
    sweep("--client_learning_rate=0.1000001,0.01,1e-3", "--seeds=1")
    assert tried(pool) == [(0.01, 0), (0.01, 1)]
    sweep("--resume")
    assert tried(pool) == []


def test_moved_data_keeps_its_trials_and_changed_data_does_not(sweep, pool, tmp_path):
    counts = []
    for name, scale in [("a.npz", 1), ("b,c.npz", 1), ("a.npz", 2)]:
        rows = np.arange(40)
        features = scale * np.stack([rows, -rows], 1) / 100
        np.savez(tmp_path / name, features=features, labels=rows % 2, client_ids=rows // 10)
        sweep(f"--data={tmp_path / name}", "--algorithm=fadam", "--seeds=1")
        counts.append(len(pool.started))
    assert counts == [1, 1, 2]


def test_an_edited_module_gets_new_trials(sweep, pool, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source, trials in [("one = 1", 1), ("one = 1", 1), ("two = 2", 2)]:
        (tmp_path / "own_network.py").write_text(source)
        sweep("--model=own_network:build", "--algorithm=fedavg", "--seeds=1")
        assert len(pool.started) == trials


def test_an_edit_to_what_a_file_imports_gets_new_trials(sweep, pool, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "network.py").write_text("import tensorflow\nfrom parts.blocks import block")
    (tmp_path / "parts/blocks.py").write_text("def block():\n    from . import sizes, blocks")
    for file, size, trials in [("sizes", 1, 1), ("unused", 2, 1), ("sizes", 2, 2)]:
        (tmp_path / f"parts/{file}.py").write_text(f"UNITS = {size}")
        sweep(f"--model={tmp_path}/network.py:build", "--algorithm=fedavg", "--seeds=1")
        assert len(pool.started) == trials


def test_a_failure_is_listed_never_chosen_and_tried_again_next_time(sweep, pool, table, out):
    pool.fails = lambda flags: (flags["client_learning_rate"], flags["seed"]) == (0.01, 0)
    flags = ("--client_learning_rate=0.01,0.1", "--search_seeds=0,9", "--seeds=1")
    sweep(*flags)
    assert tried(pool)[4:] == [(0.1, 1)]
    (failed,) = [row for row in table("trials") if row["status"] == "failed"]
    assert failed["error"] == "Training diverged."
    assert failed["folder"] in (out / "report.md").read_text()
    pool.fails = lambda flags: False
    sweep(*flags)
    assert tried(pool) == [(0.01, 0), (0.01, 1)]
    assert "diverged" not in (out / "report.md").read_text()


def test_an_arm_without_a_result_fails_the_command_after_the_report(sweep, pool, table):
    pool.fails = lambda flags: flags["algorithm"] == "fadam"
    with pytest.raises(SystemExit, match="1"):
        sweep(RATES, "--algorithm=fadam,fedavg", "--seeds=1")
    assert [row["arm"] for row in table("results")] == ["fedavg"]


def test_an_interrupted_search_chooses_nothing_until_it_is_resumed(sweep, pool, table, out):
    def interrupt(flags):
        if flags["client_learning_rate"] == 0.01:
            raise KeyboardInterrupt

    pool.fails = interrupt
    with pytest.raises(KeyboardInterrupt, match="--resume"):
        sweep(RATES, "--seeds=1")
    sweep(out)
    assert table("results") == []
    assert [row["status"] for row in table("trials")] == ["finished", "unfinished", "unfinished"]
    pool.fails, pool.started = lambda flags: False, []
    sweep("--resume")
    assert tried(pool) == [(0.01, 0), (0.1, 0), (0.01, 1)]


def test_two_sweeps_cannot_share_a_folder_at_once(sweep, out):
    with folder.claim(out, resume=False), pytest.raises(UserError, match="in use"):
        sweep(RATES)


def test_a_dry_run_counts_and_writes_nothing(sweep, out, capsys):
    sweep(RATES, "--algorithm=fadam,fedavg", "--dry_run")
    assert "Trials in all: 12." in capsys.readouterr().out
    assert not out.exists()
