"""The defaults of a run in silos, in the two stages of `defaults`. docs/silos.md argues them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from tff_adaptive.config.config import Config
from tff_adaptive.config.defaults import LONGEST_STEP_IF_LINEAR, rounded, table_clip_norm
from tff_adaptive.data.classes import TooFewUnits
from tff_adaptive.data.source import Outline
from tff_adaptive.errors import UserError
from tff_adaptive.hub import names_an_encoder
from tff_adaptive.models.settings import AUTO, FOR_TABLES
from tff_adaptive.privacy.settings import DEFAULTS_FOR_SILOS
from tff_adaptive.targets import Target

_STEPS_PER_ROUND = 5
# A model that trains only its last layer, and any other: the steps, and the passes over the data.
_STEPS_IF_LINEAR, _STEPS, _PASSES = 200, 500, 20
# Up to this many units take every step, which needs the least noise. More are sampled, for speed.
_MOST_UNSAMPLED_IN_A_TABLE, _MOST_UNSAMPLED, _SMALLEST_BATCH = 20_000, 2000, 32
# The rate is such that the whole run's noise on a weight has about this standard deviation. Past
# so many weights, a network's own are smaller, and it gets less.
_NOISE_ON_A_WEIGHT, _SMALL_NETWORK = 0.12, 5000
# A table's inputs for a regression are longer, so noise on a weight counts for more.
_NOISE_FOR_VALUES = 0.05
# A target's declared scale is often its range, and its errors are then far below 1.
_NOISE_IF_DECLARED, _MOST_CLIP_IF_DECLARED = 0.025, 4.0
# An encoder's features have a small norm, so its head has larger weights.
_NOISE_ON_A_HEAD = 0.33
# With little noise, the rate stops where steps are still stable. Without momentum that is sooner.
_MOST_RATE_FOR_VALUES, _MOST_RATE_FOR_LOGITS = 0.15, 2.0
_GAIN_OF_MOMENTUM, _GAIN_IF_CLIPPED = 10, 3
_LONGEST_STEP, _MOST_RATE_UNCLIPPED = 2.0, 0.1
_MOST_ADAM_RATE = 0.05
# A table's clip norm for logits is about this over the noise on all its weights, within the range.
_CLIP_TIMES_NOISE, _CLIPS_FOR_LOGITS = 0.5, (0.4, 2.5)
# So few clients may well be silos.
FEW_CLIENTS = 200
ADVICE = (
    "--privacy_unit=example or the column that names a person, if the clients are institutions "
    "and it is their people who need protecting"
)


@contextlib.contextmanager
def advised(config: Config, outline: Outline) -> Iterator[None]:
    """Adds advice where a few whole clients are too few to learn a schema from."""
    try:
        yield
    except TooFewUnits as error:
        if config.data.has_silos or outline.rows_are_clients or outline.clients > FEW_CLIENTS:
            raise
        raise TooFewUnits(f"{error}\nOr give {ADVICE}.") from None


def for_population(config: Config, model: str, outline: Outline) -> Config:
    """Returns a new run's settings, with all that the accounting depends on."""
    if not config.participation.ideal:
        raise UserError("Silos take part in every round. Leave out --devices and --quorum.")
    if config.client.client_weighting != "uniform":
        raise UserError("A silo counts by its number of units. Leave out --client_weighting.")
    config = config.with_defaults(**DEFAULTS_FOR_SILOS)
    privacy, steps = config.privacy, _STEPS_IF_LINEAR if _is_linear(config, model) else _STEPS
    per_round = 1 if privacy.silos_share_noise else _STEPS_PER_ROUND
    batch_size = max(round(outline.units / outline.clients * _PASSES / steps), _SMALLEST_BATCH)
    is_cheap = model == FOR_TABLES or (names_an_encoder(model) and not config.model.lora_rank)
    most = _MOST_UNSAMPLED_IN_A_TABLE if is_cheap else _MOST_UNSAMPLED
    # The bound for sampled Skellam noise is loose, which is worth many passes of a linear model.
    needs_all = privacy.secure_aggregation and not privacy.trusts_server and per_round == 1
    takes_all = outline.units <= most or (needs_all and steps == _STEPS_IF_LINEAR)
    config = config.with_defaults(
        clients_per_round=outline.clients,
        steps_per_round=per_round,
        batch_size=0 if takes_all else batch_size,
        server_optimizer="sgd",
        gamma=0.1,
        averaging_power=4.0,
    )
    config = config.with_defaults(rounds=max(1, steps // config.client.steps_per_round))
    config.privacy.check_for_silos(config.client.steps_per_round)
    return config


def for_model(
    config: Config, model: str, weights: int, steps: int, noise: float, is_personal: bool = False
) -> Config:
    """Returns a new run's settings, with the clip norm and the rates that suit its noise.

    Args:
      noise: The standard deviation of the noise in the mean gradient, averaged over all `steps`,
        for one weight and in clip norms.
      is_personal: Whether each silo keeps a model, whose noise no other silo's averages out.
    """
    silos = 1 if config.privacy.silos_share_noise else config.run.clients_per_round or 1
    if _is_like_a_table(config, model):
        in_model = noise * math.sqrt(silos) if is_personal else noise
        config = config.with_defaults(clip_norm=rounded(_clip_for_table(config, weights, in_model)))
    rate = learning_rate(config, model, weights, steps, noise)
    # Adam divides by the gradient's size, which is mostly that of a step's noise.
    size = config.privacy.clip_norm * max(
        noise * math.sqrt(steps * silos), 0.1 / math.sqrt(weights)
    )
    adam = rounded(min(rate * size, _MOST_ADAM_RATE))
    rates: dict[str, Any] = {
        "adabound": {"client_learning_rate": adam, "final_learning_rate": rounded(rate)},
        "adam": {"client_learning_rate": adam},
        "sgd": {"client_learning_rate": rounded(rate)},
    }
    return config.with_defaults(**rates[config.client.optimizer])


def learning_rate(config: Config, model: str, weights: int, steps: int, noise: float) -> float:
    """Returns the rate of SGD that suits a noise. The arguments are those of `for_model`."""
    clip_norm, allowed = config.privacy.clip_norm, _NOISE_ON_A_WEIGHT
    if _is_like_a_table(config, model) and config.data.predicts is Target.NUMBERS:
        most = _MOST_RATE_FOR_VALUES
        allowed = _NOISE_IF_DECLARED if config.preprocessing.target_scale else _NOISE_FOR_VALUES
    elif model == FOR_TABLES:
        most = _MOST_RATE_FOR_LOGITS
    elif config.privacy.clipping == "none":
        most = _MOST_RATE_UNCLIPPED
    elif _is_linear(config, model):
        most = LONGEST_STEP_IF_LINEAR / clip_norm
        allowed = _NOISE_ON_A_HEAD if names_an_encoder(model) else allowed
    else:
        most = _LONGEST_STEP / clip_norm
        allowed *= min(1, _SMALL_NETWORK / weights) ** (1 / 3)
    if config.client.optimizer == "sgd":
        is_clipped_table = _is_like_a_table(config, model) and config.privacy.clipping != "none"
        most /= _GAIN_IF_CLIPPED if is_clipped_table else _GAIN_OF_MOMENTUM
    return min(most, allowed / (steps * clip_norm * noise)) if noise else most


def _clip_for_table(config: Config, weights: int, noise: float) -> float:
    """Clipping the surprising examples makes a classifier overconfident, so it clips few."""
    if config.data.predicts is Target.NUMBERS:
        most = _MOST_CLIP_IF_DECLARED if config.preprocessing.target_scale else math.inf
        return min(table_clip_norm(config.data.task, weights, noise), most)
    least, most = _CLIPS_FOR_LOGITS
    return min(max(_CLIP_TIMES_NOISE / max(noise * weights, 1e-6), least), most)


def _is_like_a_table(config: Config, model: str) -> bool:
    is_regression = config.data.predicts is Target.NUMBERS
    return model == FOR_TABLES or (names_an_encoder(model) and is_regression)


def _is_linear(config: Config, model: str) -> bool:
    return model in (AUTO, FOR_TABLES, "fixed_cnn") or names_an_encoder(model)
