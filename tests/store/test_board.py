import json

from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from tff_adaptive.store.board import Board

LINE = {"time": 0.0, "epsilon": 1.5, "clip_norm": 0.1, "clients": 3, "seconds": 0.1}
LINE |= {"train_loss": 2.0, "test_r2": 0.25, "validation_mae": 1.0, "client_epsilon": 4.0}
LINE |= {"something_new": 1, "note": "text", "test_auc": None}


def charts(path, private):
    board = Board(path, {"rounds": 2}, private, [LINE | {"round": 1}])
    board.append(LINE | {"round": 2})
    events = EventAccumulator(str(path)).Reload()
    groups = {}
    for tag in sorted(events.Tags()["scalars"]):
        assert [event.step for event in events.Scalars(tag)] == [1, 2]
        group, name = tag.split("/")
        groups.setdefault(group, set()).add(name)
    return groups


def test_the_two_groups_that_open_are_epsilon_and_any_tasks_metrics(tmp_path):
    first, second, *_ = charts(tmp_path, True).values()
    assert (first, second) == ({"epsilon"}, {"train_loss", "test_r2", "validation_mae"})


def test_only_what_is_noised_is_filed_as_private(tmp_path):
    groups = charts(tmp_path, True)
    protected = [names for group, names in groups.items() if "unprotected" not in group]
    assert protected == [{"epsilon"}, {"clip_norm"}]
    assert groups["unprotected_algorithm"] == {"client_epsilon"}
    assert all("unprotected" in group for group in charts(tmp_path, False))


def test_the_hparams_tab_lists_every_run_by_its_folder(tmp_path):
    Board(tmp_path / "a", {"algorithm": "fedavg", "epsilon": 2.0}, True, [LINE | {"round": 1}])
    Board(tmp_path / "b", {"algorithm": "fadam", "epsilon": None}, False, [LINE | {"round": 1}])
    events = plugin_event_multiplexer.EventMultiplexer()
    events.AddRunsFromDirectory(str(tmp_path)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(tmp_path))
    apps = HParamsPlugin(TBContext(data_provider=provider)).get_plugin_apps()

    columns = Client(apps["/experiment"]).post(data="{}").json
    assert columns["hparamInfos"][0]["name"] == "algorithm"
    assert not any("domain" in key for column in columns["hparamInfos"] for key in column)
    shown = [column["displayName"] for column in columns["metricInfos"][:5]]
    assert {"epsilon", "test_r2", "train_loss"} <= set(shown)

    request = {"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 9}
    rows = Client(apps["/session_groups"]).post(data=json.dumps(request)).json["sessionGroups"]
    assert {row["name"]: row["hparams"]["algorithm"] for row in rows} == {
        "a": "fedavg",
        "b": "fadam",
    }
    assert all(0.25 in [metric["value"] for metric in row["metricValues"]] for row in rows)
