"""Predictions for new data in its raw form, from a run's files that are safe to share."""

import csv
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.data import interchange, load
from tff_adaptive.data.preprocessing import encoding
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.files import replacing
from tff_adaptive.models.settings import AUTO
from tff_adaptive.problems import warn
from tff_adaptive.store import layout
from tff_adaptive.store.record import ModelRecord, read_record
from tff_adaptive.tables import numerals
from tff_adaptive.text_tables import as_spreadsheet_text
from tff_adaptive.tokens import visible

_OUR_COLUMN = re.compile(r"prediction(_.*)?|probability(_.*)?|file", re.DOTALL)


def predict(
    run_dir: "str | os.PathLike[str]", data: Any, *, model: Any = AUTO, **settings: Any
) -> dict[str, np.ndarray]:
    """Returns what `bin/predict.py` writes: columns by name, with a row for each input, in order.

        predict("runs/prices", {"rooms": [3, 5], "town": ["Leeds", None]})["prediction"]

    `prediction` is in the data's own units or class names, and `probability_<class>` follows where
    there are classes. A row's prediction depends on that row alone.

    Args:
      run_dir: A run's folder, or its `model.keras`.
      data: A path, an array, or a mapping or data frame of named columns. It needs neither labels
        nor clients, and columns are matched by name.
      model: For custom layers, the function that builds the model, or its `--model` value.
      **settings: Data flags for data that is stored otherwise than the run's, such as `polarity`.

    Raises:
      ValueError: For a run or data that cannot be used.
    """
    file, record = saved_model(Path(run_dir).expanduser())
    x, files = inputs(data, record.schema, settings)

    # TensorFlow takes seconds to load, so every mistake that can be is caught above.
    from tff_adaptive.store.models import trained_model

    found = predictions(trained_model(file, record.schema, model)[0], x)
    return found | ({"file": np.array(files)} if files else {})


def inputs(
    data: Any, schema: Schema, settings: Mapping[str, Any]
) -> tuple[np.ndarray, Sequence[str]]:
    """Returns raw data as a model takes it, and the names of any image files."""
    flags = interchange.data_settings({**settings, "task": schema.task})
    read = load.load_inputs(data, flags, schema)
    encoding.count_the_unknown(read.x, read.categories, schema)
    return encoding.encode(read.x, read.categories, schema), read.files


def predictions(wired: Any, x: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the columns of `predict` for a `WiredModel` and its `inputs`."""
    from tff_adaptive.evaluation.evaluator import outputs_in_batches

    batches = [wired.task.predictions(*batch) for batch in outputs_in_batches(wired, x)]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def saved_model(path: Path) -> tuple[Path, ModelRecord]:
    """Returns the file and the record of a trained model, given that file or its run's folder."""
    file = path if path.is_file() else path / layout.MODEL
    if not file.is_file():
        raise UserError(f"--run_dir={path} holds no {layout.MODEL}. Give the folder of a run.")
    record = read_record(file)
    if not record:
        raise UserError(f"{file} was not written by a run, so it does not say what it takes.")
    if not record.rounds:
        raise UserError(f"{file} is untrained. Finish its run with train --resume.")
    if not record.finished:
        warn(f"The run is unfinished, and its model is that of round {record.rounds}.")
    return file, record


def holds_predictions(path: Path) -> bool:
    """Whether a file begins as `write_csv` begins it."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        header = next(csv.reader([file.readline(1 << 17).replace("\0", "")]), [])
    is_ours = all(map(_OUR_COLUMN.fullmatch, header))
    return is_ours and bool(header) and header[0].startswith("prediction")


def write_csv(columns: Mapping[str, np.ndarray], path: Path) -> None:
    """Writes predictions. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def cells(values: np.ndarray) -> list[str]:
        if values.dtype.kind == "f":
            return [f"{value:.9g}" for value in values.tolist()]
        return [_as_text(str(value)) for value in values.tolist()]

    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file).writerows(
            [list(map(_as_text, columns)), *zip(*map(cells, columns.values()), strict=True)]
        )


def _as_text(text: str) -> str:
    """A predicted space or line break is written as it is, and so reads back."""
    return text if numerals.is_number(text) or visible(text) != text else as_spreadsheet_text(text)
