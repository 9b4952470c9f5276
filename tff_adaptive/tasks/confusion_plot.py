"""The picture of a confusion matrix."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from tff_adaptive.files import replacing
from tff_adaptive.fonts import fonts_for

# With more classes than this, a cell is smaller than a pixel.
MOST_CLASSES = 1000
_MOST_LABELLED, _MOST_COUNTED = 80, 16


def save_confusion_plot(
    matrix: np.ndarray, names: Sequence[str], path: Path, say: Callable[[str], None] = print
) -> bool:
    """Returns whether it drew the plot. If not, it removes an earlier one at `path`."""
    if len(names) > MOST_CLASSES:
        path.unlink(missing_ok=True)
        return False
    labels = [name if len(name) <= 20 else name[:19] + "…" for name in names]
    shown = labels if len(labels) <= _MOST_LABELLED else []
    with fonts_for(shown, say), replacing(path) as temporary:
        _draw(matrix, shown).savefig(temporary, dpi=130)
    return True


def _draw(matrix: np.ndarray, labels: Sequence[str]) -> Figure:
    """Colours each cell by its share of the true class, on a root scale that shows rare errors."""
    count = len(matrix)
    side = min(5 + count / 10, 13)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    image = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
    figure.colorbar(image, shrink=0.8, label="share of the true class", format=PercentFormatter(1))
    axes.set(xlabel="predicted class", ylabel="true class", title="Confusion matrix")
    if labels:
        rotation = 90 if max(map(len, labels)) > 2 else 0
        axes.set_xticks(range(count), labels, rotation=rotation, fontsize=8, parse_math=False)
        axes.set_yticks(range(count), labels, fontsize=8, parse_math=False)
    if count <= _MOST_COUNTED:
        for row, column in zip(*matrix.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 0.4 else "black"
            text = str(matrix[row, column])
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    return figure
