"""Turns the rows that a reader found into a population. Every source takes this one path."""

from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import conventions, ordering, partition, splits, suspects, targets
from tff_adaptive.data.clients import Clients
from tff_adaptive.data.examples import SPLITS, TEST, TRAIN, VALIDATION, Examples, Names
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.settings import READING, DataSettings
from tff_adaptive.errors import UserError

_OF_IMAGES = ("pixel_range", "polarity", "orientation")
_NOT_OF_TEXT = ("feature_offset", "feature_scale", "decimal_mark", "image_shape")
# The flags that only some readers consult.
_NEEDS = {
    "client_column": "on data without named columns or arrays",
    "label_column": "on data without named columns or arrays",
    "ignore_columns": "on data without named columns or arrays",
    "decimal_mark": "on data that is not a text table or a workbook",
    "categorical_columns": "on data that is not a table",
    "sheet": "on data that is not a workbook",
    "vocabulary": "on data that is not raw text",
    "sequence_length": "on data that is not raw text",
    "image_shape": "on data that is a table already",
}


def assemble(
    inputs: Inputs, examples: Examples, source: str, *, hold_out: bool = True
) -> dict[str, Any]:
    """Returns a population's fields, after its conventions, classes, partition and splits.

    Without `hold_out` no split is made, so the test split may be empty.
    """
    settings = inputs.settings
    if not len(examples):
        raise UserError(f"{source} holds no examples.")
    limits.check(source, "examples", len(examples), limits.EXAMPLES)
    x, notes = inputs.finish()
    notes = [*examples.notes, *notes]
    names = tuple(inputs.feature_names) if x.shape[1:] == (len(inputs.feature_names),) else ()
    if (rows := targets.labelled_rows(examples, source)) is not None:
        x, examples = _take(x, rows), targets.only(examples, rows)
    suspects.warn_of_inputs(x, names, inputs.categories)
    for position, categories in inputs.categories.items():
        suspects.warn_of_twins(categories, f"categories of {inputs.feature_names[position]!r}")
    unused = {flag: words for flag, words in _NEEDS.items() if flag not in inputs.consulted}
    if inputs.vocabulary:
        unused |= dict.fromkeys(_NOT_OF_TEXT, "on text")
    if settings.task == "next_token":
        unused["label_column"] = "with --task=next_token"
    if x.dtype != np.uint8:
        unused |= dict.fromkeys(_OF_IMAGES, "on data that is not images")
    else:
        x, said = conventions.upright_on_white(
            x, examples.transposed, inputs.conventional, settings
        )
        notes += said
    if settings.has_targets:
        y, class_names = targets.as_rows(examples, source)
    else:
        y, class_names, said = conventions.class_numbers(examples, x.shape[1:], source)
        notes += said
    suspects.warn_of_twins(class_names, "classes")
    split = np.zeros(len(y), np.int8) if examples.split is None else examples.split.copy()
    clients = examples.clients

    if settings.classes == "digits":
        y, class_names = conventions.digits_of(y, class_names), conventions.DIGITS
        if (y < 0).any():
            kept = np.flatnonzero(y >= 0)
            x, y, split = _take(x, kept), y[kept], split[kept]
            clients = clients and Names(clients.values, clients.codes[kept])
    if not (split == TRAIN).any():
        split[:] = TRAIN
        notes.append("The data has no training split, so the splits that it names were ignored.")

    keys = ordering.content_keys(ordering.input_hashes(x, inputs.categories), y)
    given = clients
    clients, simulated, said = _clients(given, y, split, keys, settings)
    notes += said
    has_test = bool((split == TEST).any())
    made: list[int] = []
    if hold_out:
        made, said = splits.make_missing(split, clients, keys, settings, examples.client_column)
        notes += said
    for part in (TEST, VALIDATION):
        if part not in made and (split == part).any():
            words = f"on data that has its own {SPLITS[part]} split"
            unused[f"{SPLITS[part]}_fraction"] = words
            # Asking for unseen clients is met by a split that has them.
            if getattr(settings, f"{SPLITS[part]}_by") == "example" or part == VALIDATION:
                unused[f"{SPLITS[part]}_by"] = words
    if not made and clients is given:
        unused["split_seed"] = "on data that has its own clients and splits"

    order = ordering.sort_within(split.astype(np.int64) * len(clients.values) + clients.codes, keys)
    ends = np.cumsum(np.bincount(split, minlength=len(SPLITS)))
    train, test, validation = (_group(x, y, clients, rows) for rows in np.split(order, ends[:-1]))
    return dict(
        train=train,
        test=test,
        validation=validation if len(validation) else None,
        class_names=class_names,
        simulated_clients=simulated,
        notes=tuple(notes),
        feature_names=names,
        has_own_test_split=has_test and TEST not in made,
        unused_flags=unused,
        task=settings.task,
        vocabulary=inputs.vocabulary,
        categories=inputs.categories,
        reading={name: getattr(settings, name) for name in READING}
        | {"has_images": x.dtype == np.uint8}
        | ({"polarity": "keep"} if conventions.LEFT_DARK in notes else {}),
    )


def _clients(
    given: Names | None, y: np.ndarray, split: np.ndarray, keys: np.ndarray, settings: DataSettings
) -> tuple[Names, bool, list[str]]:
    caveat = "Any privacy guarantee is about these simulated clients, not about real people."
    if given is not None and not settings.partition:
        simulated = all(name.startswith(partition.PREFIX) for name in given.values)
        if not simulated:
            suspects.warn_of_twins(given.values.tolist(), "clients")
        if not settings.num_clients:
            return given, simulated, [f"The data's clients are simulated. {caveat}"] * simulated
        if not simulated:
            raise UserError(
                f"--num_clients={settings.num_clients} is for simulated clients, and this data "
                "has its own. Leave it out, or add --partition to replace them."
            )
    clients, how = partition.simulate_clients(y, split, keys, settings)
    why = "The data names no clients." if given is None else "The data's own clients were ignored."
    return clients, True, [f"{why} {how} {caveat}"]


def _group(x: np.ndarray, y: np.ndarray, clients: Names, rows: np.ndarray) -> Clients:
    sizes = np.bincount(clients.codes[rows], minlength=len(clients.values))
    offsets = np.r_[0, np.cumsum(sizes[sizes > 0])].astype(np.int64)
    arrays = _take(x, rows), y[rows], offsets, clients.values[sizes > 0]
    for array in arrays:
        array.flags.writeable = False
    return Clients(*arrays)


def _take(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns `x[rows]`, without a copy if they are one run of a memory-mapped file."""
    mapped = isinstance(x, np.memmap) and x.flags.c_contiguous
    if mapped and len(rows) and (np.diff(rows) == 1).all():
        return x[rows[0] : rows[-1] + 1]
    limits.check_memory("Grouping the examples by client", len(rows) * x[:1].nbytes)
    x = np.asarray(x)
    return x.take(rows, axis=0) if x.flags.c_contiguous else np.ascontiguousarray(x[rows])
