"""Run by a Python without this package: checks each exported folder against stored answers."""

import importlib.util
import json
import os
import re
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"  # The others take no strings.

import keras
import numpy as np
import onnxruntime
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

assert keras.__version__.startswith("3.") and not tf.__version__.startswith("2.14.")
assert importlib.util.find_spec("tff_adaptive") is None

for file in sorted(Path(sys.argv[1]).glob("*/answers.json")):
    os.chdir(file.parent / "export")
    stored = json.loads(file.read_text())
    inputs = {name: np.array(cells, dtype) for name, (cells, dtype) in stored["inputs"].items()}
    named = {name.replace("/", "_"): tf.constant(cells) for name, cells in inputs.items()}
    is_table = not {"images", "input_ids", "features"} & set(named)
    print("checking", file.parent.name, file=sys.stderr)
    found = {
        "keras": keras.saving.load_model("model.keras")(named if is_table else named.popitem()[1]),
        "onnx": onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0],
    }
    if "images" in inputs:
        (found["tflite"],) = Interpreter("model.tflite").get_signature_runner()(**inputs).values()
    for name, values in found.items():
        np.testing.assert_allclose(values, stored["answers"], 1e-4, 1e-4, err_msg=f"{file} {name}")
    sys.path.insert(0, os.getcwd())
    exec(re.search("```python(.*)```", Path("README.md").read_text(), re.DOTALL)[1], made := {})
    if "tokenizer" in made:
        ids = made["tokenizer"].encode("the film was very good").ids
        assert ids == inputs["input_ids"][0].tolist()
    print("checked", file.parent.name)
