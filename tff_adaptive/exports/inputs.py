"""What an exported model takes, and how it reads a table's categories."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np

from tff_adaptive.data import features
from tff_adaptive.data.labels import finder
from tff_adaptive.data.schema import Column, Schema
from tff_adaptive.tables import numerals

UNKNOWN = -1.0
_FORMS: list[Callable[[str], str]] = [str, str.lower, str.upper, str.title, str.capitalize]
_FORMS.append("{}.0".format)


@dataclasses.dataclass(frozen=True)
class Input:
    """One input, of which `shape` leaves out the batch.

    Attributes:
      spellings: For a column of strings, each one's position among the categories, or NaN for a
        gap. Any other string is `UNKNOWN`.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] = (1,)
    spellings: Mapping[str, float] | None = None


def inputs_of(schema: Schema) -> list[Input]:
    if schema.form == "text":
        return [Input("input_ids", "int64", schema.shape)]
    if images := schema.images:
        are_bytes = images.black >= 0 and 1 < images.white <= 255
        return [Input("images", "uint8" if are_bytes else "float32", schema.shape)]
    if not schema.feature_names and not any(each.is_categorical for each in schema.columns):
        return [Input("features", "float32", schema.shape)]
    return [
        Input(column.name, "string", spellings=_spellings(column, schema.decimal_mark))
        if column.is_categorical and numeric_codes(column) is None
        else Input(column.name, "float32")
        for column in schema.columns
    ]


def numeric_codes(column: Column) -> list[float] | None:
    """Returns a column's codes as numbers, if they all are ones that float32 tells from others."""
    names = column.categories or ()
    if column.kind != "code" or not names or not all(map(numerals.is_number, names)):
        return None
    try:
        numbers = list(map(float, names))
    except ValueError:
        return None
    is_exact = all(abs(n) < 2**24 and float(str(np.float32(n))) == n for n in numbers)
    return numbers if is_exact else None


def _spellings(column: Column, mark: str) -> dict[str, float]:
    """A graph can only look strings up, so it gets the usual forms, each as `predict` reads it."""
    known = column.categories or ()
    position, exact = finder(known), {name: i for i, name in enumerate(known)}

    def read(cell: str) -> float:
        is_code = column.kind == "code"
        name = features.code_name(cell, mark) if is_code else features.category_name(cell)
        return float(exact.get(name, -1) if is_code else position(name)) if name else math.nan

    forms = itertools.product(
        (*known, *sorted(numerals.MISSING), "NaN"), _FORMS, ("{}", " {}", "{} ")
    )
    cells = dict.fromkeys(spaced.format(case(name)) for name, case, spaced in forms)
    return {cell: value for cell in cells if (value := read(cell)) != UNKNOWN}
