"""How evenly participation and accuracy fall on fast and slow devices."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tff_adaptive.participation.fleet import Fleet
from tff_adaptive.text_tables import markdown

_GROUPS = 5
_COLUMNS = {
    "clients": ("clients", "{:,}"),
    "median_seconds": ("median seconds", "{:,.2f}"),
    "asked": ("sampled", "{:,}"),
    "reported": ("reported", "{:,}"),
    "report_rate": ("reported / sampled", "{:.1%}"),
    "share_of_reports": ("share of reports", "{:.1%}"),
    "test_examples": ("test examples", "{:,}"),
    "accuracy": ("accuracy", "{:.2%}"),
}


def fairness_table(
    fleet: Fleet,
    *,
    asked: np.ndarray,
    reported: np.ndarray,
    correct: np.ndarray | None = None,
    total: np.ndarray | None = None,
) -> dict[str, Any]:
    """Returns JSON-able metrics for each fifth of the devices by their time, fastest first.

    Each array has a count for every client of the fleet: of rounds, or of its test examples. Leave
    out `correct` and `total` where clients have no test data. Devices of equal speed stay
    together, so there may be fewer groups. A ratio of nothing is None.
    """
    if (correct is None) != (total is None):
        raise ValueError("Give both `correct` and `total`, or neither.")
    counts = [
        np.zeros(fleet.size, np.int64) if count is None else np.asarray(count)
        for count in (asked, reported, correct, total)
    ]
    if any(count.shape != (fleet.size,) for count in counts):
        raise ValueError(f"Expected {fleet.size} counts of each, not {[c.shape for c in counts]}.")
    seconds = fleet.nominal_seconds
    faster = np.searchsorted(np.sort(seconds), seconds)
    group_of = faster * _GROUPS // max(fleet.size, 1)
    groups = []
    for group in np.unique(group_of):
        members = group_of == group
        asks, reports, right, tested = (int(count[members].sum()) for count in counts)
        groups.append(
            {
                "clients": int(members.sum()),
                "median_seconds": float(np.median(seconds[members])),
                "asked": asks,
                "reported": reports,
                "report_rate": _ratio(reports, asks),
                "share_of_reports": _ratio(reports, int(counts[1].sum())),
                "test_examples": tested,
                "accuracy": _ratio(right, tested),
            }
        )
    return {
        "groups": groups,
        "report_rate_gap": _gap([group["report_rate"] for group in groups]),
        "accuracy_gap": _gap([group["accuracy"] for group in groups]),
    }


def fairness_markdown(table: Mapping[str, Any]) -> str:
    """Returns a page that shows a `fairness_table`."""
    groups = table["groups"]
    names = ["all"] if len(groups) == 1 else ["fastest", *range(2, len(groups)), "slowest"]
    rows = [["devices", *(title for title, _ in _COLUMNS.values())]]
    for name, group in zip(names, groups, strict=False):
        cells = (
            "n/a" if group[key] is None else form.format(group[key])
            for key, (_, form) in _COLUMNS.items()
        )
        rows.append([str(name), *cells])
    lines = [
        "# Fast and slow devices",
        "",
        "Clients are grouped by the time that their device takes for a round.",
        "",
        markdown(rows),
        "",
    ]
    for what, key in [("Report rate", "report_rate_gap"), ("Accuracy", "accuracy_gap")]:
        if table[key] is not None:
            lines += [f"{what}, fastest minus slowest: {100 * table[key]:+.2f} points.", ""]
    return "\n".join([*lines, "These metrics have no noise: the guarantee does not cover them.\n"])


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _gap(values: list[Any]) -> float | None:
    if len(values) < 2 or None in (values[0], values[-1]):
        return None
    return values[0] - values[-1]
