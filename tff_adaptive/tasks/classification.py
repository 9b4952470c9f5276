"""One class for each example."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from tff_adaptive.tasks.roc import area_under_roc
from tff_adaptive.tasks.statistics import Accuracy
from tff_adaptive.tasks.task import ByExample, Task


class Classification(Task):
    """Labels are class numbers, and the model gives a logit for each class."""

    name = "classification"
    link = "softmax"

    def label_spec(self, input_shape: tuple[int, ...]) -> tf.TensorSpec:
        return tf.TensorSpec((None,), tf.int32)

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(y, outputs)

    def correct(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return tf.equal(tf.argmax(outputs, -1, tf.int32), y)

    def summarize(self, y: np.ndarray, outputs: np.ndarray) -> ByExample:
        predicted = outputs.argmax(-1)
        found = {"class": predicted, "correct": 1 * (predicted == y), "scored": np.ones_like(y)}
        if len(self.names) == 2:
            found["log_odds"] = outputs[:, 1] - outputs[:, 0]
        return found

    def metrics(self, y: np.ndarray, found: ByExample) -> dict[str, float]:
        metrics = {
            "accuracy": float(found["correct"].mean()),
            "baseline_accuracy": float(np.bincount(y).max() / len(y)),
        }
        if "log_odds" in found:
            metrics["auc"] = area_under_roc(y == 1, found["log_odds"])
        return metrics

    @property
    def statistics(self) -> Accuracy:
        return Accuracy()

    def details(self, y: np.ndarray, found: ByExample) -> dict[str, Any]:
        counts = np.bincount(y, minlength=len(self.names)).tolist()
        correct = np.bincount(y, found["correct"], len(self.names)).tolist()
        rows = [
            {"class": name, "examples": count, "accuracy": hits / count if count else None}
            for name, count, hits in zip(self.names, counts, correct, strict=True)
        ]
        return {"by_class": rows}

    def plot(self, y: np.ndarray, found: ByExample, folder: Path) -> list[str]:
        # Matplotlib takes a second to load, which training need not wait for.
        from tff_adaptive.tasks.confusion_plot import MOST_CLASSES, save_confusion_plot

        count = len(self.names)
        matrix: np.ndarray = np.zeros((0, 0), np.int64)
        if count <= MOST_CLASSES:
            cells = y.astype(np.int64) * count + found["class"]
            matrix = np.bincount(cells, minlength=count**2).reshape(count, count)
        drawn = save_confusion_plot(matrix, self.names, folder / "confusion.png")
        if count != 2:
            return ["confusion.png"] * drawn
        from tff_adaptive.tasks.plots import save_roc_curves

        scores = found["log_odds"][:, None]
        save_roc_curves(y[:, None] == 1, scores, self.names[1:], folder / "roc.png")
        return ["confusion.png", "roc.png"]

    def predictions(self, x: np.ndarray, outputs: np.ndarray) -> dict[str, np.ndarray]:
        probabilities = scipy.special.softmax(outputs, axis=-1)
        return {
            "prediction": np.array(self.names)[outputs.argmax(-1)],
            **{f"probability_{name}": probabilities[:, i] for i, name in enumerate(self.names)},
        }

    def describe_targets(self) -> str:
        return f"of {len(self.names):,} classes"

    def describe_scores(self, metrics: Mapping[str, Any]) -> str:
        auc = "" if metrics.get("auc") is None else f", AUC {metrics['auc']:.3f}"
        return (
            f"accuracy {metrics['accuracy']:.2%} (majority-class baseline "
            f"{metrics['baseline_accuracy']:.2%}){auc}"
        )

    def describe_details(self, report: Mapping[str, Any]) -> list[str]:
        width = max(len("class"), *map(len, self.names))
        lines = [f"{'class':<{width}}  examples  accuracy"]
        for row in report["by_class"]:
            accuracy = "n/a" if row["accuracy"] is None else f"{row['accuracy']:.2%}"
            lines.append(f"{row['class']:<{width}}  {row['examples']:>8,}  {accuracy:>8}")
        return lines
