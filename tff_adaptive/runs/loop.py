"""The round loop: train, evaluate, log and checkpoint, until done or interrupted."""

import dataclasses
import functools
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.config import resuming
from tff_adaptive.console import Console
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.evaluator import Evaluator, Scores
from tff_adaptive.learning.constraints import apply_constraints
from tff_adaptive.models.fingerprint import weights_sha256
from tff_adaptive.models.pretrained.model import has_encoder
from tff_adaptive.runs import diagnosis, outputs, personal, released_metrics, silo_scores
from tff_adaptive.runs.noise_check import NoiseWatch
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import Round, Trainer
from tff_adaptive.store import checkpoints, layout, logs
from tff_adaptive.store.board import Board
from tff_adaptive.store.checkpoints import Progress
from tff_adaptive.wording import counted

Callback = Callable[[dict[str, Any]], object]
_TOTALS = (
    "upload_bytes",
    "download_bytes",
    "frozen_download_bytes",
    "entropy_coded_upload_bytes",
    "simulated_seconds",
)
# An accountant's time grows with the rounds that it composes, and soon passes that of a round.
_MOST_EVALUATIONS = 500
_MOST_LOST_ROUNDS = 5
_FATES = ("asked", "unavailable", "failed", "late", "reported")


class Loop:
    """Takes up the run in `path` at its newest checkpoint, or at its beginning."""

    def __init__(self, path: Path, setup: Setup, trainer: Trainer, console: Console) -> None:
        self._path, self._setup, self._trainer, self._console = path, setup, trainer, console
        plan = setup.schedule.plan
        self._evaluator = Evaluator(
            setup.trained, setup.loss, setup.metrics, setup.config.runtime.workers
        )
        self._scores: dict[str, Scores] = {}
        # Silos that sample at different rates are each accounted for.
        cost = len({silo.sampling_rate for silo in plan.silos}) ** 2 or 1
        spent = functools.partial(outputs.total_epsilon, setup)
        self._epsilon = logged_epsilon(spent, plan.rounds, max(_MOST_EVALUATIONS // cost, 2))
        self._warned, self._lost_rounds = False, 0
        self._noise = NoiseWatch(plan, setup.trainable_weights)

        # A resumed run loads a pretrained encoder again, so checkpoints leave its weights out.
        start, self._has_encoder = trainer.start(), has_encoder(setup.model)
        self._first_weights = start.state.global_model_weights
        self._progress = checkpoints.load(path, self._as_stored(start), console.say)
        if self._has_encoder:
            frozen = start.state.global_model_weights.non_trainable
            self._progress = _with_frozen(self._progress, frozen)
        done = self._progress.round
        if done > plan.rounds:
            raise UserError(f"--rounds={plan.rounds} is fewer than the {done} already run.")
        if done == 0 and plan.is_private:
            resuming.check_first_weights(setup.record, weights_sha256(setup.model.get_weights()))
        outputs.write_beginning(path, setup)
        if done < plan.rounds:
            (path / layout.SUMMARY).unlink(missing_ok=True)
        self._metrics = logs.RoundLog(path / layout.METRICS, done)
        self._fates = None
        if not setup.config.participation.ideal:
            self._fates = logs.RoundLog(path / layout.PARTICIPATION, done)
        for log in filter(None, (self._metrics, self._fates)):
            if log.missing:
                console.say(
                    f"Warning: {log.path} lacks {log.missing} of the {done} rounds so far, so the "
                    "curves will have a gap. The model and its epsilon are not affected."
                )
        earlier = logs.read_log(self._metrics.path)
        self._board = Board(path / layout.TENSORBOARD, setup.record.flags, plan.is_private, earlier)
        _assign(setup.model, self._progress)  # Features come from the checkpoint's frozen weights.

    @property
    def progress(self) -> Progress:
        return self._progress

    def try_saving(self) -> None:
        """A model that cannot be saved should fail now, not after training."""
        if not (self._path / layout.MODEL).exists():
            self._export()

    def run(self, callback: Callback | None) -> dict[str, Any]:
        """Trains to the end and returns the summary."""
        rounds, interval = (
            self._setup.schedule.plan.rounds,
            self._setup.config.run.checkpoint_seconds,
        )
        if self._progress.round:
            self._console.say(f"Resuming after round {self._progress.round} of {rounds}.")
        if self._setup.features is not None:
            self._setup.features.prepare(self._console)
        self._console.start(self._progress.round, rounds, self._setup.task.metric)
        saved = time.monotonic()
        try:
            while self._progress.round < rounds:
                line = self._step()
                if time.monotonic() - saved >= interval:
                    self._checkpoint()
                    saved = time.monotonic()
                self._console.show(line)
                if callback is not None:
                    callback(line)
        except KeyboardInterrupt:
            self._checkpoint()
            self._export()
            raise KeyboardInterrupt(
                f"Round {self._progress.round} is saved. Continue with --resume "
                f"--output_dir={shlex.quote(str(self._path))}"
            ) from None
        finally:
            self._console.stop()
        self._checkpoint()
        self._export()
        scores = self._scores or self._evaluate(self._progress, 0)
        more: dict[str, Any] = {}
        if self._setup.own_algorithm.personal_weights and "test" in scores:
            shared = self._score(self._progress, "test", 0, by_client=False).metrics
            more = {f"shared_model_test_{name}": value for name, value in shared.items()}
        more |= self._trainer.conclude()
        if (plan := self._setup.schedule.plan).metrics_stddev and not plan.real_sites:
            split = plan.metrics_split
            more |= released_metrics.release(
                self._path,
                self._setup,
                lambda: self._score(self._progress, split, 0, True) if split in scores else None,
            )
        if plan.silos:
            more |= silo_scores.entries(
                self._setup,
                self._first_weights,
                scores.get("test"),
                self._evaluator,
                self._console.say,
            )
            _assign(self._setup.model, self._progress)
        return outputs.write_summary(self._path, self._setup, self._progress, scores, more)

    def _step(self) -> dict[str, Any]:
        played, progress = self._trainer.advance(self._progress)
        number, settings = progress.round, self._setup.config.run
        values = logs.plain(played.metrics.by_name())
        self._check_divergence(played, number)
        for warning in self._noise.after_round(number, played.metrics):
            self._console.say(warning)
        if self._fates is not None:
            fates = {name: getattr(played.outcome, name) for name in _FATES}
            ids = self._setup.population.train.ids
            self._fates.append({"round": number} | {k: ids[v].tolist() for k, v in fates.items()})
            values |= {name: len(fates[name]) for name in _FATES if name != "reported"}
            values["simulated_seconds"] = played.outcome.seconds

        before = progress.totals
        totals = {name: before.get(name, 0) + values[name] for name in _TOTALS if name in values}
        progress = dataclasses.replace(progress, totals=totals)
        line: dict[str, Any] = {"round": number, "time": time.time(), "seconds": played.seconds}
        line |= {"epsilon": self._epsilon(number)} | values | totals
        scores = {}
        if number == self._setup.schedule.plan.rounds:
            scores = self._scores = self._evaluate(progress, 0)
        elif settings.eval_every and number % settings.eval_every == 0:
            scores = self._evaluate(progress, settings.eval_examples)
        for split, scored in scores.items():
            line |= {f"{split}_{name}": value for name, value in scored.metrics.items()}
        line = logs.plain(line)
        self._metrics.append(line)
        self._board.append(line)
        # Last, and in one step: an interrupt before this leaves the round wholly undone.
        self._progress = progress
        return line

    def _check_divergence(self, played: Round, number: int) -> None:
        """Warns of the first updates that are not finite, and stops a run that has no others."""
        lost, setup = played.metrics.non_finite_clients, self._setup
        if lost and not self._warned:
            self._warned = True
            self._console.say(
                f"Warning: {lost} clients diverged in round {number}, and count as zero. "
                f"{diagnosis.advice_on_divergence(setup)}"
            )
        if played.metrics.non_finite_units and not self._warned:
            self._warned = True
            self._console.say(
                f"Warning: in round {number}, some units' gradients were not finite. They count "
                f"as zero. {diagnosis.advice_on_divergence(setup)}"
            )
        if lost is None:  # Real sites do not tell.
            return
        trained = np.count_nonzero(setup.population.train.sizes[played.outcome.reported])
        self._lost_rounds = 0 if lost < trained else self._lost_rounds + bool(lost)
        if self._lost_rounds >= min(_MOST_LOST_ROUNDS, setup.schedule.plan.rounds):
            raise UserError(
                f"Training stopped in round {number}: no update was finite for "
                f"{counted(self._lost_rounds, 'round')}. {diagnosis.advice_on_divergence(setup)}"
            )

    def _evaluate(self, progress: Progress, at_most: int) -> dict[str, Scores]:
        by_client = self._setup.own_algorithm.personal_weights is not None
        return {
            split: self._score(progress, split, at_most, by_client)
            for split, clients in self._setup.population.splits.items()
            if split != "train" and len(clients.y)
        }

    def _score(self, progress: Progress, split: str, at_most: int, by_client: bool) -> Scores:
        """With `by_client`, each unit is scored apart, by its client's own model if it has one."""
        _assign(self._setup.model, progress)
        clients = self._setup.population.splits[split]
        count = len(clients.y)
        rows: Any = np.arange(at_most) * count // at_most if 0 < at_most < count else slice(None)
        x, y = clients.x[rows], clients.y[rows]
        if self._setup.features is not None:
            x = self._setup.features.in_batches((split, len(y)), x)
        groups = personal.turns(self._setup, progress, clients, np.arange(count)[rows])
        if len(y) == count:
            groups = released_metrics.units_apart(self._setup.trained.keras, clients, groups)
        scores = self._evaluator(x, y, groups if by_client else ())
        # A layer may have kept statistics of those examples, whatever `training` said.
        _assign(self._setup.model, progress)
        return scores

    def _checkpoint(self) -> None:
        for log in filter(None, (self._metrics, self._fates)):
            log.sync()
        checkpoints.save(self._path, self._as_stored(self._progress))

    def _as_stored(self, progress: Progress) -> Progress:
        return _with_frozen(progress, []) if self._has_encoder else progress

    def _export(self) -> None:
        _assign(self._setup.model, self._progress)
        personal.write(self._path, self._setup, self._progress)
        outputs.write_model(
            self._path, self._setup, self._progress.round, self._progress.old_noise_rounds
        )


def _with_frozen(progress: Progress, frozen: list[Any]) -> Progress:
    weights = progress.state.global_model_weights._replace(non_trainable=frozen)
    return dataclasses.replace(
        progress, state=progress.state._replace(global_model_weights=weights)
    )


def _assign(model: tf.keras.Model, progress: Progress) -> None:
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    # An average of weights that meet a constraint need not meet it.
    rules = [variable.constraint for variable in model.trainable_variables]
    weights = [
        *apply_constraints(progress.weights, rules),
        *progress.state.global_model_weights.non_trainable,
    ]
    for variable, weight in zip(variables, weights, strict=True):
        variable.assign(weight)


def logged_epsilon(
    epsilon_after: Callable[[int], float | None], planned: int, most: int = _MOST_EVALUATIONS
) -> Callable[[int], float | None]:
    """Returns a cheap upper bound on `epsilon_after`, which is exact for runs of `most` rounds.

    A longer run is cut into so many equal stretches. Each round logs the epsilon at the end of
    its stretch, so the last round's is exact.
    """
    stretch = -(-planned // most)
    at = functools.lru_cache(maxsize=1)(epsilon_after)
    return lambda number: at(min(-(-number // stretch) * stretch, planned))
