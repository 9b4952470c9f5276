"""The defaults that differ for the built-in models of tables and text."""

from typing import Any

from tff_adaptive.config.config import Config
from tff_adaptive.config.inputs import initial_record, model_spec
from tff_adaptive.data.population import Population
from tff_adaptive.models.settings import AUTO, FOR_TABLES

# At the median, the clip would fall on nearly all the clients that have a rare class.
_TABLE_CLIP_QUANTILE = 0.8
# Plain SGD diverges on the model for tables above about this rate, where a client takes many steps.
_TABLE_SGD_RATE = 0.01
# A row of an n-gram table is in few examples, so it needs large steps.
_NGRAM_CLIENT = {"final_learning_rate": 1.0, "batch_size": 8, "max_client_examples": 48}
_NGRAM_SGD_RATE, _NGRAM_SERVER_RATE = 0.5, 0.3
# Most clients have little text, and a clip norm at their median would stall the training.
_NGRAM_CLIPPING = {"clipping": "fixed", "clip_norm": 0.4}


def with_model_defaults(config: Config, population: Population) -> Config:
    """Returns a new run's settings, with what suits its model in place of what was not given."""
    spec = model_spec(config, population)
    if spec == AUTO and (earlier := initial_record(config)):
        spec = earlier.model
    is_ngram = spec in ("ngram", "large_ngram") or (spec == AUTO and not config.model.initial_model)
    if spec == FOR_TABLES:
        return config.with_defaults(**_for_tables(config))
    if is_ngram and population.task == "next_token" and config.privacy.is_private:
        return config.with_defaults(**_for_ngrams(config))
    return config


def _for_tables(config: Config) -> dict[str, Any]:
    client = {"client_learning_rate": _TABLE_SGD_RATE} if config.client.optimizer == "sgd" else {}
    return {"clip_quantile": _TABLE_CLIP_QUANTILE, **client}


def _for_ngrams(config: Config) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(_NGRAM_CLIENT)
    if config.client.optimizer == "sgd":
        defaults["client_learning_rate"] = _NGRAM_SGD_RATE
    if config.server.server_optimizer == "momentum":
        defaults["server_learning_rate"] = _NGRAM_SERVER_RATE
    if config.given.keys().isdisjoint(("clip_quantile", "clip_learning_rate")):
        defaults |= _NGRAM_CLIPPING
    return defaults
