"""A file's bytes as text, and as JSON."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn

_ENCODINGS = ["ascii", "utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_BEGINNING_BYTES = 4096


def _encoding(data: bytes, judged: int) -> str:
    """Returns the encoding of the first `judged` bytes. chardet names none for control bytes."""
    found = chardet.detect(data, max_bytes=judged, include_encodings=_ENCODINGS)
    return found["encoding"] or "utf-8"


def read_text(path: Path, source: str) -> str:
    """Returns the text at `path`, which messages call `source`. Every line ends in `\\n`."""
    # The bytes, the text and the cells are in memory together.
    limits.check_memory(source, 3 * path.stat().st_size)
    data = path.read_bytes()
    encoding = _encoding(data, len(data) + 1)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{source}, line {line} is cut short or in an unknown encoding. Save it as UTF-8."
        ) from None
    if encoding.endswith("1252"):
        warn(f"{source} was read as Western European text. If it is not, save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def beginning(path: Path) -> str:
    """Returns a file's first characters, well enough to tell its format."""
    with path.open("rb") as file:
        data = file.read(2 * _BEGINNING_BYTES)
    text = data[:_BEGINNING_BYTES].decode(_encoding(data, _BEGINNING_BYTES), "replace")
    return text.lstrip("\ufeff\xef\xbb\xbf")


def is_json(text: str) -> bool:
    """Whether text that begins so is meant as JSON. A table may have a title such as [draft]."""
    text = re.sub(r"\A(?:(?://|/\*|#|```).*\s*)+", "", text.lstrip())
    return re.match(r"\{|\[\s*([\[\]{\"\d-]|$)", text) is not None


def json_values(path: Path, source: str) -> Iterator[tuple[str, Any]]:
    """Yields the one value in a JSON file, or that of each line of JSON Lines, with its place."""
    text = read_text(path, source)
    first = re.search(r"\S.*|\Z", text)[0].strip()  # type: ignore[index]
    if first.startswith("{") and first.endswith("}") and first.count("{") == first.count("}"):
        for number, line in enumerate(re.finditer(r".*\n?", text), 1):
            if record := line[0].rstrip():
                yield f"{source}, line {number}", _parse(record, source, number)
    else:
        yield source, _parse(text, source, 1)


def _parse(text: str, source: str, line: int) -> Any:
    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            keys = sorted(key for key, _ in pairs)
            twice = next(key for key, after in itertools.pairwise(keys) if key == after)
            raise UserError(
                f"{source} has the key {twice!r} twice in one object, so one value would be lost. "
                "Merge or rename them."
            )
        return members

    if len(text) > 1 << 20:  # Parsed numbers take several times the room of their text.
        limits.check_memory(source, 4 * len(text))
    try:
        return json.loads(text, object_pairs_hook=as_dict)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{source}, line {line + error.lineno - 1}, column {error.colno} is not valid JSON "
            f"({error.msg}, at {text[error.pos : error.pos + 20]!r}). Correct it, or save the "
            "file again if it was cut short."
        ) from None
    except UserError:
        raise
    except (RecursionError, ValueError):
        raise UserError(
            f"{source} is nested too deeply or has a huge number. Check that it holds data."
        ) from None
