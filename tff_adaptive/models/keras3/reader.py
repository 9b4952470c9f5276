"""Rebuilds the model in a Keras 3 file from Keras 2.14's layers. No code in the file is run."""

import contextlib
import inspect
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.errors import UserError
from tff_adaptive.models.keras3 import layout
from tff_adaptive.problems import warn

layers = tf.keras.layers
_MODELS = ("Functional", "Sequential")
_RENAMED = {"LeakyReLU": {"negative_slope": "alpha"}}
# Settings that Keras 2 lacks, and that change no result here.
_HARMLESS = {"seed", "use_cudnn", "flash_attention", "lora_alpha", "fill_mode", "fill_value"}
_HARMLESS |= {"input_axes", "output_axes", "renorm_momentum", "vocabulary_size"}
_DEFAULTS = [("data_format", "channels_last"), ("groups", 1), ("autocast", True)]
_OF_EVERY_LAYER = {"name", "trainable", "dtype", "activity_regularizer"}


class _Unreadable(Exception):
    """Its message completes "it has ..."."""


def is_keras_3(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(layout.METADATA))["keras_version"].startswith("3.")
    except (OSError, KeyError, ValueError, TypeError, zipfile.BadZipFile):
        return False


def read(path: Path) -> tf.keras.Model:
    """Returns the model with its weights. Whatever would not compute the same is refused."""
    try:
        with zipfile.ZipFile(path) as archive:
            entry = json.loads(archive.read(layout.CONFIG))
            with h5py.File(io.BytesIO(archive.read(layout.WEIGHTS))) as weights:
                return _model(entry, weights, "")
    except _Unreadable as error:
        reason = f"it has {error}, which Keras 2.14 does not have in the same form"
    except Exception as error:  # Keras's layers reject a configuration in many ways.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    raise UserError(
        f"{path} is a Keras 3 file that cannot be used: {reason.rstrip('.')}. Replace that part "
        "with stock layers where you built the model, and save it again."
    )


def _model(entry: dict[str, Any], weights: h5py.File, place: str) -> tf.keras.Model:
    if entry["class_name"] not in _MODELS or not _is_stock(entry):
        raise _Unreadable(f"the subclassed model {entry['class_name']}")
    config = entry["config"]
    entries = [each for each in config["layers"] if not _is_operation(each)]
    places = layout.places(place, (each["class_name"] for each in entries))
    made, unfilled = {}, []
    for each, own in zip(entries, places, strict=True):
        if each["class_name"] in _MODELS:
            made[each["config"]["name"]] = _model(each, weights, own)
        elif each["class_name"] != "InputLayer":
            made[each["config"]["name"]] = layer = _layer(each)
            unfilled.append((layer, own))
    if entry["class_name"] == "Functional":
        model = _functional(config, made)
    elif entries and entries[0]["class_name"] == "InputLayer":
        model = tf.keras.Sequential([_input(entries[0]["config"]), *made.values()])
    else:
        raise _Unreadable("a Sequential model that was saved before it was built")
    for layer, own in unfilled:
        _fill(layer, weights, own)
    if name := layout.loses_mask(model):
        warn(
            f"The layer {name} skips padding here. Keras 3.16 drops the mask after a recurrent "
            "layer, so a model from there gives other outputs for a padded sequence."
        )
    if not config.get("trainable", True) and not model.trainable_weights:
        model.trainable = False
    return model


def _is_stock(entry: dict[str, Any]) -> bool:
    return str(entry.get("module")).split(".")[0] == "keras"


def _is_operation(entry: dict[str, Any]) -> bool:
    return str(entry.get("module")).startswith(("keras.src.ops", "keras.ops"))


def _input(config: dict[str, Any]) -> Any:
    return layers.Input(config["batch_shape"][1:], name=config["name"], dtype=config["dtype"])


def _layer(entry: dict[str, Any]) -> Any:
    found = _translated(entry)
    if found["class_name"] == "MultiHeadAttention":  # Its `from_config` wants the inputs' shapes.
        return layers.MultiHeadAttention(**found["config"])
    return layers.deserialize(found)


