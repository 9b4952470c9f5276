"""The command that inspects and converts data."""

import dataclasses
import io
import json
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tff_adaptive import files, limits
from tff_adaptive.cli import command
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.settings import Settings, declarations, setting
from tff_adaptive.targets import Target

if TYPE_CHECKING:
    from tff_adaptive.data.population import Population

_USAGE = """
Shows how data is read, or saves it as an .npz that loads quickly, or saves its schema.

  dataset.py inspect PATH [flags]           print statistics and save plots
  dataset.py convert PATH OUT.npz [flags]   save the data with its clients and splits
  dataset.py schema PATH OUT.json [flags]   save its exact schema, to edit and give to --schema

PATH is whatever --data takes: sample, emnist, a file, a folder or an archive.
"""


@dataclasses.dataclass(frozen=True)
class _InspectSettings(Settings):
    """inspect:"""

    output_dir: str | None = setting(
        None, "Where to save the pictures. By default runs/inspect/NAME, after the data."
    )
    all_clients: bool = setting(False, "List every client, not only the first twenty.")


@dataclasses.dataclass(frozen=True)
class _ConvertSettings(Settings):
    """convert and schema:"""

    compress: bool = setting(
        True, "--nocompress makes a larger file that is memory-mapped, and so may exceed memory."
    )
    overwrite: bool = setting(False, "Replace the output if it exists.")


def main() -> NoReturn:
    """Runs the command line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may not fit the locale.
    command.run(_run)


def _run(argv: list[str]) -> None:
    groups = [_InspectSettings, _ConvertSettings, DataSettings]
    given, words = command.parse(argv, _USAGE, groups, positional=True)
    action, *paths = words or [""]
    if "data" in given:
        paths.insert(0, given["data"])
    if (action, len(paths)) not in (("inspect", 1), ("convert", 2), ("schema", 2)) or not all(
        paths
    ):
        found = f", not `{' '.join(words)}`" if words else ""
        raise UserError(
            f"Give `inspect PATH`, `convert PATH OUT.npz` or `schema PATH OUT.json`{found}."
        )
    for other in declarations(_ConvertSettings if action == "inspect" else _InspectSettings):
        if other.name in given:
            raise UserError(f"--{other.name} is not a flag of {action}. Leave it out.")
    data = command.build(DataSettings, {**given, "data": paths[0]})
    if action == "inspect":
        population = _load(data, given)
        _inspect(data, population, command.build(_InspectSettings, given))
    else:
        settings, path = command.build(_ConvertSettings, given), Path(paths[1]).expanduser()
        _check_output(data, path, ".npz" if action == "convert" else ".json", settings)
        population = _load(data, given)
        assert population.origin is not None
        population.origin[1].check_units()  # What is saved may not show whose a row is.
        path.parent.mkdir(parents=True, exist_ok=True)
        if action == "schema":
            _write_schema(population, path)
        else:
            _convert(data, population, path, settings)


def _load(data: DataSettings, given: dict[str, Any]) -> "Population":
    from tff_adaptive.data.load import load_population

    population = load_population(data)
    flags = dataclasses.asdict(data)
    unmet = {
        d.name: n.words for d in declarations(DataSettings) for n in d.needs if not n.is_met(flags)
    }
    for name, words in (unmet | dict(population.unused_flags)).items():
        if name in given:
            warn(f"--{name} has no effect {words}.")
    return population


def _inspect(data: DataSettings, population: "Population", settings: _InspectSettings) -> None:
    from tff_adaptive.data import describe

    print(*describe.summary(population), "", sep="\n")
    print(*describe.client_lines(population.train, every=settings.all_clients), "", sep="\n")
    print(*population.notes, f"SHA-256 of the content: {population.sha256}", sep="\n", flush=True)
    default = Path("runs", "inspect", Path(data.data).resolve().name)
    for path in describe.save_pictures(
        population, Path(settings.output_dir or default).expanduser()
    ):
        print(f"Saved {path}")


def _check_output(data: DataSettings, path: Path, suffix: str, settings: _ConvertSettings) -> None:
    if path.suffix != suffix or path.is_dir():
        raise UserError(f"The output {path} must be a file whose name ends in {suffix}.")
    if files.is_among(path.resolve(), Path(data.data).expanduser()):
        raise UserError(f"The output {path} is the input, or a part of it. Give it another name.")
    if (path.resolve().exists() or path.is_symlink()) and not settings.overwrite:
        raise UserError(f"{path} exists. Give another name, or --overwrite to replace it.")


def _write_schema(population: "Population", path: Path) -> None:
    schema = population.schema
    columns = tuple(
        dataclasses.replace(column, categories=population.categories[i])
        if column.is_categorical and column.categories is None
        else column
        for i, column in enumerate(schema.columns)
    )
    stored = dataclasses.replace(schema, columns=columns, basis="exact").to_json()
    files.write_text(path, json.dumps(stored, indent=2, ensure_ascii=False) + "\n", mode=0o600)
    print(
        f"Saved the exact schema to {path}. It has every class, column and category, even one that "
        "a single person holds. Delete those that are not public, and then declare it with "
        f"--schema={shlex.quote(str(path))}"
    )


def _convert(
    data: DataSettings, population: "Population", path: Path, settings: _ConvertSettings
) -> None:
    from tff_adaptive.data import export

    with limits.within_memory(data.data):
        export.write_npz(population, path, compress=settings.compress)
    print(*population.notes, f"SHA-256 of the content: {population.sha256}", sep="\n")
    examples = sum(len(clients.y) for clients in population.splits.values())
    task = "alone" if data.predicts is Target.CLASS else f"and --task={data.task}"
    print(
        f"Saved {len(population.train):,} clients and {examples:,} examples to {path}. Load it "
        f"with --data {task}: the other data flags have been applied."
    )
