"""Everything that describes a run, as groups of settings."""

import dataclasses
import difflib
import os
import typing
from collections.abc import Mapping
from typing import Any

from tff_adaptive.config.presets import PRESETS
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.learning.settings import ClientSettings, ServerSettings
from tff_adaptive.models.settings import ModelSettings
from tff_adaptive.participation.settings import ParticipationSettings
from tff_adaptive.preprocessing.settings import PreprocessingSettings
from tff_adaptive.privacy.settings import PrivacySettings
from tff_adaptive.runtime.settings import RuntimeSettings
from tff_adaptive.settings import FORMAT_VERSION, Role, Settings, declarations, not_with, setting
from tff_adaptive.user_code import FROM_PYTHON

_DEFAULT_ROUNDS = 100
DEFAULT_COHORT = 150
# Giving the first of a pair sets aside what a preset or a flag file chose for the others.
_DISPLACES = {
    "epsilon": ("noise_multiplier", "deployment_epsilon"),
    "noise_multiplier": ("epsilon", "deployment_epsilon"),
    "deployment_epsilon": ("epsilon", "noise_multiplier"),
    "rounds": ("megabytes",),
    "megabytes": ("rounds",),
}
# Likewise when the first changes, since the others were chosen to suit it.
_SUITED_TO = {
    "algorithm": ("client_learning_rate", "client_optimizer", "algorithm_args"),
    "client_optimizer": ("client_learning_rate",),
    "server_optimizer": ("server_learning_rate", "server_momentum"),
}
# The values at which the private aggregator does nothing.
AGGREGATOR_FLAGS: dict[str, Any] = {
    "clipping": "none",
    "compression_bits": 0,
    "secure_aggregation": False,
    "noise_at": "server",
}
NAMING_FUNCTIONS = ("model", "algorithm", "loss", "metrics")
_NAMED_SOURCES = {
    "data": ("sample", "emnist", "shakespeare"),
    "devices": ("ideal", "simulated"),
    "vocabulary": ("characters",),
}


