"""Markdown tables, in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate


def markdown(rows: Iterable[Sequence[str]], escape: bool = True) -> str:
    """Returns a table whose columns line up in plain text too. The first row is its header."""
    cells = [list(map(escaped if escape else one_line, row)) for row in rows]
    return tabulate(cells, "firstrow", "github", disable_numparse=True) if cells else ""


def escaped(text: str) -> str:
    """Keeps text from acting as Markdown. An underscore inside a word never does."""
    special = r"[\\`*\[\]<>|&$~#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
    return re.sub(special, r"\\\g<0>", one_line(text))


def as_spreadsheet_text(text: str) -> str:
    """Returns a CSV cell that a spreadsheet will not run as a formula."""
    text = one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def one_line(text: str) -> str:
    """Returns text with no line break, control character or undecodable byte."""
    return "".join(c if c.isprintable() else " " for c in text).strip()
