"""Holds out test and validation examples.

What a client gives up follows from its own id and examples and a public seed. A global shuffle
would let one client's presence change what the others train on, which the guarantee does not cover.
"""

import numpy as np

from tff_adaptive.data import naming, ordering
from tff_adaptive.data.examples import SPLITS, TEST, TRAIN, VALIDATION, Names
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn


def make_missing(
    split: np.ndarray,
    clients: Names,
    keys: np.ndarray,
    settings: DataSettings,
    client_column: str | None,
) -> tuple[list[int], list[str]]:
    """Makes the splits that the flags ask for and the data lacks. Returns them, and sentences."""
    made, notes = [], []
    unseen = settings.test_by == "client" and settings.reading_version > 1
    if unseen and np.isin(clients.codes[split == TEST], clients.codes[split == TRAIN]).any():
        split[split == TEST] = TRAIN
        notes.append(
            "The data's own test split has clients that are trained on. For --test_by=client, it "
            "was merged with the training split and made again."
        )
    if not (split == TEST).any():
        made.append(TEST)
        notes.append(_hold_out(split, TEST, clients, keys, settings, client_column))
        if unseen:
            split[np.isin(clients.codes, clients.codes[split == TEST])] = TEST
    if settings.validation_fraction and (split == VALIDATION).any():
        notes.append("The data has its own validation split, so no other was made.")
    elif settings.validation_fraction:
        made.append(VALIDATION)
        notes.append(_hold_out(split, VALIDATION, clients, keys, settings, client_column))
    return made, notes


def _hold_out(
    split: np.ndarray,
    part: int,
    clients: Names,
    keys: np.ndarray,
    settings: DataSettings,
    client_column: str | None,
) -> str:
    """Moves training rows of `split` to `part`, and returns a sentence that says so."""
    name = SPLITS[part]
    fraction, by = getattr(settings, f"{name}_fraction"), getattr(settings, f"{name}_by")
    salt = ordering.mix(np.array([settings.split_seed * len(SPLITS) + part], np.uint64))
    client_keys = ordering.mix(ordering.row_hashes(clients.values) ^ salt)
    rows = np.flatnonzero(split == TRAIN)
    if by == "client":
        held = rows[(client_keys / 2.0**64 < fraction)[clients.codes[rows]]]
    else:
        rows = rows[ordering.sort_within(clients.codes[rows], keys[rows])]
        owners = clients.codes[rows]
        sizes = np.bincount(owners)
        ranks = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[owners]
        # Drawing by rank, not by content, lets copies of one example fall on both sides.
        draws = ordering.mix(client_keys[owners] + ranks.astype(np.uint64))
        counts = np.minimum(np.maximum(np.floor(sizes * fraction + 0.5), 1), sizes - 1)
        held = rows[ordering.sort_within(owners, draws)][ranks < counts[owners]]
    if len(held) in (0, len(rows)):
        if by == "example":
            raise UserError(_nothing_to_spare(name, client_column))
        raise UserError(
            f"--{name}_fraction={fraction:g} with --{name}_by=client picked "
            f"{'every' if len(held) else 'no'} client. Change it or --split_seed, or use "
            f"--{name}_by=example."
        )
    split[held] = part
    real = len(held) / len(rows)
    if by == "client":
        real = len(np.unique(clients.codes[held])) / len(np.unique(clients.codes[rows]))
    if abs(real - fraction) > 0.15 * fraction:
        # The share follows from the clients' private sizes, so it stays out of the notes.
        why = "each client is drawn" if by == "client" else "each client gives whole examples"
        warn(
            f"The {name} split holds {real:.0%} of the {by}s, not --{name}_fraction={fraction:g}, "
            f"because {why}{' on its own' if by == 'client' else ', and at least one of two'}."
        )
    rule = (
        f"Each client went to the {name} split with probability {fraction:g}"
        if by == "client"
        else f"Each client gave the {name} split {fraction:g} of its examples, rounded, and at "
        "least one if it has two"
    )
    return f"{rule} (--split_seed={settings.split_seed})."


def _nothing_to_spare(name: str, client_column: str | None) -> str:
    message = f"No client has two training examples, so none can spare one for the {name} split."
    if client_column is None:
        return f"{message} Use --{name}_by=client, or fewer clients."
    return (
        f"{message} Clients come from {client_column!r}, which differs in every row. If each row "
        f"is a client, give --{name}_by=client. If each file of a folder is one, give "
        f"--client_column=filename --ignore_columns={naming.as_flag_value([client_column])}. "
        "Otherwise name the right column with --client_column."
    )
