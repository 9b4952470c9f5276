"""`model.keras`: an ordinary Keras file that also says how its weights were made."""

import sys
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.files import replacing
from tff_adaptive.models.keras3 import reader
from tff_adaptive.models.portable import make_portable
from tff_adaptive.models.pretrained.text import skip_padding


def save(model: tf.keras.Model, path: Path, members: Mapping[str, str]) -> None:
    """Writes the model, with more `members` in its zip archive, in one step."""
    with replacing(path) as temporary:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                # By its name alone, a thread that did not import Keras writes HDF5 the second time.
                model.save(temporary, save_format="keras_v3")
        except (NotImplementedError, TypeError) as error:
            raise UserError(
                "Keras cannot save the model. Give each custom layer a get_config method. "
                + _first_line(error)
            ) from error
        make_portable(temporary)
        with zipfile.ZipFile(temporary, "a") as archive:
            for name, text in members.items():
                archive.writestr(name, text)


def load(path: Path, beside: object = None) -> tf.keras.Model:
    """Reads a Keras file. Custom layers are looked for in the module that defines `beside`."""
    if reader.is_keras_3(path):
        return reader.read(path)
    module = sys.modules.get(getattr(beside, "__module__", ""))
    known = {name: it for name, it in vars(module).items() if callable(it)} if module else {}
    # Keras's safe mode covers .keras files alone. Older formats hold Lambda layers as bytecode.
    custom = {**known, "Lambda": _NoLambda} if path.suffix != ".keras" else known
    try:
        model = tf.keras.models.load_model(path, custom, compile=False, safe_mode=True)
    except Exception as error:
        raise UserError(
            f"{path} cannot be read as a Keras model: {_first_line(error)} If it has custom or "
            "Lambda layers, name the function that builds it with --model."
        ) from error
    skip_padding(model)
    return model


def load_weights(model: tf.keras.Model, path: Path) -> None:
    """Reads a Keras file's weights into a model of the same shape."""
    if reader.is_keras_3(path):
        reader.read(path)  # It says what is in the way, which no function of --model mends.
    try:
        model.load_weights(path)
    except Exception as error:
        raise UserError(
            f"{path} does not hold this model's weights: {_first_line(error)}"
        ) from error


class _NoLambda(tf.keras.layers.Layer):
    @classmethod
    def from_config(cls, config: Any, custom_objects: Any = None) -> Any:
        raise ValueError("It holds a Lambda layer, whose code is not run.")


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]
