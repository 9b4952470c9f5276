"""The settings that shape the guarantee, and the combinations of them that are refused."""

import dataclasses
from typing import Any

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import catalog
from tff_adaptive.settings import Need, Role, Settings, not_with, only_with, setting

DEFAULT_EPSILON = 8.0
LARGEST_DEFAULT_DELTA = 1e-5
# Squares of clip norms in this range, and of the noise that follows them, fit in float32.
CLIP_NORM_RANGE = (1e-10, 1e10)
NOISE_RANGE = (1e-6, 1e6)
NO_DEPLOYMENT: dict[str, Any] = dict.fromkeys(
    ("deployment_population", "deployment_cohort", "deployment_epsilon")
)
DEFAULTS_FOR_SILOS: dict[str, Any] = {"noise_at": "client", "clipping": "fixed", "clip_norm": 1.0}
_PRIVACY = not_with("noise_multiplier", 0)
_MIN_SEPARATION = only_with("sampling", "min_separation")
_BANDS = Need(
    "mechanism",
    "without --mechanism=banded or --sampling=cyclic",
    lambda flags: (
        flags["sampling"] == "cyclic"
        or (flags["mechanism"] == "banded" and flags["noise_multiplier"] != 0)
    ),
)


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
    delta: float | None = setting(
        None,
        f"The delta of the guarantee. By default {LARGEST_DEFAULT_DELTA:g}, or a tenth of 1 / "
        "population if that is smaller.",
        above=0,
        below=1,
        role=Role.OUTPUT,
        tunable=False,
        needs=[_PRIVACY],
    )
    metrics_share: float = setting(
        0.0,
        "The share of --epsilon that pays for the final metrics with noise, which may then be "
        "published with the model. Such a run cannot be extended.",
        at_least=0,
        at_most=0.9,
        tunable=False,
        needs=[_PRIVACY],
    )
    metrics_split: str = setting(
        "test",
        "The split on which those metrics are taken.",
        choices=("test", "validation"),
        tunable=False,
        needs=[not_with("metrics_share", 0)],
    )
    accountant: str = setting(
        "pld",
        "How epsilon is computed: by privacy loss distributions (pld), which is tighter, or by "
        "Renyi DP (rdp). Where pld does not apply, as with distributed noise, rdp is used and the "
        "run says so.",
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
    max_clip_norm: float = setting(
        CLIP_NORM_RANGE[1],
        "The most that an adaptive clip norm grows to. Noise can lengthen the updates, which would "
        "raise the clip norm and so the noise. A private run lowers this default.",
        at_least=CLIP_NORM_RANGE[0],
        at_most=CLIP_NORM_RANGE[1],
        needs=[only_with("clipping", "adaptive"), only_with("client_weighting", "uniform")],
    )
    clip_quantile: float = setting(
        0.5,
        "The fraction of updates that adaptive clipping aims to leave unclipped.",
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
        "poisson samples each client independently. fixed samples exactly --clients_per_round, "
        "and needs about twice the noise. cyclic samples --bands groups of clients in turn. "
        "min_separation limits how often each client takes part: its cohorts need not be secret, "
        "and it hides a client's data but not its taking part.",
        choices=tuple(catalog.SAMPLERS),
    )
    mechanism: str = setting(
        "gaussian",
        "gaussian adds independent noise in each round. banded and blt add correlated noise, which "
        "partly cancels over the rounds. banded needs --sampling=cyclic or min_separation, and blt "
        "needs min_separation.",
        choices=tuple(catalog.MECHANISMS),
        needs=[_PRIVACY],
    )
    bands: int | None = setting(
        None,
        "The bands of --mechanism=banded, and the groups of --sampling=cyclic. Each band keeps a "
        "copy of the model. By default, the number up to 64 with the least expected error.",
        at_least=1,
        at_most=2048,
        needs=[_BANDS],
    )
    min_separation: int | None = setting(
        None,
        "A client's participations are at least this many rounds apart; 1 allows consecutive "
        "rounds. By default, the population over --clients_per_round, rounded down.",
        at_least=1,
        needs=[_MIN_SEPARATION],
    )
    max_participations: int | None = setting(
        None,
        "The most rounds in which one client takes part. By default, the fewest that fill every "
        "cohort.",
        at_least=1,
        needs=[_MIN_SEPARATION],
    )
    noise_at: str = setting(
        "server",
        "Who adds the noise: a trusted server, each client a share under --secure_aggregation "
        "(distributed), or each client all of it (client, local privacy). For silos the default "
        "is client: each noises every one of its steps, and trusts nobody.",
        choices=tuple(catalog.TRUSTS),
        tunable=False,
        needs=[_PRIVACY],
    )
    max_silos_per_unit: int = setting(
        1,
        "The most silos that hold rows of one person. Every person is charged for that many.",
        at_least=1,
        tunable=False,
        needs=[_PRIVACY, not_with("privacy_unit", "client")],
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
        "Secure aggregation abandons a round when more than this fraction of the clients who "
        "started drop out or are late. By default, the least that makes this very unlikely.",
        at_least=0,
        below=1,
        needs=[only_with("secure_aggregation")],
    )
    max_colluding_fraction: float = setting(
        0.05,
        "The fraction of a round's clients who may tell the server all they know, without "
        "breaking secure aggregation.",
        at_least=0,
        at_most=0.8,
        needs=[only_with("secure_aggregation")],
    )
    deployment_population: int | None = setting(
        None,
        "The population of a larger deployment. The run reports, as projected_epsilon, the epsilon "
        "that the deployment would have with the same noise on its mean update.",
        at_least=1,
        tunable=False,
        needs=[_PRIVACY],
    )
    deployment_cohort: int | None = setting(
        None,
        "How many clients that deployment samples in a round.",
        at_least=1,
        tunable=False,
        needs=[_PRIVACY],
    )
    deployment_epsilon: float | None = setting(
        None,
        "In place of --epsilon: add the noise that the deployment would have on its mean update at "
        "this budget. The run's own epsilon is then much larger, and is reported as it is.",
        above=0,
        tunable=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_noise()
        self._check_deployment()
        self._check_aggregation()

    def _check_noise(self) -> None:
        names = "epsilon", "noise_multiplier", "deployment_epsilon"
        given = [f"--{n}={getattr(self, n):g}" for n in names if getattr(self, n) is not None]
        if len(given) > 1:
            raise UserError(f"{' and '.join(given)} each decide the noise. Give only one.")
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
        if self.mechanism != "gaussian" and not self.trusts_server:
            raise UserError(
                f"--mechanism={self.mechanism} needs --noise_at=server: only the server is in "
                "every round, so only it can correlate their noise."
            )
        if self.is_private:
            catalog.check_pair(self.sampling, self.mechanism)

    def _check_deployment(self) -> None:
        population, cohort = self.deployment_population, self.deployment_cohort
        if population is None or cohort is None:
            if any(getattr(self, name) is not None for name in NO_DEPLOYMENT):
                raise UserError(
                    "A deployment needs both --deployment_population and --deployment_cohort."
                )
        elif cohort > population:
            raise UserError(
                f"--deployment_cohort={cohort} is more than --deployment_population={population}."
            )

    def _check_aggregation(self) -> None:
        if self.compression_bits == 1:
            raise UserError(
                "--compression_bits=1 cannot hold -1, 0 and +1. Use 2 to 24, or 0 for none."
            )
        if catalog.TRUSTS[self.noise_at].needs_secure_aggregation and not self.secure_aggregation:
            raise UserError(
                f"--noise_at={self.noise_at} needs --secure_aggregation: one client's share of the "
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

    def check_for_silos(self, steps_per_round: int) -> None:
        """Refuses what has no privacy argument, or no meaning, where clients are silos."""
        shared = self.silos_share_noise
        with_shared = f"under --noise_at={self.noise_at}"
        refused = {
            f"--sampling={self.sampling}: a silo samples its units by Poisson sampling": (
                self.sampling != "poisson"
            ),
            "--clipping=adaptive: a unit's gradient is clipped at a fixed --clip_norm": (
                self.clipping == "adaptive"
            ),
            "--deployment_population: it projects the noise on whole clients": (
                self.deployment_population is not None
            ),
            f"--steps_per_round={steps_per_round} {with_shared}: a silo then has no noise of its "
            "own to step with, so a round is one step": shared and steps_per_round != 1,
        }
        for words in (words for words, applies in refused.items() if applies):
            raise UserError(f"Silos do not take {words}. Leave it out.")

    @property
    def is_private(self) -> bool:
        return self.noise_multiplier != 0

    @property
    def trusts_server(self) -> bool:
        """Whether the server may see sums without noise."""
        return not self.is_private or catalog.TRUSTS[self.noise_at].trusts_server

    @property
    def silos_share_noise(self) -> bool:
        """Whether, if the clients are silos, a round is one sum over their units with one noise."""
        trust = catalog.TRUSTS[self.noise_at]
        return self.is_private and (trust.trusts_server or trust.needs_secure_aggregation)

    @property
    def silos_preprocess_apart(self) -> bool:
        """Whether each silo noises its own totals. A person in several must vote in each apart."""
        return not self.trusts_server or self.max_silos_per_unit > 1

    def delta_for(self, units: int) -> float:
        """Returns `--delta`, or its default for so many units of privacy."""
        return self.delta or min(LARGEST_DEFAULT_DELTA, 1 / (10 * units))

    @property
    def budget(self) -> float | None:
        """The epsilon to calibrate for, or None when the noise is decided otherwise."""
        if self.epsilon is None and self.noise_multiplier is None and not self.deployment_epsilon:
            return DEFAULT_EPSILON
        return self.epsilon
