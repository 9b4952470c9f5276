"""Numbers as people and programs write them."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import cleaned

_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MARKS = {"point": ".", "comma": ","}
_SPACING = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c", "--+.,")  # Minus, and full-width forms.
# Accountants write (1.50) or 1.50- for -1.50. A lone 65- may be an age group.
_ACCOUNTING = re.compile(r"\(([\d.,].*)\)|(\d.*[.,]\d+)-")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}{_SPACING}]\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_TO_PYTHON = {
    "point": str.maketrans("", "", "," + _SPACING),
    "comma": str.maketrans(",", ".", "." + _SPACING),
}


def parse(text: str, mark: str) -> float | None:
    """Returns the number that `text` is when decimals follow a point or a comma, if it is one."""
    text = cleaned(text).translate(_SIGNS)
    if text.endswith((")", "-")) and (negative := _ACCOUNTING.fullmatch(text)):
        text = f"-{negative[1] or negative[2]}"
    if _PATTERNS[mark].fullmatch(text):
        return float(text.translate(_TO_PYTHON[mark]))
    return _WORDS.get(text.lower())


def as_text(cell: Any) -> str:
    """Returns a typed cell as a CSV file would have it, so that the formats cannot disagree."""
    if not isinstance(cell, float):
        return "" if cell is None else str(cell)
    text = repr(cell).removesuffix(".0")
    # A fourth decimal keeps 1.234 from being read as 1234 beside text with decimal commas.
    return text + "0" * (text[-4:-3] == "." and "e" not in text)


def is_number(text: str) -> bool:
    """Whether `text` is a number in either style."""
    return parse(text, "point") is not None or parse(text, "comma") is not None


def decimal_mark(
    cells: Iterable[str], separator: str | None, place: Callable[[str], str], advice: str
) -> str:
    """Returns the style that a table's cells show. Refuses to guess what 1,234 means.

    Args:
        separator: The table's. Only beside semicolons is 1.234 in doubt too.
        place: Says where a cell is.
        advice: How the user can settle a doubt.
    """
    doubtful = ""
    for cell in cells:
        if "." in cell or "," in cell:
            fits = [mark for mark in _MARKS if parse(cell, mark) is not None]
            if len(fits) == 1:
                return fits[0]
            if fits and (not doubtful or "," in cell):
                doubtful = cell
    if not doubtful or (separator != ";" and "." in doubtful):
        return "point"
    raise UserError(
        f"{place(doubtful)}: {doubtful.strip()!r} could be {parse(doubtful, 'point'):g} or "
        f"{parse(doubtful, 'comma'):g}. {advice}"
    )


def is_missing(text: str) -> bool:
    """Whether a cell is empty, or says that its value is unknown."""
    return cleaned(text).lower() in ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")


def refusal(place: str, cell: Any, mark: str = "point") -> UserError:
    """Returns the error for a feature that is not a number."""
    text = "" if cell is None else cleaned(str(cell))
    if is_missing(text):
        return UserError(
            f"{place}: the value is missing (found {text!r}). Fill it in with a public constant, "
            "remove the example, or give the column to --ignore_columns."
        )
    if parse(text, mark) is not None or text.lower().lstrip("+-") in ("inf", "infinity"):
        return UserError(f"{place}: {text[:40]!r} is not finite in float32. Correct it.")
    if is_number(text):
        return UserError(
            f"{place}: {text!r} is not a number with a decimal {mark}. Write all numbers alike, "
            "and see --decimal_mark."
        )
    return UserError(
        f"{place}: {text[:40]!r} is not a number. Correct it; or, if the "
        "column is not a feature, name it with --client_column or --ignore_columns."
    )


def stacked(cells: Any, place: Callable[[int], str], *, single: bool = False) -> np.ndarray:
    """Returns cells that are equally shaped arrays, or `single` numbers, as one array."""
    with contextlib.suppress(ValueError):
        array = np.asarray(cells)
        if array.dtype.kind in "biuf" and (array.ndim == 1 or not single):
            return array
    rows: list[np.ndarray] = []
    for row, cell in enumerate(cells):
        rows.append(_numbers(cell, place(row)))
        wanted = () if single else rows[0].shape
        if rows[-1].shape != wanted:
            raise UserError(
                f"{place(row)}: the shape is {rows[-1].shape}, but earlier examples have "
                f"{wanted}. All must be alike."
            )
    return np.stack(rows)


def _numbers(cell: Any, place: str) -> np.ndarray:
    values = np.array(cell, object)
    numbers = np.empty(values.shape)
    for index, value in np.ndenumerate(values):
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        # With nothing to say which style a lone "1,234" has, a comma is refused.
        number = None if "," in text else parse(text, "point")
        if number is None:
            raise refusal(
                place + "".join(f"[{i}]" for i in index), "null" if value is None else text
            )
        numbers[index] = number
    return numbers
