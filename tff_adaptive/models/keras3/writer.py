"""Writes a functional model of Keras 2.14 as Keras 3 itself would."""

import collections
import inspect
import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.errors import UserError
from tff_adaptive.models import portable
from tff_adaptive.models.keras3 import layout

_BY_SYMBOL = {
    each.function.__name__.removesuffix("_v2"): name for name, each in layout.OPERATIONS.items()
} | {"negative": "Negative"}
_ONLY_IN_KERAS_2 = ["batch_input_shape", "input_length", "implementation", "has_input_vocabulary"]
_ONLY_IN_KERAS_2 += ["query_shape", "key_shape", "value_shape"]


def write(model: tf.keras.Model, path: Path, names: Mapping[str, str] | None = None) -> None:
    """Writes the file, in which `names` replace those of the model's own layers."""
    content = io.BytesIO()
    with h5py.File(content, "w") as weights:
        entry = _model(model, weights, "", names or {})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(layout.METADATA, json.dumps({"keras_version": "3.0.0"}))
        archive.writestr(layout.CONFIG, json.dumps(entry))
        archive.writestr(layout.WEIGHTS, content.getvalue())


def _refusal(what: str) -> UserError:
    return UserError(f"the model has {what}, which Keras 3 does not have in the same form")


def _model(model: Any, weights: h5py.File, place: str, names: Mapping[str, str]) -> dict[str, Any]:
    calls = keras_internals.calls_in_order(model)
    if calls is None or not _is_stock(model):
        raise _refusal(f"the subclassed model {type(model).__name__}")
    if name := layout.loses_mask(model):
        raise _refusal(f"a mask that passes through a recurrent layer to {name}")
    origins: dict[int, list[Any]] = {}
    by_layer = collections.defaultdict[Any, list[Any]](list)
    for call in calls:
        own = by_layer[call.layer]
        for i, tensor in enumerate(tf.nest.flatten(call.outputs)):
            origins[id(tensor)] = [names.get(call.layer.name, call.layer.name), len(own), i]
        own.append(call)
    # Keras 3 finds weights by the layers' order, which it derives from the graph as Keras 2 does.
    ordered = [*(each for each in by_layer if each not in model.layers), *model.layers]
    real = [each for each in ordered if not _is_operation(each)]
    kinds = ("Functional" if isinstance(e, tf.keras.Model) else type(e).__name__ for e in real)
    places = dict(zip(real, layout.places(place, kinds), strict=True))
    weights.require_group(f"{place}/vars")

    entries = []
    for layer in ordered:
        arguments = [(call.call_args, call.call_kwargs) for call in by_layer[layer]]
        if _is_operation(layer):
            entry, arguments = _operation(layer, *arguments[0])
        elif isinstance(layer, tf.keras.layers.InputLayer):
            config = {"batch_shape": layer.output.shape.as_list(), "dtype": layer.dtype}
            entry, arguments = _entry("keras.layers", "InputLayer", config), []
        elif isinstance(layer, tf.keras.Model):
            entry = _model(layer, weights, places[layer], {})
        else:
            entry = _layer(layer, weights, places[layer])
        entry["name"] = entry["config"]["name"] = names.get(layer.name, layer.name)
        entry["inbound_nodes"] = [
            {"args": _encoded(args, origins), "kwargs": _encoded(kwargs, origins)}
            for args, kwargs in arguments
        ]
        entries.append(entry)
    nested = {each["name"] for each in entries if each["class_name"] == "Functional"}

    def ends(tensors: Any) -> Any:
        if isinstance(tensors, Mapping):
            return {key: ends(each) for key, each in tensors.items()}
        if isinstance(tensors, list | tuple):
            return [ends(each) for each in tensors]
        name, call, output = origins[id(tensors)]
        return [name, call + (name in nested), output]

    inputs, outputs = keras_internals.ends_of(model)
    config = {"name": model.name, "trainable": True, "layers": entries}
    config |= {"input_layers": ends(inputs), "output_layers": ends(outputs)}
    return _entry("keras.src.models.functional", "Functional", config)


