"""This project: silos with their own noise, in the loop of bin/train.py. A turn is an epoch."""

import os
import sys
from pathlib import Path

import workload

from tff_adaptive.cli import startup


def main() -> None:
    data, silos, examples = Path(sys.argv[1]), *map(int, sys.argv[2:])
    startup.prepare()
    from tff_adaptive import train

    train(
        data=str(data),
        schema="public",
        output_dir=str(data.with_name(f"run-{os.getpid()}")),
        privacy_unit="example",
        model="small_cnn",
        batch_size=workload.UNITS_IN_A_STEP,
        steps_per_round=examples // silos // workload.UNITS_IN_A_STEP,
        rounds=100,
        clip_norm=workload.CLIP_NORM,
        noise_multiplier=workload.NOISE_MULTIPLIER,
        eval_every=0,
        checkpoint_seconds=3600.0,
        verbose=False,
        callback=lambda _: workload.end_round(),
    )


if __name__ == "__main__":
    main()
