"""Numbers and users' text, as the report writes them."""

import math
import re


def format_epsilon(epsilon: float | None) -> str:
    """Writes every decimal that the plan kept, because dropping one could round down."""
    if epsilon is None or math.isinf(epsilon):
        return "unbounded"
    return f"{epsilon:.4f}".rstrip("0").rstrip(".")


def escaped(text: str) -> str:
    """Keeps a user's text, such as a path, from being read as Markdown or HTML."""
    line = " ".join(text.encode("utf-8", "replace").decode().split())
    return re.sub(r"([\\`*_\[\]<>|~$&]|^[#+-])", r"\\\1", line)
