"""Accuracy broken down by client and by class."""

import math

import numpy as np

from tff_adaptive.datasets.population import Clients


def correct_by_client(clients: Clients, predictions: np.ndarray) -> np.ndarray:
    """Returns how many of each client's examples were predicted rightly."""
    return np.add.reduceat((predictions == clients.y).astype(np.int64), clients.offsets[:-1])


def spread_over_clients(clients: Clients, predictions: np.ndarray) -> dict[str, float]:
    """Describes the clients' own accuracies. `worst_tenth` is the mean of the lowest tenth."""
    accuracies = np.sort(correct_by_client(clients, predictions) / clients.sizes)
    return {
        "mean": float(accuracies.mean()),
        "stddev": float(accuracies.std()),
        "worst": float(accuracies[0]),
        "worst_tenth": float(accuracies[: math.ceil(len(accuracies) / 10)].mean()),
        "tenth_percentile": float(np.quantile(accuracies, 0.1)),
        "median": float(np.median(accuracies)),
    }


def confusion_matrix(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    """Returns counts with a row for each true class and a column for each predicted one."""
    cells = labels.astype(np.int64) * classes + predictions
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)
