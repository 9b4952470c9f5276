"""Finds the classes or labels that a model may know: declared ones, or those of enough units."""

import dataclasses
import decimal
import re
import string
from collections.abc import Sequence

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import labels, naming
from tff_adaptive.data.release import Release
from tff_adaptive.data.rows import Rows
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.units import Units
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import listed
from tff_adaptive.targets import Target

DIGITS = tuple(string.digits)
EMNIST_CLASSES = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
_NO_NUMBER = re.compile(r"na|nan|none|null|[+-]?inf(inity)?|totals?|[-.]+|#\w+[!?]", re.IGNORECASE)
# Whole numbers from here on are codes, such as years or prices, unless most of them are in use.
_SPARSE = 1000
_FEWEST_CONTINUOUS, _MOST_ADVISED = 20, 30
_PER_UNIT = 256
# A run is refused if, beyond the noise, over this share of the labels is not among the classes.
_MOST_LOST = 0.05
_BINARY, _NUMBER, _OTHER = range(3)


class TooFewUnits(UserError):
    """The classes, or the scale of a target, could not be released."""


def declared(settings: DataSettings) -> tuple[str, ...]:
    """Returns the classes that the flags name."""
    return settings.class_names or DIGITS * (settings.classes == "digits")


def are_open(rows: Rows, settings: DataSettings) -> bool:
    """Whether the names of the model's outputs would come from the cells."""
    if declared(settings) or settings.predicts in (Target.NUMBERS, Target.NEXT_TOKEN):
        return False
    return bool(rows.class_names) or not labels.are_columns(rows, settings.task)


def settle(
    schema: Schema, rows: Rows, units: Units, settings: DataSettings, release: Release
) -> Schema:
    """Returns the schema with its classes. Refuses labels that too few units share."""
    if schema.predicts is Target.NEXT_TOKEN:
        return schema
    if not are_open(rows, settings):
        names = declared(settings) or labels.column_names(rows, schema.task)
        return dataclasses.replace(schema, classes=names, numbered_labels=True)
    if rows.class_names and not release.stddev:
        names, numbered = tuple(rows.class_names.values()), True
    elif schema.predicts is Target.LABEL_SET:
        owners, held = labels.sets(rows)
        chosen = release.names([(units.of_row[owners], held.codes)], _PER_UNIT)[0]
        names, numbered = tuple(held.values[np.sort(chosen)].tolist()), False
        if not names:
            raise _refusal(rows, held.values.tolist(), units, release)
    else:
        names, numbered = _classes(schema, rows, units, release)
    limits.check(rows.source, "different labels", len(names), limits.CLASSES)
    if len(set(names)) < len(names):
        raise UserError(f"{rows.source} repeats a class name in {listed(names)}. Rename one.")
    return dataclasses.replace(schema, classes=names, numbered_labels=numbered)


def _classes(
    schema: Schema, rows: Rows, units: Units, release: Release
) -> tuple[tuple[str, ...], bool]:
    held = labels.names(rows)
    texts, wholes = held.values.tolist(), list(map(labels.whole_number, held.values.tolist()))
    numbers = np.array([n if n is not None and 0 <= n < _SPARSE else -1 for n in wholes], int)
    answers = np.select([numbers > 1, numbers >= 0], [_NUMBER, _BINARY], _OTHER)
    answers[[not text or bool(_NO_NUMBER.fullmatch(text)) for text in texts]] = -1
    of_form, everyone = release.part("form", 0.25), np.arange(len(units))
    votes = of_form.vote(everyone, _highest(units, answers[held.codes]), 3)
    margin, of_names = 3 * of_form.deviation, release.part("names", 0.6)
    numbered = votes[:_OTHER].sum() > margin >= votes[_OTHER]
    if numbered and release.stddev and votes[_NUMBER] <= margin:
        return DIGITS[:2], False
    if numbered:  # Only the range is needed, so a unit gives all its weight to its highest.
        tops = of_names.names([(everyone, _highest(units, numbers[held.codes]))], 1)[0]
        names = tuple(map(str, range(tops.max(initial=-1) + 1)))
    else:
        codes = np.where(held.values[held.codes] == "", -1, held.codes)
        chosen = of_names.names([(units.of_row, codes)], _PER_UNIT)[0]
        names = _in_order([texts[i] for i in np.sort(chosen)], rows)
    if numbered and len(names) == len(EMNIST_CLASSES) and schema.shape == (28, 28, 1):
        return EMNIST_CLASSES, True
    if release.stddev:
        of_lost = release.part("lost", 0.15)
        known = labels.class_numbers(rows, dataclasses.replace(schema, classes=names)) >= 0
        lost = of_lost.count(units.share(~known, answers[held.codes] >= 0))
        if len(names) < 2 or lost > max(_MOST_LOST * len(units), 3 * of_lost.deviation):
            raise _refusal(rows, texts, units, release)
    elif not names:
        raise UserError(f"No example of {rows.source} has a label. Check --label_column.")
    if _look_continuous(texts):
        message = f"{_as_numbers(texts, rows)} To predict a number, give --task=regression."
        if len(names) > limits.CLASSES:
            raise UserError(message)
        warn(message)
    return names, False


