"""The report's tables, as CSV files and as rows of text."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tff_adaptive.files import write_text
from tff_adaptive.privacy.accounting import round_up
from tff_adaptive.sweep import differences, measures, values
from tff_adaptive.sweep.runs import FINISHED
from tff_adaptive.sweep.standings import Outcome, Standing, measures_of
from tff_adaptive.text_tables import as_spreadsheet_text

_OF_A_TRIAL = ("epsilon", "delta", "noise_multiplier", "rounds", "megabytes", "seconds_per_round")
_MISSING = "-"


def write_csv_files(root: Path, standings: Sequence[Standing]) -> None:
    metrics = [key for measure in measures_of(standings) for key in measure.keys]
    results = [_summary_row(s, outcome, metrics) for s in standings for outcome in s.reported]
    configurations = [
        _summary_row(s, outcome, metrics) | {"chosen": outcome is s.chosen}
        for s in standings
        for outcome in s.grid
    ]
    trials = [
        {"arm": s.name, "condition": s.condition, "stage": stage, "seed": run.seed}
        | {"status": run.status}
        | {name: run.summary.get(name) for name in (*metrics, *_OF_A_TRIAL)}
        | {"error": run.error, "folder": os.path.relpath(run.path, root)}
        | {f"setting_{name}": value for name, value in (outcome.swept | run.flags).items()}
        for s in standings
        for stage, outcome, run in s.trials()
    ]
    for name, rows in [
        ("results", results),
        ("configurations", configurations),
        ("trials", trials),
    ]:
        _write_csv(root / f"{name}.csv", rows)


def _summary_row(standing: Standing, outcome: Outcome, metrics: Sequence[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"arm": standing.name, "condition": standing.condition}
    row |= {"runs": len(outcome.runs), "finished": len(outcome.finished)}
    for metric in (*metrics, "megabytes"):
        row[f"{metric}_mean"], row[f"{metric}_std"] = outcome.spread(metric)
    row |= {metric: largest(outcome, metric) for metric in ("epsilon", "delta", "rounds")}
    return row | {f"setting_{name}": value for name, value in outcome.swept.items()}


def largest(outcome: Outcome, metric: str) -> float | None:
    """A mean epsilon would understate some run's."""
    found = [run.summary.get(metric) for run in outcome.finished]
    return max((value for value in found if value is not None), default=None)


def _write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row)) or ["arm", "condition"]
    names.sort(key=lambda name: name.startswith("setting_"))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([_cell(row.get(name)) for name in names] for row in rows)
    write_text(path, text.getvalue())


def _cell(value: Any) -> str:
    if value is None or values.is_number(value):
        return "" if value is None else values.shown(value)
    return as_spreadsheet_text(values.shown(value))


def results_table(standings: Sequence[Standing]) -> list[list[str]]:
    """The first row of each table holds its headings."""
    columns = {}
    for measure in measures_of(standings):
        columns[measure.test] = f"test {measure.title}"
        if any(o.spread(measure.baseline)[0] is not None for s in standings for o in s.reported):
            columns[measure.baseline] = "trivial baseline"
        of_what = f" ({measure.client_metric})" * (measure.client_metric != measure.metric)
        columns[measure.worst_tenth] = f"worst tenth{of_what}"
        columns[measure.validation] = f"validation {measure.title}"
    costs = ("epsilon", "rounds", "megabytes", "runs")
    rows = [["arm", "condition", *columns.values(), *costs, "settings"]]
    for standing in standings:
        for outcome in standing.reported:
            epsilon, megabytes = largest(outcome, "epsilon"), outcome.spread("megabytes")[0]
            unspent = "none" if outcome.finished else _MISSING
            rows.append(
                [
                    standing.name,
                    standing.condition,
                    *(_mean(outcome, key) for key in columns),
                    unspent if epsilon is None else f"{round_up(epsilon, 2):.2f}",
                    str(largest(outcome, "rounds") or _MISSING),
                    _MISSING if megabytes is None else f"{megabytes:,.1f}",
                    _count(outcome),
                    values.described(outcome.swept),
                ]
            )
    return _without_blank_columns(rows)


def differences_table(standings: Sequence[Standing]) -> list[list[str]]:
    """Lists the methods that could be tested against the best of their condition."""
    rows = [["condition", "method", "behind the best by", "p", "the seeds tell them apart"]]
    for measure in measures_of(standings):
        for condition, entries in differences.by_condition(standings, measure).items():
            for entry in (entry for entry in entries if entry.p_value is not None):
                gap = measures.shown(measure.test, entry.behind).replace("%", " points")
                verdict = "yes" if entry.is_worse else "no"
                rows.append([condition, entry.method, gap, f"{entry.p_value:.2g}", verdict])
    return _without_blank_columns(rows)


def search_table(standing: Standing) -> list[list[str]]:
    """Best first, and without test metrics, which would invite choosing by them."""
    names = list(standing.grid[0].swept)
    measure = measures_of([standing])[0]
    rows = [[*names, f"validation {measure.title}", "runs", "chosen"]]
    for outcome in sorted(standing.grid, key=lambda outcome: -outcome.score):
        rows.append(
            [
                *(values.shown(outcome.swept[name]) for name in names),
                _mean(outcome, measure.validation),
                _count(outcome),
                "yes" if outcome is standing.chosen else "",
            ]
        )
    return _without_blank_columns(rows)


def trouble_table(root: Path, standings: Sequence[Standing]) -> list[list[str]]:
    """Lists the runs that failed or have not finished."""
    rows = [["arm", "settings", "seed", "status", "folder", "cause"]]
    for standing in standings:
        for _, outcome, run in standing.trials():
            if run.status != FINISHED:
                settings, seed = values.described(outcome.swept), run.seed
                place = os.path.relpath(run.path, root)
                row = [standing.title, settings, "" if seed is None else str(seed), run.status]
                rows.append([*row, place, run.error[:300]])
    return _without_blank_columns(rows)


def _mean(outcome: Outcome, key: str) -> str:
    mean, stddev = outcome.spread(key)
    if mean is None:
        return _MISSING
    return measures.shown(key, mean, None if "baseline" in key and not stddev else stddev)


def _count(outcome: Outcome) -> str:
    finished, runs = len(outcome.finished), len(outcome.runs)
    return str(runs) if finished == runs else f"{finished} of {runs}"


def _without_blank_columns(rows: list[list[str]]) -> list[list[str]]:
    kept = [i for i in range(len(rows[0])) if any(row[i] for row in rows[1:])]
    return [[row[i] for i in kept] for row in rows] if rows[1:] else []
