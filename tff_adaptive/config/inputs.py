"""The defaults of the model and of the scaling, which depend on each other and on the data."""

from pathlib import Path

from tff_adaptive.config.config import Config
from tff_adaptive.data.population import Population
from tff_adaptive.models.settings import AUTO, BUILT_IN, FOR_TABLES
from tff_adaptive.preprocessing.encoding import Encoding, is_table
from tff_adaptive.store.record import ModelRecord, read_record


def initial_record(config: Config) -> ModelRecord | None:
    """Returns what `--initial_model` says of itself, if one of our runs wrote it."""
    path = config.model.initial_model
    return None if path is None else read_record(Path(path))


def scales_privately(config: Config) -> bool:
    """Returns `--feature_scaling`, with its default worked out."""
    if config.preprocessing.feature_scaling:
        return config.preprocessing.feature_scaling == "private"
    if config.model.initial_model is not None:
        record = initial_record(config)
        earlier = Encoding.from_json(record.encoding if record else None)
        is_own = any(column.limit for column in earlier.columns)
    else:
        is_own = config.model.model in (AUTO, *BUILT_IN)
    has_constants = config.data.feature_offset or config.data.feature_scale
    return is_own and not has_constants and config.privacy.trusts_server


def model_spec(config: Config, population: Population) -> str:
    """Returns `--model`. A table that is classified as it stands keeps the default by shape."""
    if config.model.model != AUTO or config.model.initial_model or not is_table(population):
        return config.model.model
    as_it_stands = not (is_scaled(config, population) or population.categories)
    return AUTO if as_it_stands and population.task == "classification" else FOR_TABLES


def is_scaled(config: Config, population: Population) -> bool:
    """A population from Python may have been given its constants when it was made."""
    has_constants = any(population.reading.get(f"feature_{n}") for n in ("offset", "scale"))
    return scales_privately(config) and bool(
        config.preprocessing.feature_scaling or not has_constants
    )
