"""The defaults that follow the noise. docs/defaults.md gives the argument for each rule.

`for_population` settles all that the accounting depends on, from the settings and the population's
size. `for_model` then sets the clip norm and the learning rates, which cost no privacy, and so may
depend on a model whose kind and size come from a noised result.
"""

import math
from typing import Any

from tff_adaptive.config.config import DEFAULT_COHORT, DEFAULT_ROUNDS, Config
from tff_adaptive.data.source import Outline
from tff_adaptive.hub import names_an_encoder
from tff_adaptive.learning.settings import PLAIN
from tff_adaptive.models.settings import (
    AUTO,
    BUILT_IN,
    FOR_TABLES,
    SQUARED_NORM_FOR_LOGITS,
    SQUARED_NORM_FOR_VALUES,
)
from tff_adaptive.targets import TARGETS, Target

# Whoever gives one of these has chosen how clients train.
_LOCAL_TRAINING = frozenset(
    {"algorithm", "client_epochs", "batch_size", "client_learning_rate", "final_learning_rate"}
    | {"client_momentum", "gamma"}
)
_ADAPTIVE_CLIPPING = frozenset({"clip_quantile", "clip_learning_rate", "max_clip_norm"})
_STEP_SIZES = frozenset({"clipping", "clip_norm", "server_optimizer", "server_learning_rate"})
# AdaBound without momentum, whose bounds close at once, takes the steps of SGD at its final rate.
_AS_SGD = {"client_momentum": 0.0, "gamma": 1.0}

# Where each row is a client, a run should see each row about twice.
_ROWS_SAMPLED, _COHORT_OF_ROWS = 0.02, (DEFAULT_COHORT, 1000)
_TABLE_ROUNDS, _TABLE_COHORT = (20, DEFAULT_ROUNDS), (DEFAULT_COHORT, 300)
# It doubles the largest stable step, and needs a long run to settle.
_LONG_MOMENTUM = 0.9
# Adam moves every weight by its rate, which makes about this many times SGD's step.
_ADAM_GAIN = 5
# A row of an n-gram table is in few examples, so it needs large steps.
_NGRAM_CLIENT = {"final_learning_rate": 1.0, "batch_size": 8, "max_client_examples": 48}
_NGRAM_SGD_RATE, _NGRAM_SERVER_RATE, _NGRAM_CLIP_NORM = 0.5, 0.3, 0.4
# The rate is stable even for a dense layer on raw pixels, and nearly every update is clipped. So
# the server alone sets the size of a step, whatever the network's gradients are.
_NEW_NETWORK = {"final_learning_rate": 0.005, "clip_norm": 0.005, "server_momentum": 0.9}
# How far a round moves a small network at most. A larger one has smaller weights, and gets a step
# whose noise has the same norm.
_IMAGE_STEP, _SMALL_NETWORK = 5.0, 5000
# How far a clipped step of a linear classifier may go. Longer ones gain little, even without noise.
LONGEST_STEP_IF_LINEAR = 30.0
# Each band but the first keeps a float64 copy of the model.
_BANDS = 8
# The server's rate falls once the noise on the sum of the rounds' mean updates passes this many
# clip norms. The declared rates were tuned at about this noise.
_USUAL_NOISE = 0.09
# An adaptive clip norm stops where the run's noise on a weight would have this standard deviation.
_MOST_NOISE_ON_A_WEIGHT = 0.35


def for_population(config: Config, model: str, outline: Outline) -> Config:
    """Returns a new run's settings, with those that suit its population. `model` is a `--model`."""
    task, units, cohort = outline.task, outline.clients, DEFAULT_COHORT
    if outline.rows_are_clients and not config.run.preset:
        cohort = int(_within(round(_ROWS_SAMPLED * units, -1), *_COHORT_OF_ROWS))
    config = config.with_defaults(
        clients_per_round=min(cohort, units),
        clip_norm=min(config.privacy.clip_norm, config.privacy.max_clip_norm),
    )
    if model == FOR_TABLES:
        return _table_sizes(config, units)
    is_ngram = model in ("ngram", "large_ngram") or (
        model == AUTO and not config.model.initial_model
    )
    if is_ngram and TARGETS[task] is Target.NEXT_TOKEN and config.privacy.is_private:
        return _for_ngrams(config)
    if outline.has_images and TARGETS[task] is Target.CLASS and _is_new_network(config, model):
        config = config.with_defaults(**_AS_SGD, **_NEW_NETWORK, clipping="fixed")
        config = config.with_defaults(centre_updates=True)
        return _with_correlated_noise(config, units)
    return config


