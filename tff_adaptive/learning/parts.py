"""Runs an algorithm's client-side functions, and holds them to what the guarantee assumes.

Each function must see only its own client and the broadcast, and keep nothing but that client's
state. TensorFlow ops that reach outside the graph could carry one client's data into another's
update, so they are refused.
"""

import collections
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_adaptive import graph_hash, tf_internals, user_code
from tff_adaptive.errors import UserError
from tff_adaptive.learning.algorithm import PARTS, STATE_PARTS, Algorithm

Tensors = list[tf.Tensor]
# Stateful in TensorFlow's eyes, but they keep nothing from one client for the next.
_HARMLESS = (
    *("Assert", "Print", "CheckNumerics", "If", "While", "Case", "StatefulPartitionedCall"),
    *("Random", "TruncatedNormal", "Multinomial", "StatelessRandom"),
)


@dataclasses.dataclass(frozen=True)
class Client:
    """What a part is given as `client`. `Algorithm` describes the attributes."""

    weights: Tensors
    broadcast_weights: Tensors
    clip_norm: tf.Tensor
    gradient_at: Callable[[Sequence[tf.Tensor]], Tensors]
    seed: Callable[[], tf.Tensor]
    state: Any = ()
    server_state: Any = ()
    mean_gradient: Tensors | None = None
    clip_factor: Any = 1.0


@dataclasses.dataclass(frozen=True)
class Server:
    """What `next_server_state` is given. All of it has had its noise, or is public."""

    mean_update: Tensors
    second_mean: Tensors
    fraction: tf.Tensor


class StateShapes(NamedTuple):
    """Structures of `TensorSpec`, which are empty where the algorithm has no such state."""

    server: Any
    broadcast: Any
    client: Any


def seeds(key: Callable[[], tf.Tensor], step: tf.Tensor | int) -> Callable[[], tf.Tensor]:
    """Returns a function that gives a new seed at each call, for each key and step."""
    calls = itertools.count(1)
    return lambda: tf.random.stateless_uniform(
        [2], key() - tf.stack([tf.cast(step, tf.int64), next(calls)]), None, None, tf.int64
    )


def step_gradient(algorithm: Algorithm, gradient: Sequence[Any], client: Client) -> Tensors:
    """Returns the gradient that the client's optimizer is to follow."""
    gradient = dense(gradient, client.weights)
    if algorithm.gradient_transform is not None:
        given = _call(algorithm, "gradient_transform", client, gradient)
        gradient = _like(algorithm, "gradient_transform", given, gradient)
    if algorithm.client_penalty is not None:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(client.weights)
            given = _call(
                algorithm, "client_penalty", client, client.weights, client.broadcast_weights
            )
            penalty = _scalar(algorithm, "client_penalty", given)
        more = dense(tape.gradient(penalty, client.weights), client.weights)
        gradient = [a + b for a, b in zip(gradient, more, strict=True)]
    return gradient


def transformed_update(algorithm: Algorithm, update: Tensors, client: Client) -> Tensors:
    """Returns the update to send. It is not finite if the transform gave it another shape."""
    if algorithm.update_transform is None:
        return update
    given = _call(algorithm, "update_transform", client, update)
    return _like(algorithm, "update_transform", given, update)


def scalars(algorithm: Algorithm, update: Tensors, client: Client) -> Any:
    """Returns the algorithm's own scalars for one client, by name."""
    given = _call(algorithm, "client_scalars", client, update)
    if not isinstance(given, Mapping) or not all(str(name).isidentifier() for name in given):
        raise _mistake(algorithm, "client_scalars", 'must return a dictionary like {"norm": x}')
    return collections.OrderedDict(
        (name, _scalar(algorithm, "client_scalars", given[name])) for name in sorted(given)
    )


def start_weights(algorithm: Algorithm, client: Client) -> Tensors:
    given = _blamed(algorithm, "start_weights", client)
    return _like(algorithm, "start_weights", given, client.broadcast_weights)


def second_sum(algorithm: Algorithm, client: Client) -> Tensors:
    if algorithm.second_sum is None:
        return []
    return _like(algorithm, "second_sum", _blamed(algorithm, "second_sum", client), client.weights)


def personal_weights(algorithm: Algorithm, state: Any, like: Tensors) -> Tensors:
    return _like(algorithm, "personal_weights", _blamed(algorithm, "personal_weights", state), like)


def first_state(algorithm: Algorithm, name: str, weights: Tensors) -> Any:
    """Returns what `initial_server_state` or `initial_client_state` gives."""
    return _state(algorithm, name, list(weights)) if getattr(algorithm, name) else ()


