"""The defaults on three ordinary Keras models, beside a search. docs/defaults.md has the results.

python benchmarks/studies/networks.py femnist.npz
python benchmarks/studies/networks.py femnist.npz --settings half_step double_step --seeds 1
"""

import argparse
import itertools
import logging
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tff_adaptive
from tff_adaptive.cli import startup

MODELS = ("dense", "pooled", "strided")
# Each is the defaults with one change: a flag's value, or a factor on the server's step.
SETTINGS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "independent_noise": {"mechanism": "gaussian", "sampling": "poisson"},
    "no_centring": {"centre_updates": False},
    "half_step": {"step": 0.5},
    "double_step": {"step": 2},
}


def network(name: str, shape: tuple[int, ...], classes: int) -> Any:
    """None of them centres its pixels or normalizes."""
    from tensorflow.keras import Sequential, layers

    hidden = {
        "dense": [layers.Flatten(), layers.Dense(32, "relu")],
        "pooled": [layers.Conv2D(8, 3, activation="relu"), layers.MaxPool2D(3)],
        "strided": [layers.Conv2D(size, 5, 2, activation="relu") for size in (8, 16)],
    }[name]
    return Sequential([layers.Input(shape), *hidden, layers.Flatten(), layers.Dense(classes)])


def changed(flags: dict[str, Any], change: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags that the defaults give, with a change. Typing one would undo the others."""
    from tff_adaptive.config.resolve import resolve
    from tff_adaptive.data.load import load_source
    from tff_adaptive.runs import api, setup

    if "step" not in change:
        return flags | change
    given, _, objects = api.without_objects(flags)
    config, source = resolve(given, lambda config: load_source(config.data))
    config = setup.set_up(config, source, setup.Code(**objects), None).config
    found = flags | dict(config.suited)
    return found | {"server_learning_rate": change["step"] * found["server_learning_rate"]}


def accuracies(file: str, model: str, settings: str, seed: int) -> list[float]:
    """Returns the accuracy on validation data, by which to choose, and on test data."""
    flags = {"data": file, "classes": "digits", "epsilon": 2, "validation_fraction": 0.05}
    flags |= {"model": lambda shape, classes: network(model, shape, classes), "seed": seed}
    flags = changed(flags, SETTINGS[settings])
    with tempfile.TemporaryDirectory() as folder:
        run = tff_adaptive.train(**flags, output_dir=folder, eval_every=0, workers=1, verbose=False)
    return [100 * run.summary[f"{split}_accuracy"] for split in ("validation", "test")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=["defaults"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    given = parser.parse_args()
    startup.prepare()
    logging.getLogger("tff_adaptive").setLevel(logging.ERROR)
    for model, settings, seed in itertools.product(given.models, given.settings, given.seeds):
        validation, test = accuracies(given.data, model, settings, seed)
        scores = f"validation {validation:.2f}%, test {test:.2f}%"
        print(f"{model}, {settings}, seed {seed}: {scores}", flush=True)


if __name__ == "__main__":
    main()
