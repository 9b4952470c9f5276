"""Canary clients in the real round. Only what they send differs from any other client."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.audit.statistics.cosines import direction
from tff_adaptive.config.config import Config
from tff_adaptive.data.population import Population
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.runs.trainer import ClientInputs, ClientKeys

OrderedDict = collections.OrderedDict
# A canary's update is this many clip norms long, so that a clip that fails shows.
OVERSIZE = 10


def with_canaries(population: Population, count: int) -> Population:
    """Appends clients without examples, for the plan, the sampler and the devices to count.

    Devices go by name, and the user's file has no rows for canaries. So each takes the name, and
    with it the kind of device, of a real client.
    """
    real = population.train
    namesakes = real.ids[np.arange(count) * len(real) // count]
    train = dataclasses.replace(
        real,
        offsets=np.pad(real.offsets, (0, count), "edge"),
        ids=np.concatenate([real.ids, namesakes]),
    )
    return dataclasses.replace(population, train=train)


def instrumented(
    config: Config, population: Population, algorithm: Algorithm, feed: ArrayFeed
) -> tuple[Algorithm, ArrayFeed]:
    """Lets canaries send their updates, and has the server keep each round's noised mean."""
    weighted = isinstance(algorithm.aggregator, tff.aggregators.WeightedAggregationFactory)
    sizes = population.train.sizes
    weight = float(np.median(sizes[sizes > 0])) if weighted else 1.0
    return (
        dataclasses.replace(algorithm, server_optimizer=_Recording(algorithm.server_optimizer)),
        _CanaryFeed(**vars(feed), weight=weight, usual_clip_norm=config.privacy.clip_norm),
    )


def release_in(state: Any) -> np.ndarray:
    """Returns the last round's noised mean: all that the server's step was given."""
    return flat(state.finalizer["release"])


def flat(tensors: Any) -> np.ndarray:
    """Joins a model's trainable weights, or an update of them, in the order of a direction."""
    return np.concatenate([np.ravel(tensor) for tensor in tensors]).astype(np.float32)


@dataclasses.dataclass(frozen=True, eq=False)
class CanaryInputs:
    """Adds to each client's input a canary's direction, which is empty for any other client."""

    ordinary: ClientInputs
    canary_keys: Sequence[np.ndarray]
    dimension: int

    def __call__(self, keys: ClientKeys) -> Any:
        number = keys.client - (len(self.ordinary.clients) - len(self.canary_keys))
        canary = np.zeros(0, np.float32)
        if number >= len(self.canary_keys):  # A stand-in: a canary's empty data, and no direction.
            keys = keys._replace(client=keys.client - len(self.canary_keys))
        elif number >= 0:
            canary = direction(self.canary_keys[number], self.dimension)
        return OrderedDict(self.ordinary(keys), canary=canary)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CanaryFeed(ArrayFeed):
    """`weight` is a canary's in the mean. `usual_clip_norm` sizes it where none is broadcast."""

    weight: float
    usual_clip_norm: float

    def input_fields(self, batch_spec: Any) -> OrderedDict[str, Any]:
        canary = tff.TensorType(np.float32, [None])
        return OrderedDict(super().input_fields(batch_spec), canary=canary)

    def finish(self, client_input: Any, update: Any, weight: Any, clip_norm: Any) -> Any:
        def as_canary() -> Any:
            norm = tf.where(tf.math.is_finite(clip_norm), clip_norm, self.usual_clip_norm)
            sizes = [part.shape.num_elements() for part in update]
            parts = zip(
                tf.split(OVERSIZE * norm * client_input["canary"], sizes), update, strict=True
            )
            shaped = [tf.cast(tf.reshape(part, like.shape), like.dtype) for part, like in parts]
            return shaped, tf.constant(self.weight)

        return tf.cond(tf.size(client_input["canary"]) > 0, as_canary, lambda: (update, weight))


class _Recording(tff.learning.optimizers.Optimizer):
    """A server optimizer whose state also holds its last gradient."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def initialize(self, specs: Any) -> Any:
        zeros = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), specs)
        return OrderedDict(optimizer=self._optimizer.initialize(specs), release=zeros)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        inner, weights = self._optimizer.next(state["optimizer"], weights, gradients)
        return OrderedDict(optimizer=inner, release=gradients), weights
