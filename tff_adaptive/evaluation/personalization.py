"""Scores each client's own model: the global one fine-tuned, and one trained alone.

A client uses only the released model and its own examples, and sends nothing, so no privacy is
spent. Only trainable weights change, and batch normalisation keeps its stored statistics.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tqdm

from tff_adaptive.data.population import Clients, model_input
from tff_adaptive.errors import UserError
from tff_adaptive.evaluation.evaluator import Scores
from tff_adaptive.evaluation.settings import PersonalizationSettings
from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.learning.traced import Trace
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
    trace, variables = Trace(model, loss), model.keras.trainable_variables
    released = [tf.constant(variable) for variable in variables]
    arms = {
        "personalized": _Arm(
            trace,
            released,
            ArrayFeed(
                np.dtype(np.float32), settings.personalize_batch_size, settings.personalize_epochs
            ),
            settings.personalize_learning_rate,
        )
    }
    if fresh_weights is not None:
        feed = ArrayFeed(
            np.dtype(np.float32), settings.personalize_batch_size, settings.alone_epochs
        )
        arms["alone"] = _Arm(trace, fresh_weights, feed, settings.alone_learning_rate)
    features = _features_of(trace, model)

    sizes = np.zeros(len(scored), np.int64)
    try:
        for client in tqdm.trange(len(scored), desc="Personalizing", disable=None, leave=False):
            x, y = scored.examples(client)
            index = own.get(str(scored.ids[client]))
            own_x, own_y = (x[:1], y[:0]) if index is None else train.examples(index)
            sizes[client], own_x, x = len(own_y), features(own_x)[: len(own_y)], features(x)
            for arm in arms.values():
                arm.train_and_score(own_x, own_y, x, y)
    finally:
        for variable, value in zip(variables, released, strict=True):
            variable.assign(value)
    scores = {name: arm.scores(scored.y) for name, arm in arms.items()}
    return Personalized(scores, sizes, {name: arm.diverged for name, arm in arms.items()})


def _features_of(trace: Trace, model: WiredModel) -> Any:
    """Returns a function from stored examples to what the trained part of the model takes."""
    if trace.extractor is None:
        return model_input
    run = tf.function(trace.extractor, autograph=False).get_concrete_function(model.batch_specs[0])
    return lambda x: np.concatenate(
        [run(tf.constant(model_input(x[i : i + _BATCH]))) for i in range(0, len(x), _BATCH)]
    )


class _Arm:
    """SGD from one start, client after client, in the model's own variables."""

    def __init__(self, trace: Trace, start: Sequence[Any], feed: ArrayFeed, rate: float) -> None:
        self.diverged = 0
        self._task = trace.task
        self._found: list[ByExample] = []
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

        def train(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
            for variable, value in zip(variables, start, strict=True):
                variable.assign(value)
            key = tf.zeros([2], tf.int64)
            feed.fold({"x": x, "y": y, "shuffle_key": key, "model_key": key + 1}, 0, step)
            return tf.reduce_all([tf.reduce_all(tf.math.is_finite(v)) for v in variables])

        x, y = trace.trained.batch_specs
        self._label_dtype = y.dtype
        self._train = tf.function(train, autograph=False).get_concrete_function(x, y)
        self._run = tf.function(lambda x: trace.trained(x), autograph=False).get_concrete_function(
            x
        )

    def train_and_score(
        self, own_x: np.ndarray, own_y: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> None:
        examples = tf.constant(own_x), tf.constant(own_y, self._label_dtype)
        if not self._train(*examples):
            self.diverged += 1
            self._train(*(part[:0] for part in examples))
        for rows in (slice(start, start + _BATCH) for start in range(0, len(y), _BATCH)):
            self._found.append(
                self._task.summarize(y[rows], self._run(tf.constant(x[rows])).numpy())
            )

    def scores(self, y: np.ndarray) -> Scores:
        found = {name: np.concatenate([f[name] for f in self._found]) for name in self._found[0]}
        return Scores(self._task.metrics(y, found), found)
