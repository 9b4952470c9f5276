"""Turns the labels that were read into what a model is trained on."""

import dataclasses

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.examples import LABEL_SEPARATOR, Examples, Names
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import listed


def labelled_rows(examples: Examples, source: str) -> np.ndarray | None:
    """Returns the rows that have a label, or None if all do."""
    labels = examples.labels
    if isinstance(labels, Names):
        texts = labels.values.tolist()
        # Among words, NA and None may be names of classes.
        among_numbers = all(numerals.is_missing(t) or numerals.is_number(t) for t in texts)
        among_numbers &= any(map(numerals.is_number, texts))
        gaps = [not text or (among_numbers and numerals.is_missing(text)) for text in texts]
        missing = np.array(gaps)[labels.codes]
    else:
        missing = (labels != labels).any(axis=1)
    if not missing.any():
        return None
    if missing.all():
        raise UserError(f"No example of {source} has a label. Check --label_column.")
    # The count is private, so it stays out of the notes.
    warn(
        f"{np.count_nonzero(missing):,} of the {len(missing):,} examples have no label, and were "
        f"left out. The first is {examples.place(int(np.argmax(missing)))}."
    )
    return np.flatnonzero(~missing)


def only(examples: Examples, rows: np.ndarray) -> Examples:
    """Returns these rows of the examples."""
    labels, clients, place = examples.labels, examples.clients, examples.place
    return dataclasses.replace(
        examples,
        labels=_names_at(labels, rows) if isinstance(labels, Names) else labels[rows],
        clients=clients and _names_at(clients, rows),
        split=None if examples.split is None else examples.split[rows],
        place=lambda row: place(int(rows[row])),
    )


def _names_at(names: Names, rows: np.ndarray) -> Names:
    used, codes = np.unique(names.codes[rows], return_inverse=True)
    return Names(names.values[used], codes.astype(np.int32))


def as_rows(examples: Examples, source: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns a row of targets for each example, and the name of each target."""
    labels, names = examples.labels, examples.class_names or ()
    if not isinstance(labels, Names):
        if len(names) != labels.shape[1]:
            raise UserError(
                f"{source} has {labels.shape[1]:,} targets and the {len(names):,} names "
                f"{listed(names)}. Give one for each."
            )
        return labels, names
    if not all(text.startswith(LABEL_SEPARATOR) for text in labels.values):
        raise UserError(f"{source} has one class for each example. Use --task=classification.")
    sets = [set(text.split(LABEL_SEPARATOR)) - {""} for text in labels.values.tolist()]
    found = sorted(set().union(*sets))
    names = names or tuple(found)
    if not names:
        raise UserError(f"No example of {source} has a label. Check --label_column.")
    if unknown := [name for name in found if name not in names]:
        raise UserError(f"{source} has the labels {listed(unknown)}, not among {listed(names)}.")
    limits.check(source, "different labels", len(names), limits.CLASSES)
    limits.check_memory(source, 4 * len(names) * len(labels.codes))
    position = {name: i for i, name in enumerate(names)}
    table = np.zeros((len(sets), len(names)), np.float32)
    for row, own in zip(table, sets, strict=True):
        row[[position[name] for name in own]] = 1
    return table[labels.codes], names
