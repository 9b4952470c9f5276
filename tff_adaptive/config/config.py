"""Everything that describes a run, as groups of settings."""

import dataclasses
import difflib
import os
import typing
from collections.abc import Mapping
from typing import Any

from tff_adaptive import hub
from tff_adaptive.config.presets import PRESETS
from tff_adaptive.data.preprocessing.settings import PreprocessingSettings
from tff_adaptive.data.settings import BUILT_IN, DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.learning.settings import SERVER_OPTIMIZERS, ClientSettings, ServerSettings
from tff_adaptive.models.settings import ModelSettings
from tff_adaptive.participation.settings import ParticipationSettings
from tff_adaptive.privacy.settings import PrivacySettings
from tff_adaptive.runtime.settings import RuntimeSettings
from tff_adaptive.settings import Role, Settings, declarations, not_with, setting
from tff_adaptive.user_code import FROM_PYTHON

DEFAULT_ROUNDS = 100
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
_NOT_GROUPS = ("given", "suited")
NAMING_FUNCTIONS = ("model", "algorithm", "loss", "metrics")
_NAMED_SOURCES = {
    "schema": ("public", "exact"),
    "data": BUILT_IN,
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
    federation: str | None = setting(
        None,
        "Train on real sites, in place of --data: the admin's kit from `federation.py init`.",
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
        f"How many rounds to train. By default {DEFAULT_ROUNDS}, or fewer for a small table.",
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
        "of a smaller population. For tables, and where each row is a client, it grows with the "
        "population.",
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
    train_alone: bool = setting(
        True,
        "For silos: afterwards train each alone at the same epsilon, and report its score beside "
        "the shared model's. That about doubles the time, so a sweep does it only if told to.",
        role=Role.INCIDENTAL,
        needs=[not_with("privacy_unit", "client")],
    )
    checkpoint_seconds: float = setting(
        10.0,
        "The time between checkpoints. 0 writes one after every round.",
        at_least=0,
        role=Role.INCIDENTAL,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rounds is not None and self.megabytes is not None:
            raise UserError("--rounds and --megabytes each set the run's length. Give only one.")
        if self.rounds is None and self.megabytes is None:
            object.__setattr__(self, "rounds", DEFAULT_ROUNDS)
        if self.federation is not None:  # `train` takes it out before it makes these settings.
            raise UserError("Only train takes --federation. Tune, audit and plan in simulation.")
        if self.resume and self.output_dir is None:
            raise UserError("--resume needs --output_dir, the folder of the run to continue.")


@dataclasses.dataclass(frozen=True)
class Config:
    """A run's settings, checked together.

    Attributes:
      given: The flags that the user or a preset gave. In a resumed run, that is all of them.
      suited: The defaults that `with_defaults` has put in place of the declared ones.
    """

    run: RunSettings
    data: DataSettings
    preprocessing: PreprocessingSettings
    model: ModelSettings
    client: ClientSettings
    server: ServerSettings
    privacy: PrivacySettings
    participation: ParticipationSettings
    runtime: RuntimeSettings
    given: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)
    suited: Mapping[str, Any] = dataclasses.field(compare=False, repr=False)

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
        quorum, cohort = self.participation.quorum, self.run.clients_per_round
        if quorum and cohort and quorum > cohort:
            raise UserError(
                f"--quorum={quorum} is more than the --clients_per_round={cohort} who are sampled, "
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
        flags = with_preset(given)
        is_given = {name: v is not None or not FLAGS[name].optional for name, v in flags.items()}
        return cls._of({name: value for name, value in flags.items() if is_given[name]}, {})

    @classmethod
    def _of(cls, given: Mapping[str, Any], suited: Mapping[str, Any]) -> "Config":
        flags = overlay(suited, given)
        if optimizer := SERVER_OPTIMIZERS.get(str(flags.get("algorithm"))):
            flags = {"server_optimizer": optimizer} | flags
        groups: dict[str, Any] = {
            field: group(**{d.name: flags[d.name] for d in declarations(group) if d.name in flags})
            for field, group in GROUPS.items()
        }
        return cls(**groups, given=given, suited=suited)

    def with_defaults(self, **defaults: Any) -> "Config":
        """Returns the settings with these defaults. What was given wins, as over a preset."""
        return self._of(self.given, {**self.suited, **defaults})

    def settled(self) -> "Config":
        """Returns the same settings, of which no default can change any."""
        return self._of({**self.given, **self.flags()}, {})

    def without_private_aggregator(self) -> "Config":
        """Returns the settings of a run that neither clips nor adds noise."""
        off = AGGREGATOR_FLAGS | {"noise_multiplier": 0.0, "skip_masks": False}
        return self._of(overlay(self.given, off), self.suited)

    def flags(self) -> dict[str, Any]:
        """Returns the settings that repeat this run: all but its seed, folder and preset."""
        groups = (getattr(self, field) for field in GROUPS)
        flags = {d.name: getattr(g, d.name) for g in groups for d in declarations(type(g))}
        return without(flags, Role.SECRET, Role.LAUNCH)


GROUPS: dict[str, type[Settings]] = {
    name: kind for name, kind in typing.get_type_hints(Config).items() if name not in _NOT_GROUPS
}
FLAGS = {declared.name: declared for group in GROUPS.values() for declared in declarations(group)}


def without(flags: Mapping[str, Any], *roles: Role) -> dict[str, Any]:
    """Returns the flags that have none of these roles."""
    return {name: value for name, value in flags.items() if FLAGS[name].role not in roles}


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
    if name in ("model", "vocabulary") and hub.names_an_encoder(os.fspath(value)):
        return value  # `resolve` names its files.
    if name in NAMING_FUNCTIONS:
        place, _, function = os.fspath(value).rpartition(":")
        return f"{_absolute('initial_model', place)}:{function}" if place.endswith(".py") else value
    if name in ("initial_model", *_NAMED_SOURCES) and value not in _NAMED_SOURCES.get(name, ()):
        return os.path.abspath(os.path.expanduser(value))
    return value
