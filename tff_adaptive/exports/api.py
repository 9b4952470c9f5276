"""Writes a run's model, and nothing else of the run, to a folder that can be handed over."""

import gc
import json
import os
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tff_adaptive import problems, tokens
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation import prediction
from tff_adaptive.exports import probes
from tff_adaptive.exports.card import card
from tff_adaptive.models.settings import AUTO
from tff_adaptive.privacy.sharing import verdict
from tff_adaptive.store import layout

FORMATS = ("keras", "onnx", "tflite")
_TOLERANCE = 1e-3


def export(
    run_dir: "str | os.PathLike[str]",
    output_dir: "str | os.PathLike[str]",
    *,
    formats: str | Sequence[str] = (),
    allow_experiment: bool = False,
    model: Any = AUTO,
) -> dict[str, float]:
    """Writes what `bin/export.py` writes: models that take raw inputs, a card and the guarantee.

        export("runs/prices", "prices_model", formats=["onnx"])

    Args:
      run_dir: A run's folder.
      output_dir: A folder that is new or empty. It is written whole or not at all.
      formats: Of keras, onnx and tflite. By default, all that the model can be written in.
      allow_experiment: Whether to export a model that is not safe to share.
      model: For custom layers, the function that builds the model, or its `--model` value.

    Returns:
      For each model's file, its largest difference from `predict` on made-up inputs.

    Raises:
      ValueError: For a run that cannot be exported.
    """
    file, record = prediction.saved_model(Path(run_dir).expanduser())
    if record.not_safe_because and not allow_experiment:
        raise UserError(
            f"{verdict(record.not_safe_because)} To export it as it is, give --allow_experiment."
        )
    if file.name != layout.MODEL:
        raise UserError(
            f"--run_dir={run_dir} is not a run's own {layout.MODEL}, so its guarantee is not "
            "known. Give the folder of its run."
        )
    if not (report := file.with_name(layout.PRIVACY)).is_file():
        raise UserError(f"There is no {report}, which must go with the model.")
    wanted = _chosen(formats, record.schema)
    folder = Path(output_dir).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"--output_dir={output_dir} is not an empty folder. Give a new one.")

    partial = folder.with_name(f".partial-{secrets.token_hex(6)}")
    partial.mkdir(parents=True)
    try:
        errors = _write_models(file, record.schema, model, wanted, bool(formats), partial)
        shutil.copyfile(report, partial / layout.PRIVACY)
        _write_schema(record.schema, partial)
        files = sorted(each.name for each in partial.iterdir())
        text = card(record, report.read_text(encoding="utf-8", errors="replace"), files)
        (partial / "README.md").write_text(text, encoding="utf-8", errors="replace")
        folder.mkdir(exist_ok=True)  # One that exists may be a mount, or where a shell stands.
        for each in partial.iterdir():
            shutil.move(each, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return errors


def _chosen(formats: str | Sequence[str], schema: Schema) -> list[str]:
    given = formats.split(",") if isinstance(formats, str) else formats
    names = list(dict.fromkeys(filter(None, (name.strip().lower() for name in given))))
    if unknown := [name for name in names if name not in FORMATS]:
        raise UserError(f"--formats has {unknown[0]!r}. Choose from {', '.join(FORMATS)}.")
    if "tflite" in names and not schema.images:
        if names == ["tflite"]:
            raise UserError("--formats=tflite is for models of images. Give keras or onnx.")
        problems.warn("tflite is for models of images, so it is left out.")
    return [name for name in names or FORMATS if name != "tflite" or schema.images]


def _write_models(
    file: Path, schema: Schema, model: Any, formats: list[str], needs_all: bool, folder: Path
) -> dict[str, float]:
    # TensorFlow takes seconds to load, so every mistake that can be is caught before.
    from tff_adaptive.exports.formats import WRITERS
    from tff_adaptive.models.pretrained.text import read_padding
    from tff_adaptive.store.models import trained_model

    wired, made_up = trained_model(file, schema, model)[0], probes.probes_for(schema)
    with problems.unwarned():  # Of the gaps and unknown categories that the probes are there for.
        predicted = prediction.predictions(wired, prediction.inputs(made_up.data, schema, {})[0])
    read_padding(wired.keras)
    errors, failures = {}, []
    # Keras last: its tables of strings would stay in TensorFlow's graph, and upset the converters.
    for name in sorted(formats, key="keras".__eq__):
        gc.collect()  # A converter leaves many copies of the weights in cycles of references.
        path = folder / f"model.{name}"
        try:
            error = probes.difference(
                WRITERS[name](wired, schema, path), made_up, predicted, schema
            )
            if not error <= _TOLERANCE:
                raise UserError(f"its answers differ from those of predict by {error:.2g}")
            errors[path.name] = error
        except OSError:
            raise
        except Exception as failure:  # Each converter has errors of its own.
            path.unlink(missing_ok=True)
            reason = (str(failure).strip() or type(failure).__name__).splitlines()[0][:300]
            failures.append(f"{path.name} cannot be written: {reason.rstrip('.')}.")
    if failures and (needs_all or not errors):
        raise UserError("\n".join([*failures, "Nothing was exported."]))
    for message in failures:
        problems.warn(message)
    return dict(sorted(errors.items()))


def _write_schema(schema: Schema, folder: Path) -> None:
    stored = schema.to_json()
    if schema.tokenizer:
        (folder / "tokenizer.json").write_text(stored.pop("tokenizer"), encoding="utf-8")
    elif schema.form == "text":
        shutil.copyfile(tokens.__file__, folder / "tokens.py")
    (folder / "schema.json").write_text(json.dumps(stored, indent=1) + "\n")
