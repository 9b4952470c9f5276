"""Each task's metrics as functions of bounded sums, to which noise can be added."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from scipy import sparse

Found = Mapping[str, np.ndarray]


class Statistics(abc.ABC):
    """`terms` has a row of `size` numbers for each example, whose norm is at most its `counts`.

    Attributes:
      ranges: The least and the most that each metric can be.
    """

    size: int
    ranges: ClassVar[dict[str, tuple[float, float]]]

    @abc.abstractmethod
    def terms(self, y: np.ndarray, found: Found) -> Any:
        """Returns an array, which may be sparse."""

    def counts(self, y: np.ndarray, found: Found) -> np.ndarray:
        """Returns how many predictions each example has."""
        return np.ones(len(y))

    @abc.abstractmethod
    def metrics(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Takes a row of summed terms for each of several draws of the noise."""

    def is_cut_off(self, totals: np.ndarray, stddev: float) -> bool:
        """Whether so many values passed their bound that the metrics would mislead."""
        return False


def _over(top: np.ndarray, count: np.ndarray) -> np.ndarray:
    """A count with noise can be 0 or less."""
    return top / np.maximum(count, 1e-9)


class Accuracy(Statistics):
    """The right and the wrong predictions. Their sum is the count, at no further cost."""

    size = 2
    ranges: ClassVar = {"accuracy": (0, 1)}

    def terms(self, y: np.ndarray, found: Found) -> np.ndarray:
        return np.stack([found["correct"], found["scored"] - found["correct"]], 1)

    def metrics(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        return {"accuracy": _over(totals[:, 0], totals[:, :2].sum(1))}


class Tokens(Accuracy):
    """Also the cross-entropy, which is cut off at that of guessing among all tokens."""

    size = 3
    ranges: ClassVar = {"accuracy": (0, 1), "perplexity": (1, np.inf)}

    def __init__(self, tokens: int) -> None:
        self._most = np.log(tokens)

    def counts(self, y: np.ndarray, found: Found) -> np.ndarray:
        return found["scored"]

    def terms(self, y: np.ndarray, found: Found) -> np.ndarray:
        entropy = np.fmin(found["cross_entropy"] / self._most, found["scored"])
        return np.c_[super().terms(y, found), entropy] / np.sqrt(2)

    def metrics(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        share = np.clip(_over(totals[:, 2], totals[:, :2].sum(1)), -2, 2)
        return super().metrics(totals) | {"perplexity": np.exp(self._most * share)}


class Histograms(Statistics):
    """For each label, a histogram of the log odds where it is absent, and one where it is present.

    The AUC counts two scores in one bin as a tie.
    """

    ranges: ClassVar = {"auc": (0, 1), "accuracy": (0, 1)}
    _EDGES = np.arange(-6, 4.25, 0.5)

    def __init__(self, labels: int) -> None:
        self._shape = labels, 2, len(self._EDGES) + 1
        self.size = int(np.prod(self._shape))

    def terms(self, y: np.ndarray, found: Found) -> sparse.csr_matrix:
        labels, _, bins = self._shape
        cells = (2 * np.arange(labels) + (y > 0)) * bins
        cells = cells + np.searchsorted(self._EDGES, found["log_odds"])
        content = np.full(cells.size, labels**-0.5), cells.ravel(), labels * np.arange(len(y) + 1)
        return sparse.csr_matrix(content, (len(y), self.size))

    def metrics(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        absent, present = np.moveaxis(totals.reshape(-1, *self._shape), 2, 0)
        in_order = (present * (absent.cumsum(-1) - absent / 2)).sum(-1)
        # A cut at 0 and 1 for each label would pull the mean inwards.
        areas = np.clip(_over(in_order, absent.sum(-1) * present.sum(-1)), -1, 2)
        right = np.where(np.r_[self._EDGES, np.inf] > 0, present, absent).sum((1, 2))
        return {"auc": areas.mean(1), "accuracy": _over(right, totals.sum(1))}


@dataclasses.dataclass
class Errors(Statistics):
    """Moments of the errors and of the targets, each cut off at three of the target's scales."""

    offset: Sequence[float]
    scale: Sequence[float]
    ranges: ClassVar = {"r2": (-np.inf, 1), "rmse": (0, np.inf), "mae": (0, np.inf)}
    _SCALES = 3
    # Of 1, the squared error, the absolute error, the target, its square, and being cut off.
    _WEIGHTS = np.array([0.25, 0.72, 0.3, 0.15, 0.5, 0.2])

    def __post_init__(self) -> None:
        self.size = len(self._WEIGHTS) * len(self.scale)
        self._bound = self._SCALES * np.array(self.scale, np.float64)

    def terms(self, y: np.ndarray, found: Found) -> np.ndarray:
        error = np.fmin(np.abs(found["error"]) / self._bound, 1)
        target = np.clip((y - np.array(self.offset)) / self._bound, -1, 1)
        cut = (error == 1) | (np.abs(target) == 1)
        moments = np.stack([np.ones_like(error), error**2, error, target, target**2, cut], -1)
        return (moments * self._WEIGHTS).reshape(len(y), -1) / np.sqrt(len(self.scale))

    def metrics(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        counts, *sums = np.moveaxis(self._moments(totals), -1, 0)
        count = counts.mean(1, keepdims=True)
        squared, absolute, mean, mean_square, _ = (_over(each, count) for each in sums)
        return {
            "r2": (1 - _over(squared, mean_square - mean**2)).mean(1),
            # The sign keeps a total that noise made negative from looking certain.
            "rmse": (np.sign(squared) * np.sqrt(np.abs(squared)) * self._bound).mean(1),
            "mae": (absolute * self._bound).mean(1),
        }

    def is_cut_off(self, totals: np.ndarray, stddev: float) -> bool:
        moments, noise = self._moments(totals)[0], self._moments(np.full(self.size, stddev))[0]
        return bool(((moments - 4 * noise)[:, -1] > 0.05 * np.maximum(moments[:, 0], 0)).any())

    def _moments(self, totals: np.ndarray) -> np.ndarray:
        return totals.reshape(-1, len(self.scale), len(self._WEIGHTS)) / self._WEIGHTS
