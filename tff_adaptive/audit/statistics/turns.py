"""Where to look for a canary when the sampler limits its turns, or the noise is correlated."""

import dataclasses

import numpy as np
from scipy import linalg


@dataclasses.dataclass(frozen=True, eq=False)
class Turns:
    """What the adversary is told of the canaries' schedules, all of which the guarantee allows for.

    Each canary is in a group, by an independent uniform draw. A group has several turns, and each
    of its canaries uses each turn independently, with one probability.

    Attributes:
      filters: For each group and turn, how using it moves the rounds of `S x`. The longest has norm
        1, a group's filters do not overlap, and a turn that never comes has zeros.
      groups: Each canary's group.
    """

    filters: np.ndarray
    groups: np.ndarray

    @staticmethod
    def of(coefficients: np.ndarray, rounds_used: np.ndarray, groups: np.ndarray) -> "Turns":
        """`rounds_used` has, for each group and turn, a 1 for each round that the turn takes."""
        filters = rounds_used @ strategy_matrix(coefficients).T
        return Turns(filters / np.linalg.norm(filters, axis=-1).max(), groups)

    def matched(self, cosines: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each row and turn, its product with the filter and the filter's square."""
        products = np.zeros((len(cosines), self.filters.shape[1]))
        for group in np.unique(groups):
            products[groups == group] = cosines[groups == group] @ self.filters[group].T
        return products, np.einsum("gtr,gtr->gt", self.filters, self.filters)[groups]


def strategy_matrix(coefficients: np.ndarray) -> np.ndarray:
    return linalg.toeplitz(coefficients, np.zeros_like(coefficients))
