"""Finds which splits the data has, and holds out those that it lacks.

What a unit gives up follows from its own id and examples and a public seed. A global shuffle would
let one unit's presence change what the others train on, which the guarantee does not cover.
"""

import dataclasses

import numpy as np

from tff_adaptive.data import ordering
from tff_adaptive.data.release import Release
from tff_adaptive.data.rows import NO_SPLIT, SPLITS, TEST, TRAIN, VALIDATION, Rows
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.units import Units
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn


def questions(rows: Rows, settings: DataSettings) -> int:
    """Returns how many counts `settle` may take."""
    more = bool(settings.validation_fraction) + (settings.test_by == "client")
    return (rows.split is not None) * (1 + more)


def _may_have_single_rows(rows: Rows, settings: DataSettings) -> bool:
    is_made_up = settings.partition or settings.num_clients
    return rows.clients is not None and settings.privacy_unit == "client" and not is_made_up


def settle(
    schema: Schema, rows: Rows, units: Units, settings: DataSettings, release: Release
) -> Schema:
    """Returns the schema with `own_splits` and `single_rows`."""
    size, share = len(units), 1 / max(1, questions(rows, settings))
    noise = release.part("", share).deviation

    def count(name: str, holds: np.ndarray) -> float:
        return release.part(name, share).count(holds)

    own: list = ["train"]
    if rows.split is not None:
        train, test, validation = (units.holding(rows.split == i) > 0 for i in range(len(SPLITS)))
        # A split that is wrongly taken for missing only costs some training examples.
        least = max(min(4 * noise, 0.15 * size), 2 * noise)
        is_assumed = noise == np.inf and not (rows.is_open or rows.unsure_split)
        has_test = count("test", test) > least or is_assumed
        if has_test and settings.test_by == "client":
            has_test = count("seen", train & test) <= 3 * noise and not is_assumed
        own += ["test"] * has_test
        if settings.validation_fraction and count("validation", validation) > least:
            own.append("validation")
        if (rows.unsure_split and len(own) == 1) or (not noise and test.any() and not train.any()):
            own = []
    single = _may_have_single_rows(rows, settings) and bool(noise or len(rows) <= size)
    return dataclasses.replace(schema, own_splits=tuple(own), single_rows=single)


def marked(rows: Rows, schema: Schema, settings: DataSettings) -> np.ndarray:
    """Returns the split that the data gives each row, or `NO_SPLIT`."""
    if rows.split is None or "train" not in schema.own_splits:
        return np.zeros(len(rows), np.int8)
    split = rows.split.copy()
    if settings.test_by == "client" and "test" not in schema.own_splits:
        split[split == TEST] = TRAIN
    if (unread := split == NO_SPLIT).any():
        message = (
            f"The split of {np.count_nonzero(unread):,} of the {len(split):,} examples is not "
            "train, test or validation, or true or false. The first is "
            f"{rows.place(int(np.argmax(unread)))}."
        )
        if unread.all():
            raise UserError(f"{message} Rename the column if it does not tell the split.")
        warn(f"{message} They were left out.")
    return split


def to_make(rows: Rows, schema: Schema, settings: DataSettings) -> list[int]:
    """Returns the splits that the flags ask for and the data lacks."""
    own = schema.own_splits if rows.split is not None else ()
    wanted = [TEST] + [VALIDATION] * bool(settings.validation_fraction)
    return [part for part in wanted if SPLITS[part] not in own]


def whole_units(part: int, units: Units, settings: DataSettings, rows: bool) -> np.ndarray | None:
    """Returns the units that the flags alone send whole to a split, if they do so with any.

    `rows` says that each client is a row.
    """
    fraction = getattr(settings, f"{SPLITS[part]}_fraction")
    if rows:  # Their number is public, so the share can be exact.
        draws = _draws(units.keys, part, settings)
        count = min(max(round(fraction * len(units)), 1), len(units) - 1)
        return draws < np.sort(draws)[count]
    if getattr(settings, f"{SPLITS[part]}_by") == "client":
        keys = ordering.row_hashes(units.clients.values)[units.client]
        return _draws(keys, part, settings) / 2.0**64 < fraction
    return None if settings.privacy_unit == "client" else by_chance(part, units, settings)


