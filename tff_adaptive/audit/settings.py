"""The audit's own settings."""

import dataclasses

from tff_adaptive.privacy.settings import PrivacySettings
from tff_adaptive.settings import Settings, setting

_FEWEST_BY_DEFAULT, _MOST_BY_DEFAULT = 40, 1000


@dataclasses.dataclass(frozen=True)
class AuditSettings(Settings):
    """The audit:"""

    canaries: int | None = setting(
        None,
        "How many canary clients join the population, or canary records the smallest silo. More "
        "narrow the estimate, and make the run "
        f"less like one without them. By default half the population, from {_FEWEST_BY_DEFAULT} "
        f"to {_MOST_BY_DEFAULT}, and fewer with a --clip_quantile above 0.5.",
        at_least=8,
        at_most=100_000,
    )

    def canaries_among(self, population: int, privacy: PrivacySettings) -> int:
        """Canaries are always clipped, so they must be fewer than an adaptive clip aims at."""
        clipped = min(1 - privacy.clip_quantile, 0.5) if privacy.clipping == "adaptive" else 0.5
        room = int(population * 2 * clipped / (3 - 2 * clipped))  # Two thirds of that share.
        return self.canaries or min(max(room, _FEWEST_BY_DEFAULT), _MOST_BY_DEFAULT)
