"""A run's final metrics with noise, which `--metrics_share` pays for."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import keras_internals
from tff_adaptive.data.population import Clients
from tff_adaptive.evaluation import private_metrics
from tff_adaptive.evaluation.evaluator import Scores
from tff_adaptive.keys import derive_key
from tff_adaptive.learning.silos.layers import mixing_layer
from tff_adaptive.models.fingerprint import weights_sha256
from tff_adaptive.runs.setup import Setup
from tff_adaptive.store import layout


def units_apart(
    model: tf.keras.Model, clients: Clients, groups: Iterable[tuple[int, int]]
) -> Iterator[tuple[int, int]]:
    """Cuts each silo's group of rows into its units', if the model could mix a batch's rows.

    Batch normalization can, since a model may call it with `training=True`.
    """
    layers = keras_internals.all_layers(model)
    normalizes = any(isinstance(each, tf.keras.layers.BatchNormalization) for each in layers)
    may_mix = normalizes or mixing_layer(model) is not None
    for start, stop in groups:
        cuts = []
        if may_mix and clients.units is not None:
            cuts = (start + 1 + np.flatnonzero(np.diff(clients.units[start:stop]))).tolist()
        yield from itertools.pairwise([start, *cuts, stop])


def release(path: Path, setup: Setup, score: Callable[[], Scores | None]) -> dict[str, Any]:
    """Returns entries of `summary.json`. A finished run that is resumed repeats the first ones.

    `score` scores each unit apart. A split without rows has no scores, and still gets its noise.
    """
    file = path / layout.RELEASED_METRICS
    if not file.exists():
        layout.write_json(file, _with_noise(setup, score()), mode=0o600)
    return layout.read_json(file)


def _with_noise(setup: Setup, scores: Scores | None) -> dict[str, float | None]:
    plan = setup.schedule.plan
    exact = np.zeros(setup.task.statistics.size)
    if scores is not None:
        clients = setup.population.splits[plan.metrics_split]
        units = np.repeat(np.arange(len(clients)), clients.sizes)
        if plan.silos:  # Each silo numbers its own.
            assert clients.units is not None
            units = units + len(clients) * clients.units.astype(np.int64)
        exact = private_metrics.totals(setup.task, clients.y, scores.by_example, units)
    # No other model shares the noise, even with the same seed.
    scope = setup.record.noise_scope or "", "metrics", weights_sha256(setup.model.get_weights())
    noised = private_metrics.noised(exact, plan.metrics_stddev, derive_key(setup.secret, *scope))
    found = private_metrics.estimates(setup.task, noised, plan.metrics_stddev)
    return {f"private_{plan.metrics_split}_{name}": value for name, value in found.items()}


def sentences(summary: Mapping[str, Any]) -> list[str]:
    """Says what `release` put in a summary, if anything."""
    names = [n for n in summary if n.startswith("private_") and not n.endswith("_stddev")]
    if not names:
        return []
    if summary[names[0]] is None:
        return [
            "No metrics with noise are given: over 5% of the targets or errors are beyond three "
            "times the target's scale. Give --target_offset and --target_scale that fit the target."
        ]
    shown = (
        f"{n.removeprefix('private_').replace('_', ' ')} {summary[n]:.4g} ± "
        f"{summary[n + '_stddev']:.2g}"
        for n in names
    )
    return [f"With noise, and covered by that epsilon: {', '.join(shown)}."]
