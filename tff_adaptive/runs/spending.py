"""The epsilon that is logged after each round."""

import functools
from collections.abc import Callable

# An accountant's time grows with the rounds that it composes, and soon passes that of a round.
_MOST_EVALUATIONS = 500


def logged_epsilon(
    epsilon_after: Callable[[int], float | None], planned: int
) -> Callable[[int], float | None]:
    """Returns a cheap upper bound on `epsilon_after`, which is exact for runs of 500 rounds.

    A longer run is cut into at most 500 equal stretches. Each round logs the epsilon at the end of
    its stretch, so the last round's is exact.
    """
    stretch = -(-planned // _MOST_EVALUATIONS)
    at = functools.lru_cache(maxsize=1)(epsilon_after)
    return lambda number: at(min(-(-number // stretch) * stretch, planned))
