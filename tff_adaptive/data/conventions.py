"""Brings images and labels to our conventions, and says what that took."""

import decimal
import re
import string

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.examples import Examples, Names
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import listed

DIGITS = tuple(string.digits)
EMNIST_CLASSES = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
_NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?", re.ASCII)
_NO_NUMBER = re.compile(r"na|nan|none|null|[+-]?inf(inity)?|totals?|[-.]+|#\w+[!?]", re.IGNORECASE)
_BLACK = 16
LEFT_DARK = (
    "The images have black corners, but this file's layout says that 255 is background, so they "
    "were left alone (--polarity=invert overrides this)."
)
# Whole numbers from here on are codes, such as years or prices, unless most of them are in use.
_SPARSE = 1000
_FEWEST_CONTINUOUS = 20


def upright_on_white(
    x: np.ndarray, transposed: str | None, conventional: bool, settings: DataSettings
) -> tuple[np.ndarray, list[str]]:
    """Returns images inverted and transposed as needed. `x` itself is never changed."""
    notes = []
    dark = settings.polarity == "auto" and x.shape[3] == 1 and _corners_are_black(x)
    if dark and conventional:
        notes.append(LEFT_DARK)
    elif dark or settings.polarity == "invert":
        limits.check_memory("Inverting the images", x.nbytes)
        x = np.invert(np.asarray(x))
        notes.append(
            "The images have black corners, so they were inverted to make the background white "
            "(--polarity=keep overrides this)."
            if dark
            else "The images were inverted, as --polarity asks."
        )
    if settings.orientation == "transpose":
        notes.append("The images were transposed, as --orientation asks.")
    elif settings.orientation == "auto" and transposed:
        notes.append(
            f"The images were transposed, because {transposed} (--orientation=keep overrides this)."
        )
    else:
        return x, notes
    return x.transpose(0, 2, 1, 3), notes


def _corners_are_black(x: np.ndarray) -> bool:
    corners = x[:, :: max(1, x.shape[1] - 1), :: max(1, x.shape[2] - 1)]
    return np.count_nonzero(corners < _BLACK) > 0.75 * corners.size


def class_numbers(
    examples: Examples, input_shape: tuple[int, ...], source: str
) -> tuple[np.ndarray, tuple[str, ...], list[str]]:
    """Returns each row's class number or targets, the classes' names, and what was decided."""
    if not isinstance(examples.labels, Names):
        return examples.labels, examples.class_names or (), []
    texts = examples.labels.values.tolist()
    words = [text for text in texts if not _NUMBER.fullmatch(text)]
    if not words and examples.class_names is None:
        _check_not_continuous(_whole_numbers(texts, examples), source)
    limits.check(source, "different labels", len(texts), limits.CLASSES)
    limits.check(source, "class names", len(examples.class_names or ()), limits.CLASSES)
    names, notes = examples.class_names, []
    if 0 < len(words) < len(texts) and all(_NO_NUMBER.fullmatch(word) for word in words):
        raise UserError(
            f"{_first_place(examples, words[0])}: the label is {words[0]!r}, among labels that "
            "are numbers. Fill it in or remove the example."
        )
    if not words:
        numbers = _whole_numbers(texts, examples)
        low, high = min(numbers), max(numbers)
        if names is not None:
            if low < 0 or high >= len(names):
                raise UserError(
                    f"{source} has the label {low if low < 0 else high} but {len(names)} class "
                    f"names. Labels must run from 0 to {len(names) - 1}."
                )
        elif low < 0 or high >= min(limits.CLASSES, max(_SPARSE, 2 * len(numbers))):
            order = {number: i for i, number in enumerate(sorted(set(numbers)))}
            names, numbers = tuple(map(str, order)), [order[number] for number in numbers]
            notes.append(f"The labels {listed(names)} were numbered from 0 in that order.")
        elif high == 61 and input_shape == (28, 28, 1):
            names = EMNIST_CLASSES
        else:
            names = tuple(map(str, range(high + 1)))
    else:
        if names is None:
            names = tuple(texts)
            notes.append(f"The labels {listed(names)} were numbered from 0 in that order.")
        known = {name: i for i, name in enumerate(names)}
        if unknown := [text for text in texts if text not in known]:
            raise UserError(
                f"{source} has the labels {listed(unknown)}, which are not among the "
                f"class names {listed(names)}. Add them or correct them."
            )
        numbers = [known[text] for text in texts]
    if len(set(names)) < len(names):
        raise UserError(f"{source} repeats a class name in {listed(names)}. Rename one.")
    return np.array(numbers, np.int32)[examples.labels.codes], names, notes


def _whole_numbers(texts: list[str], examples: Examples) -> list[int]:
    numbers = [decimal.Decimal(text) for text in texts]
    for text, number in zip(texts, numbers, strict=True):
        if number != int(number):
            raise UserError(
                f"{_first_place(examples, text)}: the label is "
                f"{text}. Classes are whole numbers or names. To predict a number, give "
                "--task=regression. Otherwise check --label_column."
            )
    return [int(number) for number in numbers]


def _check_not_continuous(numbers: list[int], source: str) -> None:
    """Class numbers start near 0 and skip few values. Prices, years and ages do not."""
    if len(numbers) >= _FEWEST_CONTINUOUS and max(map(abs, numbers)) > 1.2 * len(numbers):
        message = (
            f"The labels of {source} are {len(numbers):,} different numbers from {min(numbers):,} "
            f"to {max(numbers):,}, each taken for a class. They look continuous: to predict a "
            "number, give --task=regression."
        )
        if len(numbers) > limits.CLASSES:
            raise UserError(message)
        warn(message)


def _first_place(examples: Examples, label: str) -> str:
    assert isinstance(examples.labels, Names)
    code = np.searchsorted(examples.labels.values, label)
    return examples.place(int(np.argmax(examples.labels.codes == code)))


def digits_of(y: np.ndarray, class_names: tuple[str, ...]) -> np.ndarray:
    """Returns the digit that each row shows, or -1."""
    digits = np.array([int(name) if name in DIGITS else -1 for name in class_names], np.int32)[y]
    if (digits < 0).all():
        raise UserError(
            f"--classes=digits leaves nothing: the classes are {listed(class_names)}. "
            "Use --classes=all."
        )
    return digits
