"""Connects a Keras model to a task: columns to its inputs, and its outputs to logits or values."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.errors import UserError
from tff_adaptive.tasks.objectives import log_odds_of
from tff_adaptive.tasks.task import Task

_PROBES = 8


@dataclasses.dataclass(frozen=True)
class WiredModel:
    """A model as a function from one batch of examples to one tensor, in the task's own form.

    Attributes:
      to_inputs: From a float32 batch to what the model takes.
      from_outputs: From what the model gives to float32 logits or values.
      gives_probabilities: Whether the model itself ends in a softmax or a sigmoid.
    """

    keras: tf.keras.Model
    task: Task
    input_shape: tuple[int, ...]
    to_inputs: Callable[[tf.Tensor], Any]
    from_outputs: Callable[[Any], tf.Tensor]
    gives_probabilities: bool = False

    def __call__(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        return self.from_outputs(self.keras(self.to_inputs(x), training=training))

    @property
    def batch_specs(self) -> tuple[tf.TensorSpec, tf.TensorSpec]:
        """The types of a batch's examples and labels."""
        x = tf.TensorSpec((None, *self.input_shape), tf.float32)
        return x, self.task.label_spec(self.input_shape)


def wire(
    model: tf.keras.Model,
    task: Task,
    input_shape: tuple[int, ...],
    columns: Sequence[str] = (),
    label: str = "The model",
) -> WiredModel:
    """Builds the model if need be, and checks that it fits. `label` names it in errors."""
    to_inputs = _inputs_by_name(model, columns, label)
    given = _blank_outputs(model, to_inputs(tf.zeros((2, *input_shape))))
    wanted = task.output_shape(input_shape)
    select = _selection(model, given, task, wanted, label)
    found = tuple(select(given).shape[1:])
    if not _fits(found, wanted, task):
        needed = f"{wanted[0]} logits" if task.link and len(wanted) == 1 else f"the shape {wanted}"
        raise UserError(f"{label} gives outputs of shape {found}; the data needs {needed}.")

    def run(x: tf.Tensor) -> tf.Tensor:
        return select(model(to_inputs(x), training=False))

    link = None
    if task.link is not None and not _ends_in_linear_layer(model):
        link = _link_of(model, run, input_shape)

    def from_outputs(outputs: Any) -> tf.Tensor:
        values = _logits(select(outputs), link)
        if len(found) < len(wanted):
            values = values[..., None]
        if values.shape[-1] != wanted[-1]:  # The log odds of the second of two classes.
            values = tf.concat([tf.zeros_like(values), values], -1)
        return values

    return WiredModel(model, task, input_shape, to_inputs, from_outputs, link is not None)


def _blank_outputs(model: tf.keras.Model, inputs: Any) -> Any:
    """Calls the model only if it does not know its outputs' shape, since a call can be slow."""
    if keras_internals.calls_in_order(model) and tf.is_tensor(inputs) and len(model.outputs) == 1:
        taken, given = model.inputs[0].shape, model.outputs[0].shape
        if taken == (None, *inputs.shape[1:]) and given.rank and given[1:].is_fully_defined():
            return tf.zeros((2, *given[1:]))
    return model(inputs, training=False)


def _fits(found: tuple[int, ...], wanted: tuple[int, ...], task: Task) -> bool:
    one_will_do = wanted == (1,) or (wanted == (2,) and task.link == "softmax")
    return found == wanted or (one_will_do and found in ((1,), ()))


def _columns_of(name: str, columns: Sequence[str]) -> list[int]:
    """A name owns its own column, and those made from it: `name[0]`, `name=category`."""
    prefixes = (f"{name}[", f"{name}=")
    return [i for i, column in enumerate(columns) if column == name or column.startswith(prefixes)]


