"""What the runs say: each arm's configurations, and its choice among them.

Nothing here reads a test metric, so none can sway a choice.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tff_adaptive.sweep import store, values
from tff_adaptive.sweep.grid import Arm, Sweep
from tff_adaptive.sweep.measures import Measure
from tff_adaptive.sweep.runs import FINISHED, UNFINISHED, Run

_ZERO_IS_LARGEST = ("batch_size", "compression_bits")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A configuration's runs."""

    swept: dict[str, Any]
    runs: list[Run]

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == FINISHED]

    def spread(self, key: str) -> tuple[float | None, float | None]:
        """Returns the mean and the standard deviation over the runs that finished."""
        return mean_and_stddev([run.summary.get(key) for run in self.finished])

    @property
    def measure(self) -> Measure:
        return self.finished[0].measure if self.finished else Measure()

    @property
    def score(self) -> float:
        """The main metric on validation data. A configuration that failed on any seed has none."""
        mean, _ = self.spread(self.measure.validation)
        return -math.inf if mean is None or len(self.finished) < len(self.runs) else mean


@dataclasses.dataclass(frozen=True)
class Standing:
    """An arm's results.

    Attributes:
      grid: Every configuration.
      reported: The chosen one on the fresh seeds, or all of `grid` if there was no search.
      chosen: The member of `grid` that won the search.
    """

    name: str
    condition: str
    grid: list[Outcome]
    reported: list[Outcome]
    searched: bool = False
    chosen: Outcome | None = None

    @property
    def title(self) -> str:
        return f"{self.name} ({self.condition})" if self.condition else self.name

    def label(self, outcome: Outcome) -> str:
        """Tells one of `reported` from the others of its condition."""
        names = values.varying([other.swept for other in self.reported])
        aside = values.described({name: outcome.swept.get(name) for name in names})
        return f"{self.name}, {aside}" if aside else self.name

    def trials(self) -> Iterator[tuple[str, Outcome, Run]]:
        """Yields every run with its stage."""
        stages = [("search", self.grid)] * self.searched + [("final", self.reported)]
        for stage, outcomes in stages:
            for outcome in outcomes:
                for run in outcome.runs:
                    yield stage, outcome, run

    def edges(self) -> Iterator[tuple[str, Any]]:
        """Yields the chosen numbers that the grid does not surround, unless nothing lies beyond."""
        for name, value in self.chosen.swept.items() if self.chosen else ():
            tried = {o.swept[name] for o in self.grid if values.is_number(o.swept[name])}
            if value not in tried or len(tried) < 2:
                continue
            limits = values.FLAGS[name].limits if name in values.FLAGS else {}
            ranks = [math.inf if v == 0 and name in _ZERO_IS_LARGEST else v for v in tried]
            at_limit = value in (limits.get("at_least"), limits.get("at_most"))
            if value in (min(ranks), max(ranks)) and not at_limit:
                yield name, value

    def section(self, name: str) -> list[Outcome]:
        """Returns the configurations that differ only in the number `name`, in its order.

        Of several such lines this is the longest, and then the one with the best score. The other
        settings are not tuned again for each value, which would make an arm with more of them look
        more robust.
        """
        lines: dict[str, list[Outcome]] = {}
        for outcome in self.grid:
            if values.is_number(outcome.swept.get(name)):
                others = {k: v for k, v in outcome.swept.items() if k != name}
                lines.setdefault(values.described(others), []).append(outcome)
        best = max(
            (line for line in lines.values() if len(line) > 1),
            key=lambda line: (len(line), max(outcome.score for outcome in line)),
            default=[],
        )
        return sorted(best, key=lambda outcome: outcome.swept[name])


def mean_and_stddev(found: Sequence[Any]) -> tuple[float | None, float | None]:
    numbers = [value for value in found if value is not None]
    mean = statistics.mean(numbers) if numbers else None
    return mean, statistics.stdev(numbers) if len(numbers) > 1 else None


def measures_of(standings: Sequence[Standing]) -> list[Measure]:
    """Returns one measure for each task among the runs."""
    found = (run.measure for s in standings for _, _, run in s.trials() if run.summary)
    return list(dict.fromkeys(found)) or [Measure()]


def standing_of(
    root: Path, sweep: Sweep, arm: Arm, read: Callable[[Path, int], Run] = Run.read
) -> Standing:
    """Chooses once the arm's search is over. Of equals, the first in the grid wins."""

    def outcome(index: int, seeds: Sequence[int]) -> Outcome:
        one = arm.configurations[index]
        return Outcome(one.swept, [read(store.trial_path(root, one, seed), seed) for seed in seeds])

    searched = sweep.searches(arm)
    indices = range(len(arm.configurations))
    grid = [outcome(index, sweep.search_seeds if searched else sweep.seeds) for index in indices]
    if not searched:
        return Standing(arm.name, arm.condition, grid, grid)
    best = max(indices, key=lambda index: grid[index].score)
    going = any(run.status == UNFINISHED for one in grid for run in one.runs)
    if going or grid[best].score == -math.inf:
        return Standing(arm.name, arm.condition, grid, [], searched)
    reported = [outcome(best, sweep.seeds)]
    return Standing(arm.name, arm.condition, grid, reported, searched, grid[best])


def warnings_about(standings: Sequence[Standing]) -> list[str]:
    """Returns what a reader must know before trusting the tables."""
    warnings = []
    for standing in standings:
        for name, value in standing.edges():
            warnings.append(
                f"{standing.title}: the best {name}, {values.shown(value)}, is at the edge of its "
                "grid. Add values beyond it."
            )
        if not any(outcome.finished for outcome in standing.reported):
            warnings.append(
                f"{standing.title} has no result, since trials failed or are unfinished."
            )
        elif any(len(outcome.finished) < len(outcome.runs) for outcome in standing.reported):
            warnings.append(
                f"{standing.title}: not every run finished. Means over the rest may flatter it."
            )
    for condition in dict.fromkeys(standing.condition for standing in standings):
        outcomes = [o for s in standings if s.condition == condition for o in s.reported]
        if len({run.summary.get("data_sha256") for o in outcomes for run in o.finished}) > 1:
            where = f" under {condition}" if condition else ""
            warnings.append(f"The runs{where} did not all have the same data and splits.")
    return warnings
