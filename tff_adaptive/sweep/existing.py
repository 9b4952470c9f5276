"""Arranges runs that were made one by one as the arms of a comparison."""

import collections
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tff_adaptive.config.config import FLAGS, without
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.settings import DEFAULT_EPSILON
from tff_adaptive.settings import Role
from tff_adaptive.store import layout
from tff_adaptive.sweep import arguments, values
from tff_adaptive.sweep.runs import Run
from tff_adaptive.sweep.standings import Outcome, Standing


def standings_of_folders(paths: Sequence[Path]) -> list[Standing]:
    """Runs with equal settings count as seeds of one configuration. Nothing is chosen."""
    runs = _distinct([Run.read(found) for path in paths for found in _run_folders(path)])
    places: dict[str, str] = {}
    settings = [_settings(run, places) for run in runs]
    _tell_code_apart(runs, settings)
    names = values.algorithm_names(flags.get("algorithm", "") for flags in settings)
    differing = [name for name in values.varying(settings) if name != "algorithm"]
    arms: dict[tuple[str, str], dict[str, Outcome]] = {}
    for run, flags in zip(runs, settings, strict=True):
        apart = {n: flags[n] for n in differing if n in values.NEVER_CHOSEN and n in flags}
        swept = {n: flags.get(n) for n in differing if n not in values.NEVER_CHOSEN}
        outcomes = arms.setdefault((values.described(apart), names[flags.get("algorithm", "")]), {})
        outcomes.setdefault(repr(swept), Outcome(swept, [])).runs.append(run)
    order = list(dict.fromkeys(condition for condition, _ in arms))
    standings = []
    for (condition, name), outcomes in sorted(arms.items(), key=lambda a: order.index(a[0][0])):
        grid = list(outcomes.values())
        standings.append(Standing(name, condition, grid, grid))
    return standings


def _run_folders(path: Path) -> list[Path]:
    if not path.is_dir():
        raise UserError(f"{path} is not a folder. Give runs' folders, or a file as --sweep={path}.")
    found = sorted(Path(top) for top, _, files in os.walk(path) if layout.FLAGS in files)
    if not found:
        raise UserError(f"{path} holds no run: there is no {layout.FLAGS} in it or below it.")
    return found


def _distinct(runs: Sequence[Run]) -> list[Run]:
    """A run that is named twice, or copied, would pass for a second seed and shrink the spread."""
    distinct: dict[Any, Run] = {}
    for run in runs:
        identity = run.summary.get("weights_sha256") or run.path.resolve()
        distinct.setdefault((identity, repr(run.flags)), run)
    return list(distinct.values())


def _tell_code_apart(runs: Sequence[Run], settings: Sequence[dict[str, Any]]) -> None:
    """Flags cannot name a lambda, a loss given from Python or a file's edits. Their hashes can."""
    alike = collections.defaultdict(list)
    for run, flags in zip(runs, settings, strict=True):
        if run.summary:
            alike[repr(flags), run.summary["format_version"]].append((run.summary, flags))
    for group, key in itertools.product(alike.values(), ("model_sha256", "algorithm_sha256")):
        if len({summary.get(key) for summary, _ in group}) > 1:
            for summary, flags in group:
                flags[key] = summary.get(key, "")[:8]


def _settings(run: Run, places: dict[str, str]) -> dict[str, Any]:
    """Returns the flags, so written that runs of one experiment have equal ones."""
    # An earlier release's runs lack the later flags.
    declared = {name: d.default for name, d in FLAGS.items() if d.default not in (None, ())}
    stored = without(declared | run.flags, Role.INCIDENTAL, Role.LAUNCH) if run.flags else {}
    flags = arguments.spread_out(stored)
    if not any(name in flags for name in values.BUDGET):
        flags["epsilon"] = DEFAULT_EPSILON
    if "data" in flags and "data_sha256" in run.summary:
        flags["data"] = places.setdefault(run.summary["data_sha256"], flags["data"])
    return flags
