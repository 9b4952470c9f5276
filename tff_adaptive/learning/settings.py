"""The settings of the clients' training and of the server's step."""

import contextlib
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Need, Role, Settings, not_with, setting
from tff_adaptive.user_code import FROM_PYTHON, names_a_function

# The built-in algorithms, each with its client optimizer.
BUILT_IN = {"fadabound": "adabound", "fadam": "adam", "fedavg": "sgd", "fedprox": "sgd"}
BUILT_IN |= {"fedadam": "sgd", "scaffold": "sgd", "mrmtl": "adabound"}
# The default of --server_optimizer, for the algorithms that differ in it.
SERVER_OPTIMIZERS = {"fedadam": "adam", "scaffold": "sgd", "mrmtl": "sgd"}
# These are their optimizer and nothing more.
PLAIN = ("fadabound", "fadam", "fedavg")
_CLIENT_RATES = {"adabound": 0.001, "adam": 0.001, "sgd": 0.05}
_SERVER_RATES = {"sgd": 1.0, "momentum": 0.6, "adagrad": 0.1}
_ADAM_LIKE_SERVER_RATE = 0.01
_SERVER_MOMENTA = {"sgd": 0.0, "momentum": 0.8, "adagrad": 0.0}
_RATE: dict[str, Any] = {"at_least": 1e-12, "at_most": 1e12}
_ADABOUND = Need(
    "algorithm",
    "unless clients use AdaBound, as with --algorithm=fadabound",
    lambda flags: _client_optimizer(flags["algorithm"], flags["client_optimizer"]) == "adabound",
)
_MORE_THAN_AN_OPTIMIZER = Need(
    "algorithm", f"with --algorithm={' or '.join(PLAIN)}", lambda f: f["algorithm"] not in PLAIN
)
_A_CLOCK = Need(
    "bound_clock",
    "without AdaBound's global bound clock or simulated devices",
    lambda flags: (
        (_ADABOUND.is_met(flags) and flags["bound_clock"] == "global")
        or flags["devices"] != "ideal"
        or flags["privacy_unit"] != "client"
    ),
)
_WHOLE_CLIENTS = Need(
    "privacy_unit",
    "in silos, which take --steps_per_round steps and keep their optimizer",
    lambda flags: flags["privacy_unit"] == "client",
)


