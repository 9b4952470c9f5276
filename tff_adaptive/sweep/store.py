"""A sweep's folder: what its trials are called, and the record from which it is redrawn."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tff_adaptive.config.config import FLAGS, NAMING_FUNCTIONS, Config, for_hashing
from tff_adaptive.config.model_defaults import with_model_defaults
from tff_adaptive.data.load import load_population
from tff_adaptive.data.population import Clients, Population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role
from tff_adaptive.store import folder
from tff_adaptive.sweep.grid import Arm, Configuration, Sweep

RECORD, TRIALS = "sweep_record.json", "trials"
FAILURE, LOG = "failure.txt", "log.txt"


def trial_path(root: Path, configuration: Configuration, seed: int) -> Path:
    return root / TRIALS / f"{configuration.name}-seed{seed}"


class DataFacts(NamedTuple):
    sha256: str
    has_validation: bool
    unused_flags: Mapping[str, str]
    # The population without its examples.
    outline: Population


def data_facts(
    settings: DataSettings, load: Callable[[DataSettings], Population] = load_population
) -> DataFacts:
    population = load(settings)
    train = population.train
    empty = Clients(*(np.array(a[:0]) for a in (train.x, train.y, train.offsets, train.ids)))
    outline = dataclasses.replace(population, train=empty, test=empty, validation=None)
    has_validation = population.validation is not None
    return DataFacts(population.sha256, has_validation, population.unused_flags, outline)


def with_names(sweep: Sweep, facts: Callable[[DataSettings], DataFacts]) -> Sweep:
    """Names each configuration by a hash of all that shapes its result, files' contents included.

    So a grown or edited grid finds its finished trials, and changed data never does.
    """

    def named(arm: Arm, configuration: Configuration) -> Configuration:
        config = Config.from_flags(configuration.flags)
        data_sha256, has_validation, _, outline = facts(config.data)
        config = with_model_defaults(config, configuration.flags, outline)
        if sweep.searches(arm) and not has_validation:
            raise UserError(
                f"--validation_fraction=0 leaves only test data on which to choose for {arm.name}. "
                "Raise it, or give --search_seeds= to report every configuration and choose none."
            )
        flags = {
            name: _content(name, value) if FLAGS[name].role == Role.FILE else value
            for name, value in for_hashing(config.flags() | {"data": None}).items()
        }
        text = json.dumps(flags | {"data": data_sha256}, sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        method = config.client.algorithm.rpartition(":")[2]
        return dataclasses.replace(configuration, name=f"{method}-{digest}")

    arms = [
        dataclasses.replace(arm, configurations=[named(arm, c) for c in arm.configurations])
        for arm in sweep.arms
    ]
    return dataclasses.replace(sweep, arms=arms)


def _content(name: str, value: str | None) -> Any:
    """Returns a hash in place of a path, which the settings always hold as absolute."""
    if value is None or not value.startswith("/"):
        return value
    place, _, function = value.rpartition(":") if name in NAMING_FUNCTIONS else (value, "", "")
    path = Path(place)
    if path.is_dir():
        saved_model = path / "variables" / "variables.index"  # It has the weights' checksums.
        path = saved_model if saved_model.exists() else path / folder.MODEL
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest(), function
    except OSError as error:
        raise UserError(f"--{name}={value}: {path} cannot be read: {error.strerror}.") from None


def holds_sweep(root: Path) -> bool:
    return (root / RECORD).exists()


def write_sweep(root: Path, sweep: Sweep) -> None:
    content = {"format_version": folder.FORMAT_VERSION, **dataclasses.asdict(sweep)}
    folder.write_json(root / RECORD, content)


def stored_defaults(root: Path) -> dict[str, Any]:
    """Returns the flag that keeps a folder's defaults, so that its trials keep their names."""
    try:
        first = read_sweep(root).arms[0].configurations[0]
    except (OSError, UserError):
        return {}
    return {"flags_version": first.flags["flags_version"]}


def read_sweep(root: Path) -> Sweep:
    stored = folder.read_json(root / RECORD)
    folder.check_version(stored.get("format_version"), root / RECORD)
    try:
        arms = [
            Arm(arm["name"], arm["condition"], [Configuration(**c) for c in arm["configurations"]])
            for arm in stored["arms"]
        ]
        for configuration in (each for arm in arms for each in arm.configurations):
            configuration.flags.setdefault("flags_version", stored["format_version"])
        return Sweep(arms, stored["search_seeds"], stored["seeds"])
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{root / RECORD} is damaged ({error!r}). Repeat the sweep's command to write it again."
        ) from None
