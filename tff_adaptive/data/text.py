"""Turns texts into rows of token numbers, all of one length."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive import hub, limits
from tff_adaptive.data.rows import Rows, line_up
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import as_name, listed
from tff_adaptive.tables.text import read_text
from tff_adaptive.targets import Target
from tff_adaptive.tokens import (
    BEGIN,
    CHARACTERS,
    END,
    FIRST_REAL,
    MARKS,
    UNKNOWN,
    Vocabulary,
    as_row,
    normalized,
)

_LENGTHS = {
    ("next_token", "character"): 80,
    ("next_token", "word"): 20,
    ("classification", "character"): 256,
    ("classification", "word"): 64,
}
_ENCODER_LENGTH = 128
_LEAF_MARKS = ("<BOS>", "<EOS>", "<PAD>")
_SENTIMENT_FIELDS = 5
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


def settle(schema: Schema, rows: Rows, column: str | None, settings: DataSettings) -> Schema:
    """Returns the schema for a column of text. Its vocabulary and length are the flags' own."""
    schema = with_column(schema, column, settings)
    if hub.names_an_encoder(settings.vocabulary):
        return with_tokenizer(schema, settings)
    if settings.has_targets:
        raise UserError(
            f"{rows.source} is read as text, for which --task={settings.task} needs a pretrained "
            "encoder. Give --model=hf:NAME, or --task=classification or next_token."
        )
    vocabulary = Vocabulary(rows.vocabulary) or read_vocabulary(settings.vocabulary)
    length = settings.sequence_length or _LENGTHS[settings.task, vocabulary.unit]
    return dataclasses.replace(
        schema,
        shape=rows.inputs[0].parts[0].shape[1:] if rows.vocabulary else (length,),
        vocabulary=vocabulary.tokens,
    )


def with_column(schema: Schema, column: str | None, settings: DataSettings) -> Schema:
    return dataclasses.replace(schema, form="text", text_column=settings.text_column or column)


def with_tokenizer(schema: Schema, settings: DataSettings) -> Schema:
    """Returns a schema for text with the tokenizer of the encoder that the flags name, if any."""
    if schema.form != "text" or not hub.names_an_encoder(settings.vocabulary):
        return schema
    encoder = hub.Encoder.find(settings.vocabulary)
    usual = schema.shape[0] if schema.tokenizer else min(_ENCODER_LENGTH, encoder.longest_text)
    length = settings.sequence_length or usual
    tokenizer = encoder.tokenizer(length)
    return dataclasses.replace(schema, shape=(length,), vocabulary=(), tokenizer=tokenizer)


def _texts(rows: Rows, schema: Schema) -> list[str]:
    at = line_up(rows.names, [schema.text_column or "text"])[0] if len(rows.names) > 1 else 0
    if at is None or rows.is_packed:
        raise UserError(
            f"{rows.source} is not text: it has {listed(rows.names)}. Give a file with a column of "
            "text, and name that with --text_column."
        )
    return list(map(_as_text, rows.inputs[at].objects()))


def _tokens(rows: Rows, schema: Schema) -> list[list[int]]:
    return list(map(Vocabulary(schema.vocabulary).encode, _texts(rows, schema)))


def _as_text(cell: Any) -> str:
    """Reads a string, a list of words, or one of LEAF's Sentiment140 or Reddit examples."""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if not isinstance(cell, list):
        return (
            cell if isinstance(cell, str) else "" if cell is None or cell != cell else as_name(cell)
        )
    if len(cell) == _SENTIMENT_FIELDS and str(cell[0]).isdecimal() and ":" in str(cell[1]):
        return str(cell[-1])  # After the tweet's id, time, query and author.
    return " ".join(filter(None, (_as_text(word) for word in cell if word not in _LEAF_MARKS)))


def _converted(rows: Rows, schema: Schema) -> np.ndarray:
    x = np.concatenate(rows.inputs[0].parts).astype(np.int32, copy=False)
    if (rows.vocabulary, x.shape[1:]) != (schema.vocabulary, schema.shape):
        raise UserError(
            f"{rows.source} has another vocabulary or length than the model. Convert the text "
            "again with the same --vocabulary and --sequence_length."
        )
    return x


def read(rows: Rows, schema: Schema) -> np.ndarray:
    """Returns a row of tokens for each text. To be continued, a text needs its last ones."""
    if rows.vocabulary:
        return _converted(rows, schema)
    (length,) = schema.shape
    limits.check_memory(f"--sequence_length={length}", 4 * length * len(rows))
    if schema.tokenizer:
        x, cut = hub.tokenized(schema.tokenizer, _texts(rows, schema), length)
    else:
        tokens, to_continue = _tokens(rows, schema), schema.predicts is Target.NEXT_TOKEN
        x = np.zeros((len(tokens), length), np.int32)
        for row, each in zip(x, tokens, strict=True):
            row[:] = as_row(each, length, to_continue)
        cut = 0 if to_continue else sum(len(each) > length for each in tokens)
    if cut:
        warn(f"{cut:,} texts were cut to their first {length:,} tokens (--sequence_length).")
    return x


def read_windows(rows: Rows, schema: Schema) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the examples for predicting the next token: inputs, labels, and the row of each."""
    if rows.vocabulary:
        y = np.concatenate(rows.labels["labels"].parts).astype(np.int32, copy=False)
        return _converted(rows, schema), y, np.arange(len(y))
    tokens = _tokens(rows, schema)
    if not any(tokens):
        raise UserError(f"{rows.source} holds no examples: every text is empty.")
    if empty := sum(not each for each in tokens):
        warn(f"{empty:,} empty texts were left out.")
    return windows(tokens, schema.shape[0])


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


def describe(x: np.ndarray, schema: Schema) -> str:
    """Returns a sentence on how text was read, and warns if the vocabulary does not suit it."""
    if schema.tokenizer:
        return f"An example is up to {x.shape[1]:,} of the encoder's own tokens of one text."
    vocabulary = Vocabulary(schema.vocabulary)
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
