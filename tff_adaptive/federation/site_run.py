"""A run at a site: the round that the site builds itself, and the results that it keeps."""

import dataclasses
import io
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_federated as tff

from tff_adaptive.console import Console
from tff_adaptive.data.population import Population
from tff_adaptive.data.preprocessing.encoding import count_the_unknown, encoded
from tff_adaptive.evaluation import private_metrics
from tff_adaptive.evaluation.evaluator import Evaluator, Scores
from tff_adaptive.federation import messages, scaling
from tff_adaptive.federation.messages import Reason, Refusal
from tff_adaptive.federation.terms import Judged
from tff_adaptive.federation.wire import Wire
from tff_adaptive.keys import derive_key
from tff_adaptive.models.pretrained.model import has_encoder
from tff_adaptive.problems import warn
from tff_adaptive.runs import outputs, personal, released_metrics
from tff_adaptive.runs.features import features_for
from tff_adaptive.runs.preparation import Prepared
from tff_adaptive.runs.setup import Code, set_up
from tff_adaptive.runs.trainer import ClientInputs, ClientKeys, Trainer
from tff_adaptive.runtime import choice, local
from tff_adaptive.store import layout, logs
from tff_adaptive.store.checkpoints import Progress

# Gives the key for one use of randomness.
Keys = Callable[[str], np.ndarray]
SCORES = "scores.json"
NOISE_ALONE = (
    "A refusal would tell the server so, and this site will send noise alone, at the usual cost. "
    "To keep its budget, stop it now."
)
# How many made-up units a step is expected to sample.
_TRIED = 16


class SiteRun:
    """Builds the round from public facts alone, so whether that works says nothing of the data.

    It tries the round on made-up rows. One that failed on any row would show that there is one.
    """

    def __init__(self, judged: Judged, site: str, frozen: bytes) -> None:
        config, members = judged.config, judged.members
        choice.prepare(config.runtime)
        prepared = Prepared(members.schema, members.population(), charge=judged.design)
        setup = self._setup = set_up(config, prepared, Code(), None)
        if not setup.has_private_aggregator:
            raise Refusal(Reason.SETTINGS, "Its algorithm has an aggregator of its own.")
        judged.check_same(setup.schedule.plan)
        _assign([] if has_encoder(setup.model) else setup.model.non_trainable_variables, frozen)
        context = local.ExecutionContext(local.Threads(1))
        with tff.framework.get_context_stack().install(context):
            state = self._first = Trainer(setup).start().state
        self.wire = Wire(setup, state, context.with_kernels)
        self._state = self.wire.halves.flatten(state)

        self._members, self._place = members, members.names.index(site)
        rate = setup.schedule.plan.silos[self._place].sampling_rate
        self._hold(members.made_up(site, min(math.ceil(_TRIED / rate), members.units[site])), False)
        broadcast = messages.pack([self._state[place] for place in self.wire.broadcast])
        self.train(broadcast, None, lambda use: derive_key(b"made up", use))

    def take(self, raw: Population) -> None:
        """Puts the site's rows in the place of the made-up ones. It never fails."""
        try:
            count_the_unknown(raw.train.x, raw.categories, self._members.schema)
            self._hold(raw, True)
        except Exception as error:
            warn(f"This site's rows cannot be prepared: {error!r}. {NOISE_ALONE}")
            self._hold(self._members.population(), False)

    def _hold(self, raw: Population, verbose: bool) -> None:
        setup, self._population = self._setup, encoded(raw, self._members.schema)
        self._features = features_for(setup.trace, self._population, setup.config.runtime)
        if self._features is not None:
            self._features.prepare(Console(verbose))
        self._inputs = dataclasses.replace(
            ClientInputs.of(setup), clients=self._population.train, features=self._features
        )

    def train(self, broadcast: bytes, kept: bytes | None, keys: Keys) -> tuple[bytes, bytes]:
        """Returns the site's contribution to a round, without masks, and what it now keeps."""
        wire, state = self.wire, list(self._state)
        arrays = messages.unpack(broadcast, messages.specs_of([state[i] for i in wire.broadcast]))
        for place, array in zip(wire.broadcast, arrays, strict=True):
            state[place] = array
        for place, array in zip(wire.kept, _arrays(kept), strict=bool(kept)):
            state[place] = array
        sampling, model, aggregation = map(keys, ("sampling", "dropout", "aggregation"))
        sites = len(self._population.train)
        own = self._inputs(ClientKeys(self._place, sampling, model, aggregation, sites))
        contribution, arrays = wire.halves.client(state, own, wire.kept)
        np.savez(stored := io.BytesIO(), *arrays)
        return wire.pack(contribution), stored.getvalue()

    def finish(self, weights: bytes, kept: bytes | None, path: Path) -> Scores | None:
        """Saves the final model for the operator, with its exact scores on the site's test rows."""
        setup, test = self._setup, self._population.test
        _assign(setup.model.trainable_variables, weights)
        path.mkdir(0o700, parents=True, exist_ok=True)
        outputs.write_model(path, setup, rounds := setup.schedule.plan.rounds)
        final = [variable.numpy() for variable in setup.model.trainable_variables]
        own = {"kept": _arrays(kept) or [self._state[place] for place in self.wire.kept]}
        progress = Progress(rounds, self._first._replace(client_work=own), final, {})
        personal.write(path, setup, progress)
        scores, exact = None, dict[str, Any](test_examples=len(test.y))
        if len(test.y):
            features, key = self._features, ("test", len(test.y))
            x: Any = features.in_batches(key, test.x) if features else test.x

            def scored(metrics: Sequence[Any]) -> Scores:
                _assign(setup.model.trainable_variables, weights)
                turns = personal.turns(setup, progress, test, np.arange(len(test.y)))
                turns = released_metrics.units_apart(setup.trained.keras, test, turns)
                return Evaluator(setup.trained, setup.loss, metrics)(x, test.y, turns)

            scores = scored(())
            # The server chose the metrics and the weights, and some pairs fail on a certain row.
            try:
                found = scored(setup.metrics) if setup.metrics else scores
            except Exception as error:
                found = scores
                warn(f"The run's --metrics failed on this site's test rows: {error}")
            exact |= {f"test_{name}": value for name, value in found.metrics.items()}
        layout.write_json(path / SCORES, logs.plain(exact), mode=0o600)
        return scores

    def noised_metrics(self, scores: Scores | None, key: np.ndarray) -> bytes:
        setup, test = self._setup, self._population.test
        found = scores.by_example if scores else {}
        rows = slice(None if scores else 0)
        assert test.units is not None
        exact = private_metrics.totals(setup.task, test.y[rows], found, test.units[rows])
        noise = setup.schedule.plan.metrics_noise_multiplier
        assert noise
        return messages.pack([scaling.with_noise(exact, noise, key)])

    @property
    def metric(self) -> str:
        return self._setup.task.metric


def _arrays(kept: bytes | None) -> list[np.ndarray]:
    return list(np.load(io.BytesIO(kept)).values()) if kept else []


def _assign(variables: Sequence[Any], body: bytes) -> None:
    specs = [messages.Spec(np.dtype(v.dtype.as_numpy_dtype), tuple(v.shape)) for v in variables]
    for variable, array in zip(variables, messages.unpack(body, specs), strict=True):
        variable.assign(array)
