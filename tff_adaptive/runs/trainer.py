"""The five steps of a round, for one population, model and privacy plan."""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np
import tensorflow_federated as tff

from tff_adaptive.aggregation.private import build_private_aggregator, with_keys
from tff_adaptive.aggregation.weighted_mean import build_weighted_mean
from tff_adaptive.datasets.population import Clients
from tff_adaptive.keys import derive_key, generator
from tff_adaptive.learning import recipes
from tff_adaptive.learning.client_work import build_fed_work
from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.learning.keyed import build_keyed_process
from tff_adaptive.learning.traced import Trace
from tff_adaptive.participation.fleet import Outcome
from tff_adaptive.runs.config import Config
from tff_adaptive.runs.planning import Schedule
from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.secagg.session import RoundAbandoned


class Ticket(NamedTuple):
    """All that a client is told beside the model: its own keys, and how many were asked."""

    client: int
    shuffle_key: np.ndarray
    model_key: np.ndarray
    aggregation_key: np.ndarray
    asked: int


@dataclasses.dataclass(frozen=True, eq=False)
class ClientInputs:
    """Turns a ticket into what `ArrayFeed` takes. It holds no secret."""

    clients: Clients

    def __call__(self, ticket: Ticket) -> Any:
        x, y = self.clients.examples(ticket.client)
        return collections.OrderedDict(
            x=x,
            y=y,
            shuffle_key=ticket.shuffle_key,
            model_key=ticket.model_key,
            ticket=collections.OrderedDict(key=ticket.aggregation_key, asked=ticket.asked),
        )


class Round(NamedTuple):
    """A finished round. `figures` are flat and by name."""

    state: Any
    outcome: Outcome
    figures: dict[str, Any]


class Trainer:
    """Runs rounds. Each follows from the state, its number and the keys, so it can be replayed.

    Args:
      secret: The run's secret.
      scope: A hash of all that shapes the result. Two different runs with one secret must share
        neither noise, which would cancel, nor cohorts, whose secrecy the accounting counts on.
    """

    def __init__(
        self,
        config: Config,
        clients: Clients,
        trace: Trace,
        schedule: Schedule,
        secret: bytes,
        scope: str,
    ) -> None:
        self._schedule, self._model = schedule, trace.model
        self._secret, self._scope = secret, scope
        self._inputs = ClientInputs(clients)
        self._weighted = config.client.client_weighting == "examples"

        work = self._client_work(config, clients, trace)
        update_type = work.next.type_signature.parameter[1].member.trainable
        server = recipes.server_optimizer(config.server, schedule.plan.rounds)
        self.process = build_keyed_process(work, self._aggregator(config, update_type), server)

    def _aggregator(
        self, config: Config, update_type: tff.Type
    ) -> tff.templates.AggregationProcess:
        if self._weighted:
            return build_weighted_mean(config.privacy, update_type)
        return build_private_aggregator(self._schedule.plan).create_keyed(update_type)

    def _client_work(
        self, config: Config, clients: Clients, trace: Trace
    ) -> tff.templates.MeasuredProcess:
        settings = config.client
        return build_fed_work(
            trace.model_fn,
            recipes.client_optimizer(settings),
            ArrayFeed(clients.x.dtype, settings.batch_size, settings.client_epochs),
            settings.steps_per_round if settings.bound_clock == "global" else 0,
            self._weighted,
        )

    def initial_state(self) -> Any:
        """Returns the state before round 1, with the model's present weights."""
        state = self.process.initialize()
        weights = tff.learning.models.ModelWeights(
            [variable.numpy() for variable in self._model.trainable_variables],
            [variable.numpy() for variable in self._model.non_trainable_variables],
        )
        return state._replace(global_model_weights=weights)

    def round(self, state: Any, number: int) -> Round:
        """Runs round `number`, counted from 1."""
        plan, fleet = self._schedule.plan, self._schedule.fleet
        asked = plan.sample(self._key("sampling", number))
        outcome = fleet.play(number - 1, asked, generator(self._key("devices", number)))
        reported, dropped = len(outcome.reported), len(outcome.dropped)
        tickets = [self._ticket(number, int(client), len(asked)) for client in outcome.reported]
        if not self._weighted:
            keys = self._key("noise", number), self._key("public", number)
            state = state._replace(aggregator=with_keys(state.aggregator, *keys))

        abandoned = plan.abandons(reported + dropped, reported)
        if not abandoned:
            try:
                state, metrics = self.process.next(state, Cohort(self._inputs, tickets, dropped))
            except RoundAbandoned:
                abandoned = True
        if abandoned:  # It still adds noise, is charged, and is never retried.
            state, metrics = self.process.next(state, Cohort(self._inputs, []))
        return Round(state, outcome, self._figures(metrics, outcome, abandoned))

    def _key(self, *purpose: str | int) -> np.ndarray:
        return derive_key(self._secret, self._scope, *purpose)

    def _ticket(self, number: int, client: int, asked: int) -> Ticket:
        shuffle, model, aggregation = (
            self._key(use, number, client) for use in ("shuffling", "dropout", "aggregation")
        )
        return Ticket(client, shuffle, model, aggregation, asked)

    def _figures(self, metrics: Any, outcome: Outcome, abandoned: bool) -> dict[str, Any]:
        work, aggregator = metrics["client_work"], metrics["aggregator"]
        upload, download = self._schedule.traffic.of_round(
            len(outcome.reported), len(outcome.dropped)
        )
        figures = {
            "train_loss": work["train"]["loss"],
            "train_accuracy": work["train"]["accuracy"],
            "clients": len(outcome.reported),
            "non_finite_clients": work["non_finite_clients"],
            "upload_bytes": upload,
            "download_bytes": download,
        }
        if figures["clients"] and not abandoned:
            figures |= work["optimizer"]
        if self._schedule.plan.secure_aggregation:
            figures["abandoned"] = abandoned
        if self._weighted:
            if "clipping_norm" in aggregator:
                figures["clip_norm"] = aggregator["clipping_norm"]
                figures["clipped_fraction"] = aggregator["clipped_count"] / max(
                    figures["clients"], 1
                )
            return figures
        private, exact = dict(aggregator["private"]), aggregator["unprotected"]
        if "clipped_fraction" in private:
            private["noised_clipped_fraction"] = private.pop("clipped_fraction")
        if self._schedule.plan.compression_bits:
            saved = exact["upload_bytes"] - exact["entropy_coded_bytes"]
            figures["entropy_coded_upload_bytes"] = upload - saved
        return (
            figures | private | {name: exact[name] for name in ("update_norm", "clipped_fraction")}
        )
