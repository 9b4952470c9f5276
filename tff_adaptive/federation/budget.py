"""A site's budget over all its runs, as a Renyi filter (Feldman and Zrnic 2021).

Epsilons of runs that were each chosen after seeing the last do not compose as those of runs that
were planned together. Renyi divergences do add up, at an order that is fixed beforehand.
"""

import dataclasses
import math
from collections.abc import Mapping

from dp_accounting.rdp import rdp_privacy_accountant

from tff_adaptive.privacy import accounting, renyi

# A Renyi divergence by order.
Curve = Mapping[float, float]
# Every order that calibration may have found best.
_ORDERS = {*map(float, rdp_privacy_accountant.DEFAULT_RDP_ORDERS), *map(float, renyi.ORDERS)}
FREE, UNBOUNDED = (dict.fromkeys(sorted(_ORDERS), cost) for cost in (0.0, math.inf))
# Sums of many small costs may pass their product by this much.
_ROUNDING = 1 - 1e-9


@dataclasses.dataclass(frozen=True)
class Filter:
    """What is fixed before a site's first release."""

    delta: float
    order: float

    @staticmethod
    def suited_to(run: Curve, budget: float | None, delta: float) -> "Filter":
        """Returns the filter under which the budget pays for the most runs like this first one."""

        def merit(order: float) -> float:
            offset = Filter(delta, order).epsilon(1.0) - 1.0
            return -offset - run[order] if budget is None else (budget - offset) / run[order]

        return Filter(delta, max(run, key=merit))

    def epsilon(self, divergence: float) -> float:
        if not divergence:
            return 0.0
        found = rdp_privacy_accountant.compute_epsilon([self.order], [divergence], self.delta)[0]
        return float(found)

    def allows(self, divergence: float, budget: float | None) -> bool:
        return budget is None or self.epsilon(divergence * _ROUNDING) <= budget


def curve_of(charge: accounting.Charge) -> Curve:
    """Where a mechanism has no bound at an order, that at the next higher one holds."""
    if charge.delta or charge.failure_probability:
        return UNBOUNDED  # A filter has no delta to pay from.
    found = accounting.divergences(charge) if charge.events else FREE
    return {a: min((cost for b, cost in found.items() if b >= a), default=math.inf) for a in FREE}
