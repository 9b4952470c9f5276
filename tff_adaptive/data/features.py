"""Reads a table's columns, or an array of any shape, as a schema says.

A gap, and a cell that is not of its column's kind, becomes NaN. A category becomes its position
among all the column's sorted names, which are as secret as the data.
"""

import decimal
import math
import re
from collections.abc import Sequence

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import naming, pixels
from tff_adaptive.data.cells import Cells, Content
from tff_adaptive.data.rows import Rows, blocks, line_up
from tff_adaptive.data.schema import Column, Schema, positions
from tff_adaptive.data.settings import constants
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import as_name, cleaned, listed
from tff_adaptive.tables.numerals import TRUTHS

Categories = dict[int, tuple[str, ...]]
# A typed number with three decimals is given a fourth, so that it cannot be read as thousands.
_PADDED = re.compile(r"(-?\d+\.\d{3})0")


def category_name(cell: str) -> str:
    """Returns a category as it is written, but that 7.0 is 7 and Yes is yes. A gap is empty."""
    text = as_name(cleaned(cell))[: limits.NAME_LENGTH]
    if numerals.is_missing(text) and text.lower() != "none":
        return ""
    if padded := _PADDED.fullmatch(text):
        return padded[1]
    return text.lower() if text.lower() in TRUTHS else text


def code_name(cell: str, mark: str) -> str:
    """Returns one spelling for a code, such that 7, 7.0 and 007 agree. None is a gap too."""
    text = as_name(cleaned(cell))
    if numerals.is_missing(text):
        return ""
    if text.isascii() and text.isdecimal():  # A long code has more digits than a float keeps.
        return text.lstrip("0") or "0"
    number = None if text.lower() in TRUTHS else numerals.parse(text, mark)
    if number is None or not np.isfinite(number):
        return text.lower() if text.lower() in TRUTHS else text
    return as_name(format(decimal.Decimal(repr(number + 0.0)), "f"))


def column_names(rows: Rows) -> Sequence[str]:
    """Returns the names of the columns that may be features."""
    if not rows.is_packed:
        return rows.names
    return rows.feature_names or positions(math.prod(pixels.example_shape(rows)))


