"""Numbers as people and programs write them."""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import cleaned

TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "-nan", "+nan", "null", "none", "?", "-"}
_MARKS = {"point": ".", "comma": ","}
_SPACING = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c", "--+.,")  # Minus, and full-width forms.
# Accountants write (1.50) or 1.50- for -1.50. A lone 65- may be an age group.
_ACCOUNTING = re.compile(r"\(([\d.,].*)\)|(\d.*[.,]\d+)-")
# Not any three capitals, since ICD 10 is no amount.
_CURRENCY = (
    r"(?:US|AU?|CA?|NZ|HK|S|R|MX|NT)?\p{Sc}|[Kk]r\.?|Rs\.?|Fr\.|zł|Kč|Ft|[Ee]uros?|円|元|"
    "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|HKD|SGD|SEK|NOK|DKK|ISK|PLN|CZK|HUF|RON|RUB|UAH|TRY|"
    "INR|PKR|BDT|KRW|TWD|THB|IDR|MYR|PHP|VND|BRL|MXN|ARS|CLP|COP|ZAR|NGN|KES|EGP|AED|SAR|ILS"
)
MISSING = {"", "na", "n/a", "#n/a", "nan", "-nan", "+nan", "null", "none", "?", "-"}


def _unsigned(mark: str, other: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}{_SPACING}]\d{{3}})+"
    if other == ",":
        grouped += r"|[1-9]\d?(?:,\d\d)+,\d{3}"  # Lakhs and crores.
    return rf"(?:(?:{grouped}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"


def _amount(mark: str, other: str) -> str:
    """Returns the pattern of an amount in which every currency is written as $."""
    number, before, after = _unsigned(mark, other), r"(?:\$ *)?", r"(?: *[$%])?"
    forms = [
        rf"(?:[+-]?{before}|[+-] \$ *|\$ *[+-] *){number}{after}",
        rf"{before}\({before}{number}{after}\){after}",
        rf"{before}[\d{other}]*\d[{mark}]\d+-{after}",
    ]
    return f"^(?:{'|'.join(forms)})$"


_PATTERNS = {
    "point": re.compile("[+-]?" + _unsigned(".", ",")),
    "comma": re.compile("[+-]?" + _unsigned(",", ".")),
}
_AMOUNTS = {"point": _amount(".", ","), "comma": _amount(",", ".")}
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
    return TRUTHS.get(text.lower())


def amounts(cells: pa.Array | pa.ChunkedArray, decimal_mark: str) -> np.ndarray:
    """Returns each cell's number, amount of money or percentage as float64, or else NaN.

    A cell is read with `decimal_mark`, point or comma, unless it fits only the other. So with
    "comma", `2.500 €` is 2500, `(12,00)` is -12 and `12.5%` is 0.125.
    """
    if decimal_mark == "point":
        with contextlib.suppress(pa.ArrowInvalid):
            return _finite(pc.cast(cells, pa.float64()))
    text, codes = distinct(cells)
    text, point, comma = _fitting(text)
    use_comma = comma & ~point if decimal_mark == "point" else comma
    digits = pc.if_else(point | comma, pc.ascii_trim(text, "$%()+- "), None)
    if use_comma.any():
        swapped = pc.replace_substring(pc.replace_substring(digits, ".", ""), ",", ".")
        digits = pc.if_else(use_comma, swapped, digits)
    for group_mark in ", '":
        digits = pc.replace_substring(digits, group_mark, "")
    signs = np.where(_matches(text, r"^\D*[-(]|-\D*$"), -1, 1)
    scales = np.where(_matches(text, "%"), 100, 1)
    return (_finite(pc.cast(digits, pa.float64())) * signs / scales)[codes]


def mark_evidence(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns int8: 1 where only a decimal point fits a cell, -1 where only a comma does, or 0."""
    text, codes = distinct(cells)
    _, point, comma = _fitting(text)
    return (point.astype(np.int8) - comma)[codes]


def distinct(cells: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct cells, unpadded and with plain signs, and each cell's position there."""
    cells = pc.fill_null(cells.cast(pa.large_string()), "")
    if isinstance(cells, pa.ChunkedArray):
        cells = cells.combine_chunks()
    encoded = cells.dictionary_encode()
    text = encoded.dictionary
    if not pc.all(pc.string_is_ascii(text)).as_py():
        # Only for full-width forms, since it would also turn a power into a digit.
        wide = pc.match_substring_regex(text, r"[\x{ff01}-\x{ffe6}]")
        text = pc.if_else(wide, pc.utf8_normalize(text, "NFKC"), text)
        for odd, usual in (r"[\pZ\x{feff}\x{200b}]", " "), ("[\u2212\u2013]", "-"), ("\u2019", "'"):
            text = pc.replace_substring_regex(text, odd, usual)
    # Spreadsheets keep a cell as text by writing ="007" or '007.
    return pc.ascii_trim(text, " \t\r\n\x1a=\"'"), encoded.indices.to_numpy()


def _fitting(text: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Returns cells with $ for any currency, and which are amounts with a point and a comma."""
    text = pc.replace_substring_regex(text, _CURRENCY, "$")
    return text, _matches(text, _AMOUNTS["point"]), _matches(text, _AMOUNTS["comma"])


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def _finite(numbers: pa.Array | pa.ChunkedArray) -> np.ndarray:
    values = np.asarray(numbers)
    return np.where(np.isfinite(values), values, np.nan)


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
    return cleaned(text).lower() in MISSING


def stacked(cells: Any, place: Callable[[int], str]) -> np.ndarray:
    """Returns cells that are equally shaped arrays as one array, with NaN for what is no number."""
    with contextlib.suppress(ValueError):
        if (array := np.asarray(cells)).dtype.kind in "biuf":
            return array
    each = [np.array(cell, object) for cell in cells]
    for row, one in enumerate(each):
        if one.shape != each[0].shape or any(isinstance(value, list) for value in one.flat):
            raise UserError(
                f"{place(row)}: the shape is {one.shape}, but the first example has "
                f"{each[0].shape}. All must be alike, and no array may be ragged."
            )
    texts = [as_text(int(v) if isinstance(v, bool) else v) for one in each for v in one.flat]
    values = amounts(pa.array(texts), "point")
    if words := [i for i in np.flatnonzero(np.isnan(values)) if not is_missing(texts[i])]:
        warn(
            f"{place(words[0] // each[0].size)}: {texts[words[0]][:40]!r} is not a number. "
            f"{len(words):,} such values were read as gaps."
        )
    return values.reshape(len(each), *each[0].shape)
