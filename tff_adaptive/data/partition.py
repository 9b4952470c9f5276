"""Shares examples among simulated clients."""

import numpy as np

from tff_adaptive.data.rows import TRAIN, Names
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.targets import Target

# The ids say that the clients are simulated, so that saving them in any format keeps the fact.
PREFIX = "simulated_"
_EXAMPLES_PER_CLIENT = 100
_FEWEST_FOR_ACCURACY = 10


def count_of_clients(examples: int, settings: DataSettings) -> int:
    """Returns `--num_clients`, or its default for so many training examples."""
    return settings.num_clients or max(examples // _EXAMPLES_PER_CLIENT, min(10, examples // 2), 1)


def simulate_clients(
    y: np.ndarray,
    split: np.ndarray,
    keys: np.ndarray,
    settings: DataSettings,
    persons: Names | None = None,
) -> tuple[Names, str]:
    """Returns each row's client, and a sentence about the partition.

    Every client gets training examples. Held-out rows are shared out with the same skew.
    """
    if persons is not None:  # One of a person's rows, for training if any is, decides for them all.
        order = np.lexsort((keys, split != TRAIN, persons.codes))
        people, firsts = np.unique(persons.codes[order], return_index=True)
        own = order[firsts]
        clients, how = simulate_clients(y[own], split[own], keys[own], settings)
        of_row = clients.codes[np.searchsorted(people, persons.codes)]
        return Names(clients.values, of_row), how.replace("examples", "units")
    available = int(np.count_nonzero(split == TRAIN))
    count = count_of_clients(available, settings)
    needed = count * (settings.shards_per_client if settings.partition == "shards" else 1)
    if needed > available:
        shards = f" with --shards_per_client={settings.shards_per_client}" * (needed > count)
        raise UserError(
            f"--num_clients={count}{shards} needs {needed:,} training examples, and there are "
            f"{available:,}. Ask for fewer."
        )
    codes = np.empty(len(y), np.int32)
    if y.ndim > 1 and settings.partition in ("dirichlet", "shards"):
        y = _strata(y, settings)
    for part in np.unique(split):
        rows = np.flatnonzero(split == part)
        rows = rows[np.argsort(keys[rows])]
        np.random.default_rng([settings.split_seed, 1 + part]).shuffle(rows)
        # Every split starts from the same draws, which is what gives it the same skew.
        random = np.random.default_rng([settings.split_seed, 0])
        if settings.partition == "dirichlet":
            codes[rows] = _dirichlet(y[rows], count, settings.dirichlet_alpha, settings.split_seed)
        elif settings.partition == "shards":
            codes[rows] = _shards(y[rows], count, settings.shards_per_client, random)
        else:
            # An accuracy over one or two examples says nothing, so few rows go to few clients.
            enough = max(1, len(rows) // _FEWEST_FOR_ACCURACY)
            codes[rows] = np.arange(len(rows)) % (count if part == TRAIN else min(count, enough))
        if part == TRAIN:
            codes[rows] = _none_empty(codes[rows], count)
    width = len(str(count - 1))
    ids = np.array([f"{PREFIX}{index:0{width}}" for index in range(count)])
    how = {
        "dirichlet": f"with Dirichlet label skew (alpha {settings.dirichlet_alpha:g})",
        "shards": f"in label shards ({settings.shards_per_client} each)",
    }.get(settings.partition or "", "at random (IID)")
    return Names(ids, codes), f"The examples were shared among {count:,} simulated clients {how}."


def _strata(y: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Returns what stands in for classes: the first target's deciles, or the sets of labels."""
    if settings.predicts is Target.NUMBERS:
        return np.searchsorted(np.quantile(y[:, 0], np.linspace(0.1, 0.9, 9)), y[:, 0])
    if settings.predicts is Target.LABEL_SET:
        return np.unique(y, axis=0, return_inverse=True)[1].ravel()
    raise UserError(
        f"--partition={settings.partition} skews labels, which --task={settings.task} does not "
        "have. Use --partition=iid."
    )


def _dirichlet(y: np.ndarray, count: int, alpha: float, seed: int) -> np.ndarray:
    """Divides each class in shares drawn from Dirichlet(alpha, ..., alpha)."""
    codes = np.empty(len(y), np.int32)
    order = np.argsort(y, kind="stable")
    labels, starts = np.unique(y[order], return_index=True)
    for label, rows in zip(labels, np.split(order, starts[1:]), strict=True):
        shares = np.random.default_rng([seed, 0, 1 + label]).dirichlet(np.full(count, alpha))
        points = (np.arange(len(rows)) + 0.5) / len(rows)
        codes[rows] = np.searchsorted(np.cumsum(shares)[:-1], points)
    return codes


def _shards(y: np.ndarray, count: int, each: int, random: np.random.Generator) -> np.ndarray:
    """Sorts by label, cuts into equal shards and deals them out."""
    owners = random.permutation(count * each) // each
    codes = np.empty(len(y), np.int32)
    codes[np.argsort(y, kind="stable")] = owners[np.arange(len(y)) * len(owners) // len(y)]
    return codes


def _none_empty(codes: np.ndarray, count: int) -> np.ndarray:
    """Gives each empty client one row that another can spare."""
    present, first = np.unique(codes, return_index=True)
    empty = np.setdiff1d(np.arange(count), present, assume_unique=True)
    codes[np.delete(np.arange(len(codes)), first)[: len(empty)]] = empty
    return codes
