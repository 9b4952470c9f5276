"""Writes a model in each format, and returns what runs the written file."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.exports import graph
from tff_adaptive.exports.inputs import UNKNOWN, Input, inputs_of
from tff_adaptive.extras import require
from tff_adaptive.models.keras3 import reader, writer
from tff_adaptive.tasks.wiring import WiredModel

Run = Callable[[Sequence[np.ndarray]], np.ndarray]  # From an array for each input to the output.
_OPSET, _ML_OPSET = 17, 2


def keras_name(name: str) -> str:
    """Keras 3 allows no slash in a name."""
    return name.replace("/", "_")


def to_keras(wired: WiredModel, schema: Schema, path: Path) -> Run:
    inputs = inputs_of(schema)
    model = graph.whole_model(wired, schema, inputs, reads_strings=True)
    own = [keras_name(each.name) for each in inputs]
    if len(set(own)) < len(own):
        raise UserError("two columns' names differ only by a slash, which Keras 3 does not allow")
    # No other layer may have a column's name.
    prefix = "_" * max(len(name) - len(name.lstrip("_")) for name in own) + "_"
    names = {layer.name: f"x{prefix}{layer.name}" for layer in model.layers if layer.name in own}
    names |= dict(zip(model.input_names, own, strict=True))
    if inputs[0].shape == (1,):
        model = tf.keras.Model(dict(zip(own, model.inputs, strict=True)), model.output)
    writer.write(model, path, names)
    written = functools.partial(reader.read(path), training=False)
    if inputs[0].shape == (1,):
        return lambda arrays: written(dict(zip(own, map(tf.constant, arrays), strict=True))).numpy()
    return lambda arrays: written(arrays[0]).numpy()


def _traced(wired: WiredModel, schema: Schema, inputs: Sequence[Input]) -> tuple[Any, list[Any]]:
    model = graph.whole_model(wired, schema, inputs, reads_strings=False)
    specs = [tf.TensorSpec(x.shape, x.dtype, f"input_{i}") for i, x in enumerate(model.inputs)]
    if schema.images:
        specs = [tf.TensorSpec.from_spec(specs[0], inputs[0].name)]
    name = graph.output_name(schema)
    return tf.function(lambda *x: {name: model(list(x), training=False)}, autograph=False), specs


def to_onnx(wired: WiredModel, schema: Schema, path: Path) -> Run:
    require("export", "ONNX", "onnx", "onnxruntime", "tf2onnx")
    import onnx
    import onnxruntime

    inputs = inputs_of(schema)
    function, specs = _traced(wired, schema, inputs)
    proto = _converted(function.get_concrete_function(*specs))
    name = graph.output_name(schema)
    if name in (each.name for each in inputs):
        raise UserError(f"a column is called {name}, as the output must be")
    # The converter's own names make way, whatever the columns are called.
    proto = onnx.compose.add_prefix(proto, "_" * max(len(each.name) for each in inputs) + "/")
    _rename_ends(proto.graph, inputs, name)
    del proto.opset_import[:]
    opsets = [("", _OPSET), ("ai.onnx.ml", _ML_OPSET)]
    proto.opset_import.extend(onnx.helper.make_opsetid(*each) for each in opsets)
    onnx.helper.set_model_props(proto, {"outputs": json.dumps(schema.outputs)})
    onnx.save(proto, path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [each.name for each in inputs]
    return lambda arrays: session.run([name], dict(zip(names, arrays, strict=True)))[0]


def _converted(function: Any) -> Any:
    """Leaves out tf2onnx's optimizer, whose passes each copy the weights: 8 GB for ResNet-50.

    ONNX Runtime has the same optimizations, and applies them when it loads the file.
    """
    from tf2onnx import handler, tf_loader, tfonnx

    handler.tf_op("Log1p")(_Log1p)
    inputs, outputs = (
        [each.name for each in ends if each.dtype != tf.resource]
        for ends in (function.inputs, function.outputs)
    )
    with tf.device("/cpu:0"):
        frozen = tf_loader.from_function(function, inputs, outputs)
        with tf.Graph().as_default() as imported:
            tf.import_graph_def(frozen, name="")
            body = tfonnx.process_tf_graph(
                imported,
                continue_on_error=True,
                opset=_OPSET,
                input_names=inputs,
                output_names=outputs,
            )
            return body.make_model("")


class _Log1p:
    """tf2onnx lacks this operation, which turns a model's own sigmoid back into logits."""

    @classmethod
    def version_1(cls, body: Any, node: Any, **_: Any) -> None:
        one = body.make_const(f"{node.name}/one", np.ones((), np.float32))
        body.replace_inputs(node, body.make_node("Add", [node.input[0], *one.output]).output)
        node.type = "Log"


def _rename_ends(body: Any, inputs: Sequence[Input], output: str) -> None:
    """Gives an ONNX graph the users' names, and a table in front of each column of strings."""
    from onnx import TensorProto, helper

    nodes = []
    for value, each in zip(body.input, inputs, strict=True):
        if each.spellings is None:
            nodes.append(helper.make_node("Identity", [each.name], [value.name]))
        else:
            table: dict[str, Any] = {"keys_strings": list(each.spellings), "default_float": UNKNOWN}
            table |= {"values_floats": list(each.spellings.values()), "domain": "ai.onnx.ml"}
            nodes.append(helper.make_node("LabelEncoder", [each.name], [value.name], **table))
            value.type.tensor_type.elem_type = TensorProto.STRING
        value.name = each.name
    nodes += [*body.node, helper.make_node("Identity", [body.output[0].name], [output])]
    body.output[0].name = output
    for value in (*body.input, *body.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    del body.node[:]
    body.node.extend(nodes)


def to_tflite(wired: WiredModel, schema: Schema, path: Path) -> Run:
    function, specs = _traced(wired, schema, inputs_of(schema))
    holder = tf.Module()
    holder.weights = wired.keras.variables  # type: ignore[attr-defined]
    concrete = function.get_concrete_function(*specs)
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([concrete], holder).convert())
    run = tf.lite.Interpreter(str(path)).get_signature_runner()
    return lambda arrays: run(images=arrays[0])[graph.output_name(schema)]


WRITERS = {"keras": to_keras, "onnx": to_onnx, "tflite": to_tflite}
