"""Each of these fails if an upgrade of TensorFlow changes a private API that the package uses."""

import os
import re
from pathlib import Path

import numpy as np
import tensorflow as tf

from tff_adaptive import tf_internals


def test_a_function_is_called_and_differentiated_with_other_captures():
    own, other = tf.Variable(2.0), tf.Variable(5.0)
    function = tf.function(lambda x: own * x).get_concrete_function(tf.TensorSpec(()))
    with tf.GradientTape() as tape:
        other.read_value()
        result = tf_internals.call_with_captures(function, [tf.constant(3.0)], [other.handle])
    assert (float(result), float(tape.gradient(result, other))) == (15, 3)


def test_an_anonymous_variable_is_new_in_each_call():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        handle = tf.raw_ops.VarHandleOp(
            dtype=tf.int32, shape=(), shared_name=tf_internals.ANONYMOUS
        )
        session.run(tf.raw_ops.AssignVariableOp(resource=handle, value=1))
        assert not session.run(tf.raw_ops.VarIsInitializedOp(resource=handle))


def test_a_session_callable_feeds_and_fetches_in_order():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        a, b = (tf.compat.v1.placeholder(tf.int32, ()) for _ in range(2))
        call = tf_internals.session_callable(session, [b.name, a.name], [(a - b).name, (-a).name])
        assert call(np.array(1, np.int32), np.array(7, np.int32)) == [6, -7]


def test_ops_compute_at_once_while_a_graph_is_built():
    with tf.Graph().as_default(), tf_internals.eagerly():
        assert float(tf.constant(2.0) * 3) == 6


def test_an_op_definition_says_whether_the_op_has_state():
    assert tf_internals.op_definition("AssignVariableOp").is_stateful
    assert not tf_internals.op_definition("MatMul").is_stateful
    assert tf_internals.op_definition("NoSuchOp") is None


def test_a_function_becomes_a_graph_that_starts_with_its_arguments():
    traced = tf.function(lambda y, x: tf.subtract(y, x, name="less"))
    function = traced.get_concrete_function(tf.TensorSpec(()), tf.TensorSpec(())).function_def
    graph, names = tf_internals.function_to_graph_def(function)
    assert [(n.name, n.op) for n in graph.node[:2]] == [("y", "Placeholder"), ("x", "Placeholder")]
    assert (names["x"], names["less:z:0"]) == ("x:0", "less:0")


def test_a_variables_handle_gives_its_shape_and_type():
    with tf.Graph().as_default():
        handle = tf.Variable(np.zeros((2, 3))).handle
        assert tf_internals.resource_specs(handle) == [tf.TensorSpec((2, 3), tf.float64)]


def test_onednn_follows_the_environment():
    assert tf_internals.is_onednn_enabled() == (os.environ["TF_ENABLE_ONEDNN_OPTS"] == "1")


def test_no_other_module_imports_tensorflows_private_packages():
    sources = Path(tf_internals.__file__).parent.rglob("*.py")
    private = re.compile(r"(from|import) tensorflow\.(python|core)\b|\.__internal__")
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "tf_internals.py"
    ]


def test_tensors_compare_by_value_only_within_the_block():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        numbers = tf.range(2) + 1
        with tf_internals.comparing_values():
            found = session.run([numbers == 1, numbers != 1])
        assert np.array(found).tolist() == [[True, False], [False, True]]
        assert (numbers == 1) is False
