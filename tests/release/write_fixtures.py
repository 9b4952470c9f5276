"""Has a released commit write the files that every later release must still open.

    git worktree add ../release COMMIT
    .venv/bin/python tests/release/write_fixtures.py ../release tests/release/version_N

All data is made up or from the embedded sample. `PLACEHOLDER` stands for the folder's own path.
"""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

PLACEHOLDER = "/FIXTURES"
COMMANDS = ("train", "evaluate", "privacy", "compare", "dataset", "audit")
MODEL = """import tensorflow as tf


def build(input_shape, num_classes):
    layers = tf.keras.layers
    hidden = [layers.Dense(8), layers.ReLU(negative_slope=0.1), layers.Dropout(0.25)]
    return tf.keras.Sequential([layers.Input(input_shape), *hidden, layers.Dense(num_classes)])
"""
SMALL = {"data": "table.csv", "model": "model.py:build", "clients_per_round": 20, "batch_size": 5}
# Each is cut off after round 3 of 6, but for the first.
RUNS = {
    "finished": SMALL | {"epsilon": 4.0},
    "plain": SMALL | {"epsilon": 4.0},
    "devices": SMALL | {"devices": "simulated", "deadline_seconds": 6.0, "compression_bits": 8},
    "fixed_size": SMALL | {"sampling": "fixed", "server_optimizer": "adam", "epsilon": 6.0},
    "no_noise": SMALL | {"noise_multiplier": 0.0, "server_schedule": "cosine"},
    "weighted": SMALL | {"noise_multiplier": 0.0, "client_weighting": "examples"},
    "default_model": {"clients_per_round": 10},
}
SWEEP = [
    "--data=table.csv",
    "--model=model.py:build",
    "--rounds=2",
    "--clients_per_round=20",
    "--algorithm=fedavg",
    "--client_learning_rate=0.05,0.2",
    "--search_seeds=1",
    "--seeds=2",
    "--output_dir=sweep",
]


def replace_path(folder, old, new):
    """Replaces a path in every text file below `folder`, and inside each `model.keras`."""
    for path in Path(folder).rglob("*"):
        if path.suffix in (".json", ".txt", ".md", ".csv"):
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
        elif path.suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            origin = members["tff_adaptive.json"]
            members["tff_adaptive.json"] = origin.replace(old.encode(), new.encode())
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in members.items():
                    archive.writestr(name, content)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def public_names(package):
    """Returns the parameters of each public function, class and method. An attribute has None."""
    found = {}
    for name in package.__all__:
        value = getattr(package, name)
        found[name] = parameters(value)
        for owner in getattr(value, "__mro__", ()):
            if owner.__module__.startswith("tff_adaptive"):
                for member in (each for each in vars(owner) if not each.startswith("_")):
                    it = getattr(value, member)
                    found[f"{name}.{member}"] = parameters(it) if inspect.isfunction(it) else None
    return found


def flags_of(checkout, command):
    """Returns each flag in a command's help, with its values and its default."""
    text = run(checkout, command, "--help")
    lines = re.findall(r"^  --(?:\[no\])?(\w+)=?(\S*) *(.*)$", text, re.MULTILINE)
    return {name: [values, default] for name, values, default in lines}


def process_types(package):
    """Returns the TFF types of what the builders make, which callers index into."""
    import tensorflow as tf
    import tensorflow_federated as tff

    def model_fn():
        model = tf.keras.Sequential([tf.keras.layers.Input((2,)), tf.keras.layers.Dense(1)])
        spec = tf.TensorSpec((None, 2)), tf.TensorSpec((None, 1))
        return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), spec)

    plan = package.PrivacyPlan(population=100, clients_per_round=10, rounds=5, noise_multiplier=1)
    sgd, mean = tff.learning.optimizers.build_sgdm(0.1), tff.aggregators.MeanFactory()
    processes = {
        "fadabound": package.build_fadabound(model_fn, plan=plan),
        "fadam": package.build_fadam(model_fn),
        "fedavg": package.build_fedavg(model_fn, sgd, aggregator=mean),
    }
    parts = ("next", "get_model_weights", "set_model_weights", "get_hparams", "set_hparams")
    return {
        f"{name}.{part}": str(getattr(process, part).type_signature)
        for name, process in processes.items()
        for part in parts
    }


def run(checkout, command, *arguments):
    words = [sys.executable, Path(checkout, "bin", f"{command}.py"), *arguments]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_inputs():
    features = np.random.default_rng(0).normal(size=(600, 3)).round(2)
    rows = [
        f"c{number % 60:02},{a},{b},{c},{'abc'[np.argmax([a, b, c])]}\n"
        for number, (a, b, c) in enumerate(features)
    ]
    Path("table.csv").write_text("client,x1,x2,x3,label\n" + "".join(rows))
    Path("model.py").write_text(MODEL)


def write_runs(package):
    """Returns what each run gives when it is not cut off."""

    def cut_off(line):
        if line["round"] == 3:
            raise KeyboardInterrupt

    expected = {}
    for name, flags in RUNS.items():
        flags = flags | {"rounds": 6, "seed": 5, "verbose": False}
        lines = []
        whole = package.train(**flags, output_dir=name, callback=lines.append)
        weights = [w.numpy().tolist() for w in whole.model.trainable_weights]
        expected[name] = {"summary": whole.summary, "lines": lines}
        if flags.get("noise_multiplier") == 0:
            expected[name]["weights"] = weights
        if name != "finished":
            shutil.rmtree(name)
            try:
                package.train(**flags, output_dir=name, callback=cut_off)
            except KeyboardInterrupt:
                print(f"{name} is cut off")
    return expected


def main(checkout, target):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(checkout))
    from tff_adaptive.experiment.presets import PRESETS

    import tff_adaptive

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        record = {"runs": write_runs(tff_adaptive), "presets": PRESETS}
        record["names"] = public_names(tff_adaptive)
        record["types"] = process_types(tff_adaptive)
        record["flags"] = {command: flags_of(checkout, command) for command in COMMANDS}
        run(checkout, "dataset", "convert", "table.csv", "converted.npz")
        run(checkout, "compare", *SWEEP)
        Path("expected.json").write_text(json.dumps(record, indent=1) + "\n")
        replace_path(folder, folder, PLACEHOLDER)
        # These are drawn again from the other files, or hold this machine's paths.
        redrawn = shutil.ignore_patterns(
            "tensorboard", "hparams", "plots", "log.txt", "__pycache__"
        )
        shutil.copytree(folder, target, ignore=redrawn)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
