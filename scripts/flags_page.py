"""Prints docs/flags.md, from the declarations of the flags."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tff_adaptive.config.config import GROUPS
from tff_adaptive.config.presets import PRESETS
from tff_adaptive.settings import Declaration, declarations

_INTRODUCTION = """\
# Flags

These are the flags of `bin/train.py`, and the keywords of `tff_adaptive.train`. Every other command
lists its own under `--help`. Typed flags win over `--flagfile`, which wins over `--preset`.
Changing the algorithm or the server's optimizer also sets aside the rates chosen for the old one.
"""


def _row(declared: Declaration) -> str:
    default = "" if declared.default in (None, ()) else f"`{declared.default}`"
    choices = f" One of {', '.join(declared.choices)}." if declared.choices else ""
    return f"| `--{declared.name}` | {default} | {declared.help}{choices} |"


def page() -> str:
    lines = [_INTRODUCTION]
    for group in GROUPS.values():
        lines += [f"## {(group.__doc__ or '').splitlines()[0].rstrip(':')}", ""]
        lines += ["| flag | default | meaning |", "|---|---|---|"]
        lines += [*map(_row, declarations(group)), ""]
    lines += ["## Presets", "", "| `--preset` | stands for |", "|---|---|"]
    for name, flags in PRESETS.items():
        lines.append(f"| `{name}` | `{' '.join(f'--{k}={v}' for k, v in flags.items())}` |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
