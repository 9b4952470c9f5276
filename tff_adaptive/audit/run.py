"""Trains with canaries, and keeps what an adversary would see."""

import contextlib
import dataclasses
from typing import IO

import numpy as np

from tff_adaptive.audit.canaries import CanaryInputs, flat, release_in
from tff_adaptive.audit.schedule import CanarySchedule, EveryStep
from tff_adaptive.audit.statistics.turns import strategy_matrix
from tff_adaptive.console import Console
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.round_metrics import RoundMetrics
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import ClientInputs, Trainer

# How many numbers are worked on at once.
_BLOCK = 1 << 22


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """What a run with canaries showed.

    Attributes:
      releases: A row for each round: its noised mean update. With correlated noise, the rows
        are divided by their noise's scale and multiplied by the strategy, so their noise is
        independent again.
      final_change: The initial weights less the exported ones, which has an update's sign.
      sampled, reported: How many times in all a canary was sampled, and reached the sum.
      noise_energy: The sum over rounds of a release's squared length, in units of the variance
        that the plan promises each of its numbers. None without privacy.
      silo: The one that holds the canaries, if they are records. Each step is then a release.
      overlong: How many real units' gradients were longer than the clip norm after clipping.
    """

    keys: list[np.ndarray]
    releases: np.ndarray
    final_change: np.ndarray
    schedule: CanarySchedule | EveryStep
    sampled: int
    reported: int
    noise_energy: float | None
    silo: int | None = None
    overlong: int = 0


def observe(ready: Setup, canaries: int, store: IO[bytes], console: Console) -> Observations:
    """Runs every round. The releases go into `store`, as together they may not fit in memory."""
    plan = ready.schedule.plan
    schedule, correlated = CanarySchedule(ready, canaries), bool(plan.noise.buffers)
    dimension = ready.trainable_weights
    keys = [derive_key(ready.secret, ready.record.scope, "canary", n) for n in range(canaries)]
    inputs = CanaryInputs(ClientInputs.of(ready), keys, dimension)
    trainer = Trainer(ready, inputs, schedule.outcome)
    sampled, reported, energy = 0, 0, 0.0
    with trainer.running(console.say), contextlib.ExitStack() as stack:
        progress = start = trainer.start()
        console.start(0, plan.rounds)
        stack.callback(console.stop)
        while progress.round < plan.rounds:
            (state, outcome, metrics, seconds), progress = trainer.advance(progress)
            release = release_in(state)
            if correlated:
                release /= _stddev(plan, metrics)
            elif plan.is_private:
                energy += _energy(plan, release.astype(np.float64), metrics)
            store.write(release.tobytes())
            sampled += schedule.count_in(outcome.asked)
            if not metrics.abandoned:
                reported += schedule.count_in(outcome.reported)
            line = {"round": progress.round, "seconds": seconds, "epsilon": None}
            console.show(line | {"train_loss": metrics.train_loss})
    store.flush()
    releases = np.memmap(store, np.float32, "r+", shape=(plan.rounds, dimension))
    if correlated:
        energy = _decorrelate(releases, plan.noise.coefficients(plan.rounds))
    return Observations(
        keys=keys,
        releases=releases,
        final_change=flat(start.weights) - flat(progress.weights),
        schedule=schedule,
        sampled=sampled,
        reported=reported,
        noise_energy=energy if plan.is_private else None,
    )


def _energy(plan: PrivacyPlan, release: np.ndarray, metrics: RoundMetrics) -> float:
    draws = plan.trust.draws(0 if metrics.abandoned else metrics.clients)
    if not draws:  # No noise was due, and none is missing.
        return release.size
    return float(release @ release) / (draws * _stddev(plan, metrics) ** 2)


def _stddev(plan: PrivacyPlan, metrics: RoundMetrics) -> float:
    """The standard deviation that the plan promises for one draw of noise on the mean."""
    assert plan.divisor is not None and metrics.clip_norm is not None
    return plan.update_noise_multiplier * float(metrics.clip_norm) / plan.divisor


def _decorrelate(releases: np.ndarray, coefficients: np.ndarray) -> float:
    """Multiplies the releases by the strategy, in place, and returns the sum of their squares."""
    strategy, energy = strategy_matrix(coefficients), 0.0
    step = max(1, _BLOCK // len(releases))
    for start in range(0, releases.shape[1], step):
        block = strategy @ releases[:, start : start + step]
        releases[:, start : start + step] = block
        energy += float(np.square(block).sum())
    return energy
