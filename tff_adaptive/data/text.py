"""Turns texts into rows of token numbers, all of one length."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.text import read_text
from tff_adaptive.tokens import (
    BEGIN,
    CHARACTERS,
    END,
    FIRST_REAL,
    MARKS,
    UNKNOWN,
    Vocabulary,
    normalized,
)

_LENGTHS = {
    ("next_token", "character"): 80,
    ("next_token", "word"): 20,
    ("classification", "character"): 256,
    ("classification", "word"): 64,
}
_MANY_UNKNOWN = {"character": 0.05, "word": 0.3}


def read_vocabulary(flag: str) -> Vocabulary:
    """Returns what `--vocabulary` names. A line of a file may have numbers after its word."""
    if flag == "characters":
        return CHARACTERS
    source = f"--vocabulary={flag}"
    words: dict[str, None] = {}
    try:
        lines = read_text(Path(flag).expanduser(), source).split("\n")
    except OSError as error:
        raise UserError(
            f"{source} cannot be read: {error.strerror}. Give characters, or a text file with one "
            "word on each line."
        ) from None
    for number, line in enumerate(lines, 1):
        word, *rest = normalized(line).split() or [""]
        if not all(map(numerals.is_number, rest)) or "\0" in word:
            raise UserError(
                f"{source}, line {number} is {line.strip()[:40]!r}. Put one word on each line."
            )
        if word and word not in MARKS:
            words[word] = None
    if not words:
        raise UserError(f"{source} has no words. Put one on each line.")
    if all(len(word) == 1 for word in words):
        words |= dict.fromkeys(" \n")
    limits.check(source, "words", len(words), limits.CLASSES - FIRST_REAL)
    return Vocabulary((*MARKS, *words))


def sequence_length(settings: DataSettings, vocabulary: Vocabulary) -> int:
    """Returns `--sequence_length`, or its default for the task and the kind of token."""
    return settings.sequence_length or _LENGTHS[settings.task, vocabulary.unit]


def windows(texts: Sequence[list[int]], length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts texts into windows. Returns their inputs, their labels, and the text of each.

    Every token is a label exactly once, and no window holds more than one text.

    >>> [part.tolist() for part in windows([[7, 8, 9]], 3)]
    [[[2, 7, 8], [9, 0, 0]], [[7, 8, 9], [3, 0, 0]], [0, 0]]
    """
    counts = np.array([len(text) // length + 1 if text else 0 for text in texts], int)
    limits.check_memory(f"--sequence_length={length}", 8 * length * int(counts.sum()))
    x, y = (np.zeros(counts.sum() * length, np.int32) for _ in range(2))
    for text, start in zip(texts, (np.cumsum(counts) - counts) * length, strict=True):
        if text:
            x[start : start + len(text) + 1] = [BEGIN, *text]
            y[start : start + len(text) + 1] = [*text, END]
    return x.reshape(-1, length), y.reshape(-1, length), np.repeat(np.arange(len(texts)), counts)


def padded(texts: Sequence[list[int]], length: int) -> np.ndarray:
    """Returns a row for each text: its first tokens, and then padding."""
    limits.check_memory(f"--sequence_length={length}", 4 * length * len(texts))
    x = np.zeros((len(texts), length), np.int32)
    for row, text in zip(x, texts, strict=True):
        row[: len(text)] = text[:length]
    return x


def describe(x: np.ndarray, vocabulary: Vocabulary) -> str:
    """Returns a sentence on how text was read, and warns if the vocabulary does not suit it."""
    unknown = np.count_nonzero(x == UNKNOWN)
    share = unknown / max(1, unknown + np.count_nonzero(x >= FIRST_REAL))
    if share > _MANY_UNKNOWN[vocabulary.unit]:
        # The share comes from private data, so it stays out of the notes.
        warn(
            f"{share:.0%} of the text's {vocabulary.unit}s are not in the vocabulary. Give "
            "--vocabulary a public list of this language's words or characters, one on each line."
        )
    return (
        f"An example is up to {x.shape[1]:,} {vocabulary.unit}s of one text. The vocabulary of "
        f"{len(vocabulary) - FIRST_REAL:,} {vocabulary.unit}s is taken as public."
    )
