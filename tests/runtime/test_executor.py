"""Loops that hold a convolution are run through a call, so that oneDNN computes it."""

import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.runtime import executor, graphs


@pytest.mark.parametrize(
    ("layer", "is_wrapped"),
    [
        (lambda x: tf.nn.conv2d(x, [[[[2.0]]]], 1, "SAME"), True),
        (tf.function(lambda x: tf.nn.conv2d(x, [[[[2.0]]]], 1, "SAME"), autograph=False), True),
        (lambda x: tf.cast(2 * tf.cast(x, tf.bfloat16), tf.float32), True),
        (lambda x: 2 * x, False),
    ],
)
def test_only_such_a_loop_is_wrapped_and_it_keeps_its_results_and_effects(layer, is_wrapped):
    with tf.Graph().as_default() as graph:
        fed, turns = tf.compat.v1.placeholder(tf.float32, (1, 2, 2, 1)), tf.Variable(0)

        def body(i, x):
            turns.assign_add(1)
            return i + 1, layer(x)

        @tf.function(autograph=False)
        def run(x):
            turns.assign(0)
            return tf.while_loop(lambda i, _: i < 3, body, (0, x))[1], turns.read_value()

        outputs = tuple(each.name for each in run(fed))
    definition = graph.as_graph_def()
    runner = graphs.Runner(graphs.Graph(definition.SerializeToString(), (fed.name,), outputs))
    x, count = runner([np.ones((1, 2, 2, 1), np.float32)])
    assert x.ravel().tolist() == [8] * 4 and count == 3

    before = len(definition.library.function)
    executor.run_ops_in_sequence(definition, tf.compat.v1.ConfigProto())
    assert len(definition.library.function) == before + is_wrapped