def _translated(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns a layer, or an initializer or the like, as Keras 2 describes it."""
    name, config = entry["class_name"], entry["config"]
    family = str(entry.get("module")).removeprefix("keras.")
    families = ("layers", "initializers", "regularizers", "constraints")
    kind = getattr(getattr(tf.keras, family), name, None) if family in families else None
    if not inspect.isclass(kind):
        called = config if isinstance(config, str) else name
        raise _Unreadable(f"{'' if _is_stock(entry) else 'the custom '}{called}")
    if what := layout.differs(name, config):
        raise _Unreadable(what)
    own = _RENAMED.get(name, {})
    known = _OF_EVERY_LAYER | set(inspect.signature(kind).parameters)
    found = {}
    for key, value in config.items():
        if key == "dtype":  # Whatever it computed in, it trains in float32.
            policy = value["config"].get("name", "") if isinstance(value, dict) else value
            if "_from_" in str(policy) or "source_name" in str(value):
                raise _Unreadable(f"the quantized layer {config['name']}")
        elif key.endswith("_initializer") and value:  # The weights come from the file.
            with contextlib.suppress(_Unreadable):
                found[key] = _translated(value)
        elif own.get(key, key) in known or (key == "zero_output_for_mask" and value):
            is_object = isinstance(value, dict) and "module" in value
            found[own.get(key, key)] = _translated(value) if is_object else _plain(value)
        elif value and key not in _HARMLESS and (key, value) not in _DEFAULTS:
            raise _Unreadable(f"a {name} with {key}={value}")
    return {"module": entry["module"], "class_name": name, "config": found}


def _plain(value: Any, tensors: Any = None) -> Any:
    """Decodes the tuples, arrays and tensors in a value."""
    if isinstance(value, list):
        return [_plain(each, tensors) for each in value]
    if not isinstance(value, dict):
        return value
    kind, config = value.get("class_name"), value.get("config", {})
    if kind == layout.TENSOR:
        name, call, output = config["keras_history"]
        return tensors[name][call][output]
    if kind in (layout.ARRAY, "__tensor__", "__tuple__"):
        return _plain(config["value"], tensors)
    if kind is not None:
        raise _Unreadable(f"an argument of the kind {kind.strip('_')}")
    return {key: _plain(each, tensors) for key, each in value.items()}


def _functional(config: dict[str, Any], made: dict[str, Any]) -> tf.keras.Model:
    """Makes each call once its inputs exist. A shared layer's later calls may have to wait."""
    tensors: dict[str, list[list[Any]]] = {each["name"]: [] for each in config["layers"]}
    for each in config["layers"]:
        if each["class_name"] == "InputLayer":
            tensors[each["name"]].append([_input(each["config"])])
    progressed = True
    while progressed:
        progressed = False
        for each in config["layers"]:
            done = tensors[each["name"]]
            for node in each["inbound_nodes"][len(done) :]:
                try:
                    args, kwargs = _plain([node["args"], node["kwargs"]], tensors)
                except IndexError:
                    break
                done.append(tf.nest.flatten(_call(each, made, args, kwargs)))
                progressed = True
    nested = {each["name"] for each in config["layers"] if each["class_name"] == "Functional"}

    def ends(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ends(each) for key, each in value.items()}
        if isinstance(value[0], str):  # Here alone, a nested model's calls count from 1.
            return tensors[value[0]][max(value[1] - (value[0] in nested), 0)][value[2]]
        return [ends(each) for each in value] if len(value) > 1 else ends(value[0])

    return tf.keras.Model(ends(config["input_layers"]), ends(config["output_layers"]))


def _call(entry: dict[str, Any], made: dict[str, Any], args: list[Any], kwargs: Any) -> Any:
    if not _is_operation(entry):
        # Keras 3 stores `training`, and overrides it. Keras 2 passes on these masks by itself.
        implied = ("training", "query_mask", "value_mask", "key_mask")
        given = {k: v for k, v in kwargs.items() if k not in implied and _is_given(v)}
        layer = made[entry["name"]]
        if keras_internals.has_mask(tf.nest.flatten(args)[0]):
            given.pop("mask", None)
        return layer(*args, **given)
    if entry["class_name"] not in layout.OPERATIONS:
        raise _Unreadable(f"the operation {entry['class_name']}")
    function, settings, _ = layout.OPERATIONS[entry["class_name"]]
    values = [_plain(entry["config"].get(name)) for name in settings]
    if function is tf.gather:
        return function(*args, axis=values[0])
    return function(*args, *kwargs.values(), *values)


def _is_given(value: Any) -> bool:
    return any(each is not None for each in tf.nest.flatten(value))


def _fill(layer: Any, weights: h5py.File, place: str) -> None:
    filled = 0
    for part, group in layout.parts(layer, place):
        # Attention's layers may have kept the underscore of their attributes.
        folder, name, _ = group.rsplit("/", 2)
        stored = weights.get(group) or weights.get(f"{folder}/_{name}/vars", {})
        own = keras_internals.own_weights(part)
        if len(stored) != len(own):
            raise _Unreadable(f"{len(stored)} arrays for the layer {layer.name}")
        if own:
            values = (np.asarray(stored[str(i)], w.dtype.as_numpy_dtype) for i, w in enumerate(own))
            part.load_own_variables({str(i): value for i, value in enumerate(values)})
        filled += len(own)
    if filled != len(layer.weights):
        raise _Unreadable(f"the weights of a {type(layer).__name__} around other layers")
