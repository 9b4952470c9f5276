"""From a description of a sweep to its arms, each with a checked list of configurations."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tff_adaptive.config.config import FLAGS, Config, overlay, with_preset
from tff_adaptive.config.flag_files import from_text
from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role, declarations
from tff_adaptive.sweep import arguments, values
from tff_adaptive.sweep.description import Description, Grid, SweepSettings

VALIDATION_FRACTION = 0.1
_MOST_COMBINATIONS = 10_000
# A sweep has these flags for itself, and sets each trial's.
_SET_BY_THE_SWEEP = {"seed", *(declared.name for declared in declarations(SweepSettings))}


@dataclasses.dataclass(frozen=True)
class Configuration:
    """One point of a grid.

    Attributes:
      flags: What training is given.
      swept: The settings that vary within the arm.
      name: Its trials' folders begin with this.
    """

    flags: dict[str, Any]
    swept: dict[str, Any]
    name: str = ""


@dataclasses.dataclass(frozen=True)
class Arm:
    """The configurations among which one is chosen: a named method, under one condition."""

    name: str
    condition: str
    configurations: list[Configuration]


@dataclasses.dataclass(frozen=True)
class Sweep:
    """`earlier` is what `migrations` keeps of a sweep that an earlier release began."""

    arms: list[Arm]
    search_seeds: list[int]
    seeds: list[int]
    earlier: dict[str, Any] | None = None

    def searches(self, arm: Arm) -> bool:
        """Whether the arm has a choice to make. If not, all of it runs on `seeds`."""
        return bool(self.search_seeds) and len(arm.configurations) > 1


def expand(description: Description) -> Sweep:
    """Lists every configuration, and refuses the sweep if training would refuse one's flags."""
    for name in description.separate:
        _check_name(name, "separate")
    conditions = description.conditions
    found: dict[tuple[str, str], list[tuple[dict[str, Any], dict[str, Any]]]] = {}
    for condition, (arm, grids) in itertools.product(conditions, description.arms.items()):
        points: list[tuple[dict[str, Any], dict[str, Any]]] = []
        place = ", ".join(filter(None, (arm, condition)))
        for grid in grids:
            own = {name: value for name, value in grid.items() if name != "when"}
            if condition in grid.get("when", [condition]):
                merged = overlay(overlay(description.settings, conditions[condition]), own)
                try:
                    points += _points(merged)
                except UserError as error:
                    raise UserError(f"{place}: {error}" if place else str(error)) from None
        differing = values.varying([listed for _, listed in points])
        apart = [n for n in differing if n in (*values.NEVER_CHOSEN, *description.separate)]
        algorithms = [Config.from_flags(flags).client.algorithm for flags, _ in points]
        short = values.algorithm_names(algorithms)
        for (flags, listed), algorithm in zip(
            points, map(short.__getitem__, algorithms), strict=True
        ):
            name = f"{arm}, {algorithm}" if arm and "algorithm" in differing else arm or algorithm
            aside = values.described({n: listed[n] for n in apart if n in listed})
            key = (name, ", ".join(filter(None, (condition, aside))))
            tuned = {n: v for n, v in listed.items() if n not in ("algorithm", *apart)}
            found.setdefault(key, []).append((flags, tuned))
    order = list(dict.fromkeys(condition for _, condition in found))
    arms = [Arm(*key, _configurations(points)) for key, points in found.items()]
    arms.sort(key=lambda arm: order.index(arm.condition))
    return Sweep(arms, description.search_seeds, description.seeds)


def _points(grid: Grid) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yields each combination's flags for training, and its settings as they were written."""
    ties, axes = {}, {}
    for name, value in grid.items():
        _check_name(name, "")
        if isinstance(value, dict):
            ties[name] = _tied_to(name, value, grid)
        else:
            axes[name] = _axis(name, value)
    if (count := math.prod(map(len, axes.values()))) > _MOST_COMBINATIONS:
        raise UserError(f"The grid has {count} combinations. Keep it to {_MOST_COMBINATIONS}.")
    for combination in itertools.product(*axes.values()):
        listed = dict(zip(axes, combination, strict=True))
        config = Config.from_flags(_flags(listed))
        resolved = config.flags()
        # Another algorithm's settings would repeat one training with other noise: a lottery.
        listed = {
            name: value
            for name, value in listed.items()
            if all(need.is_met(resolved) for need in FLAGS[name].needs if need.flag == "algorithm")
        }
        flags = _flags(listed)
        flags |= {name: resolved.get(other) for name, other in ties.items()}
        Config.from_flags(flags)
        yield flags, listed


def _flags(listed: Mapping[str, Any]) -> dict[str, Any]:
    flags = {name: value for name, value in listed.items() if value is not None}
    if flags.get("epsilon") == math.inf:
        del flags["epsilon"]
        if flags.setdefault("noise_multiplier", 0.0):
            raise UserError(
                "--epsilon=inf and --noise_multiplier each set the noise. Give only one."
            )
    return with_preset({"validation_fraction": VALIDATION_FRACTION} | flags)


def _axis(name: str, value: Any) -> list[Any]:
    if values.is_number(value) and FLAGS[name].kind is tuple:
        value = str(value)  # Only a list of numbers could mean two things.
    items = value if isinstance(value, list) else [value]
    if not items:
        raise UserError(f"{name} has an empty list. Give it at least one value.")
    if FLAGS[name].role == Role.INCIDENTAL and len(items) > 1:
        raise UserError(f"{name} does not change the model, so it takes one value.")
    for item in items:
        if isinstance(item, list | dict) or (
            values.FLAGS[name].kind is tuple and not isinstance(item, str | None)
        ):
            raise UserError(
                f"{name} cannot be {item}. Write each value as on the command line, such as 0.1 "
                'or "28,28".'
            )
    items = [from_text(name, item) if isinstance(item, str) else item for item in items]
    if name == arguments.FLAG:
        return [one for words in items for one in arguments.combinations(words or ())]
    return items


def _tied_to(name: str, value: Mapping[str, Any], grid: Grid) -> str:
    other = value.get("same_as")
    if len(value) != 1 or not isinstance(other, str):
        raise UserError(f'{name} must be a value, a list of values or {{"same_as": "SETTING"}}.')
    _check_name(other, "same_as")
    if isinstance(grid.get(other), dict):
        raise UserError(f"{name} is the same as {other}, which must then have values of its own.")
    return other


def _check_name(name: str, key: str) -> None:
    place = f"{key}: " if key else ""
    if name in _SET_BY_THE_SWEEP and name in FLAGS:
        raise UserError(f"{place}The sweep sets each trial's {name}. Leave it out, and see --help.")
    if name not in values.FLAGS:
        close = "".join(f" Try {c}." for c in difflib.get_close_matches(name, values.FLAGS, n=1))
        raise UserError(f"{place}There is no setting {name}.{close}")


def _configurations(points: Sequence[tuple[dict[str, Any], dict[str, Any]]]) -> list[Configuration]:
    """Drops repeats, and fills in the default where only some grids of an arm give a setting."""
    swept = values.varying([arguments.spread_out(tuned) for _, tuned in points])
    distinct: dict[str, Configuration] = {}
    for flags, tuned in points:
        resolved = Config.from_flags(flags).flags()
        known = tuned | arguments.spread_out(resolved)
        point = {name: known.get(name) for name in swept}
        distinct.setdefault(repr(resolved), Configuration(flags, point))
    return list(distinct.values())
