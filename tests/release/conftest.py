import importlib.util
import json
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def writer():
    """The script that wrote the fixtures."""
    spec = importlib.util.spec_from_file_location("write_fixtures", HERE / "write_fixtures.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def version():
    """The format of the stored files. A test or a module may give another."""
    return 1


@pytest.fixture
def expected(version):
    """What the release itself gave."""
    return json.loads((HERE / f"version_{version}/expected.json").read_text())


@pytest.fixture
def stored(version, tmp_path, writer, monkeypatch):
    """A copy of the release's files, as the working directory."""
    folder = tmp_path / "stored"
    shutil.copytree(HERE / f"version_{version}", folder)
    writer.replace_path(folder, writer.PLACEHOLDER, str(folder))
    monkeypatch.chdir(folder)
    return folder