def _entry(module: str, name: str, config: dict[str, Any]) -> dict[str, Any]:
    registered = name if module.startswith("keras.src") else None
    return {"module": module, "class_name": name, "config": config, "registered_name": registered}


def _is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def _is_operation(layer: Any) -> bool:
    return _is_stock(layer) and type(layer).__module__.endswith("tf_op_layer")


def _layer(layer: Any, weights: h5py.File, place: str) -> dict[str, Any]:
    filled = 0
    for part, group in layout.parts(layer, place):
        name = type(part).__name__
        if not _is_stock(part) or isinstance(part, tf.keras.Model):
            raise _refusal(f"the custom layer {name}")
        if what := layout.differs(name, {} if name == "Lambda" else part.get_config()):
            raise _refusal(what)
        stored = weights.require_group(group)
        for i, weight in enumerate(keras_internals.own_weights(part)):
            stored[str(i)], filled = weight.numpy(), filled + 1
    if filled != len(layer.weights):
        raise _refusal(f"a {type(layer).__name__} around other layers")
    described = json.dumps(tf.keras.saving.serialize_keras_object(layer))
    return json.loads(described, object_hook=_translated)


def _translated(entry: dict[str, Any]) -> dict[str, Any]:
    if "module" not in entry:
        return entry
    config = portable.rewritten(entry)["config"]
    if not _is_stock_name(entry["module"]):
        raise _refusal(f"the custom {config if isinstance(config, str) else entry['class_name']}")
    entry.pop("build_config", None)
    for key in _ONLY_IN_KERAS_2 if isinstance(config, dict) else ():
        config.pop(key, None)
    if entry["class_name"] == "LeakyReLU":
        config["negative_slope"] = _number(config.pop("alpha"))
    return entry


def _is_stock_name(module: Any) -> bool:
    return str(module).startswith("keras.")


def _number(value: Any) -> float:
    return value["config"]["value"] if isinstance(value, dict) else value


def _operation(layer: Any, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[Any]]:
    if (name := _BY_SYMBOL.get(str(getattr(layer, "symbol", "")).rpartition(".")[2])) is None:
        raise _refusal(f"the operation {layer.name}")
    _, settings, module = layout.OPERATIONS[name]
    bound = inspect.signature(layer.function).bind(*args, **kwargs)
    bound.apply_defaults()
    given = dict(bound.arguments)
    extra = ("validate_indices", "batch_dims", "layout", *["dtype"] * (name == "ZerosLike"))
    if any(given.pop(key, None) for key in extra):
        raise _refusal(f"the operation {layer.name}")
    values = [value for key, value in given.items() if key != "name"]
    count = len(values) - len(settings)
    config = {key: _encoded(value, {}) for key, value in zip(settings, values[count:], strict=True)}
    if name == "Take":
        config["axis"] = config["axis"] or 0
    arrays = [np.array(v) if isinstance(v, list) and name != "Concatenate" else v for v in values]
    return _entry(module, name, config), [(arrays[:count], {})]


def _encoded(value: Any, origins: Mapping[int, list[Any]]) -> Any:
    if isinstance(value, list | tuple):
        return [_encoded(each, origins) for each in value]
    if isinstance(value, Mapping):
        return {key: _encoded(each, origins) for key, each in value.items()}
    if isinstance(value, tf.DType):
        return value.name
    if id(value) in origins:
        config = {"shape": value.shape.as_list(), "dtype": value.dtype.name}
        return {
            "class_name": layout.TENSOR,
            "config": config | {"keras_history": origins[id(value)]},
        }
    if isinstance(value, np.ndarray | np.generic | tf.Tensor):
        array = np.asarray(value)
        dtype = {"f": "float32", "i": "int32"}.get(array.dtype.kind, array.dtype.name)
        return {"class_name": layout.ARRAY, "config": {"value": array.tolist(), "dtype": dtype}}
    return value
