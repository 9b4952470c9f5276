"""Warns of data that was read as it is written, but is probably not what its owner means."""

import re
import unicodedata
from collections.abc import Collection, Sequence

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.rows import blocks
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import plain

_SAMPLED_ROWS, _FEWEST_ROWS = 2000, 10
_TIME = {"timestamp", "datetime", "date", "unixtime"}


def warn_of_inputs(x: np.ndarray, names: Sequence[str], others: Collection[int]) -> None:
    """Warns of inputs that are all equal, and of columns that only tell rows apart.

    `others` are the columns that hold categories or dates.
    """
    if len(x) > 1 and all((x[rows] == x[0]).all() for rows in blocks(x, 1 << 16)):
        warn(
            f"All {len(x):,} inputs are equal, so a model can learn nothing from them. Look at "
            "them with `dataset.py inspect`."
        )
    numeric = ((name, x[:, i]) for i, name in enumerate(names) if i not in others)
    found = {name: kind for name, column in numeric if (kind := _kind(name, column))}
    if found:
        warn(
            "; ".join(f"{name!r} looks like {kind}" for name, kind in found.items())
            + ". A model learns nothing general from such a feature. To leave them out, give "
            + f"--ignore_columns={naming.as_flag_value(list(found))}"
        )


def _kind(name: str, column: np.ndarray) -> str | None:
    column = column[~np.isnan(column)]
    if not len(column):
        return None
    words, first = naming.words_of(name) or [""], column[:_SAMPLED_ROWS]
    whole, distinct = not (first % 1).any(), len(np.unique(first))
    low, high = first.min(), first.max()
    if words[-1] in _TIME or plain(name) in _TIME:
        return "a timestamp"
    if whole and distinct > 2 and (naming.names_identifier(name) or naming.names_clients(name)):
        return "a row number" if distinct == len(first) and low <= 1 else "an identifier"
    if len(first) < _FEWEST_ROWS or distinct < 3:
        return None
    # Unix time since 1998, in seconds, milliseconds, microseconds or nanoseconds.
    if any(low > 9e8 * unit and high < 2.2e9 * unit for unit in (1, 1e3, 1e6, 1e9)):
        return "a timestamp"
    if whole and low > 19e6 and high < 21e6 and (first % 10_000 <= 1231).all():  # As in 20240131.
        return "a timestamp"
    if whole and distinct == len(first):
        if (np.diff(first) > 0).all() or np.ptp(column) < 1.1 * len(column):
            return "a row number"
        if low >= 1e4 and high < 1.1 * low:
            return "an identifier"
    return None


def warn_of_twins(names: Sequence[str], what: str) -> None:
    """Warns of names that may be two spellings of one."""
    seen: dict[str, str] = {}
    for name in names:
        loose = re.sub(r"^0+|\.+$", "", unicodedata.normalize("NFKC", name).casefold())
        # EMNIST's A and a are meant to differ.
        if (other := seen.setdefault(loose, name)) != name and len(name + other) > 2:
            warn(
                f"{other!r} and {name!r} are taken to be different {what}. Correct one if they "
                "are not."
            )
            return
