"""The defaults of the model and of the scaling, which depend on each other and on the data."""

from pathlib import Path

from tff_adaptive.config.config import Config
from tff_adaptive.data.schema import Schema
from tff_adaptive.hub import names_an_encoder
from tff_adaptive.models.settings import AUTO, BUILT_IN, FOR_TABLES
from tff_adaptive.store.record import ModelRecord, read_record
from tff_adaptive.targets import Target


def initial_record(config: Config) -> ModelRecord | None:
    """Returns what `--initial_model` says of itself, if one of our runs wrote it."""
    path = config.model.initial_model
    return None if path is None else read_record(Path(path))


def initial_schema(config: Config) -> Schema | None:
    record = initial_record(config)
    return record.schema if record else None


def scales_privately(config: Config) -> bool:
    """Returns `--feature_scaling`, with its default worked out."""
    if config.preprocessing.feature_scaling:
        return config.preprocessing.feature_scaling == "private"
    if config.model.initial_model is not None:
        earlier = initial_schema(config)
        is_own = earlier is not None and any(column.limit for column in earlier.columns)
    else:
        is_own = config.model.model in (AUTO, *BUILT_IN) or names_an_encoder(config.model.model)
    has_constants = config.data.feature_offset or config.data.feature_scale
    return is_own and not has_constants and (config.privacy.trusts_server or config.data.has_silos)


def model_spec(config: Config, is_table: bool, is_encoded: bool = False) -> str:
    """Returns `--model`. A table that is classified as it stands keeps the default by shape."""
    if config.model.model != AUTO or config.model.initial_model or not is_table:
        return config.model.model
    as_it_stands = not (scales_privately(config) or is_encoded)
    return AUTO if as_it_stands and config.data.predicts is Target.CLASS else FOR_TABLES
