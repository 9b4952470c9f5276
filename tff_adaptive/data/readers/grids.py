"""Examples from a table of text cells: a CSV or TSV file, or a worksheet."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.examples import Coded, Examples, Place
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import texts
from tff_adaptive.data.readers.table import Table
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables import delimited, numerals, typed
from tff_adaptive.tables.grid import Grid, TextTable, find_table
from tff_adaptive.tables.names import cleaned, plain

_BLOCK_CELLS = 1 << 22
_KAGGLE_WIDTH = 1 + 28 * 28
_DECIMAL_COMMA = re.compile(r"(-?\d+),(\d+)")


def read(path: Path, source: str, inputs: Inputs) -> Examples:
    """Reads the text file at `path`, which messages call `source`."""
    return read_grid(delimited.read_grid(path, source), inputs)


def read_grid(grid: Grid, inputs: Inputs) -> Examples:
    """Finds the table among the cells, gives its columns their roles, and reads them."""
    settings = inputs.settings
    of_model = () if inputs.labelled else inputs.feature_names
    known = {plain(name) for name in of_model if not name.isdecimal()}

    def is_key(cell: str) -> bool:
        if (texts.is_asked_for(settings) or inputs.vocabulary) and texts.marks_header(
            cell, settings
        ):
            return True
        return naming.names_label(cell, settings) or plain(cell) in known

    text = find_table(grid, is_key, lambda cell: naming.names_role(cell) or plain(cell) in known)
    if not any(map(is_key, text.names)):
        text = find_table(grid, lambda cell: texts.marks_header(cell, settings), naming.names_role)
    source = text.source
    if not len(text.lines):
        raise UserError(f"{source} has a header but no examples.")
    if texts.holds_text(text.names, [column[0].as_py() for column in text.columns], inputs):
        return texts.read_table(text, inputs)
    size = len(of_model) or math.prod(settings.shape_of_images or ())
    if not text.has_header and not inputs.labelled and len(text.names) != size + 1:
        if len(text.names) == size:
            own = list(of_model) or [f"pixel{i}" for i in range(size)]
            text = dataclasses.replace(text, names=own)
    elif not text.has_header and not settings.label_column:
        _check_label_is_first(text, settings)
        text = dataclasses.replace(text, names=["label", *text.names[1:]])
    table = Table(text.names, [column[0].as_py() for column in text.columns], source, inputs)
    layout = table.layout
    if text.totals and 0 not in layout.labels and inputs.labelled:
        # They would pass for examples of a client called Total.
        lines = " and ".join(map(str, text.totals[:10]))
        raise UserError(f"{source}, line {lines} is a row of totals. Remove it.")
    inputs.consulted.add("decimal_mark")
    mark, is_regression = settings.decimal_mark, settings.task == "regression"
    if mark == "auto":
        advice = "Give --decimal_mark=point or --decimal_mark=comma."
        mark = typed.decimal_mark(text, layout.features + layout.labels * is_regression, advice)

    def names(column: int) -> Coded:
        cells, codes = typed.coded(text.columns[column])
        return Coded([_name(cleaned(c), mark, column in layout.labels) for c in cells], codes)

    # The places outlive this call, so they must not keep the cells in memory.
    place = dataclasses.replace(text, columns=[]).place
    features = _feature_blocks(text, layout.features, mark, place)
    table.add(names, place, features=features, text=text.columns.__getitem__, mark=mark)
    examples = table.finish()
    name = Path(source).name.lower()
    kaggle = not text.has_header and len(text.names) == _KAGGLE_WIDTH and layout.features[0] == 1
    if kaggle and ("emnist" in name or "mnist" not in name):
        why = "a label and 784 pixels with no header is the layout of Kaggle's EMNIST"
        return dataclasses.replace(examples, transposed=why)
    return examples


def _check_label_is_first(text: TextTable, settings: DataSettings) -> None:
    """Only a file of images may leave out both its header and `--label_column`."""
    width = len(text.names)
    if width != _KAGGLE_WIDTH and not settings.shape_of_images:
        raise UserError(
            f"{text.source} has no header. Add one, or give the columns by number, as in "
            f"--label_column={width} --client_column=1."
        )
    # A corner pixel is always background. A file that starts with one has its labels last.
    first, last = (set(map(cleaned, text.columns[end][:20].to_pylist())) for end in (0, -1))
    if any(first <= same and not last <= same for same in ({"0", "0.0"}, {"255", "255.0"})):
        raise UserError(
            f"{text.source} has no header, and its labels seem not to come first. Give "
            f"--label_column=1 or --label_column={width}."
        )


def _name(cell: str, mark: str, is_label: bool) -> str:
    """Reads `2,0` as 2.0, so that it names the same class or client as `2`."""
    match = _DECIMAL_COMMA.fullmatch(cell)
    if not match or (len(match[2]) == 3 and mark != "comma"):
        return cell
    return f"{match[1]}.{match[2]}" if is_label or match[2] == "0" else cell


def _feature_blocks(
    text: TextTable, columns: Sequence[int], mark: str, place: Place
) -> Iterator[tuple[np.ndarray, Place]]:
    """Yields the features as numbers. At the end, refuses every column that has anything else."""
    step = max(1, _BLOCK_CELLS // len(columns))
    bad: dict[int, list[np.ndarray]] = {}
    for start in range(0, len(text.lines), step):
        with contextlib.suppress(ValueError):  # Pixels are mostly bytes, which are read faster.
            levels = [text.columns[i].slice(start, step).cast("uint8").to_numpy() for i in columns]
            yield np.array(levels).T.copy(), lambda row, start=start: place(start + row)  # type: ignore[misc]
            continue
        block = np.array([typed.numbers(text.columns[i].slice(start, step), mark) for i in columns])
        unfit = ~(np.abs(block) <= np.finfo(np.float32).max)
        for i in np.flatnonzero(unfit.any(axis=1)):
            bad.setdefault(columns[i], []).append(start + np.flatnonzero(unfit[i]))
        if not bad:
            yield block.T, lambda row, start=start: place(start + row)  # type: ignore[misc]
    with Problems() as problems:
        for column in sorted(bad):
            rows = np.concatenate(bad[column])
            where = f"{place(rows[0])}, column {text.names[column]!r}"
            error = numerals.refusal(where, text.columns[column][rows[0]].as_py(), mark)
            problems.add(
                f"{error}" + f" The column has {len(rows):,} such cells." * (len(rows) > 1)
            )
