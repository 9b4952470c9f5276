"""Checks the names that a private run publishes: its classes, columns and categories."""

from collections.abc import Sequence

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError
from tff_adaptive.preprocessing.encoding import has_gaps
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import listed

# A column may name people if it has this many values, which repeat, and none of which is common.
_MANY_VALUES, _COMMON = 30, 0.1


def check_categories(population: Population, columns: Sequence[int]) -> None:
    """Refuses to learn categories that may be people's names, among simulated clients.

    One person's rows would fall in many of those clients, and so pass the noised threshold.
    """
    for i in columns:
        codes = population.train.x[:, i]
        counts = np.unique(codes[~np.isnan(codes)], return_counts=True)[1]
        is_varied = len(counts) >= _MANY_VALUES and counts.max() < _COMMON * counts.sum()
        if is_varied and counts.mean() >= 2:
            name = population.feature_names[i] if population.feature_names else str(i + 1)
            value = naming.as_flag_value([name])
            raise UserError(
                f"The data names no clients, and its column {name!r} may name people: it has "
                f"{len(counts):,} repeated values, which the model would publish. Give "
                f"--client_column={value} if it does, or --client_column=none if it does not."
            )


def warn_of_lone_names(population: Population) -> None:
    """Warns of classes and columns that one client alone has, since their names are public."""
    train = population.train
    if len(train) < 2:
        return
    starts = train.offsets[:-1][train.sizes > 0]
    if population.task == "classification":
        owners, count = np.repeat(np.arange(len(train)), train.sizes), population.num_classes
        first, last = np.full(count, len(train)), np.full(count, -1)
        first[train.y[::-1]], last[train.y] = owners[::-1], owners
        _warn("classes", population.class_names, first == last)
    elif population.task == "multilabel":
        holders = np.logical_or.reduceat(train.y > 0, starts).sum(axis=0)
        _warn("labels", population.class_names, holders == 1)
    if population.feature_names and has_gaps(train.x):
        holders = np.logical_or.reduceat(~np.isnan(train.x), starts).sum(axis=0)
        _warn("columns", population.feature_names, holders == 1)


def _warn(what: str, names: Sequence[str], is_lone: np.ndarray) -> None:
    if lone := [names[i] for i in np.flatnonzero(is_lone)]:
        warn(
            f"One client alone has each of the {what} {listed(lone, 5)}. The names of {what} are "
            "treated as public, and are stored in model.keras. Remove any that are not public."
        )
