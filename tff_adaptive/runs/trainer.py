"""The five steps of a round, for one population, model and privacy plan."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow_federated as tff

from tff_adaptive.aggregation.private import with_keys
from tff_adaptive.data.population import Clients
from tff_adaptive.errors import DIVERGED, UserError
from tff_adaptive.keys import derive_key, generator
from tff_adaptive.learning import kept
from tff_adaptive.learning.averaging import averaged
from tff_adaptive.participation.fleet import Fleet, Outcome
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.features import FrozenFeatures
from tff_adaptive.runs.planning import mask_bounds
from tff_adaptive.runs.round_metrics import RoundMetrics
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.traffic import Newcomers
from tff_adaptive.runtime.choice import running_on
from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.secagg.session import RoundAbandoned
from tff_adaptive.store.checkpoints import Progress


class ClientKeys(NamedTuple):
    """All that a client is told beside the model: its own keys, and how many were sampled."""

    client: int
    shuffle_key: np.ndarray
    model_key: np.ndarray
    aggregation_key: np.ndarray
    sampled: int


@dataclasses.dataclass(frozen=True, eq=False)
class ClientInputs:
    """Turns a client's keys into what `ArrayFeed` takes. It holds no secret."""

    clients: Clients
    features: FrozenFeatures | None = None
    is_numbered: bool = False

    @staticmethod
    def of(setup: Setup) -> "ClientInputs":
        keeps_state = setup.own_algorithm.next_client_state is not None
        return ClientInputs(setup.population.train, setup.features, keeps_state)

    def __call__(self, keys: ClientKeys) -> Any:
        x, y = self.clients.examples(keys.client)
        of_silo = {}
        if self.clients.units is not None:
            start = self.clients.offsets[keys.client]
            of_silo = {"silo": keys.client, "units": self.clients.units[start : start + len(y)]}
        return collections.OrderedDict(
            of_silo,
            x=x if self.features is None else self.features.of_client(keys.client, x),
            y=y,
            shuffle_key=keys.shuffle_key,
            model_key=keys.model_key,
            ticket=collections.OrderedDict(key=keys.aggregation_key, asked=np.int32(keys.sampled)),
            **({"client": np.int32(keys.client)} if self.is_numbered and not of_silo else {}),
        )


class Round(NamedTuple):
    """A finished round."""

    state: Any
    outcome: Outcome
    metrics: RoundMetrics
    seconds: float


class Selection:
    """A round's outcome follows from its number and the run's secret, and never from any data.

    A sampler that counts participations therefore needs no checkpoint: its counters are rebuilt by
    playing the earlier rounds' selection again.
    """

    def __init__(self, plan: PrivacyPlan, fleet: Fleet, secret: bytes, scope: str) -> None:
        self._plan, self._fleet, self._secret, self._scope = plan, fleet, secret, scope
        self._cohorts, self._played = plan.cohorts(secret, scope), 0

    def outcome(self, number: int) -> Outcome:
        """Returns the outcome of round `number`, counted from 1."""
        if self._cohorts.has_memory:
            if number <= self._played:
                self._cohorts, self._played = self._plan.cohorts(self._secret, self._scope), 0
            for earlier in range(self._played + 1, number):
                self._play(earlier)
        return self._play(number)

    def _play(self, number: int) -> Outcome:
        self._played = number
        rng = generator(derive_key(self._secret, self._scope, "devices", number))
        outcome = self._fleet.play(number - 1, self._cohorts.sample(number), rng)
        self._cohorts.did_not_start(outcome.unavailable)
        return outcome


def selection_of(setup: Setup) -> Callable[[int], Outcome]:
    """Returns the function from a round's number to its clients, and what becomes of them."""
    schedule = setup.schedule
    return Selection(schedule.plan, schedule.fleet, setup.secret, setup.record.scope).outcome


