"""Finds, by the units' votes, what each column holds and how numbers and dates are written."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells, Content
from tff_adaptive.data.release import Release
from tff_adaptive.data.rows import Rows
from tff_adaptive.data.schema import Column, Kind, Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.units import Units
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables.names import plain
from tff_adaptive.targets import Target

# Text under these names is for people to read. Numbers and dates under them are features.
_ANNOTATION = re.compile(
    r"(remark|note|comment|description|file|filename|filepath|path|url|date|datetime|timestamp)s?"
)
# The least share of words that makes categories of numbers, and of counts such as 0, 1, 2 and 3+.
_AMONG_NUMBERS, _AMONG_COUNTS = 0.15, 0.02
_KEYS_PER_UNIT = 1024


def keys(rows: Rows, units: Units, release: Release, named: Collection[str]) -> list[int]:
    """Returns the columns of a source without a header that enough units have, or flags name."""
    if not release.stddev:
        return list(range(len(rows.names)))
    order = sorted(range(len(rows.names)), key=rows.names.__getitem__)
    holders = [np.flatnonzero(units.holding(rows.inputs[i].filled)) for i in order]
    codes = np.repeat(np.arange(len(order)), list(map(len, holders)))
    chosen = set(release.names([(np.concatenate(holders), codes)], _KEYS_PER_UNIT)[0].tolist())
    return [i for code, i in enumerate(order) if code in chosen or rows.names[i] in named]


def declared(names: Sequence[str], wanted: Sequence[str], flag: str) -> set[str]:
    """Returns the columns that a flag says hold categories."""
    found = set()
    with Problems() as problems:
        for name in wanted:
            with problems.collecting():
                found.add(names[naming.position(names, name, flag, "the list of features")])
    return found


def vote(cells: Cells, units: Units, release: Release) -> Content:
    """Returns what a column holds: numbers, dates, words or prose, or a gap if that is unclear."""
    counts, numbers, dates, words, prose = release.vote(units.of_row, cells.contents, 5)
    # Two of the totals are added, and noise must seldom make a column of numbers anything else.
    margin = 3 * np.sqrt(2) * release.deviation
    filled, text = counts + numbers + dates + words + prose, words + prose
    if dates > max(counts + numbers, text, 3 * release.deviation):
        return Content.DATE
    share = _AMONG_COUNTS if numbers + dates < 0.05 * counts + margin else _AMONG_NUMBERS
    if text > max(margin, share * filled):
        return Content.PROSE if prose > words else Content.WORD
    return Content.NUMBER if counts + numbers > margin else Content.GAP


def text_column(
    names: Sequence[str], found: Sequence[Content], settings: DataSettings
) -> str | None:
    """Returns the column that is the text, if the columns are text and not a table."""
    if settings.predicts is not Target.CLASS or Content.NUMBER in found or Content.DATE in found:
        return None
    for name, kind in zip(names, found, strict=True):
        if kind == Content.PROSE and (naming.has_role(name, naming.TEXT) or len(names) == 1):
            return name
    return None


def as_columns(
    names: Sequence[str], found: Sequence[Content], categorical: Collection[str]
) -> tuple[Column, ...]:
    """Returns the columns that are features."""
    columns = []
    for name, kind in zip(names, found, strict=True):
        is_numeric = kind in (Content.NUMBER, Content.DATE)
        if name in categorical:
            columns.append(Column(name, "category"))
        elif is_numeric or not _ANNOTATION.fullmatch(plain(name)):
            own: Kind = "category" if kind >= Content.WORD else "number"
            columns.append(Column(name, "date" if kind == Content.DATE else own))
    return tuple(columns)


def styles(
    schema: Schema, rows: Rows, units: Units, settings: DataSettings, release: Release
) -> Schema:
    """Returns the schema with its decimal mark and the order of its dates."""
    cells = {} if rows.is_packed else dict(zip(rows.names, rows.inputs, strict=True))
    numbers, dates = (
        {c.name: cells[c.name] for c in schema.columns if c.kind == kind and c.name in cells}
        for kind in ("number", "date")
    )
    if schema.predicts is Target.NUMBERS:
        numbers |= {name: each for name, each in rows.labels.items() if not each.lengths.any()}
    if numbers and settings.decimal_mark == "auto":
        is_comma = _style(
            numbers,
            Cells.marks,
            rows,
            units,
            release.part("decimal mark", 0.5),
            "--decimal_mark=point or --decimal_mark=comma",
            usual=int(rows.format == ";"),
            # Only beside semicolons is 1.234 in doubt too.
            is_doubtful=lambda cell: "," in cell or rows.format == ";",
        )
        schema = dataclasses.replace(schema, decimal_mark="comma" if is_comma else "point")
    if dates and settings.date_order == "auto":
        advice = "--date_order=day or --date_order=month, for the one that comes first"
        of_order = release.part("date order", 0.5)
        is_month = _style(dates, Cells.date_orders, rows, units, of_order, advice, usual=1)
        schema = dataclasses.replace(schema, date_order="month" if is_month else "day")
    return schema


def _style(
    columns: dict[str, Cells],
    judge: Callable[[Cells], np.ndarray],
    rows: Rows,
    units: Units,
    release: Release,
    advice: str,
    usual: int,
    is_doubtful: Callable[[str], bool] = bool,
) -> int:
    """Returns which of two styles the cells show. Refuses if it matters and none shows it."""
    held, example = np.zeros((3, len(units)), int), ""
    for name, cells in columns.items():
        answers = judge(cells)
        if (doubtful := answers == 2).any():
            texts, codes = cells.texts
            doubtful[doubtful] = [is_doubtful(texts[code]) for code in codes[doubtful].tolist()]
        if doubtful.any() and not example:
            row = int(np.argmax(doubtful))
            example = f"{rows.place(row)}, column {name!r}: {texts[codes[row]].strip()!r}"
        held += [units.holding(each) for each in (answers == 0, answers == 1, doubtful)]
    own = np.select([held[0] > held[1], held[1] > held[0], held[2] > 0], [0, 1, 2], -1)
    votes, noise = release.vote(np.arange(len(units)), own, 3), release.deviation
    if votes[1 - usual] - votes[usual] > 3 * noise and votes[1 - usual] > 3.5 * noise:
        return 1 - usual
    if votes[2] > 4 * noise and votes[usual] <= 2 * noise and example:
        raise UserError(f"{example} can be read in two ways. Give {advice}.")
    return usual
