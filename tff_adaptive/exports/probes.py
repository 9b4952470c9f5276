"""Made-up inputs on which an export must agree with `predict`. They follow from the schema."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tff_adaptive import hub
from tff_adaptive.data import features
from tff_adaptive.data.schema import Column, Schema
from tff_adaptive.exports.inputs import Input, inputs_of, numeric_codes
from tff_adaptive.targets import Target
from tff_adaptive.tokens import END, FIRST_REAL, Vocabulary, as_row

_ROWS, _IMAGES = 64, 3
_TEXTS = ("Is this right?", "no", "The same text, 12 times over. " * 12, "Na\xefve\tcaf\xe9  IT'S")


class Probes(NamedTuple):
    """The same examples, as `predict` takes them and as an exported model does."""

    data: Any
    arrays: list[np.ndarray]


def probes_for(schema: Schema) -> Probes:
    rng, inputs = np.random.default_rng(0), inputs_of(schema)
    if schema.form == "text":
        return _texts(schema)
    if images := schema.images:
        levels = rng.integers(0, 256, (_IMAGES, *inputs[0].shape))
        levels[0, :: max(levels.shape[1] - 1, 1)] = 0  # Black corners.
        x = (images.black + levels / 255 * (images.white - images.black)).astype(inputs[0].dtype)
        return Probes(x, [x])
    offset, scale = features.public_constants(schema, schema.shape)
    if schema.form == "array":
        x = (offset + scale * rng.normal(size=(_ROWS, *schema.shape))).astype(np.float32)
        return Probes(x, [x])
    is_whole = len(inputs) < len(schema.columns)
    given, raw = {}, []
    for i, column in enumerate(schema.columns):
        if column.is_categorical:
            cells = _categories(column, inputs[i], rng)
        else:
            # Some lie beyond the limit.
            scaled = column.centre + (column.spread or 1) * rng.standard_t(2, _ROWS).clip(-9, 9)
            cells = (offset[i] + scale[i] * scaled).astype(np.float32)
        if cells.dtype.kind == "f":
            cells[1:][rng.random(_ROWS - 1) < 0.1] = np.nan
        given[column.name] = cells = np.round(cells) if column.kind == "date" else cells
        if column.kind == "date":
            days = (None if n != n else str(np.datetime64(int(n), "D")) for n in cells)
            given[column.name] = np.array(list(days), object)
        raw.append(cells[:, None])
    return Probes(np.hstack(raw), [np.hstack(raw)]) if is_whole else Probes(given, raw)


def _categories(column: Column, own: Input, rng: np.random.Generator) -> np.ndarray:
    if codes := numeric_codes(column):
        return rng.choice([*codes, np.floor(max(codes)) + 1], _ROWS).astype(np.float32)
    known, others = [*(column.categories or ()), "a new one", ""], list(own.spellings or ())
    cells = [*rng.choice(known, _ROWS // 2), *rng.choice(others, _ROWS // 2)]
    return np.array(list(map(str, cells)), object)


def _texts(schema: Schema) -> Probes:
    (length,), texts = schema.shape, list(_TEXTS)
    if schema.tokenizer:
        x = hub.tokenized(schema.tokenizer, texts, length)[0]
    else:
        vocabulary = Vocabulary(schema.vocabulary)
        to_continue = schema.predicts is Target.NEXT_TOKEN
        texts.append(vocabulary.decode(range(FIRST_REAL, min(len(vocabulary), 40))))
        x = np.array([as_row(vocabulary.encode(text), length, to_continue) for text in texts])
    return Probes({schema.text_column or "text": texts}, [x.astype(np.int64)])


def difference(
    run: Callable[..., np.ndarray], probes: Probes, predicted: Mapping[str, Any], schema: Schema
) -> float:
    """Returns the largest error in a probability, or in a prediction relative to their size."""
    found = run(probes.arrays)
    if schema.predicts is Target.NEXT_TOKEN:
        last = found[np.arange(len(found)), np.count_nonzero(probes.arrays[0], axis=1) - 1]
        return float(np.abs(last[:, END:].max(1) - predicted["probability"]).max())
    start = "prediction" if schema.predicts is Target.NUMBERS else "probability_"
    wanted = np.stack([each for name, each in predicted.items() if name.startswith(start)], 1)
    # Beside the predictions' spread, this allows for float32's rounding of their mean.
    size = wanted.std(0) + 1e-3 * np.abs(wanted).max(0) + 1e-30 if start == "prediction" else 1
    return float((np.abs(found - wanted) / size).max())
