import subprocess
import sys
from pathlib import Path

import pytest

from tff_adaptive.cli.train import parse_flags
from tff_adaptive.config.config import GROUPS, Config
from tff_adaptive.config.flag_files import write_flags
from tff_adaptive.config.presets import PRESETS
from tff_adaptive.errors import UserError
from tff_adaptive.settings import declarations

ROOT = Path(__file__).parents[2]
DECLARED = [declared for group in GROUPS.values() for declared in declarations(group)]


def configure(*words):
    return Config.from_flags(parse_flags(words))


@pytest.mark.parametrize("command", sorted((ROOT / "bin").glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--nonsense=1", 2)])
def test_help_and_a_bad_flag_answer_without_tensorflow(command, flag, status):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", command, flag], capture_output=True, text=True
    )
    assert done.returncode == status
    assert "| tensorflow" not in done.stderr
    assert "Traceback" not in done.stderr
    assert "--nonsense" in done.stderr if status else "--flagfile" in done.stdout


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "1e999", "many", "", "9" * 400])
def test_every_number_refuses_absurd_values_by_name(value):
    for declared in DECLARED:
        if declared.kind in (int, float):
            with pytest.raises(UserError, match=f"--{declared.name}"):
                configure(f"--{declared.name}={value}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--round=3"], "Did you mean --rounds"),
        (["emnist"], "Unexpected argument"),
        (["--epsilon=1", "--noise_multiplier=1"], "only one"),
        (["--rounds=1", "--megabytes=1"], "only one"),
        (["--client_weighting=examples"], "guarantee forbids"),
        (["--secure_aggregation", "--runtime=tff"], "cannot do"),
        (["--resume"], "needs --output_dir"),
        (["--model=resnet"], "module:function"),
        (["--flagfile=nowhere.txt"], "nowhere.txt"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(UserError, match=message):
        configure(*words)


@pytest.mark.parametrize("value", ['"a,b",3', ["a,b", 3], ("a,b", "3")])
def test_python_gives_several_values_with_commas_or_as_a_list(value):
    assert Config.from_flags({"ignore_columns": value}).data.ignore_columns == ("a,b", "3")


def test_runs_are_private_unless_told_otherwise():
    assert configure().privacy.is_private
    assert not configure("--noise_multiplier=0").privacy.is_private


def test_flags_win_over_a_preset_and_over_what_they_contradict():
    config = configure("--preset=tff_tutorial", "--epsilon=1", "--algorithm=fadam", "--megabytes=9")
    assert (config.privacy.epsilon, config.privacy.noise_multiplier) == (1, None)
    assert (config.run.rounds, config.client.batch_size) == (None, 32)
    assert config.client == configure("--algorithm=fadam", "--batch_size=32").client


@pytest.mark.parametrize("preset", PRESETS)
def test_flags_txt_restores_every_setting(preset, tmp_path):
    config = configure(f"--preset={preset}", '--ignore_columns="a,b",c d', "--data=my dätä.csv")
    write_flags(tmp_path, config.flags())
    file = str(tmp_path / "flags.txt")
    assert configure("--flagfile", file).flags() == config.flags()
    assert configure("--megabytes=7", f"--flagfile={file}").run.rounds is None


def test_the_page_of_flags_is_current():
    made = subprocess.check_output([sys.executable, ROOT / "scripts" / "flags_page.py"], text=True)
    advice = "Run: python scripts/flags_page.py > docs/flags.md"
    assert made == (ROOT / "docs" / "flags.md").read_text(), advice
