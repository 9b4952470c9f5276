"""What the report's plots show, as numbers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from tff_adaptive.sweep import values
from tff_adaptive.sweep.measures import Measure
from tff_adaptive.sweep.standings import Outcome, Standing, mean_and_stddev, measures_of
from tff_adaptive.sweep.tables import largest

_MOST_LINES = 10
_ALONG_A_RUN = {
    "rounds": ("round", "round"),
    "megabytes": ("megabytes", "megabytes sent, up and down"),
    "epsilon": ("epsilon", "epsilon spent so far"),
}


@dataclasses.dataclass
class Line:
    """Points are (x, mean, standard deviation or None). A mean of None is a failure.

    Attributes:
      starred: The x of the chosen configuration.
      level: The metric without privacy, which has no place on an axis of epsilon.
    """

    label: str
    points: list[tuple[Any, float | None, float | None]]
    starred: float | None = None
    level: float | None = None


@dataclasses.dataclass(frozen=True)
class Chart:
    """`panels` holds lines by the panel's title. `discrete` ones join separate runs."""

    name: str
    caption: str
    x_label: str
    y_label: str
    panels: dict[str, list[Line]]
    discrete: bool = False


def charts_of(standings: Sequence[Standing]) -> list[Chart]:
    """Returns the charts that have something to show."""
    swept = dict.fromkeys(name for s in standings for o in s.grid for name in o.swept)
    charts = []
    for measure in {measure.metric: measure for measure in measures_of(standings)}.values():
        charts += [_along_runs(standings, measure, name) for name in _ALONG_A_RUN]
        charts.append(_by_budget(standings, measure))
        charts += [_over_setting(standings, measure, name) for name in swept]
    return [chart for chart in charts if chart.panels]


def _reported(standings: Sequence[Standing]) -> Iterator[tuple[Standing, Outcome]]:
    return ((s, outcome) for s in standings for outcome in s.reported if outcome.finished)


def _along_runs(standings: Sequence[Standing], measure: Measure, name: str) -> Chart:
    key, x_label = _ALONG_A_RUN[name]
    found: dict[str, list[tuple[float, Line]]] = {}
    for standing, outcome in _reported(standings):
        curves = [run.curve for run in outcome.finished]
        line = Line(standing.label(outcome), [])
        # Only rounds that every run evaluated, so that the band is always over the same seeds.
        for number in sorted(set(curves[0]).intersection(*curves)):
            x, _ = mean_and_stddev([curve[number].get(key) for curve in curves])
            y = mean_and_stddev([curve[number].get(measure.test) for curve in curves])
            if x is not None and y[0] is not None:
                line.points.append((x, *y))
        if line.points:
            found.setdefault(standing.condition, []).append((outcome.score, line))
    panels = {}
    for title, scored in found.items():
        if len(scored) > _MOST_LINES:
            scored.sort(key=lambda pair: -pair[0])
            which = "first" if scored[0][0] == -math.inf else "best on validation data,"
            title = f"{title} ({which} {_MOST_LINES} of {len(scored)})".strip()
        panels[title] = [line for _, line in scored[:_MOST_LINES]]
    caption = f"Test {measure.title} against {name}, during training"
    y_label = f"test {measure.title}"
    return Chart(f"{measure.metric}_by_{name}", caption, x_label, y_label, _merged(panels))


def _by_budget(standings: Sequence[Standing], measure: Measure) -> Chart:
    """Joins an arm's results under conditions that differ in their privacy budget."""
    groups: dict[tuple[str, Any], list[Outcome]] = {}
    for standing, outcome in _reported(standings):
        data = outcome.finished[0].summary.get("data_sha256")
        if outcome.measure.metric == measure.metric:
            groups.setdefault((standing.label(outcome), data), []).append(outcome)
    lines = []
    for (label, _), outcomes in groups.items():
        by_epsilon = {largest(o, "epsilon"): o.spread(measure.test) for o in outcomes}
        # A repeated epsilon shows that the conditions differ in more than the budget.
        if len(by_epsilon) == len(outcomes) > 1:
            level, _ = by_epsilon.pop(None, (None, None))
            lines.append(Line(label, sorted((x, *y) for x, y in by_epsilon.items()), level=level))
    panels = {"": lines} if any(len(line.points) > 1 for line in lines) else {}
    caption = f"Final test {measure.title} against the privacy budget"
    name, y_label = f"{measure.metric}_by_budget", f"test {measure.title}"
    return Chart(name, caption, "epsilon", y_label, panels, discrete=True)


def _over_setting(standings: Sequence[Standing], measure: Measure, name: str) -> Chart:
    sections = [(standing, standing.section(name)) for standing in standings]
    runs = [run for _, section in sections for outcome in section for run in outcome.finished]
    validated = all(run.measure.validation in run.summary for run in runs)
    split = "validation" if validated else "test"
    panels: dict[str, list[Line]] = {}
    for standing, section in sections:
        line = Line(standing.name, [])
        for outcome in section:
            if outcome.finished or any(run.error for run in outcome.runs):
                spread = outcome.spread(f"{split}_{measure.metric}")
                line.points.append((outcome.swept[name], *spread))
            if outcome is standing.chosen:
                line.starred = outcome.swept[name]
        if any(values.is_number(mean) for _, mean, _ in line.points):
            panels.setdefault(standing.condition, []).append(line)
    y_label = f"{split} {measure.title}"
    caption = f"Final {y_label} over {name}, with each arm's other settings held fixed"
    return Chart(
        f"{measure.metric}_over_{name}", caption, name, y_label, _merged(panels), discrete=True
    )


def _merged(panels: dict[str, list[Line]]) -> dict[str, list[Line]]:
    """Lines that would each stand alone in a panel are compared better in one."""
    if not 1 < len(panels) <= _MOST_LINES or any(len(lines) > 1 for lines in panels.values()):
        return panels
    return {
        "": [
            dataclasses.replace(line, label=", ".join(filter(None, (line.label, title))))
            for title, (line,) in panels.items()
        ]
    }
