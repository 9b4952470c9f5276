"""Draws charts as PNG and PDF."""

import math
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tff_adaptive.files import replacing
from tff_adaptive.fonts import fonts_for
from tff_adaptive.sweep.charts import Chart, Line
from tff_adaptive.sweep.measures import is_share
from tff_adaptive.text_tables import one_line

# Okabe and Ito's colours, which colour-blind readers can tell apart. Markers serve in grey print.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vP<>ph"
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.use_mathtext": False,
}
_MOST_COLUMNS, _MOST_TICKS = 3, 8


def save_plots(path: Path, charts: Sequence[Chart], say: Callable[[str], None] = print) -> None:
    """Replaces the plots in the folder `path`. A label has one colour in all of them."""
    path.mkdir(exist_ok=True)
    labels = [line.label for c in charts for lines in c.panels.values() for line in lines]
    styles = {
        label: {"color": _COLOURS[i % len(_COLOURS)], "marker": _MARKERS[i % len(_MARKERS)]}
        for i, label in enumerate(dict.fromkeys(labels))
    }
    for metric in {"accuracy", *(chart.name.partition("_")[0] for chart in charts)}:
        for old in [*path.glob(f"{metric}_*.png"), *path.glob(f"{metric}_*.pdf")]:
            old.unlink()
    titles = [text for chart in charts for text in (chart.x_label, chart.y_label, *chart.panels)]
    with matplotlib.rc_context(_STYLE), fonts_for([*labels, *titles], say):
        for chart in charts:
            figure = draw(chart, styles)
            with replacing(path / f"{chart.name}.png") as temporary:
                figure.savefig(temporary, dpi=150)
            figure.set_layout_engine("none")  # It is laid out, and doing so again is slow.
            with replacing(path / f"{chart.name}.pdf") as temporary:
                figure.savefig(temporary, metadata={"CreationDate": None})


def draw(chart: Chart, styles: dict[str, dict[str, Any]]) -> Figure:
    count = len(chart.panels)
    columns = 2 if count == 4 else min(count, _MOST_COLUMNS)
    rows, width = math.ceil(count / columns), 2 + 4.5 * columns
    lines = [line for panel in chart.panels.values() for line in panel]
    keys = _legend_keys(lines, styles, int(11 * width))
    across = max(1, min(len(keys), int(width / (0.75 + 0.075 * max(map(len, keys))))))
    text_rows = math.ceil(sum(key.count("\n") + 1 for key in keys) / across)
    figure = Figure(figsize=(width, 3.8 * rows + 0.22 * text_rows + 0.2), layout="constrained")
    first = None
    for index, (title, panel) in enumerate(chart.panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1, sharey=first)
        first = first or axes
        for line in panel:
            _draw_line(axes, line, styles[line.label], chart.discrete)
        axes.set_title(textwrap.fill(one_line(title), 50, max_lines=3), fontsize=11)
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label if index % columns == 0 else "")
        if is_share(chart.y_label):
            axes.yaxis.set_major_formatter(ticker.FuncFormatter(lambda y, _: f"{100 * y:g}%"))
        axes.grid(alpha=0.25)
        _scale_x(axes, sorted({x for line in panel for x, _, _ in line.points}), chart)
    assert first is not None
    first.set_ylim(_limits(lines, chart.discrete, 0 if is_share(chart.y_label) else -1))
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=across, frameon=False)
    return figure


def _draw_line(axes: Axes, line: Line, style: dict[str, Any], discrete: bool) -> None:
    x, mean, stddev = np.array(line.points, float).T
    colour = style["color"]
    every = 1 if discrete else max(1, len(x) // 8)
    axes.plot(x, mean, **style, markersize=4.5, markevery=slice((len(x) - 1) % every, None, every))
    axes.fill_between(x, mean - stddev, mean + stddev, color=colour, alpha=0.18, linewidth=0)
    if len(x) == 1:
        axes.vlines(x, mean - stddev, mean + stddev, color=colour, alpha=0.4, linewidth=3)
    if line.starred is not None:
        at = x == line.starred
        axes.plot(x[at], mean[at], "*", color=colour, markersize=14, markeredgecolor="white")
    if line.level is not None:
        axes.axhline(line.level, color=colour, linestyle="--", linewidth=1)
    if len(failed := x[np.isnan(mean)]):
        foot = axes.get_xaxis_transform()
        axes.plot(failed, np.full(len(failed), 0.025), "x", color=colour, transform=foot)


def _legend_keys(
    lines: Sequence[Line], styles: dict[str, dict[str, Any]], characters: int
) -> dict[str, Line2D]:
    keys = {
        textwrap.fill(one_line(line.label), characters): Line2D([], [], **styles[line.label])
        for line in lines
    }
    if any(line.starred is not None for line in lines):
        keys["chosen"] = Line2D([], [], color="grey", marker="*", markersize=11, linestyle="")
    if any(mean is None for line in lines for _, mean, _ in line.points):
        keys["failed"] = Line2D([], [], color="grey", marker="x", linestyle="")
    if any(line.level is not None for line in lines):
        keys["without privacy"] = Line2D([], [], color="grey", linestyle="--")
    return keys


def _scale_x(axes: Axes, places: Sequence[float], chart: Chart) -> None:
    if not chart.discrete:
        if places[0] < places[-1] / 3:
            axes.set_xlim(left=0)
        if all(float(x).is_integer() for x in places):
            axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5]))
    else:
        if places[0] > 0 and places[-1] >= 7.9 * places[0]:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        spaced = np.log(places) if axes.get_xscale() == "log" else np.array(places)
        if len(places) == 1 or np.diff(spaced).min() >= np.ptp(spaced) / (_MOST_TICKS + 2):
            axes.set_xticks(places)
        elif axes.get_xscale() == "log" and places[-1] < 100 * places[0]:
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.FuncFormatter(_tick))


def _tick(x: float, _: object) -> str:
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.3g}"


def _limits(lines: Sequence[Line], discrete: bool, floor: float) -> tuple[float, float]:
    """The first fifth of a long run may leave the plot, or its climb would flatten the rest."""
    heights = [line.level for line in lines if line.level is not None]
    for line in lines:
        for _, mean, stddev in line.points[0 if discrete else len(line.points) // 5 :]:
            if mean is not None:
                heights.append(mean - (stddev or 0))
        heights += [mean + (spread or 0) for _, mean, spread in line.points if mean is not None]
    margin = max(0.08 * (max(heights) - min(heights)), 0.002)
    bottom = min(heights) - margin
    return max(bottom, floor) if max(heights) > floor else bottom, min(max(heights) + margin, 1.005)