def by_chance(part: int, units: Units, settings: DataSettings) -> np.ndarray:
    """Returns the units whose own draws send them to a split, and at least one."""
    fraction = getattr(settings, f"{SPLITS[part]}_fraction")
    draws = _draws(units.keys, part, settings) / 2.0**64
    return (draws < fraction) | (draws == draws.min())


def _draws(keys: np.ndarray, part: int, settings: DataSettings) -> np.ndarray:
    salt = ordering.mix(np.array([settings.split_seed * len(SPLITS) + part], np.uint64))
    return ordering.mix(keys ^ salt)


def hold_out(
    split: np.ndarray,
    part: int,
    whole: np.ndarray | None,
    units: Units,
    keys: np.ndarray,
    settings: DataSettings,
    single_rows: bool,
) -> str:
    """Moves training rows of `split` to `part`, and returns a sentence that says so.

    Args:
        whole: The units that go there whole. Without it, each client gives some examples.
        units, keys: Of the rows of `split`.
        single_rows: Whether a client with one example may give that, by its own draw.
    """
    name = SPLITS[part]
    fraction = getattr(settings, f"{name}_fraction")
    rows = np.flatnonzero(split == TRAIN)
    if whole is not None:
        held = rows[whole[units.of_row[rows]]]
        real = np.mean(whole)
    else:
        rows = rows[ordering.sort_within(units.of_row[rows], keys[rows])]
        owners = units.of_row[rows]
        sizes = np.bincount(owners)
        ranks = np.arange(len(rows)) - (np.cumsum(sizes) - sizes)[owners]
        # Drawing by rank, not by content, lets copies of one example fall on both sides.
        draws = ordering.mix(_draws(units.keys, part, settings)[owners] + ranks.astype(np.uint64))
        counts = np.minimum(np.maximum(np.floor(sizes * fraction + 0.5), 1), sizes - 1)
        if single_rows:
            counts[sizes == 1] = by_chance(part, units, settings)[: len(sizes)][sizes == 1]
        held = rows[ordering.sort_within(owners, draws)][ranks < counts[owners]]
        real = len(held) / max(1, len(rows))
    if len(held) in (0, len(rows)) and not (split == part).any():
        if whole is None:
            raise UserError(
                f"No client has two training examples, so none can spare one for the {name} "
                f"split. Use --{name}_by=client."
            )
        raise UserError(
            f"--{name}_fraction={fraction:g} picked {'every' if len(held) else 'no'} unit of "
            f"{len(whole):,} for the {name} split. Change it or --split_seed, or give more data."
        )
    split[held] = part
    if whole is not None and part == TEST:
        split[whole[units.of_row] & (split == VALIDATION)] = TEST
    unit = "client" if getattr(settings, f"{name}_by") == "client" else "unit"
    if abs(real - fraction) > 0.15 * fraction:
        # The share follows from the clients' private sizes, so it stays out of the notes.
        what, why = f"{unit}s", f"each {unit} is drawn on its own"
        if whole is None:
            what, why = "examples", "each client gives whole examples, and at least one of two"
        warn(
            f"The {name} split holds {real:.0%} of the {what}, not --{name}_fraction="
            f"{fraction:g}, because {why}."
        )
    rule = (
        f"Each {unit} went to the {name} split with probability {fraction:g}"
        if whole is not None
        else f"Each client gave the {name} split {fraction:g} of its examples, rounded, and at "
        "least one if it has two"
        + f". A single one went with probability {fraction:g}"
        * single_rows
    )
    return f"{rule} (--split_seed={settings.split_seed})."
