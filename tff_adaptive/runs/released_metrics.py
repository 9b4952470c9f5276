"""A run's final metrics with noise, which `--metrics_share` pays for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tff_adaptive.evaluation import private_metrics
from tff_adaptive.evaluation.evaluator import Scores
from tff_adaptive.keys import derive_key
from tff_adaptive.models.fingerprint import weights_sha256
from tff_adaptive.runs.setup import Setup


def release(setup: Setup, scores: Scores | None) -> dict[str, float | None]:
    """Returns entries of `summary.json`, for the model as it stands.

    `scores` are of each client apart. A split without rows has none, and still gets its noise.
    """
    plan = setup.schedule.plan
    exact = np.zeros(setup.task.statistics.size)
    if scores is not None:
        clients = setup.population.splits[plan.metrics_split]
        units = np.repeat(np.arange(len(clients)), clients.sizes)
        if plan.silos:  # Each silo numbers its own.
            assert clients.units is not None
            units = units + len(clients) * clients.units.astype(np.int64)
        exact = private_metrics.totals(setup.task, clients.y, scores.by_example, units)
    # A finished run that is resumed repeats its release, and no other model shares the noise.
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
