"""This project: Fadabound through the loop of bin/train.py, logs and accounting included."""

import os
from pathlib import Path

import workload

from tff_adaptive.cli import startup


def main() -> None:
    given = workload.arguments()
    startup.prepare()
    from tff_adaptive import __version__, train

    train(
        data=given.data,
        output_dir=str(Path(given.data).with_name(f"run-{given.model}-{os.getpid()}")),
        model=given.model,
        # The others are told the classes too. A `--baseline` from before 0.3.0 has no such flag.
        **({} if __version__ == "0.1.0" else {"schema": "exact"}),
        **({"task": "next_token"} if given.model == "lstm" else {}),
        algorithm="fadabound",
        client_learning_rate=workload.LEARNING_RATE,
        client_epochs=1,
        batch_size=given.batch,
        sampling="fixed",
        clients_per_round=given.cohort,
        rounds=workload.ROUNDS,
        clipping="fixed",
        clip_norm=workload.CLIP_NORM,
        noise_multiplier=workload.NOISE_MULTIPLIER,
        native_kernels=given.compile,
        eval_every=0,
        checkpoint_seconds=3600.0,  # Waiting for its turn must not bring a checkpoint on.
        verbose=False,
        callback=lambda _: workload.end_round(),
    )


if __name__ == "__main__":
    main()
