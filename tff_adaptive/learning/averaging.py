"""The average of the weights over rounds, which cancels noise at no cost in privacy."""

from collections.abc import Sequence

import numpy as np

from tff_adaptive.learning.settings import ServerSettings


def averaged(
    settings: ServerSettings, mean: Sequence[np.ndarray], latest: Sequence[np.ndarray], number: int
) -> list[np.ndarray]:
    """Returns the weights to export after round `number`, from those after the round before.

    This is polynomial-decay averaging (Shamir and Zhang 2013), which needs no fixed length.
    """
    if settings.weight_averaging == "none":
        return list(latest)
    share = (settings.averaging_power + 1) / (settings.averaging_power + number)
    pairs = zip(mean, latest, strict=True)
    return [(old + share * (new - old)).astype(new.dtype) for old, new in pairs]
