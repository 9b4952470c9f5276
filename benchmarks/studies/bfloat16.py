"""Trains a CNN with strides on digits, with and without --bfloat16, over three seeds.

python benchmarks/studies/bfloat16.py femnist.npz

A processor without bfloat16 instructions rounds at the same places but multiplies in float32.
"""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tff_adaptive
from tff_adaptive.cli import startup
from tff_adaptive.errors import UserError

# The settings that claims_cnn.json selects for Fadabound on `small_cnn`.
SETTINGS = {
    "classes": "digits",
    "epsilon": 2,
    "clients_per_round": 40,
    "clipping": "fixed",
    "clip_norm": 0.5,
    "rounds": 100,
    "final_learning_rate": 0.3,
    "server_learning_rate": 0.16,
    "eval_every": 0,
}


def strided(input_shape: tuple[int, ...], num_classes: int) -> Any:
    """No native kernel takes its second or third convolution."""
    import tensorflow as tf

    layers = tf.keras.layers
    stack = [layers.Input(input_shape), layers.Rescaling(-2.0, 2.0)]
    stack += [layers.Conv2D(n, 3, 2, "same", activation="relu") for n in (24, 32, 32)]
    return tf.keras.Sequential([*stack, layers.Flatten(), layers.Dense(num_classes)])


def emulate(node: Any, function: Any) -> None:
    """Rounds a convolution's inputs and output to bfloat16. The instructions sum in float32 too."""
    from tff_adaptive.runtime.bfloat16 import _CONVOLUTIONS, _FULL, _HALF
    from tff_adaptive.runtime.native.bodies import make_node

    def rounded(name: str, tensor: str) -> str:
        down = make_node(f"{name}/down", "Cast", [tensor], SrcT=_FULL, DstT=_HALF)
        up = make_node(f"{name}/up", "Cast", [f"{down.name}:y:0"], SrcT=_HALF, DstT=_FULL)
        function.node_def.extend([down, up])
        return f"{up.name}:y:0"

    copy = function.node_def.add()
    copy.CopyFrom(node)
    copy.name = f"{node.name}/emulated"
    for i in _CONVOLUTIONS[node.op]:
        copy.input[i] = rounded(f"{copy.name}/{i}", node.input[i])
    result = rounded(copy.name, f"{copy.name}:output:0")
    node.CopyFrom(make_node(node.name, "Identity", [result], T=_FULL))


def summary(**flags: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return tff_adaptive.train(**SETTINGS, **flags, output_dir=folder, verbose=False).summary


def main() -> None:
    startup.prepare()
    from tff_adaptive.runtime import bfloat16

    data = sys.argv[1] if len(sys.argv) > 1 else "emnist"
    patches: Any = contextlib.nullcontext()
    try:
        bfloat16.check_supported()
    except UserError as reason:
        print(f"{reason} Its rounding is emulated, so the times mean nothing.")
        patches = mock.patch.multiple(bfloat16, check_supported=lambda: None, _convert=emulate)
    with patches:
        pairs = [
            [summary(data=data, model=strided, seed=seed, bfloat16=half) for half in (False, True)]
            for seed in (1, 2, 3)
        ]
    for name, runs in zip(("float32", "bfloat16"), zip(*pairs, strict=True), strict=True):
        scores = [100 * run["test_accuracy"] for run in runs]
        seconds = statistics.median(run["seconds_per_round"] for run in runs)
        mean, spread = statistics.mean(scores), statistics.stdev(scores)
        print(f"{name}: {mean:.2f} ± {spread:.2f}%, {seconds:.3f} seconds per round")


if __name__ == "__main__":
    main()
