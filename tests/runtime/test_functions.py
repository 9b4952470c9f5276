"""Threads that call one function share its weights, and nothing that a call changes."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import Algorithm, graph_hash
from tff_adaptive.errors import UserError
from tff_adaptive.learning.client_work import ClientWork
from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.learning.traced import Trace
from tff_adaptive.runtime import executor, graphs
from tff_adaptive.runtime.functions import Function
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.objectives import loss_for
from tff_adaptive.tasks.wiring import wire

layers = tf.keras.layers


def test_a_call_starts_from_the_weights_as_they_were_and_changes_none():
    weight = tf.Variable([1.0, 2.0])
    function = Function(lambda x: weight.assign_add(x) + 0, tf.TensorSpec([2]))
    before, step = function.at_present_weights(), np.float32([10, 10])
    weight.assign_add([2.0, 2.0])
    assert [before(step)[0].tolist() for _ in range(2)] == [[11, 12]] * 2
    assert function.at_present_weights()(step)[0].tolist() == [13, 14]
    assert weight.numpy().tolist() == [3, 4]


def test_weights_are_fed_in_place_and_an_embedding_copies_none():
    table = tf.Variable(np.arange(20_000, dtype=np.float32).reshape(-1, 2))
    function = Function(lambda rows: tf.gather(table, rows), tf.TensorSpec([None], tf.int32))
    graph = function.graph()
    assert len(graph.definition) < 10_000
    assert np.shares_memory(graphs.aligned(graph.weights[0]), function.graph().weights[0])
    assert graphs.Runner(graph)([np.int32([7, 0])])[0].tolist() == [[14, 15], [0, 1]]

    definition = tf.compat.v1.GraphDef.FromString(graph.definition)
    assert "ResourceGather" in {node.op for node in graph_hash.nodes_of(definition)}
    executor.look_up_without_copying(definition)
    assert "ResourceGather" not in {node.op for node in graph_hash.nodes_of(definition)}


def test_a_lookup_table_is_refused():
    lookup = layers.IntegerLookup(vocabulary=[5, 7])
    with pytest.raises(UserError, match="lookup table"):
        Function(lookup, tf.TensorSpec([None], tf.int64))


def test_a_clients_frozen_weights_start_as_the_broadcast(local_context, on_stock_tff):
    task, frozen = Classification(("a", "b")), layers.Dense(2, use_bias=False, trainable=False)
    model = tf.keras.Sequential([layers.Input(3), layers.Dense(4, use_bias=False), frozen])
    trace = Trace(wire(model, task, (3,)), loss_for(task, None, (3,)))
    algorithm = Algorithm(tff.learning.optimizers.build_sgdm(1.0))
    train = ClientWork(trace.model_fn, algorithm, ArrayFeed(np.float32, 0, 1), 0, False).train

    (graph,) = graph_hash.graphs_of(train)
    nodes = {node.name: node for node in graph.node}
    starts = [nodes[n.input[1]].op for n in graph.node if n.op == "AssignVariableOp"]
    assert starts.count("Placeholder") == 1

    x, y, key = np.float32([[1, 2, 3]]), np.int32([1]), np.int64([0, 1])
    with tf.GradientTape() as tape:
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x))
    given = dict(x=x, y=y, shuffle_key=key, model_key=key)
    for name, spec in tff.structure.to_elements(train.type_signature.parameter[3])[4:]:
        given[name] = [np.zeros(part.shape, part.dtype) for part in spec]
    arguments = {"clock_offset": 0}, 1.0, [[each] for each in model.get_weights()], given
    with on_stock_tff():
        on_stock = train(*arguments)
    wanted = tape.gradient(loss, model.trainable_weights)
    for result, *_ in (on_stock, train(*arguments)):
        np.testing.assert_allclose(result.update, wanted, atol=1e-5)
