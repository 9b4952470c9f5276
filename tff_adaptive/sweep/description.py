"""A sweep as its user describes it, in a JSON file or with flags."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.runtime.settings import RuntimeSettings
from tff_adaptive.settings import Settings, setting

# A setting's name, with one value, a list of values, or {"same_as": another name}.
Grid = dict[str, Any]
_KINDS: dict[type, str] = {dict: "an object, {...}", list: "a list, [...]", str: "text"}


@dataclasses.dataclass(frozen=True)
class SweepSettings(Settings):
    """The sweep:"""

    sweep: str | None = setting(
        None, "A JSON file with named arms, each with its own grid. Flags replace its settings."
    )
    output_dir: str | None = setting(
        None, "The folder for the trials and the report. By default a new one under runs/."
    )
    search_seeds: tuple[str, ...] | None = setting(
        None,
        "Every configuration runs on these, and the best of each arm on validation data is "
        "chosen. By default 0. With none (--search_seeds=), nothing is chosen and every "
        "configuration runs on --seeds.",
    )
    seeds: tuple[str, ...] | None = setting(
        None, "The fresh seeds on which the chosen configurations are reported. By default 1,2,3."
    )
    separate: tuple[str, ...] | None = setting(
        None,
        "Settings whose values are each reported, not chosen among. The algorithm, the privacy "
        "budget, --noise_at, --megabytes and the data always are.",
    )
    private_selection: bool = setting(
        False,
        "Tune under the guarantee: train a random number of random configurations, and write only "
        "the best to release/. --epsilon is then the budget of the whole search.",
    )
    selection_trials: float | None = setting(
        None,
        "The mean number of those trials. By default the number of configurations, from 3 to 8.",
        at_least=1,
        at_most=1000,
    )
    resume: bool = setting(
        False, "Continue the sweep in --output_dir. Repeating its command does the same."
    )
    dry_run: bool = setting(False, "Check the sweep and count its trials, and train nothing.")
    workers: int | None = setting(
        None, "How many trials run at once. By default one per core.", at_least=1, at_most=10_000
    )
    runtime: str = setting(
        "local", "Trials run on this machine, or on a Ray cluster.", choices=("local", "ray")
    )
    ray_address: str | None = setting(
        None, "The Ray cluster to join, as HOST:PORT. Without it, a local Ray is started."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        RuntimeSettings(runtime=self.runtime, ray_address=self.ray_address)  # Checks the address.
        if self.selection_trials and not self.private_selection:
            raise UserError("--selection_trials has no effect without --private_selection.")
        seeded = self.seeds is not None or self.search_seeds is not None
        if self.private_selection and (seeded or self.runtime != "local"):
            raise UserError(
                "--private_selection keeps its trials and their noise secret, on this machine. "
                "Leave out --seeds, --search_seeds and --runtime."
            )
        if self.resume and self.output_dir is None:
            raise UserError("--resume needs --output_dir, the folder of the sweep to continue.")


@dataclasses.dataclass(frozen=True)
class Description:
    """Every arm runs under every condition. An arm's grid wins, then the condition's."""

    settings: Grid = dataclasses.field(default_factory=dict)
    arms: dict[str, list[Grid]] = dataclasses.field(default_factory=lambda: {"": [{}]})
    conditions: dict[str, Grid] = dataclasses.field(default_factory=lambda: {"": {}})
    search_seeds: list[int] = dataclasses.field(default_factory=lambda: [0])
    seeds: list[int] = dataclasses.field(default_factory=lambda: [1, 2, 3])
    separate: list[str] = dataclasses.field(default_factory=list)

    def check_seeds(self) -> None:
        for name, seeds in [("search_seeds", self.search_seeds), ("seeds", self.seeds)]:
            whole = all(type(seed) is int and 0 <= seed < 2**53 for seed in seeds)
            if not whole or len(set(seeds)) < len(seeds):
                raise UserError(f"{name} is {seeds}. Give different whole numbers, 0 to 2^53.")
        if not self.seeds:
            raise UserError("seeds is empty. Give at least one, such as --seeds=1,2,3.")
        if shared := sorted(set(self.seeds) & set(self.search_seeds)):
            raise UserError(
                f"Seed {shared[0]} is among both the seeds and the search_seeds, so its luck would "
                "flatter the chosen configuration. Change --seeds or --search_seeds."
            )


def read_description(path: Path) -> Description:
    """Reads a sweep's file. The settings in it are checked when its grids are expanded."""
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        return _description(content)
    except OSError as error:
        raise UserError(f"--sweep={path} cannot be read: {error.strerror}.") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not JSON: {error}.") from None


def _description(content: Any) -> Description:
    _expect(content, dict, "The file")
    keys = [field.name for field in dataclasses.fields(Description)]
    for key, value in content.items():
        if key not in keys:
            raise UserError(f'There is no key "{key}". The keys are {", ".join(keys)}.')
        _expect(value, dict if key in ("settings", "arms", "conditions") else list, f'"{key}"')
        if key in ("arms", "conditions") and not value:
            raise UserError(f'"{key}" is empty. Name at least one, or leave it out.')
    for name in content.get("separate", []):
        _expect(name, str, 'Each of "separate"')
    conditions = content.get("conditions", {})
    for name, grid in conditions.items():
        _expect(grid, dict, f'Condition "{name}"')
    for name, grids in content.get("arms", {}).items():
        grids = content["arms"][name] = grids if isinstance(grids, list) and grids else [grids]
        for grid in grids:
            _expect(grid, dict, f'A grid of arm "{name}"')
            if "when" in grid:
                when = grid["when"]
                grid["when"] = when if isinstance(when, list) and when else [when]
                if any(one not in list(conditions) for one in grid["when"]):
                    raise UserError(
                        f'Arm "{name}" has "when": {json.dumps(when)}, but the conditions are '
                        f"{json.dumps(list(conditions))}."
                    )
    return Description(**content)


def _expect(value: Any, kind: type, what: str) -> None:
    if not isinstance(value, kind):
        raise UserError(f"{what} must be {_KINDS[kind]}, and is {json.dumps(value)[:60]}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON's own rule, that the last wins, would drop an arm without a word."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise UserError(f'"{key}" is given twice. Rename or remove one.')
        content[key] = value
    return content
