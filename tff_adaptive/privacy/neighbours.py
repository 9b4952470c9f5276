"""The pairs of populations that a guarantee keeps an adversary from telling apart."""

import enum


class Neighbours(enum.Enum):
    """How two neighbouring populations, which always have the same size, differ in one client.

    Each value completes the sentence "Neighbouring populations differ by ...".
    """

    ABSENT = (
        "replacing one client with a placeholder that never reports, which is accounted as adding "
        "or removing one client"
    )
    ABSENT_UNIT = (
        "replacing one unit with a placeholder that has no rows, which is accounted as adding or "
        "removing one unit"
    )
    ZEROED = (
        "setting all that one client sends to zero, while the rounds in which it takes part stay "
        "the same"
    )
    REPLACED_CLIENT = "replacing one client"
    REPLACED_DATA = "replacing one client's data"

    @property
    def distance(self) -> int:
        """How far apart sums over all clients can be, in bounds on one client's contribution."""
        return 2 if self in (Neighbours.REPLACED_CLIENT, Neighbours.REPLACED_DATA) else 1
