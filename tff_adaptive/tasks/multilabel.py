"""Any number of labels for each example."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from tff_adaptive.tasks.roc import area_under_roc
from tff_adaptive.tasks.statistics import Histograms
from tff_adaptive.tasks.task import ByExample, Task


class Multilabel(Task):
    """Labels are rows of 0 and 1, and the model gives the log odds of each."""

    name = "multilabel"
    # Where labels are rare, a model that never gives any has a high accuracy.
    metric = "auc"
    link = "sigmoid"

    def label_spec(self, input_shape: tuple[int, ...]) -> tf.TensorSpec:
        return tf.TensorSpec((None, len(self.names)), tf.float32)

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        # A sum, so that each label is learned as fast as it would be alone.
        return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(y, outputs), -1)

    def correct(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.equal(outputs > 0, y > 0)

    def summarize(self, y: np.ndarray, outputs: np.ndarray) -> ByExample:
        correct = ((outputs > 0) == (y > 0)).sum(axis=1)
        return {"log_odds": outputs, "correct": correct, "scored": np.full(len(y), y.shape[1])}

    def metrics(self, y: np.ndarray, found: ByExample) -> dict[str, float]:
        areas = [row["auc"] for row in self.details(y, found)["by_label"] if row["auc"] is not None]
        shares = y.mean(axis=0, dtype=np.float64)
        return {
            "auc": float(np.mean(areas)) if areas else float("nan"),
            "baseline_auc": 0.5,
            "accuracy": float(found["correct"].sum() / y.size),
            "baseline_accuracy": float(np.maximum(shares, 1 - shares).mean()),
            "f1": _f1(y > 0, found["log_odds"] > 0),
        }

    @property
    def statistics(self) -> Histograms:
        return Histograms(len(self.names))

    def details(self, y: np.ndarray, found: ByExample) -> dict[str, Any]:
        rows = []
        for name, true, scores in zip(self.names, y.T > 0, found["log_odds"].T, strict=True):
            values = {"auc": area_under_roc(true, scores), "f1": _f1(true, scores > 0)}
            plain = {key: None if np.isnan(value) else value for key, value in values.items()}
            rows.append({"label": name, "examples": int(true.sum()), **plain})
        return {"by_label": rows}

    def plot(self, y: np.ndarray, found: ByExample, folder: Path) -> list[str]:
        from tff_adaptive.tasks import plots

        plots.save_roc_curves(y > 0, found["log_odds"], self.names, folder / "roc.png")
        return ["roc.png"]

    def predictions(self, x: np.ndarray, outputs: np.ndarray) -> dict[str, np.ndarray]:
        names, probabilities = np.array(self.names), scipy.special.expit(outputs)
        return {
            "prediction": np.array(["|".join(names[row > 0]) for row in outputs]),
            **{f"probability_{name}": probabilities[:, i] for i, name in enumerate(self.names)},
        }

    def describe_targets(self) -> str:
        return f"with {len(self.names):,} possible labels"

    def describe_scores(self, metrics: Mapping[str, Any]) -> str:
        return (
            f"mean AUC {_shown(metrics['auc'])} (baseline 0.5), F1 {_shown(metrics['f1'])}, "
            f"accuracy {metrics['accuracy']:.2%} (majority baseline "
            f"{metrics['baseline_accuracy']:.2%})"
        )

    def describe_details(self, report: Mapping[str, Any]) -> list[str]:
        width = max(len("label"), *map(len, self.names))
        return [f"{'label':<{width}}  examples    AUC     F1"] + [
            f"{row['label']:<{width}}  {row['examples']:>8,}  {_shown(row['auc']):>5}  "
            f"{_shown(row['f1']):>5}"
            for row in report["by_label"]
        ]


def _f1(true: np.ndarray, predicted: np.ndarray) -> float:
    total = true.sum() + predicted.sum()
    return float(2 * (true & predicted).sum() / total) if total else float("nan")


def _shown(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"
