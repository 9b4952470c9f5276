"""The cost of tuning by private selection (Papernot and Steinke 2022).

A search trains a random number of trials, and releases only the best. One bound on a trial's Renyi
divergences is fixed before any of them, and each calibrates its own noise to it. So the dearest
configuration is within the bound, whichever are drawn.
"""

import functools
import math

import numpy as np

from tff_adaptive.errors import UserError
from tff_adaptive.privacy import accounting
from tff_adaptive.privacy.accounting import Accountant, Charge, SearchDpEvent

# A sampled Gaussian's divergence soars above some order, so the lowest that costs little is best.
_NEARLY_AS_GOOD = 0.85


def largest_within(budget: float, delta: float, mean: float, outside: Charge) -> SearchDpEvent:
    """Returns the search of `mean` trials that spends what `outside` leaves of the budget."""

    @functools.cache
    def search(order: float) -> SearchDpEvent:
        def with_noise(noise: float) -> SearchDpEvent:
            return SearchDpEvent(mean, 1 / (2 * noise**2), order)

        def spent(noise: float) -> float:
            return Accountant(delta).epsilon(outside + Charge((with_noise(noise),)))

        return with_noise(accounting.calibrate(spent, budget) or math.inf)

    if not (best := search(accounting.SEARCH_ORDERS[-1]).rho):
        raise UserError(
            f"--epsilon={budget:g} is too small for a private search of {mean:g} trials. Raise it, "
            "or lower --selection_trials."
        )
    found = map(search, accounting.SEARCH_ORDERS)
    return next(each for each in found if each.rho >= _NEARLY_AS_GOOD * best)


def charge(search: SearchDpEvent, trial: Charge) -> Charge:
    """What the search costs if it has such a trial. One beyond the bound voids the guarantee."""
    return Charge((search,), delta=0.0 if load(search, trial) <= 1 else 1.0)


def load(search: SearchDpEvent, trial: Charge) -> float:
    """Returns the largest ratio of a trial's divergence to the search's bound."""
    if trial.delta or trial.failure_probability:
        raise UserError("A trial of --private_selection may not pay from delta.")
    if not trial.events:
        return 0.0
    own = accounting.divergences(trial)
    orders = [order for order in accounting.SEARCH_ORDERS if order <= search.order]
    return max(own.get(order, math.inf) / (search.rho * order) for order in orders)


def draw_trials(mean: float, configurations: int, rng: np.random.Generator) -> list[int]:
    """Returns each trial's configuration. Their number is Poisson, given that it is not 0."""
    while not (count := int(rng.poisson(mean))):
        pass
    return rng.integers(configurations, size=count).tolist()
