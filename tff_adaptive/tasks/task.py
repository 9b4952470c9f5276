"""What the rest of the package asks of a task. It knows nothing of privacy or of the algorithm."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.tasks.statistics import Statistics

# Arrays by name, each with a row for every example.
ByExample = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A kind of prediction. Its methods take `outputs` as float32 logits, or plain values.

    Attributes:
      names: What each of the model's outputs stands for, such as the classes.
      vocabulary: If the inputs are text, the token that each number stands for.
      name: The value of `--task`.
      metric: The metric that is shown first and that sweeps choose by. Higher is better.
      client_metric: The metric that is also reported client by client.
      link: What turns logits into probabilities, or None if outputs are plain values.
    """

    names: tuple[str, ...]
    vocabulary: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)

    name: ClassVar[str]
    metric: ClassVar[str] = "accuracy"
    client_metric: ClassVar[str] = "accuracy"
    link: ClassVar[Literal["softmax", "sigmoid"] | None]

    # Training.

    @abc.abstractmethod
    def label_spec(self, input_shape: tuple[int, ...]) -> tf.TensorSpec:
        """Returns the type of a batch of labels."""

    def output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape of the model's outputs for one example."""
        return (len(self.names),)

    def default_model(self, input_shape: tuple[int, ...]) -> str | None:
        """Returns the built-in model for `--model=auto`, or None if the inputs' shape decides."""
        return "ngram" if self.vocabulary else None

    def rows(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a batch's labels and outputs with a row for each prediction that counts."""
        return y, outputs

    def as_outputs(self, y: Any) -> Any:
        """Returns plain values in the units of the model's outputs, in which the loss is taken."""
        return y

    def as_labels(self, outputs: Any) -> Any:
        """The inverse of `as_outputs`."""
        return outputs

    @abc.abstractmethod
    def loss(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Returns the default loss of each of `rows`."""

    def correct(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor | None:
        """Returns whether each prediction in `rows` is right, if the task has an accuracy."""
        return None

    # Evaluation.

    @abc.abstractmethod
    def summarize(self, y: np.ndarray, outputs: np.ndarray) -> ByExample:
        """Returns all that the methods below need of a batch's outputs, which can be large.

        A task with an accuracy includes `correct` and `scored`: how many of an example's
        predictions are right, and how many it has.
        """

    @abc.abstractmethod
    def metrics(self, y: np.ndarray, found: ByExample) -> dict[str, float]:
        """Returns pooled metrics, with those of the best constant as `baseline_<metric>`."""

    @property
    @abc.abstractmethod
    def statistics(self) -> Statistics:
        """The main metrics in a form that can be released with noise."""

    def by_client(self, found: ByExample, starts: np.ndarray) -> np.ndarray:
        """Returns each client's `client_metric`. `starts` has each client's first example."""
        correct, scored = (np.add.reduceat(found[name], starts) for name in ("correct", "scored"))
        return correct / np.maximum(scored, 1)

    def worst_first(self, values: np.ndarray) -> np.ndarray:
        """Sorts values of `client_metric`."""
        return np.sort(values)

    def details(self, y: np.ndarray, found: ByExample) -> dict[str, Any]:
        """Returns the task's own entries of `evaluation.json`."""
        return {}

    def generate(
        self, model: Callable[[np.ndarray], np.ndarray], input_shape: tuple[int, ...]
    ) -> dict[str, Any]:
        """Returns entries of `evaluation.json` that the model makes up, with no data."""
        return {}

    def plot(self, y: np.ndarray, found: ByExample, folder: Path) -> list[str]:
        """Draws the task's plots into `folder`, and returns their files' names."""
        return []

    def predictions(self, x: np.ndarray, outputs: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the columns that `predict` gives for a batch of inputs."""
        raise UserError(f"A model of --task={self.name} gives no predictions.")

    # Words.

    @abc.abstractmethod
    def describe_targets(self) -> str:
        """Completes "1,000 training examples ...", as "of 10 classes" does."""

    @abc.abstractmethod
    def describe_scores(self, metrics: Mapping[str, Any]) -> str:
        """Returns the main metrics beside their baseline, as a phrase."""

    def describe_details(self, report: Mapping[str, Any]) -> list[str]:
        """Returns `details` as lines for a terminal."""
        return []
