"""The round loop: train, evaluate, log and checkpoint, until done or interrupted."""

import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.datasets.population import model_input
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.evaluator import Evaluator, Scores
from tff_adaptive.runs import checkpoints, folder, logs, outputs
from tff_adaptive.runs.board import Board
from tff_adaptive.runs.checkpoints import Progress
from tff_adaptive.runs.console import Console
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import Round, Trainer

Callback = Callable[[dict[str, Any]], object]
_TOTALS = ("upload_bytes", "download_bytes", "entropy_coded_upload_bytes", "simulated_seconds")
_FATES = ("asked", "unavailable", "failed", "late", "reported")


class Loop:
    """Takes up the run in `path` at its newest checkpoint, or at its beginning."""

    def __init__(self, path: Path, setup: Setup, trainer: Trainer, console: Console) -> None:
        self._path, self._setup, self._trainer, self._console = path, setup, trainer, console
        code, population, plan = setup.code, setup.population, setup.schedule.plan
        self._evaluator = Evaluator(
            setup.start.model, population.input_shape, code.loss, code.metrics
        )
        self._scores: dict[str, Scores] = {}
        self._warned = False

        state = trainer.initial_state()
        start = Progress(0, state, list(state.global_model_weights.trainable), {})
        self._progress = checkpoints.load(path, start, console.say)
        done = self._progress.round
        if done > plan.rounds:
            raise UserError(f"--rounds={plan.rounds} is fewer than the {done} already run.")
        outputs.write_beginning(path, setup)
        if done < plan.rounds:
            (path / folder.SUMMARY).unlink(missing_ok=True)
        self._metrics = logs.RoundLog(path / folder.METRICS, done)
        self._fates = None
        if not setup.config.participation.ideal:
            self._fates = logs.RoundLog(path / outputs.PARTICIPATION_LOG, done)
        earlier = logs.read_log(self._metrics.path)
        self._board = Board(path / folder.TENSORBOARD, setup.record.flags, plan.is_private, earlier)
        if not (path / folder.MODEL).exists():
            self._export()  # A model that cannot be saved should fail now, not after training.

    def run(self, callback: Callback | None) -> dict[str, Any]:
        """Trains to the end and returns the summary."""
        rounds, interval = (
            self._setup.schedule.plan.rounds,
            self._setup.config.run.checkpoint_seconds,
        )
        if self._progress.round:
            self._console.say(f"Resuming after round {self._progress.round} of {rounds}.")
        self._console.start(self._progress.round, rounds)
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
        return outputs.write_summary(self._path, self._setup, self._progress, scores)

    def _step(self) -> dict[str, Any]:
        number, settings = self._progress.round + 1, self._setup.config.run
        began = time.perf_counter()
        played = self._trainer.round(self._progress.state, number)
        seconds = time.perf_counter() - began
        figures = logs.plain(played.figures)
        self._check_health(played, number)
        if self._fates is not None:
            fates = {name: getattr(played.outcome, name) for name in _FATES}
            ids = self._setup.population.train.ids
            self._fates.append({"round": number} | {k: ids[v].tolist() for k, v in fates.items()})
            figures |= {name: len(fates[name]) for name in _FATES if name != "reported"}
            figures["simulated_seconds"] = played.outcome.seconds

        before = self._progress.totals
        totals = {name: before.get(name, 0) + figures[name] for name in _TOTALS if name in figures}
        progress = Progress(number, played.state, self._averaged(played, number), totals)
        line: dict[str, Any] = {"round": number, "time": time.time(), "seconds": seconds}
        line |= {"epsilon": outputs.total_epsilon(self._setup, number)} | figures | totals
        scores = {}
        if number == self._setup.schedule.plan.rounds:
            scores = self._scores = self._evaluate(progress, 0)
        elif settings.eval_every and number % settings.eval_every == 0:
            scores = self._evaluate(progress, settings.eval_examples)
        for split, scored in scores.items():
            line |= {f"{split}_{name}": value for name, value in scored.figures.items()}
        line = logs.plain(line)
        self._metrics.append(line)
        self._board.append(line)
        # Last, and in one step: an interrupt before this leaves the round wholly undone.
        self._progress = progress
        return line

    def _averaged(self, played: Round, number: int) -> list[np.ndarray]:
        """Polynomial-decay averaging (Shamir and Zhang 2013), which needs no fixed length."""
        settings, latest = self._setup.config.server, played.state.global_model_weights.trainable
        if settings.weight_averaging == "none":
            return list(latest)
        share = (settings.averaging_power + 1) / (settings.averaging_power + number)
        pairs = zip(self._progress.weights, latest, strict=True)
        return [(mean + share * (new - mean)).astype(new.dtype) for mean, new in pairs]

    def _check_health(self, played: Round, number: int) -> None:
        if not all(np.isfinite(w).all() for w in played.state.global_model_weights.trainable):
            raise UserError(
                f"Training diverged in round {number}: the weights are no longer finite. Lower "
                "--server_learning_rate or --client_learning_rate."
            )
        if played.figures["non_finite_clients"] and not self._warned:
            self._warned = True
            self._console.say(
                f"Warning: {played.figures['non_finite_clients']} clients diverged in round "
                f"{number}, and count as zero. Lower --client_learning_rate or "
                "--final_learning_rate."
            )

    def _evaluate(self, progress: Progress, at_most: int) -> dict[str, Scores]:
        _assign(self._setup.start.model, progress)
        scores = {}
        for split, clients in self._setup.population.splits.items():
            count = len(clients.y)
            if split != "train" and count:
                rows: Any = slice(None)
                if 0 < at_most < count:
                    rows = np.arange(at_most) * count // at_most
                scores[split] = self._evaluator(clients.x[rows], clients.y[rows], model_input)
        # A layer may have kept statistics of those examples, whatever `training` said.
        _assign(self._setup.start.model, progress)
        return scores

    def _checkpoint(self) -> None:
        for log in filter(None, (self._metrics, self._fates)):
            log.sync()
        checkpoints.save(self._path, self._progress)

    def _export(self) -> None:
        _assign(self._setup.start.model, self._progress)
        outputs.write_model(self._path, self._setup, self._progress.round)


def _assign(model: tf.keras.Model, progress: Progress) -> None:
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    weights = [*progress.weights, *progress.state.global_model_weights.non_trainable]
    for variable, weight in zip(variables, weights, strict=True):
        variable.assign(weight)
