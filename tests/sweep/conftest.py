"""Sweeps over made-up runs, whose accuracy is a known function of their settings."""

import csv
import json
import math

import pytest

from tff_adaptive.cli.compare import compare
from tff_adaptive.config.config import Config
from tff_adaptive.config.flag_files import write_flags
from tff_adaptive.sweep import compare as commands
from tff_adaptive.sweep import report


def write_run(path, **given):
    """Validation accuracy peaks at a rate of 0.01, and test accuracy at 0.1. Seeds add a point."""
    config = Config.from_flags(given)
    rate, seed, epsilon = config.client.client_learning_rate, given["seed"], config.privacy.budget
    figures = {"test_accuracy": 0.8 - 0.1 * abs(math.log10(rate / 0.1)) + seed / 100}
    if config.data.validation_fraction:
        figures["validation_accuracy"] = 0.8 - 0.1 * abs(math.log10(rate / 0.01)) + seed / 100
    lines = [
        {name: value * number / 2 for name, value in figures.items()}
        | {"round": number, "epsilon": epsilon and epsilon * number / 2}
        | {"upload_bytes": number * 10**6, "download_bytes": 2 * number * 10**6}
        for number in (1, 2)
    ]
    path.mkdir(parents=True, exist_ok=True)
    write_flags(path, config.flags())
    (path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    summary = lines[-1] | {"format_version": 1, "rounds": 2, "test_worst_tenth_accuracy": 0.25}
    summary |= {"weights_sha256": repr(given), "data_sha256": repr(config.data)}
    (path / "summary.json").write_text(json.dumps(summary))


class MadeUpPool:
    size = 2

    def __init__(self):
        self.started, self.going, self.fails = [], [], lambda flags: False

    def start(self, path, flags):
        self.started.append(flags)
        self.going.append((path, flags))
        assert len(self.going) <= self.size

    def wait(self):
        path, flags = self.going.pop(0)
        if self.fails(flags):
            return path, "Training diverged."
        write_run(path, **flags)
        return path, ""

    def close(self):
        self.going = []


@pytest.fixture
def made_up_run():
    return write_run


@pytest.fixture
def pool(monkeypatch):
    pool = MadeUpPool()
    monkeypatch.setattr(commands, "_pool", lambda *_: pool)
    return pool


@pytest.fixture
def charts(monkeypatch):
    """The last report's charts by name, in place of their pictures, which take seconds."""
    kept = {}

    def keep(_, drawn, say):
        kept.clear()
        kept.update({chart.name: chart for chart in drawn})

    monkeypatch.setattr(report, "save_plots", keep)
    return kept


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sweep(out, tmp_path):
    """Runs the command. Keyword arguments are the content of a sweep's file."""

    def run(*flags, **content):
        if content:
            (tmp_path / "sweep.json").write_text(json.dumps(content))
            flags += (f"--sweep={tmp_path / 'sweep.json'}",)
        compare([*map(str, flags), f"--output_dir={out}"])

    return run


@pytest.fixture
def table(out):
    return lambda name: list(csv.DictReader((out / f"{name}.csv").read_text().splitlines()))
