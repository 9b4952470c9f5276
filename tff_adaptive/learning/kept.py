"""What clients keep between rounds: a table with a row for each client that has taken part.

A TFF process has no state at the clients. So a simulation holds the table in the process's state,
each client reads only its own row, and no part of an algorithm sees the rest. A real site holds
its row itself.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

graph = tff.tensorflow.computation
# The clients' numbers, then one tensor for each part of a row. All have the rows as first axis.
Table = Sequence[Any]


def empty(specs: Sequence[tf.TensorSpec]) -> Table:
    """Returns a table without rows, whose type leaves their number open."""
    return [
        tf.compat.v1.placeholder_with_default(tf.zeros([0, *s.shape], s.dtype), [None, *s.shape])
        for s in (tf.TensorSpec((), tf.int32), *specs)
    ]


def row(table: Table, client: tf.Tensor, first: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns a client's row, or `first` if it has none yet."""
    places = tf.where(tf.equal(table[0], client))[:, 0]
    found = tf.cond(
        tf.size(places) > 0,
        lambda: [tf.gather(column, places[0]) for column in table[1:]],
        lambda: list(map(tf.identity, first)),
    )
    pairs = zip(tf.nest.flatten(found), first, strict=True)
    return [tf.ensure_shape(part, like.shape) for part, like in pairs]


def as_table(client: tf.Tensor, parts: Sequence[tf.Tensor]) -> Table:
    """Returns what a client hands back: a table of its one row."""
    return [each[None] for each in (client, *parts)]


def stored(state: Any, rows: Any) -> Any:
    """Returns the `state` at the server, with the clients' new `rows` in its table."""

    def store(state: Any, new: Table) -> Any:
        old = state["kept"]
        is_replaced = tf.reduce_any(tf.equal(old[0][:, None], new[0]), 1)
        places, pairs = tf.where(~is_replaced)[:, 0], zip(old, new, strict=True)
        table = [tf.concat([tf.gather(a, places), b], 0) for a, b in pairs]
        return collections.OrderedDict(state, kept=table)

    return tff.federated_map(graph(store), (state, _stacked(rows)))


def _stacked(rows: Any) -> Any:
    """Joins the clients' tensors along their first axis, at the server."""
    members = list(rows.type_signature.member)
    joined = tff.to_type([tff.TensorType(t.dtype, [None, *t.shape[1:]]) for t in members])

    def join(first: Any, second: Any) -> list[tf.Tensor]:
        return [tf.concat(pair, 0) for pair in zip(first, second, strict=True)]

    nothing = graph(lambda: [tf.zeros([0, *t.shape[1:]], t.dtype) for t in members])
    accumulate, merge = graph(join, joined, rows.type_signature.member), graph(join, joined, joined)
    return tff.federated_aggregate(rows, nothing(), accumulate, merge, graph(lambda x: x, joined))


def of_cohort(state: Any, clients: np.ndarray) -> Any:
    """Returns a process's state with only these clients' rows, so that no others reach a worker."""
    if (table := state.client_work.get("kept")) is None:
        return state
    chosen = np.isin(table[0], clients)
    return _with_table(state, [column[chosen] for column in table])


def rejoined(state: Any, before: Any) -> Any:
    """Undoes `of_cohort` after a round. `before` is the whole state from before it."""
    if (new := state.client_work.get("kept")) is None:
        return state
    old = before.client_work["kept"]
    clients, table = np.union1d(old[0], new[0]), []
    for earlier, later in zip(old, new, strict=True):
        column = np.empty((len(clients), *earlier.shape[1:]), earlier.dtype)
        column[np.searchsorted(clients, old[0])] = earlier
        column[np.searchsorted(clients, new[0])] = later
        table.append(column)
    return _with_table(state, table)


def _with_table(state: Any, table: Table) -> Any:
    return state._replace(client_work=collections.OrderedDict(state.client_work, kept=table))