def broadcast(algorithm: Algorithm, state: Any) -> Any:
    return _state(algorithm, "broadcast", state) if algorithm.broadcast else state


def next_state(algorithm: Algorithm, name: str, state: Any, view: Client | Server) -> Tensors:
    """Returns what `next_server_state` or `next_client_state` gives, as a flat list."""
    given = _blamed(algorithm, name, state, view)
    try:
        tf.nest.assert_same_structure(given, state, check_types=False)
    except (TypeError, ValueError):
        raise _mistake(algorithm, name, "must keep the structure of the initial state") from None
    return _like(algorithm, name, given, tf.nest.flatten(state))


def _state(algorithm: Algorithm, name: str, argument: Any) -> Any:
    given = _blamed(algorithm, name, argument)
    with user_code.blaming(f"The algorithm's {name}{_place(algorithm, name)} returned no tensors"):
        state = tf.nest.map_structure(tf.convert_to_tensor, given)
    tensors = tf.nest.flatten(state)
    are_fixed = all(t.shape.is_fully_defined() and t.dtype != tf.string for t in tensors)
    if not (tensors and are_fixed):
        raise _mistake(algorithm, name, "must return numbers, in tensors of fixed shapes")
    return state


def state_shapes(algorithm: Algorithm, specs: Sequence[tf.TensorSpec]) -> StateShapes:
    with tf.Graph().as_default():
        weights = _placeholders(list(specs))
        server = first_state(algorithm, "initial_server_state", weights)
        client = first_state(algorithm, "initial_client_state", weights)
        states = StateShapes(server, broadcast(algorithm, server), client)
    return tf.nest.map_structure(lambda t: tf.TensorSpec(t.shape, t.dtype), states)


def _placeholders(specs: Any) -> Any:
    return tf.nest.map_structure(lambda s: tf.compat.v1.placeholder(s.dtype, s.shape), specs)


def dense(gradient: Sequence[Any], weights: Sequence[Any]) -> Tensors:
    """Returns plain tensors, with zeros for a weight that has no gradient."""
    pairs = zip(gradient, weights, strict=True)
    # An embedding's sparse gradient loses its static shape in the conversion.
    return [
        tf.zeros_like(w) if part is None else tf.ensure_shape(tf.convert_to_tensor(part), w.shape)
        for part, w in pairs
    ]


def checked_graphs(algorithm: Algorithm, specs: Sequence[tf.TensorSpec]) -> list[Any]:
    """Traces each part alone and returns the graphs. Refuses a part that reaches outside."""
    graphs, shapes = [], state_shapes(algorithm, specs)
    for name in (name for name in (*PARTS, *STATE_PARTS) if getattr(algorithm, name) is not None):
        graph = _traced_alone(algorithm, name, specs, shapes)
        for op in sorted({node.op for node in graph_hash.nodes_of(graph)}):
            definition = tf_internals.op_definition(op)
            is_stateful = definition is not None and definition.is_stateful
            if "PyFunc" in op or "File" in op or (is_stateful and not op.startswith(_HARMLESS)):
                raise _mistake(
                    algorithm,
                    name,
                    f"uses the op {op}, which could carry data from one client to another. Use "
                    "TensorFlow's own tensor ops",
                )
        graphs.append(graph)
    return graphs


