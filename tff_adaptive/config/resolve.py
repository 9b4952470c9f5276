"""The one place where a run's final settings are decided, for training, audits and sweeps.

A setting has the first value that it finds here:

1. in the record of a run that is resumed, unless `resuming` lets it change;
2. typed, then in a flag file, then in the preset (`Config.given` names all these);
3. from a rule that knows the data, in `defaults`;
4. in its declaration.
"""

from collections.abc import Callable, Mapping
from typing import Any

from tff_adaptive.config import defaults, resuming
from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import initial_record, model_spec
from tff_adaptive.data.population import Population
from tff_adaptive.models.settings import AUTO
from tff_adaptive.store.folder import Record


def resolve(
    given: Mapping[str, Any], load: Callable[[Config], Population], record: Record | None = None
) -> tuple[Config, Population]:
    """Returns the final settings, and the data that `load` reads for them.

    Args:
      given: Settings by their flags' names.
      record: That of the run to resume, which keeps all that was decided for it.
    """
    config = resuming.resumed_config(record, given) if record else Config.from_flags(given)
    population = load(config)
    return config if record else _suited_to_data(config, population), population


def _suited_to_data(config: Config, population: Population) -> Config:
    """A rule here may use only what is public: the number of units, the header and the settings.

    A sweep gives it a population without examples.
    """
    units = len(population.train)
    config = config.with_defaults(delta=config.privacy.delta_for(units))
    model = model_spec(config, population)
    if model == AUTO and (earlier := initial_record(config)):
        model = earlier.model
    return defaults.for_population(config, model, population.task, units, population.has_images)
