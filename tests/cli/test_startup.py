import subprocess
import sys

import pytest

SCRIPT = """
import importlib.util, inspect, sys
from tff_adaptive.cli import startup

startup.prepare()
import pandas as early
import pandas
inspect.getmodule(sys._getframe())
assert importlib.util.find_spec("pandas") and "pandas.core" not in sys.modules
from pandas.api import types
import pandas
assert type(early.Series([1])) is pandas.Series and types.is_list_like([])
"""


def test_a_postponed_package_loads_when_it_is_used_and_no_sooner(request):
    pytest.importorskip("pandas")
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=request.config.rootpath, check=True)
