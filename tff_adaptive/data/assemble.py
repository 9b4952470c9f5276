"""Applies a schema to a source's rows. Every command and every format takes this one path."""

import dataclasses
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import features, labels, ordering, partition, pixels, splits, suspects, text
from tff_adaptive.data.clients import Clients
from tff_adaptive.data.rows import NO_SPLIT, SPLITS, TEST, TRAIN, Names, Rows
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.units import ROW_PREFIX, Units, are_simulated, one_for_each_row
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed
from tff_adaptive.targets import Target

_CAVEAT = "Any privacy guarantee is about these simulated clients, not about real people."


def inputs(
    rows: Rows, schema: Schema, settings: DataSettings, *, labelled: bool = True
) -> tuple[np.ndarray, features.Categories, list[str]]:
    """Returns an input for each row, the names of a table's categories, and notes."""
    if schema.form == "images":
        x, notes = pixels.read(rows, schema, settings)
        return x, {}, notes
    if schema.form == "text":
        return text.read(rows, schema), {}, []
    if settings.date_order == "auto":
        features.warn_of_date_order(rows, schema)
    return *features.read(rows, schema, labelled=labelled), []


def held_out_by_flags(rows: Rows, units: Units, settings: DataSettings) -> np.ndarray:
    """Returns the units that are never trained on, whatever any cell holds."""
    held = np.zeros(len(units), bool)
    if rows.split is None:
        for part in splits.to_make(rows, Schema(), settings):
            whole = splits.whole_units(part, units, settings, _are_rows(rows, settings))
            held |= False if whole is None else whole
    return held


def _are_rows(rows: Rows, settings: DataSettings) -> bool:
    is_alone = rows.clients is None and settings.privacy_unit == "client"
    return is_alone and not are_simulated(None, settings)


def assemble(
    rows: Rows, units: Units, schema: Schema, settings: DataSettings, *, hold_out: bool = True
) -> dict[str, Any]:
    """Returns a population's fields. Without `hold_out` no split is made."""
    if schema.predicts is Target.NEXT_TOKEN:
        x, y, origin = text.read_windows(rows, schema)
        categories, notes, usable = features.Categories(), list[str](), np.ones(len(x), bool)
    else:
        y, usable = labels.read(rows, schema, quiet=settings.classes == "digits")
        x, categories, notes = inputs(rows, schema, settings)
        origin = np.arange(len(x))
    split = splits.marked(rows, schema, settings)[origin]
    if not (kept := usable & (split != NO_SPLIT)).all():
        x, y, origin, split = _take(x, np.flatnonzero(kept)), y[kept], origin[kept], split[kept]
    _warn(x, schema, categories, rows)
    notes = [*rows.notes, *_notes(x, rows, schema), *notes]

    keys = ordering.content_keys(ordering.input_hashes(x, categories), y)
    caveat = "" if settings.has_silos else f" {_CAVEAT}"
    if settings.partition or settings.num_clients:
        persons = rows.persons and _at(rows.persons, origin)
        if settings.has_silos and not persons and schema.task == "next_token":
            persons = _at(one_for_each_row(len(rows)), origin)  # A row's windows are one unit.
        clients, how = partition.simulate_clients(y, split, keys, settings, persons)
        units = Units.of(clients, persons, settings)
        why = "The data's own clients were ignored. " * (rows.clients is not None)
        notes.append(f"{why}{how}{caveat}")
    else:
        clients = _at(units.clients, origin)
        units = dataclasses.replace(units, clients=clients, of_row=units.of_row[origin])
        if rows.clients is None:
            notes.append("The data names no clients, so each row is a unit of its own.")
        elif are_simulated(rows.clients, settings):
            notes.append(f"The data's clients are simulated.{caveat}")

    made = splits.to_make(rows, schema, settings) * hold_out
    for part in made:
        whole = splits.whole_units(part, units, settings, _are_rows(rows, settings))
        notes.append(splits.hold_out(split, part, whole, units, keys, settings, schema.single_rows))
    for part in (TRAIN, TEST) * hold_out:
        if not (split == part).any():
            raise UserError(
                f"{rows.source} marks no example with a label as {SPLITS[part]}. Mark some, or "
                "give the column of splits to --ignore_columns."
            )

    counted = ~held_out_by_flags(rows, units, settings) if hold_out else np.ones(len(units), bool)
    order = ordering.sort_within(split.astype(np.int64) * len(units) + units.of_row, keys)
    ends = np.cumsum(np.bincount(split, minlength=len(SPLITS)))
    train, test, validation = (
        _group(x, y, units, own, counted, schema.placeholders and part == TRAIN, settings)
        for part, own in enumerate(np.split(order, ends[:-1]))
    )
    sizes = np.bincount(units.client[counted], minlength=len(clients.values))
    return dict(
        train=train,
        test=test,
        validation=validation if len(validation) else None,
        schema=schema,
        simulated_clients=are_simulated(rows.clients, settings),
        notes=tuple(notes),
        feature_names=schema.feature_names,
        has_own_test_split=TEST not in made and len(test) > 0,
        unused_flags=_unused_flags(rows, schema, settings, made),
        categories=categories,
        num_units=None
        if train.units is None
        else sizes[np.searchsorted(clients.values, train.ids)],
    )