def _inputs_by_name(
    model: tf.keras.Model, columns: Sequence[str], label: str
) -> Callable[[tf.Tensor], Any]:
    if len(getattr(model, "inputs", None) or ()) < 2:
        return lambda x: x
    structure = model.input
    names = sorted(structure) if isinstance(structure, Mapping) else model.input_names
    parts = []
    for name, tensor in zip(names, tf.nest.flatten(structure), strict=True):
        own, shape = _columns_of(name, columns), tensor.shape[1:]
        if len(own) != shape.num_elements():
            raise UserError(
                f"{label} has an input named {name} of shape {tuple(shape)}, and the data has "
                f"{len(own)} columns of that name. A model with several inputs gets them by name. "
                f"The columns are: {', '.join(columns[:20]) or 'unnamed'}."
            )
        parts.append((own, (-1, *shape), tensor.dtype))

    def to_inputs(x: tf.Tensor) -> Any:
        flat = [tf.cast(tf.reshape(tf.gather(x, own, axis=1), s), dtype) for own, s, dtype in parts]
        return tf.nest.pack_sequence_as(structure, flat)

    return to_inputs


def _selection(
    model: tf.keras.Model, given: Any, task: Task, wanted: tuple[int, ...], label: str
) -> Callable[[Any], tf.Tensor]:
    """Returns what picks, among several outputs, those that the task is about."""
    flat = tf.nest.flatten(given)
    if len(flat) == 1:
        return lambda outputs: tf.nest.flatten(outputs)[0]
    names = sorted(given) if isinstance(given, Mapping) else list(model.output_names or ())
    if task.link != "softmax" and set(task.names) <= set(names):
        order = [names.index(name) for name in task.names]
        return lambda outputs: tf.concat(
            [tf.reshape(tf.nest.flatten(outputs)[i], (-1, 1)) for i in order], 1
        )
    fitting = [i for i, each in enumerate(flat) if _fits(tuple(each.shape[1:]), wanted, task)]
    if len(fitting) > 1:
        fitting = [i for i in fitting if names[i : i + 1] in (["logits"], ["label"], ["output"])]
    if len(fitting) != 1:
        raise UserError(
            f"{label} has several outputs ({', '.join(map(str, names)) or len(flat)}), and it is "
            f"not clear which predicts the labels. Give that one the shape {wanted} and the name "
            '"output", or name one output after each label column.'
        )
    return lambda outputs: tf.nest.flatten(outputs)[fitting[0]]


def _ends_in_linear_layer(model: tf.keras.Model) -> bool:
    calls = keras_internals.calls_in_order(model)
    last: Any = calls[-1].layer if calls and len(model.outputs) == 1 else None
    return type(last) is tf.keras.layers.Dense and last.activation is tf.keras.activations.linear


def _link_of(
    model: tf.keras.Model, run: Callable[[tf.Tensor], tf.Tensor], input_shape: tuple[int, ...]
) -> str | None:
    """Tells probabilities from logits by the outputs themselves, on made-up weights and inputs."""
    rng, weights, probes = np.random.default_rng(0), model.get_weights(), []
    starts = [variable.numpy() for variable in model.trainable_weights]
    for _ in range(_PROBES):
        for variable, start in zip(model.trainable_weights, starts, strict=True):
            spread = 3 / np.sqrt(np.prod(start.shape[:-1]))
            variable.assign(start + rng.normal(0, spread, start.shape).astype(start.dtype))
        probes.append(run(tf.constant(rng.random((4, *input_shape), np.float32))).numpy())
    model.set_weights(weights)
    values = np.concatenate(probes).astype(np.float64)
    values = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
    values = values[np.isfinite(values).all(1)]
    if not values.size or not 0 <= values.min() < values.max() <= 1:
        return None
    return "softmax" if np.allclose(values.sum(1), 1, atol=0.01) else "sigmoid"


def _logits(outputs: tf.Tensor, link: str | None) -> tf.Tensor:
    if link is None:
        return tf.cast(outputs, tf.float32)
    exact = keras_internals.logits_behind(outputs)
    if exact is not None:
        return tf.cast(exact, tf.float32)
    outputs = tf.cast(outputs, tf.float32)
    return tf.math.log(outputs + 1e-30) if link == "softmax" else log_odds_of(outputs)
