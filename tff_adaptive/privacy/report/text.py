"""Users' text, as the report writes it."""

import re


def escaped(text: str) -> str:
    """Keeps a user's text, such as a path, from being read as Markdown or HTML."""
    line = " ".join(text.encode("utf-8", "replace").decode().split())
    return re.sub(r"([\\`*_\[\]<>|~$&]|^[#+-])", r"\\\1", line)
