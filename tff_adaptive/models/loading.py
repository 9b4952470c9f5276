"""Builds the model that `--model` names, and checks that it fits the data."""

import contextlib
import hashlib
import importlib
import importlib.util
import random
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np
import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.models import architectures
from tff_adaptive.models.settings import AUTO, BUILT_IN

Builder = Callable[[tuple[int, ...], int], tf.keras.Model]


def find_builder(spec: str, input_shape: tuple[int, ...]) -> Builder:
    """Returns the function that `--model` names, importing the user's module if need be."""
    if spec == AUTO:
        spec = "fixed_cnn" if input_shape == (28, 28, 1) else "mlp"
        spec = "cnn_1d" if len(input_shape) == 2 else spec
    if spec in BUILT_IN:
        return getattr(architectures, spec)
    place, _, name = spec.rpartition(":")
    with _blaming(spec, "could not be imported"):
        module = _import(place)
    if not callable(getattr(module, name, None)):
        raise UserError(f"--model={spec}: {place} has no function called {name}.")
    return getattr(module, name)


def build(
    builder: Builder, spec: str, input_shape: tuple[int, ...], num_classes: int
) -> tf.keras.Model:
    """Returns a built model that maps a batch of examples to `num_classes` logits each.

    Version 1 gave arrays of floats a channel axis, moved it last, or flattened them. A model that
    fits only one of those forms gets a first layer that makes it.
    """
    try:
        return _build(builder, spec, input_shape, num_classes)
    except UserError:
        layers, adapters = tf.keras.layers, []
        if len(input_shape) == 2:
            adapters = [layers.Reshape((*input_shape, 1)), layers.Flatten()]
        elif len(input_shape) == 3 and input_shape[0] in (1, 3) and input_shape[2] > 4:
            adapters = [layers.Permute((2, 3, 1))]
        for adapter in adapters:
            shape = tuple(adapter.compute_output_shape((None, *input_shape))[1:])
            with contextlib.suppress(UserError):
                model = _build(builder, spec, shape, num_classes)
                return tf.keras.Sequential([layers.Input(input_shape), adapter, model])
        raise


def _build(
    builder: Builder, spec: str, input_shape: tuple[int, ...], num_classes: int
) -> tf.keras.Model:
    with _blaming(spec, "could not be built"):
        model = builder(input_shape, num_classes)
    if not isinstance(model, tf.keras.Model):
        raise UserError(f"--model={spec} returned a {type(model).__name__}, not a Keras model.")
    with _blaming(spec, f"cannot take examples of shape {input_shape}"):
        output = model(tf.zeros((2, *input_shape)), training=False)
    shape = getattr(output, "shape", None)
    if shape != (2, num_classes):
        found = f"outputs of shape {tuple(shape[1:])}" if shape else "several outputs"
        raise UserError(f"--model={spec} gives {found}; the data needs {num_classes} logits.")
    ends_in_softmax = any(isinstance(layer, tf.keras.layers.Softmax) for layer in model.layers[-1:])
    if ends_in_softmax or hasattr(output, "_keras_logits"):
        raise UserError(
            f"--model={spec} ends in a softmax or sigmoid. Remove it: the loss takes logits."
        )
    if not model.trainable_weights:
        raise UserError(f"--model={spec} has no trainable weights.")
    return model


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
        sys.modules["keras.src.backend"]._SEED_GENERATOR.generator = None


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        with _searching(Path.cwd()):
            return importlib.import_module(place)
    path = Path(place)
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {place}")
    name = "model_" + hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with _searching(path.parent):
                spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    sys.path.append(str(folder))
    try:
        yield
    finally:
        sys.path.pop()


@contextlib.contextmanager
def _blaming(spec: str, failure: str) -> Iterator[None]:
    """Turns a fault in the user's code into one message, with the line of theirs that raised it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        ours = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f" ({f.filename}, line {f.lineno})" for f in frames if not f.filename.startswith(ours)
        ]
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:500]
        raise UserError(f"--model={spec} {failure}: {cause}{''.join(lines[-1:])}") from error