def for_model(
    config: Config, model: str, outline: Outline, weights: int, rounds: int, noise: float
) -> Config:
    """Returns a new run's settings, with the clip norm and the server's rate that suit its noise.

    Args:
      weights: How many weights are trained.
      noise: The standard deviation of the noise in the mean update, averaged over the rounds, for
        one weight and in clip norms.
    """
    if config.run.preset:
        return config
    total = rounds * noise
    if model == FOR_TABLES or names_an_encoder(model):
        config = _table_clients(config, outline.task)
        config = _table_steps(config, model, outline, weights, rounds, noise)
    elif _NEW_NETWORK.items() <= config.suited.items():
        step = _IMAGE_STEP * math.sqrt(min(1, _SMALL_NETWORK / weights))
        step *= _USUAL_NOISE / max(total, _USUAL_NOISE)
        config = _with_server_rate(config, step / config.privacy.clip_norm)
    elif total > _USUAL_NOISE and config.server.server_optimizer == "momentum":
        rate = (config.server.server_learning_rate or 0) * _USUAL_NOISE / total
        config = config.with_defaults(server_learning_rate=rounded(rate))
    if config.privacy.clipping != "adaptive" or not noise:
        return config
    most = _MOST_NOISE_ON_A_WEIGHT / (total * _server_gain(config))
    most = rounded(min(most, config.privacy.max_clip_norm))
    config = config.with_defaults(clip_norm=min(config.privacy.clip_norm, most))
    return config.with_defaults(
        max_clip_norm=max(config.privacy.clip_norm, most),
        # The clipped fraction has twice the updates' noise, which then moves the clip norm by
        # about a factor of e in the whole run.
        clip_learning_rate=rounded(min(config.privacy.clip_learning_rate, 1 / (2 * total))),
    )


def _table_sizes(config: Config, units: int) -> Config:
    if budget := config.privacy.budget:
        # The population over the noise of one release that spends the budget, by the zCDP bound.
        log = -math.log(config.privacy.delta_for(units))
        clarity = units * math.sqrt(2) * (math.sqrt(log + budget) - math.sqrt(log))
        rounds = int(_within(round(4.7 * math.sqrt(clarity), -1), *_TABLE_ROUNDS))
        # From a noise multiplier of about 2, a larger cohort only costs time.
        cohort = int(_within(round(2 * clarity / math.sqrt(rounds), -1), *_TABLE_COHORT))
        config = config.with_defaults(rounds=rounds, clients_per_round=min(cohort, units))
    else:
        cohort = min(config.run.clients_per_round or units, _TABLE_COHORT[1])
        config = config.with_defaults(clients_per_round=cohort)
    is_long = (config.run.rounds or 0) >= DEFAULT_ROUNDS
    if is_long and config.server.server_optimizer == "momentum" and not config.run.preset:
        config = config.with_defaults(server_momentum=_LONG_MOMENTUM)
    return config


def _table_clients(config: Config, task: str) -> Config:
    if _LOCAL_TRAINING.isdisjoint(config.given):
        config = config.with_defaults(**_AS_SGD, batch_size=0)
    rate, client = _table_rate(task), config.client
    config = config.with_defaults(**_fixed_clipping(config), clip_quantile=0.8, averaging_power=4.0)
    if client.optimizer == "adabound":
        final_rate = rounded(rate / (1 - client.client_momentum))
        return config.with_defaults(final_learning_rate=final_rate)
    is_adam = client.optimizer == "adam"
    return config.with_defaults(client_learning_rate=rate / _ADAM_GAIN if is_adam else rate)


def _table_steps(
    config: Config, model: str, outline: Outline, weights: int, rounds: int, noise: float
) -> Config:
    """Bounds the noise in the model's outputs, so that it stays near the best constant."""
    client, task = config.client, outline.task
    for_values = TARGETS[task] is Target.NUMBERS
    norm = math.sqrt(SQUARED_NORM_FOR_VALUES if for_values else SQUARED_NORM_FOR_LOGITS)
    rate = {
        "adabound": client.final_learning_rate * (1 - client.client_momentum),
        "adam": _ADAM_GAIN * (client.client_learning_rate or 0),
        "sgd": client.client_learning_rate or 0,
    }[client.optimizer]
    # About the error that noise would leave in the outputs of a model that had converged.
    error = max(noise * weights, 1e-6)
    clip_norm = table_clip_norm(task, weights, noise)
    if for_values and outline.rows_are_clients:
        # No mean over a client's rows evens out a skewed target, whose median would then be fitted.
        clip_norm = max(clip_norm, 2 * norm)
    clip_norm = min(clip_norm * rate, config.privacy.max_clip_norm)
    config = config.with_defaults(clip_norm=rounded(clip_norm))
    if config.privacy.clipping == "adaptive":
        config = config.with_defaults(max_clip_norm=rounded(2 * config.privacy.clip_norm))
    # Above this gain the steps diverge, if all the inputs are correlated.
    momentum = config.server.server_momentum or 0
    gain = 1.7 * (1 + momentum) / (1 - momentum) * max(1, _table_rate(task) / rate)
    if names_an_encoder(model) and not for_values and config.privacy.clipping == "fixed":
        gain = LONGEST_STEP_IF_LINEAR / config.privacy.clip_norm
    if noise:
        allowed = (0.28 if for_values else 0.85) * (0.5 / error) ** 0.2
        gain = min(gain, allowed / (config.privacy.clip_norm * rounds * noise * norm))
    return _with_server_rate(config, gain)


