"""Scores a model on clients' examples. Nothing here has noise."""

import concurrent.futures
import dataclasses
import os
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_BATCH = 128


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The default loss."""
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


@dataclasses.dataclass(frozen=True)
class Scores:
    """Each example's predicted class, and pooled figures by name: loss, accuracy and any others."""

    predictions: np.ndarray
    figures: dict[str, float]


class Evaluator:
    """Runs a model with the weights it has at the time, a batch per core."""

    def __init__(
        self,
        model: tf.keras.Model,
        input_shape: tuple[int, ...],
        loss: Loss = cross_entropy,
        metrics: Sequence[tf.keras.metrics.Metric] = (),
    ) -> None:
        def run(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = tf.cast(model(x, training=False), tf.float32)
            return logits, tf.reduce_mean(loss(y, logits))

        specs = tf.TensorSpec((None, *input_shape), tf.float32), tf.TensorSpec((None,), tf.int32)
        self._run = tf.function(run, autograph=False).get_concrete_function(*specs)
        self._metrics = metrics

    def __call__(
        self, x: np.ndarray, y: np.ndarray, prepare: Callable[[np.ndarray], np.ndarray]
    ) -> Scores:
        """Scores at least one example. `prepare` turns stored rows into the model's input."""

        def run(rows: slice) -> tuple[tf.Tensor, tf.Tensor]:
            return self._run(tf.constant(prepare(x[rows])), tf.constant(y[rows], tf.int32))

        for metric in self._metrics:
            metric.reset_state()
        batches = [slice(start, start + _BATCH) for start in range(0, len(y), _BATCH)]
        predictions, total_loss = np.empty(len(y), np.int32), 0.0
        with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for rows, (logits, loss) in zip(batches, pool.map(run, batches), strict=True):
                predictions[rows] = np.argmax(logits, -1)
                total_loss += float(loss) * len(logits)
                for metric in self._metrics:
                    metric.update_state(y[rows], logits)
        figures = {metric.name: float(metric.result()) for metric in self._metrics}
        figures |= {"loss": total_loss / len(y), "accuracy": float(np.mean(predictions == y))}
        return Scores(predictions, figures)
