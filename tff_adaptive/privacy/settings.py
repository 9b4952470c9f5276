"""The settings that shape the guarantee, and the combinations of them that are refused."""

import dataclasses

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role, Settings, not_with, only_with, setting

DEFAULT_EPSILON = 8.0
# Squares of clip norms in this range, and of the noise that follows them, fit in float32.
CLIP_NORM_RANGE = (1e-10, 1e10)
NOISE_RANGE = (1e-6, 1e6)
_PRIVACY = not_with("noise_multiplier", 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrivacySettings(Settings):
    """Privacy, compression and secure aggregation:"""

    epsilon: float | None = setting(
        None,
        "The privacy budget of the whole run, from which the noise is calibrated. It is "
        f"{DEFAULT_EPSILON:g} unless this flag or --noise_multiplier is given.",
        above=0,
        role=Role.BUDGET,
        tunable=False,
    )
    noise_multiplier: float | None = setting(
        None,
        "The noise's standard deviation over the clip norm, in place of --epsilon. "
        "0 turns privacy off.",
        at_least=0,
        at_most=NOISE_RANGE[1],
        tunable=False,
    )
    delta: float = setting(
        1e-5,
        "The delta of the guarantee. Keep it below 1 / population.",
        above=0,
        below=1,
        role=Role.OUTPUT,
        tunable=False,
        needs=[_PRIVACY],
    )
    accountant: str = setting(
        "pld",
        "How epsilon is worked out. pld is tighter; where it does not apply (fixed-size "
        "sampling, distributed noise) rdp is used and the run says so.",
        choices=("pld", "rdp"),
        role=Role.OUTPUT,
        needs=[_PRIVACY],
    )
    clipping: str = setting(
        "adaptive",
        "How each update's norm is limited. adaptive follows a noised quantile of the norms; "
        "none needs --noise_multiplier=0.",
        choices=("adaptive", "fixed", "none"),
    )
    clip_norm: float = setting(
        0.3,
        "The clip norm, or its first value with adaptive clipping.",
        at_least=CLIP_NORM_RANGE[0],
        at_most=CLIP_NORM_RANGE[1],
        needs=[not_with("clipping", "none")],
    )
    clip_quantile: float = setting(
        0.5,
        "The share of updates that adaptive clipping aims to leave whole.",
        above=0,
        below=1,
        needs=[only_with("clipping", "adaptive")],
    )
    clip_learning_rate: float = setting(
        0.2,
        "The most that the logarithm of an adaptive clip norm moves in a round.",
        above=0,
        at_most=10,
        needs=[only_with("clipping", "adaptive")],
    )
    sampling: str = setting(
        "poisson",
        "poisson draws each client independently. fixed draws exactly --clients_per_round, and "
        "needs over twice the noise for the same epsilon.",
        choices=("poisson", "fixed"),
    )
    noise_at: str = setting(
        "server",
        "Who adds the noise: a trusted server, each client a share under --secure_aggregation "
        "(distributed), or each client all of it (client, local privacy).",
        choices=("server", "distributed", "client"),
        tunable=False,
        needs=[_PRIVACY],
    )
    compression_bits: int = setting(
        0,
        "Bits for each weight of an update, 2 to 24, after a random rotation. 0 sends float32, "
        "or 16 bits under --secure_aggregation.",
        at_least=0,
        at_most=24,
    )
    secure_aggregation: bool = setting(False, "Mask the updates, so the server sees only a sum.")
    max_dropout_fraction: float | None = setting(
        None,
        "Secure aggregation abandons a round when more than this share of the clients who "
        "started drop out or are late. By default, the least that makes this very unlikely.",
        at_least=0,
        below=1,
        needs=[only_with("secure_aggregation")],
    )
    max_colluding_fraction: float = setting(
        0.05,
        "The share of a round's clients who may tell the server all they know, without "
        "breaking secure aggregation.",
        at_least=0,
        at_most=0.8,
        needs=[only_with("secure_aggregation")],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon is not None and self.noise_multiplier is not None:
            raise UserError(
                f"--epsilon={self.epsilon:g} and --noise_multiplier={self.noise_multiplier:g} "
                "each decide the noise. Give only one."
            )
        if self.noise_multiplier and self.noise_multiplier < NOISE_RANGE[0]:
            raise UserError(
                f"--noise_multiplier={self.noise_multiplier:g} must be 0, for no privacy, or at "
                f"least {NOISE_RANGE[0]:g}."
            )
        if self.is_private and self.clipping == "none":
            raise UserError(
                "--clipping=none leaves a client's influence unbounded, so no noise can hide it. "
                "Use --clipping=adaptive or fixed, or turn privacy off with --noise_multiplier=0."
            )
        if self.compression_bits == 1:
            raise UserError(
                "--compression_bits=1 cannot hold -1, 0 and +1. Use 2 to 24, or 0 for none."
            )
        if self.noise_at == "distributed" and not self.secure_aggregation:
            raise UserError(
                "--noise_at=distributed needs --secure_aggregation: one client's share of the "
                "noise does not hide its update."
            )
        if self.secure_aggregation and self.compression_bits and self.clipping == "none":
            raise UserError(
                f"--compression_bits={self.compression_bits} under --secure_aggregation needs a "
                "grid that all clients share, and the clip norm sizes it. Use --clipping=adaptive "
                "or fixed, or --compression_bits=0."
            )
        if (self.max_dropout_fraction or 0) + self.max_colluding_fraction >= 1:
            raise UserError(
                f"--max_dropout_fraction={self.max_dropout_fraction} and --max_colluding_fraction="
                f"{self.max_colluding_fraction} leave no honest survivor. Keep their sum below 1."
            )

    @property
    def is_private(self) -> bool:
        return self.noise_multiplier != 0

    @property
    def budget(self) -> float | None:
        """The epsilon to calibrate for, or None when the noise was given instead."""
        if self.epsilon is None and self.noise_multiplier is None:
            return DEFAULT_EPSILON
        return self.epsilon


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSizes(Settings):
    """The run (each chance is a mean over the population, and must hold in every round):"""

    # These three have no default: None is refused.
    population: int = setting(None, "How many clients there are.", at_least=1)
    clients_per_round: int = setting(
        None, "How many clients are asked in a round, on average.", at_least=1
    )
    rounds: int = setting(None, "How many rounds are planned.", at_least=1)
    quorum: int | None = setting(None, "A round closes at this many reports.", at_least=1)
    report_chance: float = setting(
        1.0,
        "A lower bound on the chance that a client who is asked reports, the quorum aside.",
        at_least=0,
        at_most=1,
    )
    dropout_chance: float = setting(
        0.0,
        "An upper bound on the chance that it starts, and then fails or misses the deadline.",
        at_least=0,
        at_most=1,
    )
    start_chance: float = setting(
        1.0, "An upper bound on the chance that it starts.", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.clients_per_round > self.population:
            raise UserError(
                f"--clients_per_round={self.clients_per_round} is more than the population of "
                f"{self.population}. Ask at most that many."
            )
        if self.start_chance < self.report_chance - 1e-9:
            raise UserError(
                f"--start_chance={self.start_chance:g} is below --report_chance="
                f"{self.report_chance:g}, but a client must start to report. Correct one of them."
            )

    @property
    def everyone_reports(self) -> bool:
        """Whether no client who is asked is ever unavailable, fails or misses a deadline."""
        return self.report_chance == 1 and not self.dropout_chance