def table_clip_norm(task: str, weights: int, noise: float) -> float:
    """Returns the clip norm for a gradient of `additive`. The arguments are `for_model`'s."""
    for_values = TARGETS[task] is Target.NUMBERS
    norm = math.sqrt(SQUARED_NORM_FOR_VALUES if for_values else SQUARED_NORM_FOR_LOGITS)
    # The error in an output from which on an example is clipped. A small one wastes no noise on
    # updates that are shorter than the clip norm, and a large one fits means instead of medians.
    clipped_from = _within(0.05 / max(noise * weights, 1e-6), 0.25, 2) * (1 if for_values else 0.18)
    return 2 * clipped_from * norm


def _table_rate(task: str) -> float:
    """Returns a client's rate that is stable for any table. Squared error curves the most."""
    for_values = TARGETS[task] is Target.NUMBERS
    return 0.75 / SQUARED_NORM_FOR_VALUES if for_values else 3 / SQUARED_NORM_FOR_LOGITS


def _for_ngrams(config: Config) -> Config:
    defaults: dict[str, Any] = dict(_NGRAM_CLIENT)
    if config.client.optimizer == "sgd":
        defaults["client_learning_rate"] = _NGRAM_SGD_RATE
    if config.server.server_optimizer == "momentum":
        defaults["server_learning_rate"] = _NGRAM_SERVER_RATE
    # Most clients have little text, and a clip norm at their median would stall the training.
    if _ADAPTIVE_CLIPPING.isdisjoint(config.given):
        defaults |= {"clipping": "fixed", "clip_norm": _NGRAM_CLIP_NORM}
    return config.with_defaults(**defaults)


def _is_new_network(config: Config, model: str) -> bool:
    """Whether a user's own model starts from scratch, with no rates chosen."""
    is_own = model not in (AUTO, *BUILT_IN) and not config.model.initial_model
    chosen = (_LOCAL_TRAINING | _ADAPTIVE_CLIPPING | _STEP_SIZES) & config.given.keys()
    is_open = not (chosen or config.run.preset or names_an_encoder(config.model.model))
    return is_own and is_open


def _with_correlated_noise(config: Config, units: int) -> Config:
    """Uses banded noise where the server can add it, and each band's group fills the cohort."""
    privacy, cohort, rounds = config.privacy, config.run.clients_per_round, config.run.rounds
    holds = privacy.is_private and privacy.trusts_server
    is_open = config.given.keys().isdisjoint({"sampling", "mechanism", "bands"})
    is_simple = config.participation.ideal and not privacy.secure_aggregation
    # A noise multiplier means another epsilon with another mechanism.
    if not (holds and is_open and is_simple and privacy.budget and cohort and rounds):
        return config
    if min(units // cohort, rounds // 5) < _BANDS:
        return config
    return config.with_defaults(sampling="cyclic", mechanism="banded", bands=_BANDS)


def _fixed_clipping(config: Config) -> dict[str, Any]:
    """The clip norm adapts for an algorithm whose updates have a length that is not known."""
    is_known = config.client.algorithm in PLAIN and _ADAPTIVE_CLIPPING.isdisjoint(config.given)
    return {"clipping": "fixed"} if is_known else {}


def _server_gain(config: Config) -> float:
    """Returns how far the weights move in the end for a mean update of 1."""
    server = config.server
    if server.server_optimizer not in ("sgd", "momentum"):
        return 1.0  # The others divide by the updates' size, so any limit of this order will do.
    return (server.server_learning_rate or 0) / (1 - (server.server_momentum or 0))


def _with_server_rate(config: Config, gain: float) -> Config:
    optimizer = config.server.server_optimizer
    if not (optimizer == "momentum" or config.given.get("server_optimizer") == "sgd"):
        return config
    rate = gain * (1 - (config.server.server_momentum or 0))
    return config.with_defaults(server_learning_rate=rounded(rate))


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)


def rounded(value: float) -> float:
    """Keeps two digits, within the range of a flag."""
    return float(f"{_within(value, 1e-10, 1e10):.2g}")
