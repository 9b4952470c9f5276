"""Programs written against a release keep working."""

from pathlib import Path

import pytest

import tff_adaptive
from tff_adaptive.config.config import FLAGS, Config
from tff_adaptive.config.presets import PRESETS

CHECKOUT = Path(__file__).parents[2]


def test_names_keep_their_parameters_and_new_ones_are_optional(expected, writer):
    now = writer.public_names(tff_adaptive)
    for name, before in expected["names"].items():
        assert name in now
        if before is None:
            continue
        positional = [p for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert [p for p in before if p not in now[name]] == [], name
        required = [p for p in now[name] if p[2] is None and not p[1].startswith("VAR_")]
        assert [p for p in required if p not in before] == [], name


def test_processes_keep_their_types(expected, writer):
    assert writer.process_types(tff_adaptive) == expected["types"]


@pytest.mark.parametrize("command", ["train", "evaluate", "privacy", "compare", "dataset", "audit"])
def test_commands_keep_their_flags_and_choices(expected, writer, command):
    now = writer.flags_of(CHECKOUT, command)
    assert expected["flags"][command]
    for name, (values, _) in expected["flags"][command].items():
        assert name in now
        if now[name][0] != "TEXT":
            assert set(values.split("|")) <= set(now[name][0].split("|")), name


def test_version_1_keeps_its_defaults(expected):
    assert {name for name, declared in FLAGS.items() if declared.since == 1} == set(
        expected["flags"]["train"]
    )
    for name, (_, default) in expected["flags"]["train"].items():
        before = FLAGS[name].before
        shown = ("on" if before else "off") if isinstance(before, bool) else before
        assert default == ("" if before in (None, ()) else f"(default: {shown})"), name


def test_presets_keep_their_recipes(expected):
    for name, recipe in expected["presets"].items():
        assert name in PRESETS
        now = Config.from_flags({"preset": name}).flags()
        before = Config.from_flags(recipe | {"flags_version": 1}).flags()
        assert [k for k in before if FLAGS[k].since == 1 and now[k] != before[k]] == [], name
