"""The defaults for raw tables at epsilon 2, over three seeds.

python benchmarks/studies/tables.py              made-up tables of 300 clients
python benchmarks/studies/tables.py nlswork.csv  the survey in docs/results.md
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tff_adaptive
from tff_adaptive.cli import startup
from tff_adaptive.tasks.roc import area_under_roc


def made_up(task: str, clients: int = 300, rows: int = 12) -> tuple[Any, float]:
    """Returns a table with scales from 1e-6 to 1e7, and the score of the rule that made it."""
    rng, count = np.random.default_rng(1), clients * rows
    z = 0.8 * rng.normal(size=(count, 6)) + 0.6 * rng.normal(size=(clients, 6)).repeat(rows, 0)
    town, flag = rng.choice(["a", "b", "c"], count), rng.random(count) < 0.15
    x = {
        "income": np.exp(11 + 0.4 * z[:, 0]),
        "year": np.round(2000 + 8 * z[:, 1]),
        "dose": np.where(rng.random(count) < 0.2, np.nan, 3e-6 + 1e-6 * z[:, 2]),
        "temperature": 36.8 + 0.4 * z[:, 3],
        "balance": -1e7 * z[:, 4],
        "unrelated": z[:, 5],
        "flag": flag,
        "town": town,
    }
    signal = z[:, :4] @ [1, -0.7, 0.5, 0.4] + 0.4 * np.abs(z[:, 4]) + 0.6 * (town == "b") + flag
    value = signal + 0.6 * rng.normal(size=count)
    y: Any = 3e5 + 8e4 * value
    best = 1 - np.var(value - signal) / np.var(value)
    if task != "regression":
        y = value > np.quantile(value, 0.91)
        best = area_under_roc(y, signal)
    if task == "multilabel":
        y = {"high": y, "low": value < 0}
        best = (best + area_under_roc(value < 0, -signal)) / 2
    ids = np.arange(count) // rows
    return tff_adaptive.Population.from_arrays(x, y, ids, task=task), best


def report(name: str, metric: str, **flags: Any) -> None:
    scores = []
    for seed in (1, 2, 3):
        with tempfile.TemporaryDirectory() as folder:
            run = tff_adaptive.train(
                **flags, epsilon=2, seed=seed, output_dir=folder, verbose=False
            )
        scores.append(run.summary[f"test_{metric}"])
    others = {key: round(v, 4) for key, v in run.summary.items() if key.startswith("test_")}
    mean, spread = statistics.mean(scores), statistics.stdev(scores)
    print(f"{name}: {metric} {mean:.3f} ± {spread:.3f}; the last seed: {others}", flush=True)


def main() -> None:
    startup.prepare()
    if len(sys.argv) > 1:
        survey = {"data": sys.argv[1], "client_column": "idcode"}
        survey["categorical_columns"] = "race,ind_code,occ_code"
        report("ln_wage", "r2", **survey, label_column="ln_wage", task="regression")
        report("union", "auc", **survey, label_column="union")
        return
    for task, metric in [("regression", "r2"), ("classification", "auc"), ("multilabel", "auc")]:
        data, best = made_up(task)
        report(f"{task} (the true rule: {best:.3f})", metric, data=data)


if __name__ == "__main__":
    main()
