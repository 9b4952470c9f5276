"""Names of columns, clients and classes, without differences that a reader could not see."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

_WHOLE = re.compile(r"(-?\d+)\.0+")
_SAVETXT = re.compile(r"-?\d\.\d{18}e\+\d\d")
_HARD_SPACE = re.compile("[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]")
_EXCEL_TEXT = re.compile(r'="(.*)"|\'(.*)\'|\'(\d+)')


def plain(name: str) -> str:
    """Returns a name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def listed(names: Sequence[Any], most: int = 12) -> str:
    """Returns names for a message, cut short if there are many."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(repr(str(name)[:60]) for name in names[:most]) + more


def cleaned(cell: str) -> str:
    """Returns a cell's text without padding, or the wrapping that keeps 007 from becoming 7."""
    text = cell.strip().strip("\ufeff\u200b\x1a")
    wrapped = _EXCEL_TEXT.fullmatch(text)
    return wrapped[wrapped.lastindex or 0] if wrapped else text


def as_name(value: Any) -> str:
    """Returns an id or label as text, such that 7, 7.0 and " 7" agree and "007" differs."""
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    text = "" if value is None else str(value).strip()
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())
        text = _HARD_SPACE.sub(" ", text)
    if "." in text:
        if _SAVETXT.fullmatch(text):
            text = str(float(text))
        if whole := _WHOLE.fullmatch(text):
            return whole[1]
    return text
