"""Dates as people write them, read as days since 1970. Each cell is judged alone."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tff_adaptive.tables.numerals import distinct

_MONTHS = "january february march april may june july august september october november december"
_NUMBER_OF = {name[:n]: i for i, name in enumerate(_MONTHS.split(), 1) for n in (3, 9)}
_NUMBER_OF["sept"] = 9
_MONTH = rf"(?P<month>{'|'.join(_NUMBER_OF)})\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>[12]\d{3}|\d\d)"
_LONG_YEAR, _WEEKDAY = r"(?P<year>[12]\d{3})", r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
# `first` and `second` are the day and the month in either order.
_DATES = [
    rf"{_LONG_YEAR}[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?",
    rf"(?P<first>\d\d?)/(?P<second>\d\d?)/{_YEAR}",
    rf"(?P<first>\d\d?)(?:-|\. ?)(?P<second>\d\d?)(?:-|\. ?){_LONG_YEAR}",
    r"(?P<first>\d\d)[-.](?P<second>\d\d)[-.](?P<year>\d\d)",  # But 1.10.12 is a version.
    rf"{_DAY}(?:[-/ ]| of )?{_MONTH},?[-/ ]?{_YEAR}",
    rf"{_MONTH}[-/ ]{_DAY}(?:, ?|[-/ ]){_YEAR}",
    rf"{_LONG_YEAR}[-/ ]{_MONTH}[-/ ]{_DAY}",
    rf"{_MONTH},?[-/ ]{_LONG_YEAR}",
    r"(?P<year>(?:19|20)\d\d)-(?P<month>\d\d)",
]
_CLOCK = r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))? ?(?P<half>[ap]m)?"
_ZONE = r" ?(?:z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>[01]\d):?(?P<minutes>[0-5]\d)?)?"
_THEN, _TIME = "(?:t|,? +|,? at )", _CLOCK + _ZONE
_ANY_FORM = re.sub(r"P<\w+>", ":", f"^{_WEEKDAY}(?:{'|'.join(_DATES)})(?:{_THEN}{_TIME})?$")


def days(cells: pa.Array | pa.ChunkedArray, day_first: bool) -> np.ndarray:
    """Returns float64 days since 1970, or NaN where a cell is no date.

    03/04/2020 is read in the order that `day_first` gives, and 31/12/2020 in the only one that
    fits. With full stops, as in 03.04.2020, the day comes first wherever it can. A time is a
    fraction of a day, in UTC if it names its offset. Years of two digits lie between 1969 and
    2068, and a month without a day stands for its first.
    """
    wanted, other = _readings(cells)[:: 1 if day_first else -1]
    return np.where(np.isnan(wanted), other, wanted)


def order_evidence(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns int8: 1 where only the day can come first, -1 where only the month can, or 0."""
    day_first, month_first = np.isfinite(_readings(cells))
    return day_first.astype(np.int8) - month_first


def _readings(cells: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns two rows: the cells read with the day first, and with the month first."""
    text, codes = distinct(cells)
    text = pc.ascii_lower(text)
    dated = np.asarray(pc.match_substring_regex(text, _ANY_FORM))
    # Timestamps may all differ, but their dates and their times recur, and are parsed once each.
    halves = pc.split_pattern(
        pc.replace_substring_regex(text.filter(dated), rf"{_THEN}(\d\d?:.*)|$", r"|\1"), "|"
    )
    dates, times = (pc.list_element(halves, i).dictionary_encode() for i in (0, 1))
    found = np.full((2, len(text)), np.nan)
    found[:, dated] = _dates(dates.dictionary)[:, dates.indices]
    found[:, dated] += _times(times.dictionary)[times.indices]
    return found[:, codes]


def _dates(text: pa.Array) -> np.ndarray:
    found = np.full((2, len(text)), np.nan)
    for pattern in _DATES:
        rows, parts = _parts(text, _WEEKDAY + pattern)
        year = _numbers(parts["year"])
        year = np.where(year < 100, 1969 + (year - 69) % 100, year)
        if "first" in parts:
            first, second = _numbers(parts["first"]), _numbers(parts["second"])
            found[:, rows] = _since_1970(year, second, first), _since_1970(year, first, second)
            dotted = rows & np.asarray(pc.match_substring_regex(text, r"\d\. ?\d"))
            found[1, dotted & np.isfinite(found[0])] = np.nan
        else:
            month = np.array([_NUMBER_OF.get(m) or int(m) for m in parts["month"].to_pylist()])
            found[:, rows] = _since_1970(
                year, month, _numbers(parts["day"]) if "day" in parts else 1
            )
    return found


def _since_1970(year: np.ndarray, month: np.ndarray, day: np.ndarray | int) -> np.ndarray:
    months = (12 * (year - 1970) + month - 1).astype(int).astype("datetime64[M]")
    start, end = (m.astype("datetime64[D]").astype(float) for m in (months, months + 1))
    exists = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(exists, start + day - 1, np.nan)


def _times(text: pa.Array) -> np.ndarray:
    rows, parts = _parts(text, f"(?:{_TIME})?")
    hour, minute, second, hours, minutes = (
        _numbers(parts[name]) for name in ("hour", "minute", "second", "hours", "minutes")
    )
    am, pm, west = (
        np.asarray(pc.equal(parts[name], value))
        for name, value in (("half", "am"), ("half", "pm"), ("sign", "-"))
    )
    hour = np.where(hour > 24, np.nan, np.where(am | pm, hour % 12 + 12 * pm, hour))
    offset = np.where(west, -1, 1) * (60 * hours + minutes)
    found = np.full(len(text), np.nan)
    found[rows] = (60 * (60 * hour + minute - offset) + second) / 86400
    return found


def _parts(text: pa.Array, pattern: str) -> tuple[np.ndarray, dict[str, pa.Array]]:
    """Returns which cells match, and what the pattern's named groups hold in those."""
    parts = pc.extract_regex(text, f"^{pattern}$")
    groups = zip(parts.type, parts.drop_null().flatten(), strict=True)
    return np.asarray(parts.is_valid()), {field.name: cells for field, cells in groups}


def _numbers(digits: pa.Array) -> np.ndarray:
    return pc.cast(pc.ascii_lpad(digits, 1, "0"), pa.float64()).to_numpy()
