"""The models that clients keep for themselves, under an algorithm with `personal_weights`."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from tff_adaptive.data.population import Clients
from tff_adaptive.files import replacing
from tff_adaptive.learning import parts
from tff_adaptive.learning.constraints import apply_constraints
from tff_adaptive.runs.setup import Setup
from tff_adaptive.store import layout
from tff_adaptive.store.checkpoints import Progress


def models(setup: Setup, progress: Progress) -> dict[str, list[np.ndarray]]:
    """Returns the trainable weights of each client that has taken part, by its name."""
    if setup.own_algorithm.personal_weights is None:
        return {}
    numbers, *columns = progress.state.client_work["kept"]
    shapes, like = setup.memory.shapes.client, list(map(tf.constant, progress.weights))
    columns = columns[-len(tf.nest.flatten(shapes)) :]  # A silo's optimizer comes before them.
    rules = [variable.constraint for variable in setup.model.trainable_variables]
    found = {}
    for place, number in enumerate(numbers):
        state = tf.nest.pack_sequence_as(shapes, [tf.constant(c[place]) for c in columns])
        weights = parts.personal_weights(setup.own_algorithm, state, like)
        name = str(setup.population.train.ids[number])
        found[name] = list(map(np.asarray, apply_constraints(weights, rules)))
    return found


def turns(
    setup: Setup, progress: Progress, clients: Clients, rows: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yields `Evaluator`'s groups for these rows: each client's, with its own model if it has one.

    The caller restores the model's weights afterwards.
    """
    own, variables = models(setup, progress), setup.model.trainable_variables
    shared, bounds = [v.numpy() for v in variables], np.searchsorted(rows, clients.offsets).tolist()
    for name, start, stop in zip(clients.ids.tolist(), bounds, bounds[1:], strict=False):
        if own and start < stop:
            for variable, weight in zip(variables, own.get(name, shared), strict=True):
                variable.assign(weight)
        yield start, stop


def write(path: Path, setup: Setup, progress: Progress) -> None:
    """Writes them for their owner alone: a whole client's model has had no noise."""
    if own := models(setup, progress):
        layers = zip(*own.values(), strict=True)
        archive = io.BytesIO()
        weights = {f"weight_{number}": np.stack(each) for number, each in enumerate(layers)}
        np.savez(archive, client_ids=np.array(list(own)), **weights)
        with replacing(path / layout.PERSONAL, mode=0o600) as temporary:
            temporary.write_bytes(archive.getbuffer())
