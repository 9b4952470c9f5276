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


@pytest.fixture(scope="session")
def expected():
    """What version 1 gave, and what it offered."""
    return json.loads((HERE / "version_1/expected.json").read_text())


@pytest.fixture
def stored(tmp_path, writer, monkeypatch):
    """A copy of version 1's files, as the working directory."""
    folder = tmp_path / "stored"
    shutil.copytree(HERE / "version_1", folder)
    writer.replace_path(folder, writer.PLACEHOLDER, str(folder))
    monkeypatch.chdir(folder)
    return folder
