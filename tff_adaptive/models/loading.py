"""Builds the model that `--model` names, and checks that it fits the data."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tff_adaptive import hub, keras_internals, user_code
from tff_adaptive.errors import UserError
from tff_adaptive.models import additive, architectures, text
from tff_adaptive.models.pretrained.model import pretrained
from tff_adaptive.models.settings import ADDITIVE, AUTO, BUILT_IN, FOR_IMAGES, FOR_TEXT
from tff_adaptive.tasks.next_token import NextToken
from tff_adaptive.tasks.task import Task
from tff_adaptive.tasks.wiring import WiredModel, wire
from tff_adaptive.tokens import Vocabulary

Builder = Callable[..., tf.keras.Model]  # Of the input shape and the number of outputs.


def find_builder(
    spec: str, task: Task, input_shape: tuple[int, ...], lora_rank: int = 0
) -> Builder:
    """Returns the function that `--model` names, importing the user's module if need be."""
    if hub.names_an_encoder(spec):
        return functools.partial(pretrained, encoder=hub.Encoder.find(spec), lora_rank=lora_rank)
    if spec == AUTO:
        by_shape = "fixed_cnn" if input_shape == (28, 28, 1) else "mlp"
        by_shape = "cnn_1d" if len(input_shape) == 2 else by_shape
        spec = task.default_model(input_shape) or by_shape
    if spec in BUILT_IN and (spec in FOR_TEXT) != bool(task.vocabulary):
        raise UserError(
            f"--model={spec} is {'not ' * bool(task.vocabulary)}for text, and this data is "
            f"{'' if task.vocabulary else 'not '}text. The models for text are "
            f"{', '.join(FOR_TEXT)}."
        )
    if spec in FOR_TEXT:
        vocabulary, per_token = Vocabulary(task.vocabulary), isinstance(task, NextToken)
        return functools.partial(getattr(text, spec), vocabulary=vocabulary, per_token=per_token)
    if spec in ADDITIVE:
        return getattr(additive, spec)
    if spec in FOR_IMAGES and (layer := _to_image(input_shape)):
        image = tuple(layer.compute_output_shape((None, *input_shape))[1:])
        return lambda shape, outputs: tf.keras.Sequential(
            [tf.keras.Input(shape), layer, getattr(architectures, spec)(image, outputs)]
        )
    if spec == "mlp":
        return architectures.uncentred_mlp
    if spec in BUILT_IN:
        return getattr(architectures, spec)
    return user_code.find_function("model", spec)


def _to_image(shape: tuple[int, ...]) -> tf.keras.layers.Layer | None:
    """Returns the layer that makes an image of a matrix, or of an array with channels first."""
    if len(shape) == 2:
        return tf.keras.layers.Reshape((*shape, 1))
    has_channels_first = len(shape) == 3 and shape[0] in (1, 3) and shape[2] > 4
    return tf.keras.layers.Permute((2, 3, 1)) if has_channels_first else None


def build(
    builder: Builder, spec: str, task: Task, input_shape: tuple[int, ...], columns: Sequence[str]
) -> WiredModel:
    """Returns a built model that fits the task and the data."""
    with user_code.blaming(f"--model={spec} could not be built"):
        if task.vocabulary and "vocabulary_size" in inspect.signature(builder).parameters:
            builder = functools.partial(builder, vocabulary_size=len(task.vocabulary))
        if builder in (additive.additive, additive.uncentred_additive):
            builder = functools.partial(builder, columns=columns, gives_logits=bool(task.link))
        with keras_internals.without_cudnn_twins():
            model = builder(input_shape, len(task.names))
    if not isinstance(model, tf.keras.Model):
        raise UserError(f"--model={spec} returned a {type(model).__name__}, not a Keras model.")
    with user_code.blaming(f"--model={spec} cannot take examples of shape {input_shape}"):
        wired = wire(model, task, input_shape, columns, f"--model={spec}")
    if not model.trainable_weights:
        raise UserError(f"--model={spec} has no trainable weights.")
    if isinstance(task, NextToken) and spec not in FOR_TEXT:
        text.check_causal(wired, f"--model={spec}")
    return wired


def check_stock_training(model: tf.keras.Model) -> None:
    """Refuses a model that changes how `fit` trains, since clients only run its forward pass."""
    for name in ("train_step", "compute_loss"):
        if getattr(getattr(model, name), "__func__", None) is not getattr(tf.keras.Model, name):
            raise UserError(
                f"The model has its own {name}, which clients would never call. Remove it, and "
                "give its loss with --loss or add_loss, and the rest as a tff_adaptive.Algorithm "
                "(docs/own_algorithm.md)."
            )


@contextlib.contextmanager
def seeded(key: np.ndarray) -> Iterator[None]:
    """Makes weights that are initialised within the block follow from `key`."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    tf.keras.utils.set_random_seed(int(key[0]) % 2**32)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        # Left in place, these would give the caller's later models the same weights every time.
        tf.random.set_seed(None)
        keras_internals.forget_global_seed()
