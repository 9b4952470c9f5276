"""One number, or several, for each example."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive.tasks.statistics import Errors
from tff_adaptive.tasks.task import ByExample, Task


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """Labels are in the user's units, and the model predicts `(label - offset) / scale`."""

    offset: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()

    name = "regression"
    metric = "r2"
    client_metric = "mae"
    link = None

    def label_spec(self, input_shape: tuple[int, ...]) -> tf.TensorSpec:
        return tf.TensorSpec((None, len(self.names)), tf.float32)

    def as_outputs(self, y: Any) -> Any:
        return (y - self._offset) / self._scale

    def as_labels(self, outputs: Any) -> Any:
        return outputs * self._scale + self._offset

    @property
    def _offset(self) -> np.ndarray:
        return np.array(self.offset or [0], np.float32)

    @property
    def _scale(self) -> np.ndarray:
        return np.array(self.scale or [1], np.float32)

    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        # A sum, so that each target is learned as fast as it would be alone.
        return tf.reduce_sum(tf.square(outputs - y), -1)

    def summarize(self, y: np.ndarray, outputs: np.ndarray) -> ByExample:
        return {"error": self.as_labels(outputs.astype(np.float64)) - y}

    def metrics(self, y: np.ndarray, found: ByExample) -> dict[str, float]:
        rows = self.details(y, found)["by_target"]
        names = [name for name in rows[0] if name != "target"]
        means = {n: float(np.mean(np.array([row[n] for row in rows], np.float64))) for n in names}
        return means | {"baseline_r2": 0.0}

    def by_client(self, found: ByExample, starts: np.ndarray) -> np.ndarray:
        errors = np.abs(found["error"]).mean(axis=1)
        return np.add.reduceat(errors, starts) / np.diff(np.r_[starts, len(errors)])

    def worst_first(self, values: np.ndarray) -> np.ndarray:
        return np.sort(values)[::-1]

    @property
    def statistics(self) -> Errors:
        return Errors(
            *(np.resize(v, len(self.names)).tolist() for v in (self._offset, self._scale))
        )

    def details(self, y: np.ndarray, found: ByExample) -> dict[str, Any]:
        rows = []
        for name, true, error in zip(self.names, y.T, found["error"].T, strict=True):
            of_mean = true - true.mean(dtype=np.float64)
            squared, variance = np.mean(error**2), np.mean(of_mean.astype(np.float64) ** 2)
            values = {
                "r2": 1 - squared / variance if variance else np.nan,
                "rmse": np.sqrt(squared),
                "mae": np.abs(error).mean(),
                "baseline_rmse": np.sqrt(variance),
                "baseline_mae": np.abs(of_mean).mean(),
            }
            plain = {key: float(v) if np.isfinite(v) else None for key, v in values.items()}
            rows.append({"target": name, **plain})
        return {"by_target": rows}

    def plot(self, y: np.ndarray, found: ByExample, folder: Path) -> list[str]:
        from tff_adaptive.tasks import plots

        plots.save_predictions(y, y + found["error"], self.names, folder / "predictions.png")
        return ["predictions.png"]

    def predictions(self, x: np.ndarray, outputs: np.ndarray) -> dict[str, np.ndarray]:
        values = self.as_labels(outputs.astype(np.float64))
        if len(self.names) == 1:
            return {"prediction": values[:, 0]}
        return {f"prediction_{name}": values[:, i] for i, name in enumerate(self.names)}

    def describe_targets(self) -> str:
        return (
            f"of {self.names[0]!r}" if len(self.names) == 1 else f"of {len(self.names):,} targets"
        )

    def describe_scores(self, metrics: Mapping[str, Any]) -> str:
        r2, rmse, baseline = (_shown(metrics[name]) for name in ("r2", "rmse", "baseline_rmse"))
        return f"R2 {r2} and RMSE {rmse} (baseline of the mean: 0 and {baseline})"

    def describe_details(self, report: Mapping[str, Any]) -> list[str]:
        width, heads = max(len("target"), *map(len, self.names)), ["r2", "rmse", "mae"]
        heads += ["baseline_rmse", "baseline_mae"]
        lines = [f"{'target':<{width}}" + "".join(f"{head:>15}" for head in heads)]
        for row in report["by_target"]:
            cells = (f"{_shown(row[head]):>15}" for head in heads)
            lines.append(f"{row['target']:<{width}}" + "".join(cells))
        return lines


def _shown(value: float | None) -> str:
    return "n/a" if value is None else format(float(f"{value:.4g}"), ",.10g")
