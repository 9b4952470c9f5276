"""The token numbers that `dataset.py convert` saves."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.cells import Cells
from tff_adaptive.data.rows import Request, Rows
from tff_adaptive.errors import UserError
from tff_adaptive.targets import TARGETS, Target
from tff_adaptive.tokens import MARKS

LAYOUT = {"tokens", "vocabulary", "labels", "client_ids"}


def with_vocabulary(rows: Rows, get: Callable[[str], Any], request: Request) -> Rows:
    """Checks the tokens that were read as `rows`, and adds what they stand for."""
    x, y, vocabulary = get("tokens"), get("labels"), tuple(map(str, np.ravel(get("vocabulary"))))
    task, source = "next_token" if y.ndim > 1 else "classification", rows.source
    if task != request.settings.task:
        raise UserError(f"{source} holds text that was prepared for --task={task}. Add that flag.")
    if vocabulary[: len(MARKS)] != MARKS:
        raise UserError(f"{source}: 'vocabulary' must begin with {', '.join(MARKS)}.")
    limits.check(source, "tokens in its vocabulary", len(vocabulary), limits.CLASSES)
    for name, array in [("tokens", x), ("labels", y)][: 1 + (TARGETS[task] is Target.NEXT_TOKEN)]:
        fits = array.ndim == 2 and array.size and array.shape == x.shape
        if not (
            fits and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < len(vocabulary)
        ):
            raise UserError(
                f"{source}: {name!r} must have a row of whole numbers from 0 to "
                f"{len(vocabulary) - 1} for each example, all of one length."
            )
    return dataclasses.replace(rows, vocabulary=vocabulary, labels={"labels": Cells.of(y)})