def _array(rows: Rows) -> np.ndarray:
    """Returns a packed column as one array. One that is memory-mapped stays so."""
    pixels.example_shape(rows)
    parts = [part[:] for _, part in pixels.parts(rows)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _order(rows: Rows, schema: Schema, labelled: bool) -> list[int | None]:
    """Returns where each of the schema's columns is. In JSON, a missing one is all gaps."""
    own, wanted = column_names(rows), [column.name for column in schema.columns]
    found = line_up(own, wanted)
    lacking = [name for name, i in zip(wanted, found, strict=True) if i is None]
    extra = [own[i] for i in sorted(set(range(len(own))) - set(found))]
    is_named = rows.has_header and own != positions(len(own)) and schema.feature_names
    if lacking and len(own) == len(wanted) and (not is_named or len(lacking) == len(own)):
        if is_named:
            warn(
                f"{rows.source} has none of the model's columns {listed(wanted)}, so its own "
                f"{listed(own)} were taken in their order."
            )
        return list(range(len(own)))
    if (lacking or extra) and not is_named and rows.is_packed:
        raise UserError(f"The model takes {len(wanted):,} features, and there are {len(own):,}.")
    if lacking and (not rows.is_open or rows.is_packed or len(lacking) == len(wanted)):
        raise UserError(
            f"{rows.source} lacks the model's columns {listed(lacking, 100)}. Add them"
            + (f", or rename {listed(extra, 100)}." if extra else ".")
        )
    if lacking:
        warn(f"No record of {rows.source} has {listed(lacking)}, so these are gaps.")
    extra = [name for name in extra if name not in (*schema.ignored_columns, rows.unsure_split)]
    if extra and labelled:
        warn(f"The model does not take the columns {listed(extra)}, so they were left out.")
    return found


def read(rows: Rows, schema: Schema, *, labelled: bool = True) -> tuple[np.ndarray, Categories]:
    """Returns float32 features, and the names in each column of categories by its position."""
    if not rows.is_packed and schema.form == "array":
        rows_of_numbers = [cells.numbers(schema.decimal_mark) for cells in rows.inputs]
        x, order = np.stack(rows_of_numbers, axis=1), []
    else:
        order = _order(rows, schema, labelled) if schema.form == "table" else []
        x = _array(rows) if rows.is_packed else np.empty((len(rows), 0))
    categories: Categories = {}
    if schema.form == "array":
        if x[0].size != math.prod(schema.shape) or (x.ndim > 2 and x.shape[1] != schema.shape[0]):
            raise UserError(
                f"The model takes examples of shape {schema.shape}, and {rows.source} has "
                f"{x.shape[1:]}."
            )
        return _scaled(x.reshape(len(x), *schema.shape), rows, schema), categories
    x = x.reshape(len(x), -1)
    if rows.is_packed and not any(column.is_categorical for column in schema.columns):
        return _scaled(x if order == list(range(x.shape[1])) else x[:, order], rows, schema), {}
    limits.check_memory(rows.source, 8 * len(rows) * len(order))
    table = np.full((len(order), len(rows)), np.nan)
    coded = {}
    for i, (column, own) in enumerate(zip(schema.columns, order, strict=True)):
        cells = Cells.gaps(len(rows))
        if own is not None:
            cells = Cells.of(x[:, own]) if rows.is_packed else rows.inputs[own]
        if column.is_categorical:
            categories[i], coded[i] = _categories(cells, column, schema)
        else:
            table[i] = _numbers(cells, column, rows, schema)
    features = _scaled(table.T, rows, schema)
    for i, codes in coded.items():
        features[:, i] = codes
    return features, categories


def _categories(cells: Cells, column: Column, schema: Schema) -> tuple[tuple[str, ...], np.ndarray]:
    texts, codes = cells.texts
    if column.kind == "code":
        own = [code_name(text, schema.decimal_mark) for text in texts]
    else:
        own = list(map(category_name, texts))
    names = sorted(set(own) - {""})
    position = {name: i for i, name in enumerate(names)} | {"": np.nan}
    return tuple(names), np.array([position[name] for name in own], np.float32)[codes]


def _numbers(cells: Cells, column: Column, rows: Rows, schema: Schema) -> np.ndarray:
    is_date = column.kind == "date"
    values = cells.days(schema.date_order) if is_date else cells.numbers(schema.decimal_mark)
    if (
        np.isnan(values).any()
        and (unfit := np.isnan(values) & (cells.contents >= Content.COUNT)).any()
    ):
        row, texts = int(np.argmax(unfit)), cells.texts
        warn(
            f"{rows.place(row)}, column {column.name!r}: {texts.values[texts.codes[row]][:40]!r} "
            f"is not a {'date' if is_date else 'finite number'}. The column has "
            f"{np.count_nonzero(unfit):,} such cells, which were read as gaps. If it holds "
            f"categories, give --categorical_columns={naming.as_flag_value([column.name])}."
        )
    return values


def warn_of_date_order(rows: Rows, schema: Schema) -> None:
    """Warns of dates that can be read in two ways, unless the others all show the schema's."""
    dates = [column.name for column in schema.columns if column.kind == "date"]
    found = [i for i in line_up(rows.names, dates) if i is not None]
    answers = [rows.inputs[i].date_orders() for i in found]
    shown = set(np.unique(answers)) - {-1}
    if 2 in shown and shown != {2, ("day", "month").index(schema.date_order)}:
        column, row = np.argwhere(np.array(answers) == 2)[0]
        texts = rows.inputs[found[column]].texts
        other = "day" if schema.date_order == "month" else "month"
        warn(
            f"{rows.place(row)}: dates such as {texts.values[texts.codes[row]]!r} were read with "
            f"the {schema.date_order} first, as the schema says. If the {other} comes first in "
            f"this file, give --date_order={other}."
        )


def _scaled(x: np.ndarray, rows: Rows, schema: Schema) -> np.ndarray:
    """Returns float32 after the public constants. An array that needs no change is not copied."""
    offset, scale = public_constants(schema, x.shape[1:])
    is_scaled = offset.any() or (scale != 1).any()
    if x.dtype == np.float32 and not is_scaled and all(np.isfinite(x[b]).all() for b in blocks(x)):
        return x
    limits.check_memory(rows.source, 4 * x.size)
    features, rounded, unfit = np.empty(x.shape, np.float32), 0, 0
    for some in blocks(x):
        with np.errstate(over="ignore"):
            # Rounding first gives the same result whether the file had 32 or 64 bits.
            single = x[some].astype(np.float32)
            features[some] = (single - offset) / scale if is_scaled else single
        large = (np.abs(single) >= 2**24) & np.isfinite(single)
        rounded += np.count_nonzero(single[large] != x[some][large])
        gaps = ~np.isfinite(features[some])
        unfit += np.count_nonzero(gaps if x.ndim > 2 else np.isinf(features[some]))
        # Only a table can have gaps. NaN has many bit patterns, and examples are hashed by bits.
        features[some][gaps] = 0 if x.ndim > 2 else np.nan
    if rounded:
        warn(f"{rounded:,} values above 16,777,216 were rounded, as float32 keeps seven digits.")
    if unfit:
        what = "0" if x.ndim > 2 else "gaps"
        warn(
            f"{unfit:,} values of {rows.source} are not finite in float32, and were read as {what}."
        )
    return features


def public_constants(schema: Schema, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns `--feature_offset` and `--feature_scale` for examples of `shape`."""
    names = [column.name for column in schema.columns] or positions(shape[-1])
    return (
        _constants("feature_offset", schema.feature_offset, names, shape, 0.0),
        _constants("feature_scale", schema.feature_scale, names, shape, 1.0),
    )


def _constants(
    flag: str, items: Sequence[str], names: Sequence[str], shape: tuple[int, ...], default: float
) -> np.ndarray:
    """Returns a constant for each position along the last axis, or for each value."""
    pairs = constants(flag, items)
    found = np.full(len(names), default)
    if pairs and pairs[0][0]:
        for name, value in pairs:
            found[naming.position(names, name, flag, "the list of features")] = value
    elif len(pairs) in (1, len(names)):
        found[:] = [value for _, value in pairs]
    elif len(pairs) == math.prod(shape):
        return np.reshape([value for _, value in pairs], shape)
    elif pairs:
        raise UserError(
            f"--{flag} has {len(pairs)} numbers for {len(names)} features "
            f"({listed(names)}). Give one for all, one for each, or NAME=VALUE pairs."
        )
    return found
