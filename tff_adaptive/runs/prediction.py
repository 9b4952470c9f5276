"""Predictions for new data in its raw form, from a run's files that are safe to share."""

import csv
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.config.config import FLAGS
from tff_adaptive.data import interchange, unlabelled
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.settings import READING
from tff_adaptive.errors import UserError
from tff_adaptive.files import replacing
from tff_adaptive.models.settings import AUTO
from tff_adaptive.preprocessing.encoding import Encoding
from tff_adaptive.problems import warn
from tff_adaptive.store import layout
from tff_adaptive.store.record import ModelRecord, read_record
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import listed
from tff_adaptive.text_tables import as_spreadsheet_text
from tff_adaptive.wording import counted


def predict(
    run_dir: "str | os.PathLike[str]", data: Any, *, model: Any = AUTO, **settings: Any
) -> dict[str, np.ndarray]:
    """Returns what `bin/predict.py` writes: columns by name, with a row for each input, in order.

        predict("runs/prices", {"rooms": [3, 5], "town": ["Leeds", None]})["prediction"]

    `prediction` is in the data's own units or class names, and `probability_<class>` follows where
    there are classes.

    Args:
      run_dir: A run's folder, or its `model.keras`.
      data: A path, an array, or a mapping or data frame of named columns. It needs neither labels
        nor clients, and columns are matched by name.
      model: For custom layers, the function that builds the model, or its `--model` value.
      **settings: Data flags that say how to read it, such as `sheet` or `polarity`.

    Raises:
      ValueError: For a run or data that cannot be used.
    """
    file, record = _trained_model(Path(run_dir).expanduser())
    encoding, shape = Encoding.from_json(record.encoding), record.input_shape
    inputs = Inputs(
        interchange.data_settings(_reading(file, record) | settings),
        labelled=False,
        **columns_of(record),
    )
    read = unlabelled.read(data, inputs)
    for note in read.notes:
        warn(note)
    x = encoding.inputs(read.x, read.categories)
    if x.shape[1:] != shape and x[0].size == np.prod(shape) and x.dtype != np.uint8:
        x = x.reshape(-1, *shape) if 1 in (len(shape), x.ndim - 1) else x
    if x.shape[1:] != shape:
        raise UserError(
            f"The model takes examples of shape {shape}, and the data has {x.shape[1:]}."
        )
    _count_the_unknown(encoding, read)

    # TensorFlow takes seconds to load, so every mistake that can be is caught above.
    from tff_adaptive.evaluation.evaluator import outputs_in_batches
    from tff_adaptive.models import loading
    from tff_adaptive.runs.starting_model import load_model, stored_task
    from tff_adaptive.tasks.wiring import wire

    task, columns = stored_task(record), encoding.input_names or record.feature_names
    builder = model if callable(model) else None
    if builder is None and model != AUTO:
        builder = loading.find_builder(model, task, shape)
    wired = wire(load_model(file, builder, task, shape, columns), task, shape, columns)
    batches = [task.predictions(*batch) for batch in outputs_in_batches(wired, x)]
    found = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return found | ({"file": np.array(read.files)} if read.files else {})


def columns_of(record: ModelRecord | None) -> dict[str, Any]:
    """Returns the keywords with which data is read for the model that `record` describes."""
    return {
        "feature_names": record.feature_names if record else (),
        "categorical": Encoding.from_json(record.encoding).categorical if record else None,
        "vocabulary": record.vocabulary if record else (),
    }


def _trained_model(path: Path) -> tuple[Path, ModelRecord]:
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


def _reading(file: Path, record: ModelRecord) -> dict[str, Any]:
    """Returns the data flags that turn raw data into what the model was trained on."""
    shape = record.input_shape
    flags = dict(record.reading or _reading_of_version_1(file.parent))
    if flags.pop("has_images", len(shape) == 3):
        flags["image_shape"] = shape
    elif record.vocabulary:
        flags["sequence_length"] = shape[0]
    return flags | {"task": record.task}


def _reading_of_version_1(run: Path) -> dict[str, Any]:
    """Version 1 kept these only in `flags.txt`, and what it did with dark images in the report."""
    flags: dict[str, Any] = {"reading_version": 1}
    if not (run / layout.FLAGS).is_file():
        warn(
            f"There is no {layout.FLAGS} beside the model. If its run had --feature_offset, "
            "--feature_scale or flags for images, give them again."
        )
        return flags
    for line in (run / layout.FLAGS).read_text().splitlines():
        name, _, value = line.removeprefix("--").partition("=")
        if name in READING and FLAGS[name].kind is not int:
            flags[name] = next(csv.reader([value])) if FLAGS[name].kind is tuple else value
    report = run / layout.PRIVACY
    if report.is_file() and "so they were left alone" in report.read_text():
        flags["polarity"] = "keep"
    return flags


def _count_the_unknown(encoding: Encoding, read: unlabelled.Unlabelled) -> None:
    for i, names in read.categories.items():
        column = encoding.columns[i]
        unknown = [n for n, name in enumerate(names) if name not in (column.categories or ())]
        if count := np.isin(read.x[:, i], unknown).sum():
            warn(
                f"In {counted(count, 'row')}, {column.name!r} is a category that the model does "
                f"not know, such as {listed([names[n] for n in unknown], 3)}. It matches none."
            )
    if not encoding.marks_gaps and read.x.ndim == 2 and (count := np.isnan(read.x).sum()):
        warn(f"The data has {counted(count, 'gap')}, which the model gets as 0.")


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
    return text if numerals.is_number(text) else as_spreadsheet_text(text)