@dataclasses.dataclass(frozen=True)
class ClientSettings(Settings):
    """Training on each client:"""

    algorithm: str = setting(
        "fadabound",
        "Clients train with AdaBound (fadabound), Adam (fadam), SGD (fedavg), or SGD with a "
        "proximal term (fedprox). fedadam is SGD with Adam on the server, scaffold corrects "
        "clients' drift, and mrmtl keeps a model for each client. Or file.py:function or "
        "module:function, which returns a tff_adaptive.Algorithm.",
        role=Role.FILE,
    )
    algorithm_args: tuple[str, ...] = setting(
        (),
        "NAME=VALUE keywords for the algorithm's function. fedprox takes mu=0.01, scaffold "
        "scale=0.5, and mrmtl strength=1 and averaging_power=2.",
        needs=[_MORE_THAN_AN_OPTIMIZER],
    )
    client_optimizer: str | None = setting(
        None,
        "The client optimizer of an algorithm that does not bring its own. By default sgd for "
        "fedprox, fedadam and scaffold, and otherwise adabound.",
        needs=[_MORE_THAN_AN_OPTIMIZER],
        choices=tuple(_CLIENT_RATES),
    )
    client_epochs: int = setting(
        1, "Passes over a client's data.", at_least=1, at_most=10_000, needs=[_WHOLE_CLIENTS]
    )
    batch_size: int = setting(
        20,
        "Examples in a step, or the units that a silo expects in one. 0 is all of a client's.",
        at_least=0,
        at_most=10**9,
    )
    max_client_examples: int = setting(
        0,
        "The most examples that a client trains on in a round: a new random subset each time. 0 "
        "is all of them. It is public, and keeps large clients from setting a round's time.",
        needs=[_WHOLE_CLIENTS],
        at_least=0,
    )
    client_learning_rate: float | None = setting(
        None,
        f"By default {_CLIENT_RATES['adabound']}, or {_CLIENT_RATES['sgd']} for SGD.",
        **_RATE,
    )
    client_momentum: float = setting(
        0.9,
        "AdaBound's beta_1. Clients start it anew in each round, so it gives a client's first "
        "batches more weight than its last. 0 weighs them alike.",
        at_least=0,
        below=1,
        needs=[_ADABOUND],
    )
    final_learning_rate: float = setting(
        0.2, "The SGD rate on which AdaBound's bounds converge.", **_RATE, needs=[_ADABOUND]
    )
    gamma: float = setting(
        0.03,
        "How fast the bounds close: after 1/gamma steps they are half and twice the final rate.",
        **_RATE,
        needs=[_ADABOUND],
    )
    bound_clock: str = setting(
        "global",
        "global lets the bounds go on closing across rounds. local restarts them every round.",
        choices=("global", "local"),
        needs=[_ADABOUND, _WHOLE_CLIENTS],
    )
    steps_per_round: int = setting(
        10,
        "A silo's steps in a round. For other clients, the nominal steps for the global bound "
        "clock and for simulated time, which are public and never counted from the data.",
        at_least=1,
        at_most=10**6,
        needs=[_A_CLOCK],
    )
    centre_updates: bool = setting(
        False,
        "Shrinks the part of an update that moves all of a unit's weights together, before the "
        "clip and after the noise. It helps a network whose inputs are not centred, and is "
        "on for a new image classifier of your own, unless you choose its rates.",
    )
    client_weighting: str = setting(
        "uniform",
        "examples weighs each update by its client's data, and needs --noise_multiplier=0.",
        choices=("uniform", "examples"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm not in (*BUILT_IN, FROM_PYTHON) and not names_a_function(self.algorithm):
            raise UserError(
                f"--algorithm={self.algorithm} must be one of {', '.join(BUILT_IN)}, or "
                "file.py:function, or module:function."
            )
        # In one spelling and order, so that equal arguments hash alike.
        arguments = sorted(self.keywords.items())
        object.__setattr__(self, "algorithm_args", tuple(f"{k}={v}" for k, v in arguments))
        if self.client_learning_rate is None:
            object.__setattr__(self, "client_learning_rate", _CLIENT_RATES[self.optimizer])

    @property
    def optimizer(self) -> str:
        """The client optimizer that these settings choose."""
        return _client_optimizer(self.algorithm, self.client_optimizer)

    @property
    def keywords(self) -> dict[str, Any]:
        """`--algorithm_args` by name."""
        return keywords_of(self.algorithm_args)


def keywords_of(arguments: Sequence[str]) -> dict[str, Any]:
    """Reads NAME=VALUE pairs. Numbers, true and false become those, and the rest stays text."""
    keywords: dict[str, Any] = {}
    for argument in arguments:
        name, equals, text = (part.strip() for part in argument.partition("="))
        if not (equals and name.isidentifier()) or name in keywords:
            raise UserError(
                f"--algorithm_args has {argument!r}. Write NAME=VALUE pairs with commas between "
                "them, each name once, as in mu=0.1."
            )
        keywords[name] = {"true": True, "false": False}.get(text.lower(), text)
        for kind in (float, int):
            with contextlib.suppress(ValueError):
                keywords[name] = kind(text)
    return keywords


def short_name(algorithm: str) -> str:
    """Returns a value of `--algorithm` without its folder."""
    return os.path.basename(algorithm)


def _client_optimizer(algorithm: str, chosen: str | None) -> str:
    return chosen if chosen and algorithm not in PLAIN else BUILT_IN.get(algorithm, "adabound")


@dataclasses.dataclass(frozen=True)
class ServerSettings(Settings):
    """The server's step and its broadcast:"""

    server_optimizer: str = setting(
        "momentum",
        "What applies the mean update. By default adam for fedadam, and sgd for scaffold.",
        choices=("sgd", "momentum", "adam", "yogi", "adagrad", "adabound"),
    )
    server_learning_rate: float | None = setting(
        None,
        f"By default {', '.join(f'{rate} for {name}' for name, rate in _SERVER_RATES.items())}, "
        f"and otherwise {_ADAM_LIKE_SERVER_RATE}.",
        **_RATE,
    )
    server_momentum: float | None = setting(
        None,
        "By default 0.8 for momentum and 0 for sgd. For adam, yogi and adabound it is beta_1, by "
        "default 0.9. adagrad has none.",
        at_least=0,
        below=1,
    )
    server_schedule: str = setting(
        "constant",
        "cosine lowers the rate to 0 over the run, which then cannot be extended.",
        choices=("constant", "cosine"),
    )
    weight_averaging: str = setting(
        "polynomial",
        "polynomial evaluates and exports an average over rounds, which cancels noise at no cost "
        "in privacy. none exports the last round's weights.",
        choices=("none", "polynomial"),
        role=Role.OUTPUT,
    )
    averaging_power: float = setting(
        8.0,
        "Round t counts about as t to this power in the average.",
        at_least=0,
        at_most=1000,
        role=Role.OUTPUT,
        needs=[not_with("weight_averaging", "none")],
    )
    download_bits: int = setting(
        0,
        "Round the trainable weights that clients download to this many bits each. The server "
        "keeps the exact ones. 0 sends them as they are.",
        at_least=0,
        at_most=16,
    )
    frozen_weights: str = setting(
        "auto",
        "How clients get the weights that are not trained, for counting traffic: shipped with "
        "their program, or sent once to each. auto is shipped for a built-in model "
        "without --initial_model, and otherwise once.",
        choices=("auto", "shipped", "once"),
        tunable=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.server_learning_rate is None:
            rate = _SERVER_RATES.get(self.server_optimizer, _ADAM_LIKE_SERVER_RATE)
            object.__setattr__(self, "server_learning_rate", rate)
        if self.server_momentum is None:
            momentum = _SERVER_MOMENTA.get(self.server_optimizer, 0.9)
            object.__setattr__(self, "server_momentum", momentum)
        if self.server_momentum and self.server_optimizer == "adagrad":
            raise UserError(
                f"--server_momentum={self.server_momentum} has no effect with "
                "--server_optimizer=adagrad. Leave it out, or use adam."
            )