class Trainer:
    """Runs rounds. Each follows from the state, its number and the keys, so it can be replayed.

    Args:
      inputs: Loads a client's input, for a setup whose feed was changed.
      select: Gives a round's clients from its number, in place of `selection_of(setup)`.
    """

    def __init__(
        self,
        setup: Setup,
        inputs: Callable[[ClientKeys], Any] | None = None,
        select: Callable[[int], Outcome] | None = None,
    ) -> None:
        self._select = select or selection_of(setup)
        self._setup, self.process = setup, setup.process
        self._newcomers = Newcomers(select or selection_of(setup), len(setup.population.train))
        self._inputs = inputs or ClientInputs.of(setup)

    @contextlib.contextmanager
    def running(self, say: Callable[[str], None]) -> Iterator[None]:
        """Opens the run's runtime, within which the other methods are called."""
        with running_on(self._setup.config.runtime, mask_bounds(self._setup.schedule.plan), say):
            yield

    def start(self) -> Progress:
        """Returns the progress before round 1, with the model's present weights."""
        model = self._setup.model
        weights = tff.learning.models.ModelWeights(
            [variable.numpy() for variable in model.trainable_variables],
            [variable.numpy() for variable in model.non_trainable_variables],
        )
        state = self.process.initialize()._replace(global_model_weights=weights)
        return Progress(0, state, list(weights.trainable), {})

    def advance(self, progress: Progress) -> tuple[Round, Progress]:
        """Runs the next round, and averages its weights into those to export."""
        number = progress.round + 1
        played = self.round(progress.state, number)
        latest = played.state.global_model_weights.trainable
        if not all(np.isfinite(weight).all() for weight in latest):
            raise UserError(
                f"{DIVERGED} in round {number}: the weights are no longer finite. Lower "
                "--server_learning_rate or --client_learning_rate."
            )
        weights = averaged(self._setup.config.server, progress.weights, latest, number)
        return played, dataclasses.replace(
            progress, round=number, state=played.state, weights=weights
        )

    def round(self, state: Any, number: int) -> Round:
        """Runs round `number`, counted from 1."""
        began = time.perf_counter()
        plan, outcome = self._setup.schedule.plan, self._select(number)
        sampled, reported, dropped = map(len, (outcome.asked, outcome.reported, outcome.dropped))
        keys = [self._client_keys(number, int(each), sampled) for each in outcome.reported]
        if self._setup.has_private_aggregator:
            server_keys = self._noise_key("noise", number), self._key("public", number)
            state = state._replace(aggregator=with_keys(state.aggregator, *server_keys))

        whole, state = state, kept.of_cohort(state, outcome.reported)
        abandoned = plan.abandons(reported + dropped, reported)
        if not abandoned:
            try:
                state, measured = self.process.next(state, Cohort(self._inputs, keys, dropped))
            except RoundAbandoned:
                abandoned = True
        if abandoned:  # It still adds noise, is charged, and is never retried.
            state, measured = self.process.next(state, Cohort(self._inputs, []))
        sent_once = self._setup.schedule.traffic.download.sent_once
        new = self._newcomers.count(number, outcome) if sent_once else 0
        metrics = RoundMetrics.of(self._setup, measured, outcome, abandoned, new)
        return Round(kept.rejoined(state, whole), outcome, metrics, time.perf_counter() - began)

    def conclude(self) -> dict[str, Any]:
        """Is called once the model has its final weights. Returns entries for the summary."""
        return {}

    def _key(self, *purpose: str | int) -> np.ndarray:
        return derive_key(self._setup.secret, self._setup.record.scope, *purpose)

    def _noise_key(self, *purpose: str | int) -> np.ndarray:
        if not self._setup.schedule.plan.is_private:
            return self._key(*purpose)
        return derive_key(self._setup.secret, self._setup.record.noise_scope, *purpose)

    def _client_keys(self, number: int, client: int, sampled: int) -> ClientKeys:
        shuffle, model = (self._key(use, number, client) for use in ("shuffling", "dropout"))
        if self._setup.schedule.plan.silos:  # Its units' sampling and its noise follow from this.
            shuffle = self._noise_key("silo", number, client)
        aggregation = self._noise_key("aggregation", number, client)
        return ClientKeys(client, shuffle, model, aggregation, sampled)