@dataclasses.dataclass(frozen=True)
class RunSettings(Settings):
    """The run:"""

    preset: str | None = setting(
        None, "A named recipe. Flags given beside it win.", choices=tuple(PRESETS), role=Role.LAUNCH
    )
    output_dir: str | None = setting(
        None, "The run's folder. By default a new one under runs/.", role=Role.LAUNCH
    )
    resume: bool = setting(
        False,
        "Continue the run in --output_dir, with the settings that it was started with.",
        role=Role.LAUNCH,
    )
    seed: int | None = setting(
        None,
        "Makes the run repeatable. The guarantee then holds only while the seed stays secret. "
        "Without it, a secret comes from the operating system.",
        at_least=0,
        at_most=2**256,
        role=Role.SECRET,
    )
    rounds: int | None = setting(
        None,
        f"How many rounds to train. By default {_DEFAULT_ROUNDS}.",
        at_least=1,
        at_most=10**6,
        role=Role.LENGTH,
    )
    megabytes: float | None = setting(
        None,
        "In place of --rounds: as many rounds as this much traffic is expected to buy, uploads "
        "and downloads together.",
        above=0,
        role=Role.LENGTH,
        tunable=False,
    )
    clients_per_round: int | None = setting(
        None,
        f"How many clients are sampled in a round, on average. By default {DEFAULT_COHORT}, or all "
        "of a smaller population.",
        at_least=1,
    )
    eval_every: int = setting(
        10,
        "Evaluate after every so many rounds. 0 is only after the last.",
        at_least=0,
        role=Role.INCIDENTAL,
    )
    eval_examples: int = setting(
        5000,
        "Before the last round, evaluate on at most this many examples, evenly spread. 0 is all.",
        at_least=0,
        role=Role.INCIDENTAL,
        needs=[not_with("eval_every", 0)],
    )
    checkpoint_seconds: float = setting(
        10.0,
        "The time between checkpoints. 0 writes one after every round.",
        at_least=0,
        role=Role.INCIDENTAL,
    )
    flags_version: int = setting(
        FORMAT_VERSION,
        "Flags that are left out get the defaults of this format version. flags.txt states it.",
        role=Role.INCIDENTAL,
        since=2,
        before=1,
        at_least=1,
        at_most=FORMAT_VERSION,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rounds is not None and self.megabytes is not None:
            raise UserError("--rounds and --megabytes each set the run's length. Give only one.")
        if self.rounds is None and self.megabytes is None:
            object.__setattr__(self, "rounds", _DEFAULT_ROUNDS)
        if self.resume and self.output_dir is None:
            raise UserError("--resume needs --output_dir, the folder of the run to continue.")


@dataclasses.dataclass(frozen=True)
class Config:
    """A run's settings, checked together."""

    run: RunSettings
    data: DataSettings
    preprocessing: PreprocessingSettings
    model: ModelSettings
    client: ClientSettings
    server: ServerSettings
    privacy: PrivacySettings
    participation: ParticipationSettings
    runtime: RuntimeSettings

    def __post_init__(self) -> None:
        privacy = self.privacy
        if self.client.client_weighting == "examples":
            if privacy.is_private:
                raise UserError(
                    "--client_weighting=examples lets a client's data size its influence, which "
                    "the guarantee forbids. Use uniform, or --noise_multiplier=0."
                )
            if privacy.compression_bits or privacy.secure_aggregation:
                raise UserError(
                    "--compression_bits and --secure_aggregation need --client_weighting=uniform."
                )
        quorum, asked = self.participation.quorum, self.run.clients_per_round
        if quorum and asked and quorum > asked:
            raise UserError(
                f"--quorum={quorum} is more than the --clients_per_round={asked} who are sampled, "
                "so it would cost privacy and close few rounds. Lower it, or sample more clients."
            )
        if privacy.secure_aggregation and self.runtime.runtime == "tff":
            raise UserError("--runtime=tff cannot do --secure_aggregation. Use local or ray.")
        if self.runtime.skip_masks and not privacy.secure_aggregation:
            raise UserError("--skip_masks has no effect without --secure_aggregation.")

    @classmethod
    def from_flags(cls, given: Mapping[str, Any]) -> "Config":
        """Takes settings by their flags' names. The rest come from the preset, or are defaults."""
        for name in given.keys() - FLAGS.keys():
            close = difflib.get_close_matches(name, FLAGS, n=1)
            raise UserError(f"There is no setting {name}." + "".join(f" Try {c}." for c in close))
        flags = with_earlier_defaults(with_preset(given))
        groups: dict[str, Any] = {
            field: group(**{d.name: flags[d.name] for d in declarations(group) if d.name in flags})
            for field, group in GROUPS.items()
        }
        return cls(**groups)

    def without_private_aggregator(self) -> "Config":
        """Returns the settings of a run that neither clips nor adds noise."""
        off: dict[str, Any] = AGGREGATOR_FLAGS | {"epsilon": None, "noise_multiplier": 0.0}
        off["deployment_epsilon"] = None
        privacy = dataclasses.replace(self.privacy, **off)
        runtime = dataclasses.replace(self.runtime, skip_masks=False)
        return dataclasses.replace(self, privacy=privacy, runtime=runtime)

    @property
    def data_flags(self) -> list[str]:
        """The names of the flags that say how to read `--data`."""
        return [declared.name for declared in declarations(DataSettings) if declared.name != "data"]

    def flags(self) -> dict[str, Any]:
        """Returns the settings that repeat this run: all but its seed, folder and preset."""
        groups = (getattr(self, field) for field in GROUPS)
        flags = {d.name: getattr(g, d.name) for g in groups for d in declarations(type(g))}
        return without(flags, Role.SECRET, Role.LAUNCH)


GROUPS: dict[str, type[Settings]] = typing.get_type_hints(Config)
FLAGS = {declared.name: declared for group in GROUPS.values() for declared in declarations(group)}
# Version 1 wrote each of these into every `flags.txt`, and did not state its version.
_ALWAYS_IN_VERSION_1 = {
    name
    for name, declared in FLAGS.items()
    if declared.since == 1 and declared.before not in (None, ()) and declared.role != Role.LAUNCH
}


def without(flags: Mapping[str, Any], *roles: Role) -> dict[str, Any]:
    """Returns the flags that have none of these roles."""
    return {name: value for name, value in flags.items() if FLAGS[name].role not in roles}


def for_hashing(flags: Mapping[str, Any], *roles: Role) -> dict[str, Any]:
    """Leaves out these roles, and each later setting that means what version 1 did without it."""
    return {
        name: value
        for name, value in without(flags, Role.INCIDENTAL, *roles).items()
        if FLAGS[name].since == 1 or value != FLAGS[name].before
    }


def with_version(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Adds `flags_version` to flags that version 1 stored."""
    is_version_1 = stored.keys() >= _ALWAYS_IN_VERSION_1
    return ({"flags_version": 1} if is_version_1 else {}) | dict(stored)


def with_earlier_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """If `given` is of version 1, fills in each default that has changed or been added since."""
    if with_version(given).get("flags_version") != 1:
        return dict(given)
    return {name: d.before for name, d in FLAGS.items() if d.before != d.default} | dict(given)


def with_preset(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `given` on top of its preset, with paths made absolute."""
    flags = overlay(PRESETS.get(given.get("preset") or "", {}), given)
    return {name: _absolute(name, value) for name, value in flags.items()}


def overlay(base: Mapping[str, Any], winners: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `base` with `winners` in place of whatever they contradict."""
    dropped: set[str] = set()
    for name, value in winners.items():
        if value is not None:
            dropped.update(_DISPLACES.get(name, ()))
        if name == "devices" and value == "ideal":
            dropped.update(declared.name for declared in declarations(ParticipationSettings))
        if base.get(name, value) != value:
            dropped.update(_SUITED_TO.get(name, ()))
    return {**{name: value for name, value in base.items() if name not in dropped}, **winners}


def _absolute(name: str, value: Any) -> Any:
    """A run's settings must mean the same from any working directory."""
    if name in NAMING_FUNCTIONS and isinstance(value, list | tuple):
        return tuple(_absolute(name, item) for item in value)
    if not isinstance(value, str | os.PathLike) or value in ("", FROM_PYTHON):
        return value
    if name in NAMING_FUNCTIONS:
        place, _, function = os.fspath(value).rpartition(":")
        return f"{_absolute('initial_model', place)}:{function}" if place.endswith(".py") else value
    if name in ("initial_model", *_NAMED_SOURCES) and value not in _NAMED_SOURCES.get(name, ()):
        return os.path.abspath(os.path.expanduser(value))
    return value
