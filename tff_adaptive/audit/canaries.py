"""Canary clients in the real round. Only what they send differs from any other client."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.aggregation.vectors import Flattener
from tff_adaptive.datasets.population import Clients, Population
from tff_adaptive.learning.traced import Trace
from tff_adaptive.participation.fleet import Outcome
from tff_adaptive.privacy.audit_cosines import direction
from tff_adaptive.runs.config import Config
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import Round, Ticket, Trainer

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


class _CanaryTicket(NamedTuple):
    """`key` gives a canary's direction, and is None for a real client."""

    ordinary: Ticket
    key: np.ndarray | None
    length: float


@dataclasses.dataclass(frozen=True, eq=False)
class _CanaryInputs:
    ordinary: Callable[[Ticket], Any]
    dimension: int

    def __call__(self, ticket: _CanaryTicket) -> Any:
        canary = np.zeros(0, np.float32)
        if ticket.key is not None:
            canary = direction(ticket.key, self.dimension) * np.float32(ticket.length)
        ordinary = self.ordinary(ticket.ordinary)
        return OrderedDict(ordinary=ordinary, ticket=ordinary["ticket"], canary=canary)


class CanaryTrainer(Trainer):
    """Trains a population from `with_canaries`. A round's figures gain `release`, its noised mean.

    That mean is what the guarantee is proved for, and all that the server's step is given.
    """

    def __init__(self, ready: Setup, canaries: int) -> None:
        clients, model = ready.population.train, ready.trace.model
        self.first_canary = len(clients) - canaries
        self.dimension = sum(weight.shape.num_elements() for weight in model.trainable_weights)
        self._clip_norm = ready.schedule.plan.clip_norm
        super().__init__(
            ready.config, clients, ready.trace, ready.schedule, ready.secret, ready.record.scope
        )
        self.canary_keys = [self._key("canary", number) for number in range(canaries)]
        self._inputs = _CanaryInputs(self._inputs, self.dimension)  # type: ignore[assignment]

    def round(self, state: Any, number: int) -> Round:
        if not self._weighted:
            self._clip_norm = float(state.aggregator["clip_norm"])
        return super().round(state, number)

    def _ticket(self, number: int, client: int, asked: int) -> Any:
        key = self.canary_keys[client - self.first_canary] if client >= self.first_canary else None
        ordinary = super()._ticket(number, client, asked)
        return _CanaryTicket(ordinary, key, OVERSIZE * self._clip_norm)

    def _client_work(
        self, config: Config, clients: Clients, trace: Trace
    ) -> tff.templates.MeasuredProcess:
        weight = np.median(clients.sizes[: self.first_canary]) if self._weighted else 1
        return _sending_canaries(super()._client_work(config, clients, trace), float(weight))

    def _aggregator(
        self, config: Config, update_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        return _showing_its_result(super()._aggregator(config, update_type))

    def _figures(self, metrics: Any, outcome: Outcome, abandoned: bool) -> dict[str, Any]:
        ordinary, mean = metrics["aggregator"]
        figures = super()._figures({**metrics, "aggregator": ordinary}, outcome, abandoned)
        return figures | {"release": flat(mean)}


def flat(tensors: Any) -> np.ndarray:
    """Joins a model's trainable weights, or an update of them, in the order of a direction."""
    return np.concatenate([np.ravel(tensor) for tensor in tensors]).astype(np.float32)


def _sending_canaries(
    work: tff.templates.MeasuredProcess, weight: float
) -> tff.templates.MeasuredProcess:
    """Wraps client work so that an input's `canary`, unless it is empty, replaces the update."""
    state_type, weights_type, ordinary_type = work.next.type_signature.parameter
    canary_type = tff.TensorType(np.float32, [None])
    input_type = OrderedDict(
        ordinary=ordinary_type.member, ticket=ordinary_type.member.ticket, canary=canary_type
    )
    flattener = Flattener(weights_type.member.trainable)

    @tff.tensorflow.computation
    def swap(result: Any, canary: tf.Tensor) -> Any:
        is_canary = tf.size(canary) > 0
        update = tf.cond(is_canary, lambda: canary, lambda: flattener.flatten(result.update))
        return tff.learning.templates.ClientResult(
            flattener.restore(update), tf.where(is_canary, weight, result.update_weight)
        )

    @tff.federated_computation(state_type, weights_type, tff.FederatedType(input_type, tff.CLIENTS))
    def next_round(state: Any, weights: Any, inputs: Any) -> Any:
        done = work.next(state, weights, inputs.ordinary)
        result = tff.federated_map(swap, (done.result, inputs.canary))
        return tff.templates.MeasuredProcessOutput(done.state, result, done.measurements)

    return tff.templates.MeasuredProcess(work.initialize, next_round, next_is_multi_arg=True)


def _showing_its_result(
    aggregator: tff.templates.AggregationProcess,
) -> tff.templates.AggregationProcess:
    @tff.federated_computation(*aggregator.next.type_signature.parameter)
    def next_round(state: Any, value: Any, third: Any) -> Any:
        done = aggregator.next(state, value, third)
        measurements = tff.federated_zip((done.measurements, done.result))
        return tff.templates.MeasuredProcessOutput(done.state, done.result, measurements)

    return tff.templates.AggregationProcess(aggregator.initialize, next_round)
