"""The one place where a run's final settings are decided, for training, audits and sweeps.

A setting has the first value that it finds here:

1. in the record of a run that is resumed, unless `resuming` lets it change;
2. typed, then in a flag file, then in the preset (`Config.given` names all these);
3. from a rule that knows the data, in `defaults`;
4. in its declaration.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from tff_adaptive.config import defaults, resuming, silo_defaults
from tff_adaptive.config.config import Config
from tff_adaptive.config.encoder import with_encoder
from tff_adaptive.config.inputs import initial_record, model_spec
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.source import Outline
from tff_adaptive.models.settings import AUTO
from tff_adaptive.store.folder import Record


class _Outlined(Protocol):
    @property
    def outline(self) -> Outline: ...


Data = TypeVar("Data", bound=_Outlined)


def resolve(
    given: Mapping[str, Any], load: Callable[[Config], Data], record: Record | None = None
) -> tuple[Config, Data]:
    """Returns the final settings, and the data that `load` reads for them.

    Args:
      given: Settings by their flags' names.
      record: That of the run to resume, which keeps all that was decided for it.
    """
    given = with_encoder(given, record)
    config = resuming.resumed_config(record, given) if record else Config.from_flags(given)
    if not record and config.data.schema_file and "task" not in config.given:
        config = Config.from_flags({**given, "task": Schema.read(config.data.schema_file).task})
    data = load(config)
    return config if record else _suited_to_data(config, data.outline), data


def _suited_to_data(config: Config, outline: Outline) -> Config:
    """A rule here may use only what is public: the number of units, the header and the settings."""
    config = config.with_defaults(delta=config.privacy.delta_for(outline.units))
    model = model_spec(config, outline.columns > 0)
    if model == AUTO and (earlier := initial_record(config)):
        model = earlier.model
    if config.data.has_silos:
        return silo_defaults.for_population(config, model, outline)
    return defaults.for_population(config, model, outline)
