"""The command that compares algorithms and settings."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tff_adaptive.cli import command, startup
from tff_adaptive.config import config
from tff_adaptive.config.flag_files import from_text
from tff_adaptive.console import Console
from tff_adaptive.errors import UserError
from tff_adaptive.learning.settings import PLAIN
from tff_adaptive.settings import Settings, declarations, setting
from tff_adaptive.store import layout
from tff_adaptive.sweep import grid, store, values
from tff_adaptive.sweep.description import Description, SweepSettings, read_description

USAGE = """
Runs a grid of algorithms, settings and seeds, and writes one report.

  compare --output_dir=DIR                 Fadabound, Fadam and FedAvg on the embedded sample
  compare --algorithm=fadabound,fadam --client_learning_rate=0.001,0.01,0.1 --epsilon=2,inf
  compare --algorithm=fedprox --algorithm_args=mu=0.01,0.1,1
  compare --sweep=FILE --output_dir=DIR    named arms, each with its own grid
  compare --private_selection --epsilon=3 --clip_norm=0.1,0.3,1    tunes under the guarantee
  compare DIR                              redraws a sweep's report, and trains nothing
  compare RUN RUN ... --output_dir=DIR     compares existing runs

Training's flags take several values, with commas between. --epsilon=inf is no privacy. Each arm's
best is chosen on validation data, a tenth of the training data by default. Repeating a command
with the same --output_dir skips what is finished.
"""
_OWN = [declared.name for declared in declarations(SweepSettings)]


def _taking_lists(group: type[Settings]) -> type[Settings]:
    """Returns a group with the same flags, each of which now takes several values."""
    fields = []
    for declared in declarations(group):
        if declared.name not in (*_OWN, "seed"):
            default = declared.default
            if declared.name == "validation_fraction":
                default = grid.VALIDATION_FRACTION
            kind: Any = bool if declared.kind is bool else tuple[str, ...]
            choices = f" Of: {', '.join(declared.choices)}." if declared.choices else ""
            fields.append((declared.name, kind, setting(default, declared.help + choices)))
    namespace = {"__doc__": group.__doc__}
    return dataclasses.make_dataclass(
        group.__name__, fields, bases=(Settings,), namespace=namespace, frozen=True
    )


def _as_grid(given: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, value in given.items():
        if isinstance(value, list):
            whole = ",".join(value)
            # These commas belong to the value: a list of columns, or a file's name.
            is_path = values.FLAGS[name].kind is str and os.path.exists(whole)
            if values.FLAGS[name].kind is tuple:
                value = ",".join('"{}"'.format(item.replace('"', '""')) for item in value)
            elif is_path or len(value) == 1:
                value = whole
        found[name] = value
    return found


def _describe(own: SweepSettings, shared: dict[str, Any], console: Console) -> Description:
    if own.sweep is not None:
        description = read_description(Path(own.sweep).expanduser())
    else:
        description = Description()
        if not {"algorithm", "preset"} & set(shared) and list not in map(type, shared.values()):
            shared = {"algorithm": list(PLAIN), **shared}
    inner = [*description.conditions.values(), *(g for gs in description.arms.values() for g in gs)]
    for name in shared:
        if any(name not in config.overlay({name: object()}, one) or name in one for one in inner):
            console.say(f"Note: arms and conditions that decide {name} ignore --{name}.")
    changes: dict[str, Any] = {"settings": config.overlay(description.settings, shared)}
    for name in ("seeds", "search_seeds"):
        if (words := getattr(own, name)) is not None:
            changes[name] = [from_text("seed", word) for word in words]
    if own.separate is not None:
        changes["separate"] = list(own.separate)
    description = dataclasses.replace(description, **changes)
    description.check_seeds()
    return description


def compare(argv: list[str]) -> None:
    groups: list[type[Settings]] = [SweepSettings, *map(_taking_lists, config.GROUPS.values())]
    given, folders = command.parse(argv, USAGE, groups, positional=True)
    own = command.build(SweepSettings, given)
    shared = _as_grid({name: value for name, value in given.items() if name not in _OWN})
    console = Console(verbose=True)
    sweep = None
    if folders:
        if extra := [name for name in given if name != "output_dir"]:
            raise UserError(
                f"With a folder ({folders[0]}) nothing is trained, so --{extra[0]} has no effect. "
                "Leave one out. Values in a list take commas and no spaces."
            )
    elif own.resume and not (shared or {"sweep", "seeds", "search_seeds", "separate"} & set(given)):
        root = Path(own.output_dir or "").expanduser()
        if (root / layout.SEARCH_RECORD).exists():
            own = dataclasses.replace(own, private_selection=True)
        elif own.private_selection or not store.holds_sweep(root):
            raise UserError(f"--output_dir={root} holds no sweep to resume. Leave out --resume.")
        else:
            sweep = store.read_sweep(root)
    else:
        sweep = grid.expand(_describe(own, shared, console))

    # Matplotlib takes a second to load, which --help and a bad flag need not wait for.
    from tff_adaptive.sweep.compare import report_on, run_selection, run_sweep

    if own.private_selection:
        run_selection(sweep, own, startup.prepare, console.say)
        return
    if sweep is None:
        report_on([Path(word).expanduser() for word in folders], own.output_dir, console.say)
        return
    typed, _ = command.parse(command.split_flag_files(argv)[1], USAGE, groups)
    if not run_sweep(
        sweep, own, [name for name in typed if name in shared], startup.prepare, console.say
    ):
        raise SystemExit(1)


def main() -> None:
    command.run(compare)
