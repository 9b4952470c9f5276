"""Has a released commit write the files that every later release must still open.

    git worktree add ../release COMMIT
    .venv/bin/python tests/release/write_fixtures.py ../release tests/release/version_N

Each folder was written by this script as it stood in the commit that last added to it. All data is
made up or from the embedded sample. `PLACEHOLDER` stands for the folder's own path.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np

PLACEHOLDER = "/FIXTURES"
MODEL = """import tensorflow as tf

layers = tf.keras.layers


def build(input_shape, num_classes):
    hidden = [layers.Flatten(), layers.Dense(4, "tanh"), layers.Dropout(0.25)]
    return tf.keras.Sequential([layers.Input(input_shape), *hidden, layers.Dense(num_classes)])


def for_text(input_shape, num_classes, vocabulary_size):
    stack = [layers.Input(input_shape), layers.Embedding(vocabulary_size, 3)]
    return tf.keras.Sequential([*stack, layers.Dense(num_classes)])
"""
SMALL = {"model": "model.py:build", "clients_per_round": 20, "batch_size": 5}
BANDED = {"mechanism": "banded", "sampling": "cyclic", "bands": 3}
TABLE = {"data": "visits.csv", "clients_per_round": 40}
TEXT = SMALL | {"data": "texts.csv", "model": "model.py:for_text", "task": "next_token"}
GERMAN = {"data": "homes.tsv", "task": "regression", "label_column": "price"}
# Each run's flags, and the new data on which it predicts.
RUNS = {
    "dark_images": (SMALL | BANDED | {"data": "dark.npz"}, "new_dark.npy"),
    "images_without_clients": (SMALL | {"data": "loose.npz"}, "new_light.npy"),
    "table": (TABLE, "new_visits.csv"),
    "table_without_clients": (SMALL | {"data": "rows.csv", "seed": None}, "new_rows.csv"),
    "regression": (TABLE | GERMAN | {"decimal_mark": "comma"}, "new_homes.tsv"),
    "text": (
        TEXT | {"sequence_length": 12, "mechanism": "blt", "sampling": "min_separation"},
        "new_texts.csv",
    ),
    "no_noise": (TABLE | {"noise_multiplier": 0.0}, "new_visits.csv"),
    "warm_start": (TABLE | {"initial_model": "table"}, "new_visits.csv"),
    "old_flags": (
        SMALL
        | {"data": "kept_dark.npz", "sampling": "fixed", "tight_accounting": False}
        | {"frozen_weights": "every_round", "models_version": 1},
        "new_dark.npy",
    ),
}
SWEEP = [
    "--data=visits.csv",
    "--rounds=2",
    "--clients_per_round=40",
    "--algorithm=fedavg",
    "--client_learning_rate=0.005,0.02",
    "--search_seeds=1",
    "--seeds=2",
    "--output_dir=sweep",
]
# Today's reading finds other kinds in this table's columns.
SWEEP_ON_DATES = ["--data=dates.csv", *SWEEP[1:4], "--seeds=2", "--output_dir=sweep_on_dates"]


def replace_path(folder, old, new):
    """Replaces a path in every text file below `folder`, and inside each `model.keras`."""
    for path in Path(folder).rglob("*"):
        if path.suffix in (".json", ".txt", ".md", ".csv"):
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))
        elif path.suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            record = members["tff_adaptive.json"]
            members["tff_adaptive.json"] = record.replace(old.encode(), new.encode())
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
                for name, content in members.items():
                    archive.writestr(name, content)


def run(checkout, command, *arguments):
    words = [sys.executable, Path(checkout, "bin", f"{command}.py"), *arguments]
    subprocess.run(words, check=True, env=os.environ | {"PYTHONPATH": str(checkout)})


def write_inputs():
    rng = np.random.default_rng(0)

    def write(name, header, rows, separator=","):
        lines = [header.split(), *rows]
        Path(name).write_text("".join(separator.join(map(str, line)) + "\n" for line in lines))

    def bars(count):
        """Dark images with a bright bar, whose row is the class."""
        labels, images = rng.integers(3, size=count), np.zeros((count, 8, 8), np.uint8)
        images[np.arange(count), 2 + labels, 2:6] = rng.choice([160, 208, 255], (count, 4))
        return images, labels

    images, labels = bars(600)
    ids = [f"c{n % 60:02}" for n in range(600)]
    np.savez_compressed("dark.npz", x=images, y=labels, client=ids)
    # Under the names of the package's own layout, dark images are not inverted.
    np.savez_compressed("kept_dark.npz", images=images, labels=labels, client_ids=ids)
    images, labels = bars(3000)
    np.savez_compressed("loose.npz", images=255 - images, labels=labels)
    np.save("new_dark.npy", bars(5)[0])
    np.save("new_light.npy", 255 - bars(5)[0])

    visits, homes = [], []
    for n in range(806):
        age, dose, ward = rng.integers(20, 90), round(rng.uniform(1, 9), 1), rng.choice([*"ABC"])
        label = "stay" if age + 20 * (ward == "A") > 60 else "home"
        visits.append([f"p{n % 200}", age, "" if n % 7 == 3 else dose, ward, label])
        price = round(age * 2.5 + dose * 10 + 50 * (ward == "A"), 1)
        homes.append([f"h{n % 200}", age, *(str(v).replace(".", ",") for v in (dose, price)), ward])
    write("visits.csv", "client age dose ward label", visits[:800])
    write("new_visits.csv", "ward dose age", [row[3:0:-1] for row in visits[800:]])
    write("homes.tsv", "client area rooms price town", homes[:800], "\t")
    write("new_homes.tsv", "area rooms town", [[*r[1:3], r[4]] for r in homes[800:]], "\t")
    rows = [[*x, "ab"[int(x[0] > x[1])]] for x in rng.integers(-9, 10, (2505, 2))]
    write("rows.csv", "x1 x2 label", rows[:2500])
    write("new_rows.csv", "x1 x2", [row[:2] for row in rows[2500:]])
    words = ["the", "cat", "sat", "on", "a", "mat"]
    texts = [[f"w{n % 60}", " ".join(rng.choice(words, 6))] for n in range(303)]
    write("texts.csv", "client text", texts[:300])
    write("new_texts.csv", "text", [row[1:] for row in texts[300:]])
    cells = [["2020-01-15", "5%", "None"], ["2020-02-15", "10%", "A"], ["2020-03-15", "15%", ""]]
    dated = [[v[0], *cells[n % 3], n % 7 or "", v[4]] for n, v in enumerate(visits[:800])]
    write("dates.csv", "client when share drug note label", dated)
    Path("model.py").write_text(MODEL)


def write_runs(package):
    """Writes each run whole, and as NAME_cut_off after round 3 of 6. Returns what they gave."""

    def cut_off(line):
        if line["round"] == 3:
            raise KeyboardInterrupt

    expected = {}
    for name, (flags, new_data) in RUNS.items():
        flags, lines = {"rounds": 6, "seed": 5, "verbose": False} | flags, []
        whole = package.train(**flags, output_dir=name, callback=lines.append)
        predicted = package.predict(name, new_data)
        expected[name] = {
            "summary": whole.summary,
            "lines": lines,
            "weights": [w.numpy().tolist() for w in whole.model.trainable_weights],
            "new_data": new_data,
            "predictions": {column: values.tolist() for column, values in predicted.items()},
        }
        try:
            package.train(**flags, output_dir=f"{name}_cut_off", callback=cut_off)
        except KeyboardInterrupt:
            print(f"{name} is cut off")
    return expected


def main(checkout, target):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(checkout))
    import tff_adaptive

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_inputs()
        record = {"runs": write_runs(tff_adaptive)}
        run(checkout, "dataset", "convert", "visits.csv", "converted.npz")
        run(checkout, "dataset", "convert", "dark.npz", "converted_images.npz")
        for sweep in (SWEEP, SWEEP_ON_DATES):
            run(checkout, "compare", *sweep, "--workers=1")
        Path("expected.json").write_text(json.dumps(record) + "\n")
        replace_path(folder, folder, PLACEHOLDER)
        # These are drawn again from the other files, or hold this machine's paths.
        redrawn = shutil.ignore_patterns(
            "tensorboard", "hparams", "plots", "log.txt", "__pycache__"
        )
        shutil.copytree(folder, target, ignore=redrawn)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:]))
