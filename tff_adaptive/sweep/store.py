"""A sweep's folder: what its trials are called, and the record from which it is redrawn."""

import collections
import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tff_adaptive.config.config import FLAGS, NAMING_FUNCTIONS, Config, without
from tff_adaptive.config.resolve import resolve
from tff_adaptive.data.load import load_source
from tff_adaptive.data.population import Population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Outline, Source
from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role
from tff_adaptive.store import layout, migrations
from tff_adaptive.store.record import read_record
from tff_adaptive.sweep.grid import Arm, Configuration, Sweep
from tff_adaptive.user_code import names_a_function, source_of, sources_behind

RECORD, TRIALS = layout.SWEEP_RECORD, layout.TRIALS
FAILURE, LOG = "failure.txt", "log.txt"


def trial_path(root: Path, configuration: Configuration, seed: int) -> Path:
    return root / TRIALS / f"{configuration.name}-seed{seed}"


class DataFacts(NamedTuple):
    sha256: str
    has_validation: bool
    unused_flags: Mapping[str, str]
    outline: Outline


def data_facts(
    settings: DataSettings, load: Callable[[DataSettings], Source] = load_source
) -> DataFacts:
    source = load(settings)
    population = Population.of(source, source.exact_schema())
    has_validation = population.validation is not None
    return DataFacts(population.sha256, has_validation, population.unused_flags, source.outline)


def with_names(
    sweep: Sweep, facts: Callable[[DataSettings], DataFacts], root: Path = Path()
) -> Sweep:
    """Names each configuration by a hash of all that shapes its result, files' contents included.

    So a grown or edited grid finds its finished trials in `root`, and changed data never does.
    """
    as_read: dict[DataSettings, str] = {}

    def data_as_read(name: str, settings: DataSettings) -> str | None:
        """Hashes the data by the schema of a trial's model, which may not be the one found now."""
        for file in (root / TRIALS).glob(f"{name}-seed*/{layout.MODEL}"):
            with contextlib.suppress(UserError):
                if settings not in as_read and (record := read_record(file)):
                    as_read[settings] = Population.of(load_source(settings), record.schema).sha256
        return as_read.get(settings)

    begun = collections.defaultdict(list)
    for trial in sweep.earlier["trials"] if sweep.earlier else ():
        begun[_apart_from_files(Config.from_flags(trial["flags"]))].append(trial)

    def named(arm: Arm, configuration: Configuration) -> Configuration:
        given = migrations.trial_flags(configuration.flags, sweep.earlier)
        config, data = resolve(given, lambda config: facts(config.data))
        if sweep.searches(arm) and not data.has_validation:
            raise UserError(
                f"--validation_fraction=0 leaves only test data on which to choose for {arm.name}. "
                "Raise it, or give --search_seeds= to report every configuration and choose none."
            )
        flags = without(config.flags(), Role.INCIDENTAL)
        contents = {name: _content(name, flags[name]) for name in _files_in(flags) - {"data"}}
        contents["data"] = data.sha256
        stated = {name: value for name, value in flags.items() if value not in (None, ())}
        stated["code"] = _other_code(flags)
        digest = hashlib.sha256(json.dumps(stated | contents, sort_keys=True).encode()).hexdigest()
        name = f"{config.client.algorithm.rpartition(':')[2]}-{digest[:12]}"
        for trial in begun.get(_apart_from_files(Config.from_flags(given)), ()):
            if migrations.names_its_files(trial, contents) or migrations.names_its_files(
                trial, contents | {"data": data_as_read(trial["name"], config.data)}
            ):
                name = trial["name"]
        return Configuration(given, configuration.swept, name)

    arms = [
        dataclasses.replace(arm, configurations=[named(arm, c) for c in arm.configurations])
        for arm in sweep.arms
    ]
    return dataclasses.replace(sweep, arms=arms)


def _files_in(flags: Mapping[str, Any]) -> set[str]:
    """Returns the flags that hold a path, which the settings always make absolute."""
    return {n for n, v in flags.items() if FLAGS[n].role == Role.FILE and str(v).startswith("/")}


def _apart_from_files(config: Config) -> str:
    flags = without(config.flags(), Role.INCIDENTAL)
    return repr(flags | dict.fromkeys(_files_in(flags)))


def _other_code(flags: Mapping[str, Any]) -> list[Any]:
    """Hashes the files that define the user's functions, and the user's files that they import."""
    specs = [(name, flags[name]) for name in NAMING_FUNCTIONS]
    specs += [("metrics", spec) for spec in flags["metrics"]]
    files = [source_of(n, s) for n, s in specs if isinstance(s, str) and names_a_function(s)]
    sources = [source for file in files if file for source in sources_behind(file)]
    return [hashlib.sha256(source).hexdigest() for source in sources]


def _content(name: str, value: str) -> Any:
    """Returns a hash in place of a path."""
    place, _, function = value.rpartition(":") if name in NAMING_FUNCTIONS else (value, "", "")
    path = Path(place)
    if path.is_dir():
        saved_model = path / "variables" / "variables.index"  # It has the weights' checksums.
        path = saved_model if saved_model.exists() else path / layout.MODEL
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest(), function
    except OSError as error:
        raise UserError(f"--{name}={value}: {path} cannot be read: {error.strerror}.") from None


def holds_sweep(root: Path) -> bool:
    return (root / RECORD).exists()


def write_sweep(root: Path, sweep: Sweep) -> None:
    content = {"format_version": layout.FORMAT_VERSION, **dataclasses.asdict(sweep)}
    layout.write_json(root / RECORD, content)


def continuing(root: Path, sweep: Sweep) -> Sweep:
    """Returns a command's sweep with what it must keep of the one that `root` holds, if any."""
    try:
        return dataclasses.replace(sweep, earlier=read_sweep(root).earlier)
    except (OSError, UserError):
        return sweep


def read_sweep(root: Path) -> Sweep:
    try:
        stored = migrations.sweep_record(layout.read_json(root / RECORD), root)
        arms = [
            Arm(arm["name"], arm["condition"], [Configuration(**c) for c in arm["configurations"]])
            for arm in stored["arms"]
        ]
        return Sweep(arms, stored["search_seeds"], stored["seeds"], stored["earlier"])
    except (IndexError, KeyError, TypeError) as error:
        raise UserError(
            f"{root / RECORD} is damaged ({error!r}). Repeat the sweep's command to write it again."
        ) from None
