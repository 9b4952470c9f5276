"""`scripts/setup.sh` on a machine whose only Python is too new. Nothing real is installed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ("bash", "basename", "cksum", "dirname", "getconf", "head", "ln", "mkdir", "rm", "uname")
PYTHON_3_13 = f"""#!{sys.executable} -S
import sys
sys.version_info = (3, 13, 0)
exec(sys.argv[2])
"""
UV = f"""#!{shutil.which("bash")}
echo "$*" >>"$HOME/calls"
case "$*" in
  "python find"*) exit 2 ;;
  "venv "*"--python 3.11 .venv")
    [[ ! -e $HOME/offline ]] && mkdir -p .venv/bin && ln -s "{sys.executable}" .venv/bin/python ;;
  "pip install"*) ;;
  *) exit 2 ;;
esac
"""


@pytest.fixture
def setup(tmp_path):
    """Returns a function that runs the script with only `programs` and basic tools on the path."""
    for name in ("scripts/setup.sh", "requirements/dev.txt"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(ROOT / name, tmp_path / name)
    (path := tmp_path / "bin").mkdir()
    for tool in TOOLS:
        (path / tool).symlink_to(shutil.which(tool))

    def run(**programs):
        for name, text in programs.items():
            (path / name).write_text(text)
            (path / name).chmod(0o755)
        command = [path / "bash", tmp_path / "scripts/setup.sh"]
        environment = {"PATH": str(path), "HOME": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


def test_uv_fetches_python_3_11_once(setup, tmp_path):
    ended = setup(python3=PYTHON_3_13, uv=UV)
    assert ended.returncode == 0 and "uv will fetch Python 3.11" in ended.stderr
    calls = (tmp_path / "calls").read_text()
    assert "--python 3.11 .venv" in calls and "--requirement requirements/dev.txt" in calls
    assert setup().returncode == 0 and (tmp_path / "calls").read_text() == calls


def test_a_fetch_that_fails_says_what_else_to_do(setup, tmp_path):
    (tmp_path / "offline").touch()
    ended = setup(python3=PYTHON_3_13, uv=UV)
    assert ended.returncode == 1 and "make setup PYTHON=" in ended.stderr
    assert "pip install" not in (tmp_path / "calls").read_text()


def test_without_uv_it_gives_the_line_that_gets_one(setup, tmp_path):
    ended = setup(python3=PYTHON_3_13)
    (line,) = [line.strip() for line in ended.stderr.splitlines() if "uv/install.sh" in line]
    assert ended.returncode == 1 and line.endswith("make setup")
    assert line in (ROOT / "docs/install.md").read_text()
    assert not (tmp_path / ".venv").exists()
