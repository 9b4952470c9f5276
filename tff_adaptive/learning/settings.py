"""The settings of the clients' training and of the server's step."""

import dataclasses
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Need, Role, Settings, not_with, only_with, setting

_CLIENT_RATES = {"fadabound": 0.001, "fadam": 0.001, "fedavg": 0.05}
_SERVER_RATES = {"sgd": 1.0, "momentum": 0.6, "adagrad": 0.1}
_ADAM_LIKE_SERVER_RATE = 0.01
_SERVER_MOMENTA = {"sgd": 0.0, "momentum": 0.8, "adagrad": 0.0}
_RATE: dict[str, Any] = {"at_least": 1e-12, "at_most": 1e12}
_ADABOUND = only_with("algorithm", "fadabound")
_A_CLOCK = Need(
    "bound_clock",
    "without AdaBound's global bound clock or simulated devices",
    lambda flags: (
        (_ADABOUND.is_met(flags) and flags["bound_clock"] == "global")
        or flags["devices"] != "ideal"
    ),
)


@dataclasses.dataclass(frozen=True)
class ClientSettings(Settings):
    """Training on each client:"""

    algorithm: str = setting(
        "fadabound",
        "Clients train with AdaBound (fadabound), Adam (fadam) or SGD (fedavg).",
        choices=tuple(_CLIENT_RATES),
    )
    client_epochs: int = setting(1, "Passes over a client's data.", at_least=1, at_most=10_000)
    batch_size: int = setting(
        20, "Examples in a step. 0 is the client's whole data.", at_least=0, at_most=10**9
    )
    client_learning_rate: float | None = setting(
        None,
        f"By default {_CLIENT_RATES['fadabound']}, or {_CLIENT_RATES['fedavg']} for fedavg.",
        **_RATE,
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
        needs=[_ADABOUND],
    )
    steps_per_round: int = setting(
        10,
        "A client's nominal steps in a round, for the global bound clock and for simulated time. "
        "It is public, and never counted from the data.",
        at_least=1,
        at_most=10**6,
        needs=[_A_CLOCK],
    )
    client_weighting: str = setting(
        "uniform",
        "examples weighs each update by its client's data, and needs --noise_multiplier=0.",
        choices=("uniform", "examples"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.client_learning_rate is None:
            object.__setattr__(self, "client_learning_rate", _CLIENT_RATES[self.algorithm])


@dataclasses.dataclass(frozen=True)
class ServerSettings(Settings):
    """The server's step:"""

    server_optimizer: str = setting(
        "momentum",
        "What applies the mean update.",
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