def _traced_alone(
    whole: Algorithm, name: str, specs: Sequence[tf.TensorSpec], shapes: StateShapes
) -> Any:
    algorithm = Algorithm(**{name: getattr(whole, name)}) if name in PARTS else whole

    def run(states: StateShapes, *inputs: Any) -> Any:
        given, weights, sent, clip_norm, key = inputs

        def gradient_at(elsewhere: Sequence[tf.Tensor]) -> Tensors:
            pairs = zip(elsewhere, specs, strict=True)
            return [tf.stop_gradient(tf.ensure_shape(w, spec.shape)) for w, spec in pairs]

        seed = seeds(lambda: key, 0)
        client = Client(
            weights, sent, clip_norm, gradient_at, seed, states.client, states.broadcast
        )
        if name in STATE_PARTS:
            trained = dataclasses.replace(client, mean_gradient=given, clip_factor=clip_norm)
            server = Server(given, sent if whole.second_sum else [], clip_norm)
            return {
                "next_server_state": lambda: next_state(whole, name, states.server, server),
                "next_client_state": lambda: next_state(whole, name, states.client, trained),
                "broadcast": lambda: broadcast(whole, states.server),
                "second_sum": lambda: second_sum(whole, trained),
                "start_weights": lambda: start_weights(whole, client),
                "personal_weights": lambda: personal_weights(whole, states.client, weights),
            }.get(name, lambda: first_state(whole, name, weights))()
        results = step_gradient(algorithm, given, client)
        results = transformed_update(algorithm, results, client)
        return results, scalars(algorithm, results, client) if algorithm.client_scalars else ()

    def refuse_variable(*_: Any, **__: Any) -> None:
        raise ValueError("it creates a variable. Keep state with next_client_state")

    def without_variables(*arguments: Any) -> Any:
        with tf.variable_creator_scope(refuse_variable):
            return run(*arguments)

    scalar, key = tf.TensorSpec(()), tf.TensorSpec((2,), tf.int64)
    # Inside a graph, as in the round, so that tensors made beforehand become constants.
    with tf.Graph().as_default() as graph:
        inputs = _placeholders((shapes, *[list(specs)] * 3, scalar, key))
        traced = tf.function(without_variables, autograph=False).get_concrete_function(*inputs)
        if any(each.dtype == tf.resource for each in traced.captured_inputs):
            raise _mistake(algorithm, name, "uses a variable or table, which clients would share")
        if any(hasattr(each, "numpy") for each in traced.captured_inputs):
            raise _mistake(algorithm, name, "uses a tensor made outside it. Use a NumPy array")
        traced(*inputs)
    return graph.as_graph_def()


def _call(algorithm: Algorithm, name: str, client: Client, *arguments: Tensors) -> Any:
    part = getattr(algorithm, name)
    try:
        parameters = inspect.signature(part).parameters
    except ValueError:
        parameters = {}  # type: ignore[assignment]
    keywords = {"client": client} if "client" in parameters else {}
    return _blamed(algorithm, name, *map(list, arguments), **keywords)


def _blamed(algorithm: Algorithm, name: str, *arguments: Any, **keywords: Any) -> Any:
    # Copies of the lists and dictionaries, so that a part may change those in place.
    arguments = tf.nest.map_structure(lambda leaf: leaf, arguments)
    failure = f"The algorithm's {name}{_place(algorithm, name)} failed"
    with user_code.blaming(failure), tf_internals.comparing_values():
        return getattr(algorithm, name)(*arguments, **keywords)


def _like(algorithm: Algorithm, name: str, given: Any, originals: Tensors) -> Tensors:
    """Refuses a shape that is wrong already when traced. One that turns out wrong becomes NaN."""
    with user_code.blaming(f"The algorithm's {name}{_place(algorithm, name)} returned no tensors"):
        tensors = [tf.convert_to_tensor(each) for each in tf.nest.flatten(given)]
    found, wanted = ([tensor.shape for tensor in each] for each in (tensors, originals))
    if len(found) != len(wanted) or not all(map(tf.TensorShape.is_compatible_with, found, wanted)):
        shapes = [", ".join(map(str, each)) for each in (found, wanted)]
        raise _mistake(algorithm, name, "returns the shapes {}, and must keep {}".format(*shapes))
    return [_with_shape_of(*pair) for pair in zip(tensors, originals, strict=True)]


def _with_shape_of(tensor: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    tensor = tf.cast(tensor, original.dtype)
    if tensor.shape.is_fully_defined():
        return tensor
    rank, wanted = original.shape.rank, original.shape.as_list()
    leading = tf.concat([tf.shape(tensor), tf.fill([rank], -1)], 0)[:rank]
    fits = tf.equal(tf.rank(tensor), rank) & tf.reduce_all(tf.equal(leading, wanted))
    flat = tf.cond(
        fits,
        lambda: tf.reshape(tensor, [-1]),
        lambda: tf.fill([tf.size(original)], tf.constant(float("nan"), original.dtype)),
    )
    return tf.reshape(flat, wanted)


def _scalar(algorithm: Algorithm, name: str, given: Any) -> tf.Tensor:
    with user_code.blaming(f"The algorithm's {name}{_place(algorithm, name)} returned no number"):
        value = tf.cast(tf.convert_to_tensor(given), tf.float32)
    if not value.shape.is_compatible_with(()):
        raise _mistake(algorithm, name, f"must give a scalar, and gives the shape {value.shape}")
    return tf.reshape(value, ())


def _place(algorithm: Algorithm, name: str) -> str:
    return user_code.place_of(getattr(algorithm, name))


def _mistake(algorithm: Algorithm, name: str, words: str) -> UserError:
    return UserError(f"The algorithm's {name}{_place(algorithm, name)} {words}.")
