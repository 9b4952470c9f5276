"""The defaults on tables, over three seeds. docs/defaults.md has the results.

python benchmarks/studies/tables.py                       60 made-up tables
python benchmarks/studies/tables.py --clients 20 --seeds 1
python benchmarks/studies/tables.py --survey nlswork.csv
"""

import argparse
import itertools
import logging
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tff_adaptive
from tff_adaptive.cli import startup
from tff_adaptive.data.classes import TooFewUnits

# Each kind's rows for a client, its columns that say nothing, and its task.
KINDS = {
    "price": (12, 0, "regression"),
    "claims": (1, 0, "regression"),
    "rare": (3, 0, "classification"),
    "grades": (1, 20, "classification"),
}
CLIENTS, EPSILONS = (20, 60, 200, 1000, 20_000), (0.5, 2.0, 8.0)
NEW_CLIENTS = 3000


def made_up(kind: str, clients: int, rng: np.random.Generator) -> tuple[dict[str, Any], Any]:
    """Returns columns with gaps and scales from 1e-6 to 1e7, and their labels."""
    rows, unrelated, _ = KINDS[kind]
    count = clients * rows
    z = 0.8 * rng.normal(size=(count, 5)) + 0.6 * rng.normal(size=(clients, 5)).repeat(rows, 0)
    town, flag = rng.choice(["a", "b", "c"], count), rng.random(count) < 0.15
    x = {
        "income": np.exp(11 + 0.4 * z[:, 0]),
        "year": np.round(2000 + 8 * z[:, 1]),
        "dose": np.where(rng.random(count) < 0.2, np.nan, 3e-6 + 1e-6 * z[:, 2]),
        "temperature": 36.8 + 0.4 * z[:, 3],
        "balance": -1e7 * z[:, 4],
        "flag": flag,
        "town": town,
        **{f"unrelated {i}": rng.normal(10 * i, 1 + i, count) for i in range(unrelated)},
    }
    signal = z[:, :4] @ [1, -0.7, 0.5, 0.4] + 0.4 * np.abs(z[:, 4]) + 0.6 * (town == "b") + flag
    value = signal + 0.6 * rng.normal(size=count)
    return x, {
        "price": 3e5 + 8e4 * value,
        # Three in four are 0, and the columns say little.
        "claims": rng.lognormal(7, 0.5, count) * (0.3 * value + rng.normal(size=count) > 0.95),
        "rare": np.where(value > 2.5, "1", "0"),
        "grades": np.digitize(value, [0.7, 1.5, 2.3]).astype(str),
    }[kind]


def score(predicted: Any, y: np.ndarray) -> float:
    """Returns the accuracy for classes, and R² for numbers."""
    if y.dtype.kind == "U":
        return float(np.mean(predicted == y))
    return float(1 - np.mean((predicted - y) ** 2) / y.var())


def best_constant(y: np.ndarray, clients: int, new: np.ndarray, epsilon: float) -> float:
    """Returns the expected score of a noised mean or vote that spends the whole budget.

    The mean is told the labels' range for free.
    """
    once = {"population": clients, "clients_per_round": clients, "rounds": 1}
    stddev = tff_adaptive.PrivacyPlan(**once, epsilon=epsilon).noise_multiplier
    rng = np.random.default_rng(0)
    if y.dtype.kind == "U":
        classes = np.unique(new)
        votes = (y[:, None] == classes).mean(axis=0) * clients
        constants = classes[rng.normal(votes, stddev, (500, len(classes))).argmax(axis=1)]
    else:
        low, high = np.quantile(new, [0.02, 0.98])
        noise = rng.normal(0, stddev * (high - low) / 2 / clients, 500)
        constants = (y.clip(low, high).mean() + noise).clip(low, high)
    return statistics.mean(score(constant, new) for constant in constants)


def compared(kind: str, clients: int, epsilon: float, seed: int) -> tuple[float, float] | None:
    """Returns the scores of a run and of the best constant on new clients, or None if refused."""
    rng = np.random.default_rng([seed, clients, list(KINDS).index(kind)])
    (x, y), (new_x, new_y) = made_up(kind, clients, rng), made_up(kind, NEW_CLIENTS, rng)
    rows, _, task = KINDS[kind]
    ids = np.arange(len(y)) // rows if rows > 1 else None
    data = tff_adaptive.Population.from_arrays(x, y, ids, task=task)
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(folder, data=data, epsilon=epsilon, seed=seed)
        except TooFewUnits:
            return None
        predicted = tff_adaptive.predict(folder, new_x)["prediction"]
    return score(predicted, new_y), best_constant(y, clients, new_y, epsilon)


def run(folder: str, **flags: Any) -> dict[str, Any]:
    flags |= {"output_dir": folder, "eval_every": 0, "workers": 1}
    return tff_adaptive.train(**flags, verbose=False).summary


def report_made_up(populations: list[int], seeds: list[int]) -> None:
    worst = {"R²": -np.inf, "accuracy": -np.inf}
    for clients, epsilon, kind in itertools.product(populations, EPSILONS, KINDS):
        found = [compared(kind, clients, epsilon, seed) for seed in seeds]
        metric, ran = "R²" if "regression" in KINDS[kind] else "accuracy", list(filter(None, found))
        line = f"{kind}, {clients:,} clients, epsilon {epsilon:g}:"
        if ran:
            ours, constant = np.mean(ran, axis=0)
            worst[metric] = max(worst[metric], constant - ours)
            each = ", ".join(f"{own:.3f}" for own, _ in ran)
            line += f" {metric} {ours:.3f} ({each}), best constant {constant:.3f}"
        print(line + f" refused {len(found) - len(ran)}" * (len(ran) < len(found)), flush=True)
    for metric, loss in worst.items():
        print(f"The worst loss of {metric} against the best constant: {loss:.3f}")


def report_survey(file: str, seeds: list[int]) -> None:
    survey = {"data": file, "client_column": "idcode", "epsilon": 2}
    survey["categorical_columns"] = "race,ind_code,occ_code"
    for label, task, metric in ("ln_wage", "regression", "r2"), ("union", "classification", "auc"):
        scores = []
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                summary = run(folder, **survey, label_column=label, task=task, seed=seed)
            scores.append(summary[f"test_{metric}"])
        each = ", ".join(f"{own:.3f}" for own in scores)
        print(f"{label}: {metric} {statistics.mean(scores):.3f} ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--survey")
    parser.add_argument("--clients", type=int, nargs="+", default=CLIENTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    startup.prepare()
    logging.getLogger("tff_adaptive").setLevel(logging.ERROR)
    if arguments.survey:
        report_survey(arguments.survey, arguments.seeds)
    else:
        report_made_up(arguments.clients, arguments.seeds)


if __name__ == "__main__":
    main()
