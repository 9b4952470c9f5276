"""The area under the ROC curve."""

import numpy as np


def area_under_roc(positive: np.ndarray, scores: np.ndarray) -> float:
    """Returns the probability that a positive outscores a negative, with half for a tie."""
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    if not (len(negatives) and len(positives)):
        return float("nan")
    below = sum(np.searchsorted(negatives, positives, side).mean() for side in ("left", "right"))
    return float(below / (2 * len(negatives)))
