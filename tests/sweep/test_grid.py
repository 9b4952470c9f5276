import json
import re
from pathlib import Path

import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.sweep.description import read_description
from tff_adaptive.sweep.grid import expand

pytestmark = pytest.mark.usefixtures("pool", "charts")


def test_the_documented_file_gives_every_arm_under_every_condition(tmp_path):
    page = (Path(__file__).parents[2] / "docs/compare.md").read_text()
    (tmp_path / "a.json").write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    arms = expand(read_description(tmp_path / "a.json")).arms
    assert [len(arm.configurations) for arm in arms] == [12] * 10
    assert [arm.condition for arm in arms] == ["epsilon 2"] * 5 + ["no privacy"] * 5
    for flags in (one.flags for one in arms[7].configurations):
        assert flags["final_learning_rate"] == flags["client_learning_rate"]
        assert flags["noise_multiplier"] == 0 and "epsilon" not in flags


def test_algorithms_and_budgets_are_never_chosen_among(sweep, table):
    sweep("--algorithm=fadabound,fedavg", "--epsilon=2,inf", "--gamma=0.1,0.01", "--seeds=1")
    assert [(row["arm"], row["condition"], row["epsilon"]) for row in table("results")] == [
        ("fadabound", "epsilon=2", "2"),
        ("fedavg", "epsilon=2", "2"),
        ("fadabound", "no privacy", ""),
        ("fedavg", "no privacy", ""),
    ]
    # FedAvg has no gamma, so it has nothing to search.
    assert [row["stage"] for row in table("trials") if row["arm"] == "fedavg"] == ["final"] * 2


def test_separate_reports_each_value(sweep, table):
    sweep("--compression_bits=4,8", "--separate=compression_bits", "--seeds=1")
    assert [row["condition"] for row in table("results")] == [
        "compression_bits=4",
        "compression_bits=8",
    ]


def test_an_arm_joins_its_grids_and_wins_over_conditions_and_flags(sweep, pool, capsys):
    grids = [{"batch_size": [5, 10]}, {"batch_size": [10, 40], "when": "b"}]
    sweep(
        "--rounds=7",
        "--batch_size=3",
        "--seeds=1",
        "--search_seeds=",
        settings={"rounds": 5, "epsilon": 1},
        conditions={"a": {"batch_size": 2}, "b": {"noise_multiplier": 3}},
        arms={"x": grids},
    )
    names = ("rounds", "batch_size", "epsilon", "noise_multiplier")
    assert [tuple(map(flags.get, names)) for flags in pool.started] == [
        *((7, size, 1, None) for size in (5, 10)),
        *((7, size, None, 3) for size in (5, 10, 40)),
    ]
    assert "ignore --batch_size" in capsys.readouterr().out


def test_commas_stay_in_a_flag_that_is_a_list(sweep, pool):
    sweep("--algorithm=fadam", "--image_shape=28,28", "--seeds=1")
    assert [flags["image_shape"] for flags in pool.started] == [("28", "28")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gamma=0.1,x", "--gamma=x must be a number"),
        ("--rounds=1,2.5", "--rounds=2.5 must be a whole number"),
        ("--gamma=", "empty list"),
        ("--seed=1", "--seeds"),
        ("--seeds=0,1", "Seed 0 is among both"),
        ("--seeds=1,1", "different whole numbers"),
        ("--seeds=", "at least one"),
        ("--separate=gama", "Try gamma"),
        ("--eval_every=1,2", "one value"),
        ("--gamma=0.1,1 --validation_fraction=0", "only test data"),
        ("--data=missing.npz", "missing.npz"),
        ("--model=missing.py:build", "cannot be read"),
        ("--sweep=missing.json", "cannot be read"),
        ("--resume", "no sweep"),
        ("--gamma=0.1, 1", "no spaces"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(sweep, out, flags, message):
    with pytest.raises(UserError, match=message):
        sweep(*flags.split())
    assert not out.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"arms": {"a": {},}}', "line 1 column 19"),
        ('{"arms": {"a": {}, "a": {}}}', "given twice"),
        ([], "must be an object"),
        ({"arm": {}}, 'no key "arm"'),
        ({"seeds": 3}, "must be a list"),
        ({"arms": {"a": 3}}, 'arm "a" must be an object'),
        ({"arms": {"a": {"gama": 1}}}, "a: There is no setting gama. Try gamma"),
        ({"arms": {"a": {"when": "b"}}}, "the conditions are"),
        ({"arms": {"a": {"seed": 1}}}, "sets each trial's seed"),
        ({"settings": {"gamma": {"same_as": "gamma"}}}, "values of its own"),
        ({"settings": {"gamma": [[1]]}}, "cannot be"),
        ({"settings": {"image_shape": [28, 28]}}, '"28,28"'),
        ({"settings": {"epsilon": "inf", "noise_multiplier": 1}}, "Give only one"),
    ],
)
def test_a_bad_file_is_refused(sweep, tmp_path, content, message):
    (tmp_path / "a.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(UserError, match=message):
        sweep(f"--sweep={tmp_path / 'a.json'}")


@pytest.mark.parametrize("written", ["mu=0.1,1,gamma=2,3", "mu=0.1,gamma=2,mu=1,gamma=3"])
def test_each_argument_of_an_algorithm_is_an_axis(sweep, pool, table, charts, tmp_path, written):
    (tmp_path / "mine.py").touch()
    algorithms = f"--algorithm={tmp_path}/mine.py:idea,fedavg"
    sweep(algorithms, f"--algorithm_args={written}", "--seeds=1")
    rows = [
        (row["arm"], row["setting_mu"], row["setting_algorithm_gamma"])
        for row in table("configurations")
    ]
    mine = [("mine.py:idea", mu, gamma) for mu in ("0.1", "1") for gamma in "23"]
    assert rows == [*mine, ("fedavg", "", "")]
    assert ("mu=1", "gamma=3") in [flags.get("algorithm_args") for flags in pool.started]
    assert "accuracy_over_mu" in charts


def test_a_typed_flag_that_no_trial_uses_gets_a_warning(sweep, capsys, tmp_path):
    (tmp_path / "flags.txt").write_text("--averaging_power=3\n")
    flags = ("--weight_averaging=none", f"--flagfile={tmp_path}/flags.txt", "--dry_run")
    sweep("--algorithm=fadabound,fedavg", "--gamma=0.1", "--algorithm_args=mu=1", *flags)
    assert re.findall(r"--(\w+) has no effect", capsys.readouterr().out) == ["algorithm_args"]


def test_a_lone_number_is_taken_for_a_flag_that_is_a_list(sweep, pool):
    sweep("--seeds=1", "--image_shape=none", arms={"only": {"feature_scale": 2.5}})
    assert [flags["feature_scale"] for flags in pool.started] == [("2.5",)]