def _at(names: Names, rows: np.ndarray) -> Names:
    return Names(names.values, names.codes[rows])


def _warn(x: np.ndarray, schema: Schema, categories: features.Categories, rows: Rows) -> None:
    others = [i for i, column in enumerate(schema.columns) if column.kind != "number"]
    suspects.warn_of_inputs(x, schema.feature_names, others)
    for position, names in categories.items():
        suspects.warn_of_twins(names, f"categories of {schema.columns[position].name!r}")
    suspects.warn_of_twins(schema.classes, "classes")
    if rows.clients is not None and not rows.clients.values[0].startswith(ROW_PREFIX):
        suspects.warn_of_twins(rows.clients.values.tolist(), "clients")


def _notes(x: np.ndarray, rows: Rows, schema: Schema) -> list[str]:
    """Returns sentences that say only what the header and the schema hold."""
    notes, used = [], [column.name for column in schema.columns]
    if schema.form == "text":
        used = [schema.text_column or ""]
        if schema.text_column and not rows.is_packed:
            notes.append(f"Texts come from the column {schema.text_column!r}.")
        notes.append(text.describe(x, schema))
    elif schema.feature_names:
        notes.append(f"The features are {listed(used)}.")
    if not (rows.is_open or rows.is_packed) and len(rows.names) > 1:
        left = [name for name in rows.names if name not in (*used, rows.unsure_split)]
        notes += [f"These columns were left out too: {listed(left)}."] * bool(left)
    if schema.form == "array":
        notes.append(
            "The inputs were kept as features in their own shape. If they are images, give "
            "--pixel_range."
        )
    if schema.feature_offset or schema.feature_scale:
        notes.append("Features were scaled by the constants given, which are taken as public.")
    if schema.predicts is Target.CLASS and schema.classes[0] != "0":
        notes.append(f"The classes are {listed(schema.classes)}, numbered from 0 in that order.")
    if rows.split is not None and not rows.unsure_split and not schema.own_splits:
        notes.append("The data has no training split, so the splits that it names were ignored.")
    return notes


def _unused_flags(
    rows: Rows, schema: Schema, settings: DataSettings, made: list[int]
) -> dict[str, str]:
    """Returns the words that complete "It has no effect ..." for each flag that had none."""
    unused = {}

    def add(words: str, *flags: str) -> None:
        unused.update(dict.fromkeys(flags, words))

    if rows.format in ("idx", "mnist"):
        add("on data without named columns", "client_column", "label_column", "ignore_columns")
    if rows.format != "workbook":
        add("on data that is not a workbook", "sheet")
    if rows.is_packed or schema.form != "table":
        add("on data that has no columns of text", "decimal_mark", "date_order")
    if schema.form != "table":
        add("on data that is not a table", "categorical_columns")
    elif not rows.is_packed and not settings.as_table:
        add("on data that is a table already", "image_shape")
    if schema.form == "text":
        add("on text", "feature_offset", "feature_scale", "image_shape")
    if schema.form != "text" or rows.vocabulary:
        add("on data that is not raw text", "vocabulary", "sequence_length")
    if schema.form != "images":
        add("on data that is not images", "pixel_range", "polarity", "orientation")
    if schema.predicts is Target.NEXT_TOKEN:
        add("with --task=next_token", "label_column")
    for part, name in list(enumerate(SPLITS))[1:]:
        if rows.split is not None and name in schema.own_splits and part not in made:
            add(f"on data that has its own {name} split", f"{name}_fraction")
            # Asking for unseen clients is met by a split that has them.
            if getattr(settings, f"{name}_by") == "example" or part != TEST:
                add(f"on data that has its own {name} split", f"{name}_by")
    if not made and not (settings.partition or settings.num_clients):
        add("on data that has its own clients and splits", "split_seed")
    return unused


def _group(
    x: np.ndarray,
    y: np.ndarray,
    units: Units,
    rows: np.ndarray,
    counted: np.ndarray,
    placeholders: bool,
    settings: DataSettings,
) -> Clients:
    clients = units.clients
    sizes = np.bincount(clients.codes[rows], minlength=len(clients.values))
    present = sizes > 0
    present[units.client[counted]] |= placeholders
    offsets = np.r_[0, np.cumsum(sizes[present])].astype(np.int64)
    arrays = [_take(x, rows), y[rows], offsets, clients.values[present]]
    if settings.privacy_unit != "client":
        # The units that the population counts come first in each silo.
        order = np.lexsort((~counted, units.client))
        number = np.argsort(order) - np.searchsorted(units.client, units.client)
        arrays.append(number[units.of_row[rows]])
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
