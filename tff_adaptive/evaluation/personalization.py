"""Scores each client's own model: the global one fine-tuned, and one trained alone.

A client uses only the released model and its own examples, and sends nothing, so no privacy is
spent. Only trainable weights change, and batch normalisation keeps its stored statistics.
"""

import concurrent.futures
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm

from tff_adaptive import limits
from tff_adaptive.data.population import Clients, model_input
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.evaluator import Scores
from tff_adaptive.evaluation.settings import PersonalizationSettings
from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.learning.traced import Trace
from tff_adaptive.runtime.features import extract
from tff_adaptive.runtime.functions import Function
from tff_adaptive.runtime.graphs import Runner
from tff_adaptive.tasks.objectives import Loss
from tff_adaptive.tasks.task import ByExample
from tff_adaptive.tasks.wiring import WiredModel

_BATCH = 512


@dataclasses.dataclass(frozen=True)
class Personalized:
    """Scores on the same examples as the global model's.

    Attributes:
      scores: Under `personalized` and `alone`.
      training_examples: For each scored client. One that has none keeps the weights it starts from.
      diverged: How many clients' weights did not stay finite, by arm. They too keep their start.
    """

    scores: dict[str, Scores]
    training_examples: np.ndarray
    diverged: dict[str, int]


def personalize(
    model: WiredModel,
    loss: Loss,
    fresh_weights: Sequence[np.ndarray] | None,
    train: Clients,
    scored: Clients,
    settings: PersonalizationSettings,
) -> Personalized:
    """Trains each client of `scored` on its examples in `train`. `model` is left as it was.

    Args:
      fresh_weights: Untrained values of the trainable weights. Without them, none trains alone.
    """
    own = {name: index for index, name in enumerate(train.ids.tolist())}
    if own.keys().isdisjoint(scored.ids.tolist()):
        raise UserError(
            "--personalize needs clients that have both training examples and examples to score, "
            "and this data has none. Add --test_by=example, or leave out --personalize."
        )
    trace = Trace(model, loss)
    released = [variable.numpy() for variable in model.keras.trainable_variables]

    def arm(start: Sequence[np.ndarray], epochs: int, rate: float) -> _Arm:
        feed = ArrayFeed(np.dtype(np.float32), settings.personalize_batch_size, epochs)
        return _Arm(trace, start, feed, rate)

    arms = {
        "personalized": arm(
            released, settings.personalize_epochs, settings.personalize_learning_rate
        )
    }
    if fresh_weights is not None:
        arms["alone"] = arm(fresh_weights, settings.alone_epochs, settings.alone_learning_rate)
    features = _features_of(trace, model)

    def one_client(client: int) -> tuple[int, dict[str, _Outcome]]:
        x, y = scored.examples(client)
        index = own.get(str(scored.ids[client]))
        own_x, own_y = (x[:1], y[:0]) if index is None else train.examples(index)
        own_x, x = features(own_x)[: len(own_y)], features(x)
        return len(own_y), {
            name: arm.train_and_score(own_x, own_y, x, y) for name, arm in arms.items()
        }

    with concurrent.futures.ThreadPoolExecutor(limits.cores()) as pool:
        results = pool.map(one_client, range(len(scored)))
        shown = tqdm.tqdm(results, "Personalizing", len(scored), leave=False, disable=None)
        sizes, outcomes = zip(*shown, strict=True)
    scores, diverged = {}, {}
    for name in arms:
        batches = [batch for client in outcomes for batch in client[name].batches]
        found = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
        scores[name] = Scores(model.task.metrics(scored.y, found), found)
        diverged[name] = sum(client[name].diverged for client in outcomes)
    return Personalized(scores, np.array(sizes, np.int64), diverged)


def _features_of(trace: Trace, model: WiredModel) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function from stored examples to what the trained part of the model takes."""
    if trace.extractor is None:
        return model_input
    runner = Runner(Function(trace.extractor, model.batch_specs[0]).graph())
    shape = tuple(trace.extractor.output_shapes[1:])
    return lambda x: extract(runner, model_input(x), shape)


@dataclasses.dataclass(frozen=True)
class _Outcome:
    batches: list[ByExample]
    diverged: bool


class _Arm:
    """SGD from one start. Each call has variables of its own, so many clients can train at once."""

    def __init__(
        self, trace: Trace, start: Sequence[np.ndarray], feed: ArrayFeed, rate: float
    ) -> None:
        self._task, self._start = trace.task, start
        variables = trace.model.trainable_variables
        stand_ins = {id(variable.handle): variable for variable in trace.model.variables}
        optimizer = tf.keras.optimizers.legacy.SGD(rate)

        def step(state: tf.Tensor, batch: Any) -> tf.Tensor:
            with tf.GradientTape() as tape:
                loss, _ = trace.call(batch, stand_ins)
            pairs = zip(tape.gradient(loss, variables), variables, strict=True)
            # Dense gradients, since Keras applies no constraint after a sparse one.
            optimizer.apply_gradients(
                [(tf.convert_to_tensor(g), variable) for g, variable in pairs if g is not None]
            )
            return state

        def assign(weights: Sequence[tf.Tensor]) -> None:
            for variable, weight in zip(variables, weights, strict=True):
                variable.assign(weight)

        def train(x: tf.Tensor, y: tf.Tensor, *weights: tf.Tensor) -> list[tf.Tensor]:
            assign(weights)
            key = tf.zeros([2], tf.int64)
            feed.fold({"x": x, "y": y, "shuffle_key": key, "model_key": key + 1}, 0, step)
            return [variable.read_value() for variable in variables]

        def run(x: tf.Tensor, *weights: tf.Tensor) -> tf.Tensor:
            assign(weights)
            return trace.trained(x)

        x, y = trace.trained.batch_specs
        weights = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables]
        self._label_dtype = y.dtype.as_numpy_dtype
        self._train = Function(train, x, y, *weights).at_present_weights()
        self._run = Function(run, x, *weights).at_present_weights()

    def train_and_score(
        self, own_x: np.ndarray, own_y: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> _Outcome:
        trained = self._train(own_x, np.asarray(own_y, self._label_dtype), *self._start)
        diverged = not all(np.isfinite(weight).all() for weight in trained)
        weights = self._start if diverged else trained
        batches = [
            self._task.summarize(y[rows], self._run(x[rows], *weights)[0])
            for rows in (slice(start, start + _BATCH) for start in range(0, len(y), _BATCH))
        ]
        return _Outcome(batches, diverged)
