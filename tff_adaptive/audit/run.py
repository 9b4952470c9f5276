"""Trains with canaries, and keeps what an adversary would see."""

import dataclasses
import time
from typing import IO, Any

import numpy as np

from tff_adaptive.audit.canaries import CanaryTrainer, flat
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.console import Console
from tff_adaptive.runs.setup import Setup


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
    plan, server = ready.schedule.plan, ready.config.server
    trainer = CanaryTrainer(ready, canaries)
    state = trainer.initial_state()
    initial = exported = flat(state.global_model_weights.trainable)
    asked, reported, energy = 0, 0, 0.0
    console.start(0, plan.rounds)
    try:
        for number in range(1, plan.rounds + 1):
            began = time.perf_counter()
            state, outcome, figures = trainer.round(state, number)
            weights = flat(state.global_model_weights.trainable)
            if not np.isfinite(weights).all():
                raise UserError(
                    f"Training diverged in round {number}: the weights are no longer finite. "
                    "Lower --server_learning_rate, --client_learning_rate or --canaries."
                )
            share = (server.averaging_power + 1) / (server.averaging_power + number)
            averaged = server.weight_averaging != "none"
            exported = exported + share * (weights - exported) if averaged else weights

            store.write(figures["release"].tobytes())
            asked += int(np.count_nonzero(outcome.asked >= trainer.first_canary))
            if not figures.get("abandoned"):
                reported += int(np.count_nonzero(outcome.reported >= trainer.first_canary))
            if plan.is_private:
                energy += _energy(plan, figures)
            line = {"round": number, "seconds": time.perf_counter() - began, "epsilon": None}
            console.show(line | {"train_loss": figures["train_loss"]})
    finally:
        console.stop()
    store.flush()
    return Observations(
        keys=trainer.canary_keys,
        releases=np.memmap(store, np.float32, "r", shape=(plan.rounds, trainer.dimension)),
        final_change=initial - exported,
        asked=asked,
        reported=reported,
        noise_energy=energy if plan.is_private else None,
    )


def _energy(plan: PrivacyPlan, figures: dict[str, Any]) -> float:
    release, draws = figures["release"].astype(np.float64), 1
    if plan.noise_at == "client":
        draws = 0 if figures.get("abandoned") else figures["clients"]
    if not draws:  # No noise was due, and none is missing.
        return release.size
    assert plan.divisor is not None
    stddev = plan.update_noise_multiplier * float(figures["clip_norm"]) / plan.divisor
    return float(release @ release) / (draws * stddev**2)
