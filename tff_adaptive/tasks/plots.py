"""The plots of a regression's predictions, and of ROC curves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tff_adaptive.files import replacing
from tff_adaptive.fonts import fonts_for
from tff_adaptive.tasks.roc import area_under_roc

_MOST_TARGETS, _MOST_CURVES, _MOST_POINTS = 6, 10, 5000
_COLOUR = "#33689e"


def save_predictions(
    true: np.ndarray, predicted: np.ndarray, names: Sequence[str], path: Path
) -> None:
    """Plots predictions against true values, and the errors, for the first targets."""
    shown = [_short(name) for name in names[:_MOST_TARGETS]]
    rows = np.linspace(0, len(true) - 1, min(len(true), _MOST_POINTS)).astype(int)
    with fonts_for(shown, print), replacing(path) as temporary:
        figure = Figure(figsize=(10, 4.2 * len(shown)), layout="constrained")
        for i, (left, right) in enumerate(figure.subplots(len(shown), 2, squeeze=False)):
            mean = float(true[:, i].mean(dtype=np.float64))
            left.scatter(true[rows, i], predicted[rows, i], 6, _COLOUR, alpha=0.35, linewidths=0)
            left.axline((mean, mean), slope=1, color="black", linewidth=1, label="perfect")
            left.axhline(mean, color="0.4", linewidth=1, linestyle="--", label="the mean")
            left.set_xlabel(f"true {shown[i]}", parse_math=False)
            left.set_ylabel(f"predicted {shown[i]}", parse_math=False)
            left.legend(frameon=False, loc="upper left")
            errors = predicted[:, i] - true[:, i]
            right.hist(errors[np.isfinite(errors)], 50, color=_COLOUR)
            right.set(xlabel="predicted minus true", ylabel="examples")
            for axes in (left, right):
                axes.spines[["top", "right"]].set_visible(False)
                axes.locator_params(axis="x", nbins=6)
        figure.savefig(temporary, dpi=130)


def save_roc_curves(true: np.ndarray, scores: np.ndarray, names: Sequence[str], path: Path) -> None:
    """Plots a curve for each of the commonest labels. Each is a column of `true` and `scores`."""
    counts = true.sum(axis=0)
    drawn = [i for i in np.argsort(-counts, kind="stable") if 0 < counts[i] < len(true)]
    labels = [_short(names[i]) for i in drawn[:_MOST_CURVES]]
    with fonts_for(labels, print), replacing(path) as temporary:
        figure = Figure(figsize=(6.5, 6), layout="constrained")
        axes = figure.subplots()
        lines = axes.plot([0, 1], [0, 1], color="0.4", linewidth=1, linestyle="--")
        texts = ["guessing (AUC 0.5)"]
        for i, label in zip(drawn, labels, strict=False):
            order = np.argsort(-scores[:, i])
            # Examples with one score make one step, so that ties draw a diagonal.
            ends = np.r_[np.diff(scores[order, i]) != 0, True]
            rates = (np.cumsum(hit)[ends] / hit.sum() for hit in (~true[order, i], true[order, i]))
            lines += axes.plot(*(np.r_[0, rate] for rate in rates))
            texts.append(f"{label} (AUC {area_under_roc(true[:, i], scores[:, i]):.3f})")
        for text in axes.legend(lines, texts, frameon=False, loc="lower right").get_texts():
            text.set_parse_math(False)
        some = f" of the {_MOST_CURVES} commonest labels" * (len(drawn) > _MOST_CURVES)
        axes.set(
            xlabel="false positive rate", ylabel="true positive rate", title=f"ROC curves{some}"
        )
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(temporary, dpi=130)


def _short(name: str) -> str:
    return name if len(name) <= 30 else name[:29] + "…"
