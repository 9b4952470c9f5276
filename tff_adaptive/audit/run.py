"""Trains with canaries, and keeps what an adversary would see."""

import contextlib
import dataclasses
from typing import IO

import numpy as np

from tff_adaptive.audit.canaries import CanaryInputs, flat, release_in
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.console import Console
from tff_adaptive.runs.round_metrics import RoundMetrics
from tff_adaptive.runs.setup import Setup
from tff_adaptive.runs.trainer import ClientInputs, Trainer


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """What a run with canaries showed.

    Attributes:
      releases: A row for each round: its noised mean update.
      final_change: The initial weights less the exported ones, which has an update's sign.
      asked, reported: How many times in all a canary was drawn, and reached the sum.
      noise_energy: The sum over rounds of a release's squared length, in units of the variance
        that the plan promises each of its numbers. None without privacy.
    """

    keys: list[np.ndarray]
    releases: np.ndarray
    final_change: np.ndarray
    asked: int
    reported: int
    noise_energy: float | None


def observe(ready: Setup, canaries: int, store: IO[bytes], console: Console) -> Observations:
    """Runs every round. The releases go into `store`, as together they may not fit in memory."""
    plan, clients = ready.schedule.plan, ready.population.train
    first_canary = len(clients) - canaries
    dimension = sum(weight.shape.num_elements() for weight in ready.model.trainable_weights)
    keys = [derive_key(ready.secret, ready.record.scope, "canary", n) for n in range(canaries)]
    trainer = Trainer(ready, CanaryInputs(ClientInputs(clients, ready.features), keys, dimension))
    asked, reported, energy = 0, 0, 0.0
    with trainer.running(console.say), contextlib.ExitStack() as stack:
        progress = start = trainer.start()
        console.start(0, plan.rounds)
        stack.callback(console.stop)
        while progress.round < plan.rounds:
            (state, outcome, metrics, seconds), progress = trainer.advance(progress)
            release = release_in(state)
            store.write(release.tobytes())
            asked += int(np.count_nonzero(outcome.asked >= first_canary))
            if not metrics.abandoned:
                reported += int(np.count_nonzero(outcome.reported >= first_canary))
            if plan.is_private:
                energy += _energy(plan, release.astype(np.float64), metrics)
            line = {"round": progress.round, "seconds": seconds, "epsilon": None}
            console.show(line | {"train_loss": metrics.train_loss})
    store.flush()
    return Observations(
        keys=keys,
        releases=np.memmap(store, np.float32, "r", shape=(plan.rounds, dimension)),
        final_change=flat(start.weights) - flat(progress.weights),
        asked=asked,
        reported=reported,
        noise_energy=energy if plan.is_private else None,
    )


def _energy(plan: PrivacyPlan, release: np.ndarray, metrics: RoundMetrics) -> float:
    draws = 1
    if plan.noise_at == "client":
        draws = 0 if metrics.abandoned else metrics.clients
    if not draws:  # No noise was due, and none is missing.
        return release.size
    assert plan.divisor is not None and metrics.clip_norm is not None
    stddev = plan.update_noise_multiplier * float(metrics.clip_norm) / plan.divisor
    return float(release @ release) / (draws * stddev**2)
