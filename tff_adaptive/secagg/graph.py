"""Who masks with whom: the neighbour graph, and the degree and threshold that make it safe.

As in Bell et al. 2020, clients sit on a ring in random order and each is joined to the nearest
`degree / 2` on either side. Colluding and dropped clients are taken to be chosen without sight
of the ring, so how many of them a client has for neighbours is hypergeometric.
"""

import dataclasses
import functools
import math
import secrets

import numpy as np
from scipy import special

from tff_adaptive.errors import UserError

# Per round, within the bounds: the probability that the server can learn more than the sum, and
# the probability that a secret cannot be recovered.
LEAK_PROBABILITY = 2.0**-40
FAILURE_PROBABILITY = 2.0**-40
_ROUNDING = 1e-9


@dataclasses.dataclass(frozen=True)
class Bounds:
    """The largest shares of a round's clients that may drop out, and collude with the server."""

    max_dropout_fraction: float
    max_colluding_fraction: float

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not 0 <= value < 1:
                raise UserError(f"--{name}={value} must be at least 0 and below 1.")
        if self.max_dropout_fraction + self.max_colluding_fraction >= 1 - _ROUNDING:
            raise UserError(
                f"--max_dropout_fraction={self.max_dropout_fraction} and "
                f"--max_colluding_fraction={self.max_colluding_fraction} leave no honest client "
                "to finish the round. Make their sum less than 1."
            )

    def max_dropped(self, started: int) -> int:
        """Returns how many of `started` clients may drop out before the round is abandoned."""
        return math.floor(self.max_dropout_fraction * started)

    def max_colluding(self, started: int) -> int:
        """Returns how many of `started` clients may tell the server all that they know."""
        # 0.29 * 100 is 28.999..., and the user who wrote 0.29 expects to be safe from 29.
        return math.floor(self.max_colluding_fraction * started + _ROUNDING)


@dataclasses.dataclass(frozen=True)
class Shape:
    """Each client has `degree` neighbours, and `threshold` shares give back one of its secrets."""

    degree: int
    threshold: int


@functools.lru_cache(maxsize=4096)
def choose_shape(started: int, bounds: Bounds) -> Shape:
    """Returns the least degree that meets both bounds, with the highest threshold that it allows.

    Where no sparse graph does, the graph is complete, and both probabilities are zero.
    """
    dropped, colluding = bounds.max_dropped(started), bounds.max_colluding(started)
    others = started - 1
    for degree in range(2, others, 2):
        cut = _cut_chance(started, dropped + colluding, degree)
        if cut > LEAK_PROBABILITY:
            continue
        # Union bounds over the clients. A secret is lost at threshold t = 1, 2, ... if more than
        # degree - t neighbours drop out, and exposed if t of them collude.
        lost = started * _at_least(others, dropped, degree)[:0:-1]
        threshold = int(np.count_nonzero(lost <= FAILURE_PROBABILITY))
        if cut + started * _at_least(others, colluding, degree)[threshold] <= LEAK_PROBABILITY:
            return Shape(degree, threshold)
    return Shape(max(others, 0), started - dropped)


def draw_neighbours(started: int, degree: int) -> list[list[int]]:
    """Returns each client's neighbours, in rising order, on a freshly shuffled ring."""
    ring = list(range(started))
    if degree == started - 1:
        return [ring[:client] + ring[client + 1 :] for client in ring]
    secrets.SystemRandom().shuffle(ring)
    steps = [step for step in range(-degree // 2, degree // 2 + 1) if step]
    seats = sorted(range(started), key=ring.__getitem__)
    return [sorted(ring[(seat + step) % started] for step in steps) for seat in seats]


def _cut_chance(started: int, removed: int, degree: int) -> float:
    """Bounds the probability that honest survivors fall into two groups, whose sums would show.

    One gap leaves a ring in one piece. It takes two separate runs of `degree / 2` removed
    clients, and there are `started * (started - degree - 1) / 2` places for such a pair.
    """
    places = started * (started - degree - 1) // 2
    return places * math.exp(_log_choose(removed, degree) - _log_choose(started, degree))


def _at_least(total: int, marked: int, drawn: int) -> np.ndarray:
    """Returns, for k from 0 to `drawn`, the probability that k or more drawn are marked."""
    k = np.arange(drawn + 1)
    ways = _log_choose(marked, k) + _log_choose(total - marked, drawn - k)
    return np.cumsum(np.exp(ways - _log_choose(total, drawn))[::-1])[::-1]


def _log_choose(n: int, k: int | np.ndarray) -> np.ndarray:
    """Returns minus infinity where k exceeds n, at the poles of the gamma function."""
    return special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)
