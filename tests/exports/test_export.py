"""Exports take raw inputs and agree with `predict`, on data other than their own check's."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

from tff_adaptive import export, hub, predict
from tff_adaptive.data.schema import Column, Images, Schema
from tff_adaptive.errors import UserError
from tff_adaptive.exports import graph
from tff_adaptive.models import loading, storage
from tff_adaptive.models.keras3 import reader
from tff_adaptive.privacy.sharing import Reason
from tff_adaptive.store.models import task_of
from tff_adaptive.store.record import ModelRecord
from tff_adaptive.tokens import CHARACTERS

layers = tf.keras.layers
REPORT = "# Privacy\n\nIt satisfies **epsilon 1.25**.\n\n| a table |\n\nIn all, 8.5.\n\n## More\n"
HOMES = Schema(
    task="regression",
    shape=(6,),
    classes=("price",),
    columns=(
        Column("area (m²)", centre=80, spread=20, limit=3),
        Column("town/*", "category", ("Leeds", "Zürich", "yes")),
        Column("zone", "code", ("7", "12")),
        Column("sold", "date", centre=19000, spread=300, limit=3),
        Column("dense", centre=1.7e9 + 50, spread=1000),
        Column("rooms"),
    ),
    feature_scale=("rooms=4",),
    marks_gaps=True,
    target_offset=(3e5,),
    target_scale=(5e4,),
)
HOMES_CSV = """rooms,area (m²),town/*,zone,sold,dense
3,71.5,Leeds,7,2022-01-08,1700000000
,500,ZÜRICH,12.0,2023-01-01,1700001024
5,,Yes,8,,
1,60,,,2021-06-30,1699999744
2,90,York,007,2022-03-01,1700000512
2,90,NA,12,2022-03-01,1700000512
"""
HOMES_RAW = {
    "area (m²)": [71.5, 500, np.nan, 60, 90, 90],
    "town/*": ["Leeds", "ZÜRICH", "Yes", "", "York", "NA"],
    "zone": [7, 12, 8, np.nan, 7, 12],
    "sold": [19000, 19358, np.nan, 18808, 19052, 19052],
    "dense": [1700000000, 1700001024, np.nan, 1699999744, 1700000512, 1700000512],
    "rooms": [3, np.nan, 5, 1, 2, 2],
}
TEXTS = ["the film was very good", "Awful!"]


def small(shape, outputs):
    return tf.keras.Sequential([layers.Input(shape), layers.Flatten(), layers.Dense(outputs)])


def augmented(shape, outputs):
    stack = [layers.Input(shape), layers.RandomFlip(), layers.Flatten()]
    return tf.keras.Sequential([*stack, layers.Dense(outputs)])


def by_name(shape, outputs):
    inputs = {name: layers.Input([1], name=name) for name in ("b", "a")}
    x = layers.Concatenate()([inputs["a"] * 2, inputs["b"]])
    return tf.keras.Model(inputs, layers.Dense(1, "sigmoid")(x))


class Double(layers.Layer):
    def call(self, x):
        return 2 * x


def custom(shape, outputs):
    return tf.keras.Sequential([layers.Input(shape), Double(), layers.Dense(outputs)])


def run_of(folder, schema, model=small, reasons=(), lora_rank=0):
    """Writes a run's folder with random weights, and a file that must not leave it."""
    task, shape = task_of(schema), schema.input_shape
    spec = model if isinstance(model, str) else "auto"
    builder = model if callable(model) else loading.find_builder(spec, task, shape, lora_rank)
    keras = loading.build(builder, spec, task, shape, schema.input_names).keras
    rng = np.random.default_rng(0)
    for weight in keras.trainable_weights:
        weight.assign(rng.normal(0, 0.3, weight.shape))
    record = ModelRecord(
        model=spec,
        schema=schema,
        finished=True,
        privacy_plans=({"rounds": 5},),
        not_safe_because=reasons,
        simulated_clients=False,
        from_elsewhere=False,
    )
    folder.mkdir(parents=True)
    storage.save(keras, folder / "model.keras", record.as_members())
    (folder / "privacy.md").write_text(REPORT)
    (folder / "summary.json").write_text("{}")
    return folder


def cases(root, encoders):
    """Yields each run, some data for `predict`, and the same as an export's inputs."""
    rng, classes = np.random.default_rng(1), ("a", "b", "c")
    (root / "homes.csv").write_text(HOMES_CSV)
    raw = {
        k: np.array(v, object if "town" in k else "float32")[:, None] for k, v in HOMES_RAW.items()
    }
    yield run_of(root / "homes/run", HOMES, "additive"), root / "homes.csv", raw

    schema = Schema(shape=(2,), classes=classes[:2], columns=(Column("a"), Column("b")))
    data = {"a": [1.0, np.nan], "b": [-2.0, 0.5]}
    raw = {name: np.float32(cells)[:, None] for name, cells in data.items()}
    yield run_of(root / "named/run", schema, by_name), data, raw

    stored = Images(white=4095, inverted=None, orientation="transpose")
    schema = Schema("multilabel", "images", (6, 4, 1), classes, images=stored)
    x = rng.integers(0, 4096, (4, 6, 4, 1)).astype(np.uint16)
    x[0, ::5] = 3
    yield run_of(root / "scans/run", schema, augmented), x, {"images": np.float32(x)}

    schema = Schema(form="images", shape=(9, 7, 1), classes=classes, images=Images(inverted=True))
    x, spec = (
        rng.integers(0, 256, (2, 9, 7, 1), np.uint8),
        hub.Encoder.find(f"hf:{encoders}/resnet").spec,
    )
    yield run_of(root / "resnet/run", schema, spec), x, {"images": x}

    bert = hub.Encoder.find(f"hf:{encoders}/bert")
    schema = Schema(form="text", shape=(10,), classes=classes, tokenizer=bert.tokenizer(10))
    ids = np.array([[2, 11, 13, 14, 16, 5, 3, 0, 0, 0], [2, 10, 1, 3, 0, 0, 0, 0, 0, 0]])
    yield (
        run_of(root / "bert/run", schema, bert.spec, lora_rank=2),
        {"text": TEXTS},
        {"input_ids": ids},
    )

    schema = Schema(form="text", shape=(4,), classes=classes, vocabulary=CHARACTERS.tokens)
    ids = np.array([[ord(c) - 28 for c in text[:4]] for text in TEXTS])
    yield run_of(root / "ngram/run", schema, "ngram"), {"text": TEXTS}, {"input_ids": ids}


@pytest.fixture(scope="module")
def exported(tmp_path_factory, tiny_encoders):
    root, found = tmp_path_factory.mktemp("exports"), {}
    for run, data, raw in cases(root, tiny_encoders):
        export(run, run.with_name("export"))
        columns = [each for each in predict(run, data).values() if each.dtype.kind == "f"]
        found[run.parent.name] = run.with_name("export"), raw, np.stack(columns, 1)
        inputs = {name: (cells.tolist(), cells.dtype.name) for name, cells in raw.items()}
        answers = {"inputs": inputs, "answers": np.stack(columns, 1).tolist()}
        run.with_name("answers.json").write_text(json.dumps(answers))
    return found


@pytest.mark.parametrize("name", ["homes", "named", "scans", "resnet", "bert", "ngram"])
def test_every_format_agrees_with_predict(exported, name):
    folder, raw, wanted = exported[name]
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    output = "prediction" if name == "homes" else "probabilities"
    named = {key.replace("/", "_"): tf.constant(cells) for key, cells in raw.items()}
    found = [session.run([output], raw)[0]]
    given = named if len(raw) > 1 else [*raw.values()]
    found.append(reader.read(folder / "model.keras")(given, training=False))
    if "images" in raw:
        lite = tf.lite.Interpreter(str(folder / "model.tflite"))
        found.append(lite.get_signature_runner()(**raw)[output])
    assert np.ptp(wanted, axis=0).min() > 1e-3
    for each in found:
        np.testing.assert_allclose(each, wanted, 1e-5, 1e-5)


def test_a_folder_holds_only_the_models_and_what_explains_them(exported, tiny_encoders):
    usual = {"README.md", "privacy.md", "schema.json", "model.keras", "model.onnx"}
    more = {"resnet": {"model.tflite"}, "bert": {"tokenizer.json"}, "ngram": {"tokens.py"}}
    for name, own in (more | {"homes": set()}).items():
        assert set(os.listdir(folder := exported[name][0])) == usual | own
        assert not any(str(tiny_encoders).encode() in f.read_bytes() for f in folder.iterdir())
    card = (exported["homes"][0] / "README.md").read_text()
    assert "**epsilon 1.25**" in card and r"town/\*" in card and "days since 1970" in card
    assert "In all, 8.5." in card and "a table" not in card and "More" not in card
    assert "own training data is outside" in (exported["bert"][0] / "README.md").read_text()


@pytest.mark.parametrize("name", ["homes", "bert", "ngram"])
def test_the_cards_example_runs(exported, name, monkeypatch):
    folder, printed = exported[name][0], []
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    code = re.search("```python(.*)```", Path("README.md").read_text(), re.DOTALL)[1]
    exec(code, {"print": printed.append})
    sys.modules.pop("tokens", None)
    gaps = {key: [None] for key in HOMES_RAW} | {"town/*": ["Leeds"]}
    wanted = predict(folder.with_name("run"), gaps if name == "homes" else {"text": ["Some text"]})
    np.testing.assert_allclose(printed[0][0, -1], [*wanted.values()][-1], 1e-4)


def test_an_experiment_needs_permission_and_its_card_says_what_it_is(tmp_path):
    schema = Schema(form="array", shape=(3, 2), classes=("a", "b"))
    run = run_of(tmp_path / "run", schema, reasons=(Reason.SEED,))
    with pytest.raises(UserError, match=r"typed seed.*--allow_experiment"):
        export(run, tmp_path / "out")
    export(run, tmp_path / "out", formats="keras", allow_experiment=True)
    assert "not safe to share" in (tmp_path / "out/README.md").read_text()
    with pytest.raises(UserError, match="its guarantee is not known"):
        export(shutil.copy(run / "model.keras", run / "other.keras"), "new", allow_experiment=True)
    for folder, formats, message in [
        ("run", "", "not an empty folder"),
        ("new", "tflite", "for models of images"),
        ("new", "keras,torch", "has 'torch'"),
    ]:
        with pytest.raises(UserError, match=message):
            export(run, tmp_path / folder, formats=formats, allow_experiment=True)


def test_an_export_that_disagrees_with_predict_is_not_written(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "_pixels", lambda x, _: layers.Reshape((4, 6, 1))(x))
    with pytest.raises(UserError, match="differ from those of predict"):
        export(exported["scans"][0].with_name("run"), tmp_path / "out", formats=["keras"])
    assert not os.listdir(tmp_path)


def test_a_custom_layer_goes_to_onnx_alone(tmp_path, caplog):
    run = run_of(tmp_path / "run", Schema(form="array", shape=(3,), classes=("a", "b")), custom)
    assert list(export(run, tmp_path / "out", model=custom)) == ["model.onnx"]
    assert "the custom layer Double" in caplog.text


@pytest.mark.skipif("KERAS3_PYTHON" not in os.environ, reason="needs Keras 3, in KERAS3_PYTHON")
def test_exports_run_in_keras_3_and_other_runtimes_without_this_package(exported):
    script, root = Path(__file__).with_name("run_elsewhere.py"), exported["homes"][0].parents[1]
    command = [os.environ["KERAS3_PYTHON"], "-I", script, root]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr[-3000:]
    assert set(re.findall(r"checked (\w+)", ended.stdout)) == set(exported)
