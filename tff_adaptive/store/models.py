"""The Keras model for a schema: built anew for a run, or read from a stored file."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_adaptive import hub
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.models import architectures, loading, storage, warm_start
from tff_adaptive.models.pretrained import model as pretrained
from tff_adaptive.models.settings import ADDITIVE, AUTO, ModelSettings
from tff_adaptive.store import layout
from tff_adaptive.store.lineage import Lineage
from tff_adaptive.store.record import ModelRecord, read_record
from tff_adaptive.tasks.choice import TASKS
from tff_adaptive.tasks.regression import Regression
from tff_adaptive.tasks.task import Task
from tff_adaptive.tasks.wiring import WiredModel, wire


@dataclasses.dataclass(frozen=True)
class StartingModel:
    """A built model. `spec` is a `--model` value that rebuilds it, or "auto" if only a file can."""

    wired: WiredModel
    spec: str
    lineage: Lineage = dataclasses.field(default_factory=Lineage)
    notes: tuple[str, ...] = ()


def task_of(schema: Schema) -> Task:
    """Returns the task that a schema is for."""
    if schema.target_scale:
        return Regression(schema.classes, schema.target_offset, schema.target_scale)
    return TASKS[schema.task](schema.outputs, vocabulary=schema.vocabulary)


def trained_model(
    file: Path, schema: Schema, model: Any
) -> tuple[WiredModel, loading.Builder | None]:
    """Returns a saved model, and the function that `model`, a `--model` value, is or names."""
    data = task, shape, _ = task_of(schema), schema.input_shape, schema.input_names
    builder = model if callable(model) else None
    if builder is None and model != AUTO:
        builder = loading.find_builder(model, task, shape)
    return wire(load_model(file, builder, *data), *data), builder


def starting_model(
    settings: ModelSettings, schema: Schema, builder: loading.Builder | None
) -> StartingModel:
    """Builds `--model` (or `builder`) and loads `--initial_model` into it."""
    task, shape, spec = task_of(schema), schema.input_shape, settings.model
    data = task, shape, schema.input_names
    if hub.names_an_encoder(spec):
        return _with_encoder(settings, schema)
    if settings.initial_model is None:
        builder = builder or loading.find_builder(spec, task, shape)
        if (
            builder is architectures.uncentred_mlp
            and spec in (AUTO, "mlp")
            and schema.form == "images"
        ):
            in_colour = spec == AUTO and shape[2] == 3 and min(shape[:2]) >= 8
            builder = architectures.colour_cnn if in_colour else architectures.centred_mlp
        return StartingModel(loading.build(builder, spec, *data), spec)

    path = model_file(Path(settings.initial_model), "initial_model")
    record = read_record(path)
    if record and spec in ADDITIVE and record.model in ADDITIVE:
        spec = record.model  # Copied weights must get the inputs that they learned.
    if spec != AUTO:
        builder = builder or loading.find_builder(spec, task, shape)
    source = load_model(path, builder, *data)
    if builder is architectures.uncentred_mlp and architectures.centres_pixels(source):
        builder = architectures.centred_mlp  # Copied weights must get the inputs that they learned.
    earlier = task_of(record.schema) if record else task
    if earlier.vocabulary != task.vocabulary or (
        record and record.schema.tokenizer != schema.tokenizer
    ):
        raise UserError(
            f"--initial_model={settings.initial_model} and this data do not have the same "
            "vocabulary. Give text, with the --vocabulary that the model was trained with."
        )
    new_head = (earlier.name, earlier.names) != (task.name, task.names)
    if builder is not None:
        wired = loading.build(builder, spec, *data)
        new_head = warm_start.copy_weights(source, wired.keras, new_head)
    else:

        def adapted(*_: Any) -> tf.keras.Model:
            if new_head or not _fits(source, *data):
                return warm_start.with_new_head(source, len(task.names))
            return source

        wired = loading.build(adapted, f"auto, from {path},", *data)
        new_head, spec = wired.keras is not source, record.model if record else AUTO

    return StartingModel(wired, spec, Lineage.of(path, record), _notes(record, new_head))


def _with_encoder(settings: ModelSettings, schema: Schema) -> StartingModel:
    """An initial model must have the same encoder. It may lack the adapters."""
    spec, encoder = settings.model, hub.Encoder.find(settings.model)
    if schema.form != (needed := "text" if encoder.reads_text else "images"):
        found = {"table": "a table", "array": "arrays of features"}.get(schema.form, schema.form)
        raise encoder.refusal(f"it is for {needed}, and this data is read as {found}")
    data = task, shape, _ = task_of(schema), schema.input_shape, schema.input_names
    wired = loading.build(loading.find_builder(spec, task, shape, settings.lora_rank), spec, *data)
    if schema.tokenizer and task.link == "softmax":
        pretrained.start_from_names(wired.keras, task.names, schema.tokenizer)
    if settings.initial_model is None:
        return StartingModel(wired, spec)
    path = model_file(Path(settings.initial_model), "initial_model")
    record = read_record(path)
    if not (record and record.model.endswith(f"@{encoder.revision}")):
        raise UserError(
            f"--initial_model={settings.initial_model} was not trained on this revision of "
            f"{encoder.name}. Leave out --model to use the initial model's own layers."
        )
    new_head = (record.schema.task, record.schema.outputs) != (task.name, task.names)
    pretrained.copy_trained(storage.load(path), wired.keras, new_head)
    return StartingModel(wired, spec, Lineage.of(path, record), _notes(record, new_head))


def _notes(record: ModelRecord | None, new_head: bool) -> tuple[str, ...]:
    notes = ["The initial model's last layer starts anew, as the classes differ."] * new_head
    if record and not record.finished:
        notes.append("The initial model is from a run that has not finished.")
    return tuple(notes)


def _fits(model: tf.keras.Model, *data: Any) -> bool:
    try:
        wire(model, *data)
    except UserError:
        return False
    return True


def model_file(path: Path, flag: str) -> Path:
    """Returns the Keras file or SavedModel that `path` is, or the file in a run's folder."""
    if (path / "saved_model.pb").is_file():
        if not (path / "keras_metadata.pb").is_file():
            raise UserError(
                f"--{flag}={path} is a SavedModel without Keras's layers. Where you built the "
                "model, save it with model.save('model.keras'), and give that file."
            )
        return path
    file = path / layout.MODEL if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"--{flag}={path}: there is no file {file}.")
    return file


def load_model(
    path: Path,
    builder: loading.Builder | None,
    task: Task,
    input_shape: tuple[int, ...],
    columns: Sequence[str],
) -> tf.keras.Model:
    """Reads a Keras file. Where Keras alone cannot, the function that built the model does.

    That is `builder`, or the one that the file's run was given. The other arguments describe the
    data, for a file that does not.
    """
    record = read_record(path)
    if record:
        schema = record.schema
        task, input_shape, columns = task_of(schema), schema.input_shape, schema.input_names
    try:
        return storage.load(path, builder)
    except UserError:
        spec = record.model if record else AUTO
        if builder is None and ":" not in spec:
            raise
    if builder is None:
        # A lone model file can come from anyone, so the code that it names is not run unasked.
        if not (path.parent / layout.FLAGS).exists():
            raise UserError(f"{path} has custom layers. Add --model={spec}, which builds them.")
        builder = loading.find_builder(spec, task, input_shape)
    model = loading.build(builder, spec, task, input_shape, columns).keras
    storage.load_weights(model, path)
    return model