def _highest(units: Units, answers: np.ndarray) -> np.ndarray:
    found = np.full(len(units), -1)
    np.maximum.at(found, units.of_row, answers)
    return found


def _in_order(texts: Sequence[str], rows: Rows) -> tuple[str, ...]:
    """Returns the classes that some sorted labels make. Among numbers, NA is no class."""
    real = [text for text in texts if not _NO_NUMBER.fullmatch(text)]
    if not real or not all(map(numerals.is_number, real)):
        return tuple(texts)
    if not all(map(labels.NUMBER.fullmatch, real)):
        return tuple(real)
    for text in real:
        if labels.whole_number(text) is None:
            held = labels.names(rows)
            row = int(np.argmax(held.values[held.codes] == text))
            raise UserError(
                f"{labels.place(rows)(row)}: the label is {text}. Classes are whole numbers or "
                "names. To predict a number, give --task=regression. Otherwise check "
                "--label_column."
            )
    numbers = sorted({int(decimal.Decimal(text)) for text in real})
    is_dense = numbers[0] >= 0 and numbers[-1] < min(limits.CLASSES, max(_SPARSE, 2 * len(numbers)))
    return tuple(map(str, range(numbers[-1] + 1) if is_dense else numbers))


def _look_continuous(texts: Sequence[str]) -> bool:
    """Class numbers are whole, start near 0 and skip few values. Prices and ages do not."""
    if sum(map(numerals.is_number, texts)) < max(_FEWEST_CONTINUOUS, 0.9 * len(texts)):
        return False
    wholes = [labels.whole_number(text) for text in texts if numerals.is_number(text)]
    return any(n is None or abs(n) > 1.2 * len(wholes) for n in wholes)


def _as_numbers(texts: Sequence[str], rows: Rows) -> str:
    return f"The labels of {rows.source} are {len(texts):,} different numbers, not classes."


def _refusal(rows: Rows, texts: Sequence[str], units: Units, release: Release) -> UserError:
    """The decision was taken with noise. Only the user's own console gets the exact labels."""
    texts = [text for text in texts if text]
    if not texts:
        return UserError(f"No example of {rows.source} has a label. Check --label_column.")
    if _look_continuous(texts):
        return UserError(f"{_as_numbers(texts, rows)} Give --task=regression.")
    why = (
        "This run does not trust the server to find the classes"
        if release.stddev == np.inf
        else f"Among {len(units):,} units, too few share each label for the classes to be found "
        "privately at this budget"
    )
    flag = "--schema=FILE, after `dataset.py schema DATA FILE`"
    if len(texts) <= _MOST_ADVISED:
        if all(text.isdecimal() for text in texts):
            texts = sorted(texts, key=int)
        flag = f"--class_names={naming.as_flag_value(texts)}"
    return TooFewUnits(
        f"{why}. Their names go into the model, so declare those that are public: {flag}"
    )
