"""The report's tables, as CSV and as Markdown."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tff_adaptive.files import write_text
from tff_adaptive.privacy.accounting import round_up
from tff_adaptive.sweep import values
from tff_adaptive.sweep.runs import FIGURES, FINISHED
from tff_adaptive.sweep.standings import Outcome, Standing

_AVERAGED = ("validation_accuracy", "test_accuracy", "test_worst_tenth_accuracy", "megabytes")
_MISSING = "-"


def write_csv_files(root: Path, standings: Sequence[Standing]) -> None:
    results = [_summed_up(s, outcome) for s in standings for outcome in s.reported]
    configurations = [
        _summed_up(s, outcome) | {"chosen": outcome is s.chosen}
        for s in standings
        for outcome in s.grid
    ]
    trials = [
        {"arm": s.name, "condition": s.condition, "stage": stage, "seed": run.seed}
        | {"status": run.status}
        | {name: run.summary.get(name) for name in FIGURES}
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


def _summed_up(standing: Standing, outcome: Outcome) -> dict[str, Any]:
    row: dict[str, Any] = {"arm": standing.name, "condition": standing.condition}
    row |= {"runs": len(outcome.runs), "finished": len(outcome.finished)}
    for figure in _AVERAGED:
        row[f"{figure}_mean"], row[f"{figure}_std"] = outcome.spread(figure)
    row |= {figure: largest(outcome, figure) for figure in ("epsilon", "delta", "rounds")}
    return row | {f"setting_{name}": value for name, value in outcome.swept.items()}


def largest(outcome: Outcome, figure: str) -> float | None:
    """A mean epsilon would understate some run's."""
    found = [run.summary.get(figure) for run in outcome.finished]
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
    text = one_line(values.shown(value))
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def results_table(standings: Sequence[Standing]) -> list[list[str]]:
    """The first row of each table holds its headings."""
    rows = [
        [
            *("arm", "condition", "test accuracy", "worst tenth", "validation accuracy"),
            *("epsilon", "rounds", "megabytes", "runs", "settings"),
        ]
    ]
    for standing in standings:
        for outcome in standing.reported:
            epsilon, megabytes = largest(outcome, "epsilon"), outcome.spread("megabytes")[0]
            unspent = "none" if outcome.finished else _MISSING
            rows.append(
                [
                    standing.name,
                    standing.condition,
                    _percent(outcome, "test_accuracy"),
                    _percent(outcome, "test_worst_tenth_accuracy"),
                    _percent(outcome, "validation_accuracy"),
                    unspent if epsilon is None else f"{round_up(epsilon, 2):.2f}",
                    str(largest(outcome, "rounds") or _MISSING),
                    _MISSING if megabytes is None else f"{megabytes:,.1f}",
                    _count(outcome),
                    values.described(outcome.swept),
                ]
            )
    return _without_blank_columns(rows)


def search_table(standing: Standing) -> list[list[str]]:
    """Best first, and without test figures, which would invite choosing by them."""
    names = list(standing.grid[0].swept)
    rows = [[*names, "validation accuracy", "runs", "chosen"]]
    for outcome in sorted(standing.grid, key=lambda outcome: -outcome.score):
        rows.append(
            [
                *(values.shown(outcome.swept[name]) for name in names),
                _percent(outcome, "validation_accuracy"),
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


def _percent(outcome: Outcome, figure: str) -> str:
    mean, deviation = outcome.spread(figure)
    if mean is None:
        return _MISSING
    return f"{mean:.2%}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")


def _count(outcome: Outcome) -> str:
    finished, runs = len(outcome.finished), len(outcome.runs)
    return str(runs) if finished == runs else f"{finished} of {runs}"


def _without_blank_columns(rows: list[list[str]]) -> list[list[str]]:
    kept = [i for i in range(len(rows[0])) if any(row[i] for row in rows[1:])]
    return [[row[i] for i in kept] for row in rows] if rows[1:] else []


def markdown(rows: Iterable[Sequence[str]], escape: bool = True) -> str:
    """Returns a table whose columns line up in plain text too."""
    cells = [[escaped(cell) if escape else one_line(cell) for cell in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in cells)
    return "\n".join(f"| {line} |" for line in lines) if widths else ""


def escaped(text: str) -> str:
    """Keeps text from acting as Markdown. An underscore inside a word never does."""
    special = r"[\\`*\[\]<>|&$~#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(special, r"\\\g<0>", one_line(text))


def one_line(text: str) -> str:
    """Returns text with no line break, control character or undecodable byte."""
    return "".join(c if c.isprintable() else " " for c in text).strip()
