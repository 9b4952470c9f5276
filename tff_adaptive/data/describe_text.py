"""What `dataset.py inspect` shows of text, where `describe` shows pixels or features."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tff_adaptive.data.population import Population
from tff_adaptive.tokens import FIRST_REAL, UNKNOWN, Vocabulary, visible

_SHOWN_EXAMPLES, _SHOWN_TOKENS = 8, 40
_COLOUR = "#33689e"


def input_lines(population: Population) -> Iterator[str]:
    """Yields the vocabulary's size and coverage, and a few examples as the model gets them."""
    train, vocabulary = population.train, Vocabulary(population.vocabulary)
    counts, unit = _counts(population), vocabulary.unit
    total = counts[FIRST_REAL:].sum() + counts[UNKNOWN]
    yield f"Inputs: text, up to {population.input_shape[0]:,} {unit}s in an example"
    yield (
        f"Vocabulary: {len(vocabulary) - FIRST_REAL:,} {unit}s. Of {total:,} in the training "
        f"split, {counts[UNKNOWN] / max(total, 1):.2%} are not in it."
    )
    for row in np.unique(np.linspace(0, len(train.y) - 1, _SHOWN_EXAMPLES).astype(int)):
        label = f"{population.class_names[train.y[row]][:20]!r}: " if train.y.ndim == 1 else ""
        yield f"  {label}{vocabulary.decode(train.x[row])[:90]!r}"


def token_sheet(figure: Any, population: Population) -> None:
    """Draws the commonest tokens, and how much of each example is text and not padding."""
    counts, x = _counts(population), population.train.x
    tokens = np.r_[UNKNOWN, FIRST_REAL : len(counts)]
    tokens = tokens[np.argsort(-counts[tokens], kind="stable")[:_SHOWN_TOKENS]]
    figure.set_size_inches(12, 6.5)
    figure.suptitle("Training examples as the model gets them")
    common, lengths = figure.subplots(2)
    common.bar(range(len(tokens)), counts[tokens], color=_COLOUR)
    labels = [visible(population.vocabulary[token])[:14] for token in tokens]
    common.set_xticks(range(len(tokens)), labels)
    for label in common.get_xticklabels():
        label.set_rotation(90 * (len(label.get_text()) > 2))
    common.set(xlabel="the most frequent tokens", ylabel="count")
    step = -(-x.shape[1] // 80)
    bins = np.arange(-0.5, x.shape[1] + step, step)
    lengths.hist(np.count_nonzero(x, axis=1), bins, color=_COLOUR)
    lengths.set(xlabel="tokens in an example, before its padding", ylabel="examples")
    for axes in (common, lengths):
        axes.margins(x=0.01)
        axes.spines[["top", "right"]].set_visible(False)


def _counts(population: Population) -> np.ndarray:
    return np.bincount(population.train.x.ravel(), minlength=len(population.vocabulary))
