"""Has oneDNN compute clients' convolutions in bfloat16. No aggregator has a convolution."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from tff_adaptive import tf_internals
from tff_adaptive.errors import UserError
from tff_adaptive.runtime.native.bodies import make_node

# The positions of each op's floating-point inputs.
_CONVOLUTIONS = {"Conv2D": (0, 1), "Conv2DBackpropInput": (1, 2), "Conv2DBackpropFilter": (0, 2)}
_FULL, _HALF = {"type": tf.float32.as_datatype_enum}, {"type": tf.bfloat16.as_datatype_enum}


def check_supported() -> None:
    """Refuses where TensorFlow would emulate bfloat16, which is many times slower than float32."""
    if tf.config.get_visible_devices("GPU"):
        raise UserError("--bfloat16 is for the CPU. Leave it out, or set CUDA_VISIBLE_DEVICES=.")
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text().split():
        raise UserError("--bfloat16 needs a processor with AVX512-BF16, which this one lacks.")
    if not tf_internals.is_onednn_enabled():
        raise UserError("--bfloat16 needs oneDNN. Set TF_ENABLE_ONEDNN_OPTS=1.")


def convert_convolutions(graph: tf.compat.v1.GraphDef) -> int:
    """Changes the functions that `graph` calls, in place. Returns how many ops it converted."""
    unread = {function.signature.name: function for function in graph.library.function}
    pending, count = list(graph.node), 0
    while pending:
        for name in [value.func.name for value in pending.pop().attr.values()]:
            if function := unread.pop(name, None):
                for node in list(function.node_def):
                    pending.append(node)
                    if node.op in _CONVOLUTIONS and node.attr["T"].type == _FULL["type"]:
                        _convert(node, function)
                        count += 1
    return count


def _convert(node: Any, function: Any) -> None:
    half = function.node_def.add()
    half.CopyFrom(node)
    half.name, half.attr["T"].type = f"{node.name}/bfloat16", _HALF["type"]
    for i in _CONVOLUTIONS[node.op]:
        cast = make_node(f"{half.name}/{i}", "Cast", [node.input[i]], SrcT=_FULL, DstT=_HALF)
        function.node_def.append(cast)
        half.input[i] = f"{cast.name}:y:0"
    back = make_node(f"{half.name}/back", "Cast", [f"{half.name}:output:0"], SrcT=_HALF, DstT=_FULL)
    function.node_def.append(back)
    # Its output is named as a convolution's is, so its readers need no change.
    node.CopyFrom(make_node(node.name, "Identity", [f"{back.name}:y:0"], T=_FULL))
