"""Scores a model on clients' examples. Nothing here has noise."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tff_adaptive import limits
from tff_adaptive.data.population import Clients, model_input
from tff_adaptive.runtime.functions import Function
from tff_adaptive.tasks.objectives import Loss, Metric
from tff_adaptive.tasks.task import ByExample, Task
from tff_adaptive.tasks.wiring import WiredModel

_BATCH = 128
# For a row of features, as a table or a frozen extractor gives. Python's time would dominate.
_BATCH_OF_ROWS = 1024
_LONGEST_ROW = 4096


@dataclasses.dataclass(frozen=True)
class Scores:
    """Pooled metrics by name, and what the task keeps of each example's outputs."""

    metrics: dict[str, float]
    by_example: ByExample


class Evaluator:
    """Runs a model with its weights of the moment: a batch per core, or per worker if fewer."""

    def __init__(
        self,
        model: WiredModel,
        loss: Loss,
        metrics: Sequence[Metric] = (),
        workers: int | None = None,
    ) -> None:
        def run(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, ...]:
            outputs = model(x)
            return outputs, loss(y, outputs), tf.shape(model.task.rows(y, outputs)[0])[0]

        self._run = Function(run, *model.batch_specs)
        self._task, self._metrics, self._workers = model.task, metrics, workers or math.inf
        self._label_dtype = model.batch_specs[1].dtype.as_numpy_dtype
        shape = model.batch_specs[0].shape[1:]
        has_rows = len(shape) == 1 and shape[0] <= _LONGEST_ROW and not model.task.vocabulary
        self._batch = _BATCH_OF_ROWS if has_rows else _BATCH

    def __call__(
        self, x: np.ndarray, y: np.ndarray, groups: Iterable[tuple[int, int]] = ()
    ) -> Scores:
        """Scores at least one stored example.

        Args:
          groups: The start and stop of each run of rows that shares no batch with another. Each
            is scored with the weights that the model has when it is yielded.
        """
        work = []
        for first, stop in groups or [(0, len(y))]:
            at_weights, starts = self._run.at_present_weights(), range(first, stop, self._batch)
            work += [(at_weights, slice(s, min(s + self._batch, stop))) for s in starts]

        def run(job: tuple[Any, slice]) -> tuple[float, int, ByExample, tuple[np.ndarray, ...]]:
            compute, rows = job
            labels = np.asarray(y[rows], self._label_dtype)
            outputs, loss, count = compute(model_input(x[rows]), labels)
            found = self._task.summarize(y[rows], outputs)
            return float(loss), int(count), found, (labels, outputs) if self._metrics else ()

        for metric in self._metrics:
            metric.keras.reset_state()
        batches, total_loss, total_count = [], 0.0, 0
        with concurrent.futures.ThreadPoolExecutor(int(min(limits.cores(), self._workers))) as pool:
            for loss, count, found, batch in pool.map(run, work):
                batches.append(found)
                total_loss, total_count = total_loss + loss * count, total_count + count
                for metric in self._metrics:
                    metric.update(*map(tf.constant, batch))
        found = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        metrics = {metric.keras.name: metric.result() for metric in self._metrics}
        metrics |= {"loss": total_loss / max(total_count, 1)} | self._task.metrics(y, found)
        return Scores(metrics, found)


def on_arrays(model: WiredModel) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the model as a function of a batch of stored examples, which threads may share."""
    compute = Function(model, model.batch_specs[0]).at_present_weights()
    return lambda x: compute(model_input(x))[0]


def outputs_in_batches(model: WiredModel, x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each batch of stored examples with the model's outputs for it, in order."""
    compute, batches = on_arrays(model), np.split(x, range(_BATCH, len(x), _BATCH))
    with concurrent.futures.ThreadPoolExecutor(limits.cores()) as pool:
        yield from zip(batches, pool.map(compute, batches), strict=True)


def spread_over_clients(task: Task, clients: Clients, scores: Scores) -> dict[str, float]:
    """Describes the task's metric over clients. `worst_tenth` is the mean of the worst tenth."""
    values = task.worst_first(task.by_client(scores.by_example, clients.offsets[:-1]))
    return {
        "mean": float(values.mean()),
        "stddev": float(values.std()),
        "worst": float(values[0]),
        "worst_tenth": float(values[: math.ceil(len(values) / 10)].mean()),
        "tenth_percentile": float(np.quantile(values, 0.1)),
        "median": float(np.median(values)),
    }
