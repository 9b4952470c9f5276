"""Times layers with their gradients on one core, with TensorFlow's kernels and the native ones.

It shows whether `--native_kernels` pays on this processor, for sizes beyond the built-in models'.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import reporting

from tff_adaptive.cli import startup

# The batch, the inputs and the units.
DENSE = [
    (20, 200, 200),
    (20, 536, 62),
    (20, 9216, 128),
    (1, 1024, 1024),
    (4, 1024, 1024),
    (32, 1024, 1024),
    (64, 784, 200),
    (256, 1024, 1024),
]
# The batch, the image's side, its channels, the filters, their side, the stride, and pooling.
CONVOLUTIONS = [
    (20, 28, 1, 32, 3, 1, False),
    (20, 32, 3, 64, 5, 1, True),
    (20, 26, 32, 64, 3, 1, True),
    (20, 14, 32, 64, 5, 1, True),
    (20, 32, 16, 16, 3, 1, False),
    (20, 32, 16, 64, 3, 2, False),
    (20, 16, 128, 128, 3, 1, False),
    (20, 16, 128, 128, 3, 1, True),
    (20, 16, 16, 64, 1, 1, False),
    (4, 8, 128, 128, 3, 1, False),
    (4, 4, 128, 512, 3, 1, True),
    (1, 16, 256, 256, 3, 1, False),
]
REPEATS = 15


def compare(layer: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> list[str]:
    import tensorflow as tf

    from tff_adaptive.runtime import graphs
    from tff_adaptive.runtime.native import rewrite

    with tf.Graph().as_default() as graph:
        fed = [tf.compat.v1.placeholder(tf.float32, shape) for shape in shapes]
        weights = tf.Variable(tf.zeros(shapes[1]))

        @tf.function(autograph=False)
        def step(x: tf.Tensor, w: tf.Tensor, b: tf.Tensor) -> list[tf.Tensor]:
            weights.assign(w)
            w = weights.read_value()
            y = layer(x, w, b)
            return tf.gradients(y, [x, w, b], y)

        names = tuple(each.name for each in fed), tuple(each.name for each in step(*fed))
    definition, libraries = rewrite.with_kernels(graph)
    runners = [
        graphs.Runner(graphs.Graph(graph.as_graph_def().SerializeToString(), *names)),
        graphs.Runner(graphs.Graph(definition.SerializeToString(), *names, libraries)),
    ]
    rng = np.random.default_rng(0)
    arrays = [np.asarray(memoryview(tf.constant(rng.normal(size=s), tf.float32))) for s in shapes]
    seconds: list[list[float]] = [[], []]
    for _ in range(REPEATS):
        for runner, times in zip(runners, seconds, strict=True):
            runner(arrays)
            began = time.perf_counter()
            runner(arrays)
            times.append(time.perf_counter() - began)
    stock, native = map(statistics.median, seconds)
    return [f"{1e3 * stock:.2f}", f"{1e3 * native:.2f}", f"{stock / native:.1f}"]


def main() -> None:
    startup.prepare()
    import tensorflow as tf

    print(reporting.describe_machine())
    rows = []
    for batch, inputs, units in DENSE:
        shapes = [(batch, inputs), (inputs, units), (units,)]
        timings = compare(lambda x, w, b: tf.nn.relu(tf.nn.bias_add(x @ w, b)), shapes)
        rows.append([f"dense, {inputs} to {units}", str(batch), *timings])
    for batch, side, channels, filters, size, stride, pooled in CONVOLUTIONS:

        def layer(x: Any, w: Any, b: Any, stride: int = stride, pooled: bool = pooled) -> Any:
            y = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, w, stride, "SAME"), b))
            return tf.nn.max_pool2d(y, 2, 2, "VALID") if pooled else y

        shapes = [(batch, side, side, channels), (size, size, channels, filters), (filters,)]
        name = f"{size}x{size} on {side}x{side}, {channels} to {filters}"
        name += f", stride {stride}" * (stride > 1) + ", pooled" * pooled
        rows.append([name, str(batch), *compare(layer, shapes)])
    header = ["layer", "batch", "TensorFlow, ms", "native, ms", "ratio"]
    reporting.print_table(f"Forward and back, median of {REPEATS}:", header, rows)


if __name__ == "__main__":
    main()
