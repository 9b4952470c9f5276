"""The audit's own settings."""

import dataclasses

from tff_adaptive.settings import Settings, setting

_FEWEST_BY_DEFAULT, _MOST_BY_DEFAULT = 40, 1000


@dataclasses.dataclass(frozen=True)
class AuditSettings(Settings):
    """The audit:"""

    canaries: int | None = setting(
        None,
        "How many canary clients join the population. More narrow the estimate, and make the run "
        f"less like one without them. By default half the population, from {_FEWEST_BY_DEFAULT} "
        f"to {_MOST_BY_DEFAULT}.",
        at_least=8,
        at_most=100_000,
    )

    def canaries_among(self, population: int) -> int:
        return self.canaries or min(max(population // 2, _FEWEST_BY_DEFAULT), _MOST_BY_DEFAULT)
