"""Who is sampled in a round. Each draw is from the whole population, as is accounted for."""

import numpy as np


def poisson_cohort(rng: np.random.Generator, population: int, rate: float) -> np.ndarray:
    """Draws each client independently with probability `rate`, and returns the sorted indices."""
    # A binomial size and then a uniform subset is the same law, at the cost of the cohort alone.
    return fixed_cohort(rng, population, int(rng.binomial(population, rate)))


def fixed_cohort(rng: np.random.Generator, population: int, size: int) -> np.ndarray:
    """Draws `size` different clients uniformly, and returns the sorted indices."""
    return np.sort(rng.choice(population, size, replace=False, shuffle=False))
