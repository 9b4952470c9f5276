"""Flags as text: a run's `flags.txt`, and any other file that `--flagfile` names."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.config.config import FLAGS
from tff_adaptive.files import write_text
from tff_adaptive.store import layout, migrations


def write_flags(run: Path, flags: Mapping[str, Any]) -> None:
    """Writes a run's `flags.txt`."""
    lines = [f"{layout.FLAGS_HEADING}{layout.FORMAT_VERSION}", *_as_words(flags)]
    write_text(run / layout.FLAGS, "".join(f"{line}\n" for line in lines))


def read_flags(file: Path) -> dict[str, Any]:
    """Returns the training flags in a file, each as its own type."""
    return {
        name: from_text(name, value) if isinstance(value, str) else value
        for name, value in _stored_and_migrated(file)[1].items()
        if name in FLAGS
    }


def migrated_words(file: Path) -> list[str] | None:
    """Returns today's words for a file that an earlier release wrote, or None for any other."""
    stored, migrated = _stored_and_migrated(file)
    return None if migrated == stored else _as_words(migrated)


def from_text(name: str, text: str) -> Any:
    """Returns the flag's value, or else the text, which the flag's own check then refuses."""
    kind = FLAGS[name].kind
    if kind is tuple:
        return tuple(next(csv.reader([text]), []))
    if kind is bool:
        return {"true": True, "false": False}.get(text.lower(), text)
    try:
        return kind(text)
    except ValueError:
        return text


def _stored_and_migrated(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    lines = file.read_text("utf-8", "surrogateescape").split("\n")
    stored: dict[str, Any] = {}
    for word in (line.strip() for line in lines if line.strip().startswith("-")):
        name, equals, text = word.lstrip("-").partition("=")
        is_off = not equals and name.startswith("no") and name not in FLAGS
        stored[name[2:] if is_off else name] = text if equals else not is_off
    return stored, migrations.flag_file(dict(stored), lines[0], file)


def _as_words(flags: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no{name}")
        elif isinstance(value, tuple | list):
            row = io.StringIO()
            csv.writer(row, lineterminator="").writerow(value)
            words += [f"--{name}={row.getvalue()}"] * bool(value)
        elif value is not None:
            words.append(f"--{name}={value}")
    return words
