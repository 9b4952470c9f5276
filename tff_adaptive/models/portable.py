"""Rewrites a `.keras` file from Keras 2.14 so that Keras 3 loads it too, as the same model."""

import json
import zipfile
from pathlib import Path
from typing import Any

_CONFIG = "config.json"
# Arguments that Keras 3 refuses, each with the value that Keras 2 assumes when it is left out.
_REMOVED = {"time_major": False}
_REMOVED_FROM_CONVOLUTIONS = {"groups": 1}
# Keras 2 stores these for a separable or depthwise convolution, and never uses them.
_UNUSED = ("kernel_initializer", "kernel_regularizer", "kernel_constraint")
_MODELS = ("Functional", "Sequential")


def make_portable(path: Path) -> None:
    """Rewrites the model's configuration in place. The weights are laid out alike in both."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members[_CONFIG], object_hook=rewritten)
    members[_CONFIG] = json.dumps(config).encode()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def rewritten(entry: dict[str, Any]) -> dict[str, Any]:
    """Rewrites one object of the configuration, after those inside it."""
    name, config = entry.get("class_name"), entry.get("config")
    if not str(entry.get("module")).startswith("keras") or not isinstance(config, dict):
        return entry
    assert isinstance(name, str)
    if name in _MODELS:
        _rewrite_model(entry)
    removed: dict[str, Any] = dict(_REMOVED)
    if name.startswith(("Depthwise", "Separable")):
        removed |= _REMOVED_FROM_CONVOLUTIONS | {key: config.get(key) for key in _UNUSED}
    elif name.endswith("Transpose"):
        removed |= _REMOVED_FROM_CONVOLUTIONS
    elif name.startswith("SpatialDropout"):  # It has no weights to train.
        removed |= {"noise_shape": None, "trainable": config.get("trainable")}
    elif name == "BatchNormalization" and isinstance(axis := config["axis"], list):
        config["axis"] = axis[0] if len(axis) == 1 else axis
    if name == "RandomCrop" or "hard_sigmoid" in config.values():
        # Keras 3 would compute something else, so have it refuse the file. It lacks this argument.
        config["dynamic"] = False
    for key, default in removed.items():
        if key in config and config[key] == default:
            del config[key]
    return entry


def _rewrite_model(entry: dict[str, Any]) -> None:
    if entry["class_name"] == "Functional":  # Its module has moved. `Model` is public in both.
        entry.update(module="keras", class_name="Model", registered_name=None)
    layers = entry["config"]["layers"]
    if not layers or layers[0]["class_name"] != "InputLayer":
        return
    for layer in layers:
        if layer["class_name"] != "InputLayer":
            _drop_input_shape(layer)
        inner = layer["config"].get("layers") if layer["module"] == "keras" else None
        calls = layer.get("inbound_nodes", [])
        if inner and inner[0]["class_name"] == "InputLayer" and len(calls) == 1:
            # Keras 2 numbers a nested model's calls from 1 and Keras 3 from 0, so list it twice.
            calls *= 2


def _drop_input_shape(layer: dict[str, Any]) -> None:
    """The model's input layer has the shape, and Keras 3 refuses it on any other."""
    if str(layer["module"]).startswith("keras"):
        layer["config"].pop("batch_input_shape", None)
