"""The plot of next-token accuracy, by token and by position."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tff_adaptive.files import replacing
from tff_adaptive.fonts import fonts_for
from tff_adaptive.tokens import visible

_MOST_TOKENS = 30
_BLUE, _GREY = "#33689e", "0.72"


def save_token_plot(report: Mapping[str, Any], by_position: np.ndarray, path: Path) -> None:
    """`report` has the task's metrics and details."""
    rows = report["by_token"][:_MOST_TOKENS]
    labels = [visible(row["token"])[:20] for row in rows]
    shares = np.array([row["count"] / report["tokens"] for row in rows])
    with fonts_for(labels, print), replacing(path) as temporary:
        figure = Figure(figsize=(12, 5.5), layout="constrained")
        tokens, positions = figure.subplots(1, 2)
        places = range(len(rows))
        tokens.barh(places, shares, color=_GREY, label="missed")
        right = shares * [row["accuracy"] for row in rows]
        tokens.barh(places, right, color=_BLUE, label="predicted correctly")
        tokens.set_yticks(places, labels, fontsize=8, parse_math=False)
        tokens.set(title="The most frequent tokens", xlabel="share of all scored tokens")
        tokens.set_ylim(len(rows), -1)
        tokens.xaxis.set_major_formatter(PercentFormatter(1))

        positions.plot(1 + np.arange(len(by_position)), by_position, ".-", c=_BLUE, label="model")
        positions.axhline(
            report["baseline_accuracy"], c="0.4", ls="--", label="always the most frequent token"
        )
        positions.set(title="Accuracy by position", xlabel="tokens of context", ylabel="accuracy")
        positions.set_ylim(bottom=0)
        positions.xaxis.set_major_locator(MaxNLocator(integer=True))
        positions.yaxis.set_major_formatter(PercentFormatter(1))
        for axes in (tokens, positions):
            axes.legend(loc="lower right", frameon=False)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(temporary, dpi=130)
