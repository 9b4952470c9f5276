"""Turns a built Keras model into a TFF model whose randomness comes with each batch.

TFF needs a model's variables in its own graph. Building the model again there fails for one that
loads files or holds state, so the model's forward pass is traced once, as it stands, and the trace
is pointed at TFF's variables.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import graph_hash, keras_internals, tf_internals
from tff_adaptive.errors import UserError
from tff_adaptive.learning import frozen_features, lstm
from tff_adaptive.learning.constraints import apply_constraints
from tff_adaptive.tasks.wiring import WiredModel

Loss = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
StandIns = dict[int, tf.Variable]


class Trace:
    """A model's forward pass in training, with its loss.

    Dropout and Keras's other random layers draw from the batch's key. Batch normalisation uses its
    stored statistics, which clients never change, so that training and evaluation agree.

    Attributes:
      extractor: The model's frozen feature extractor as a concrete function, or None. If there is
        one, `call` leaves it out, and a batch's `x` is its output.
      trained: The rest of the model.

    Args:
      may_mix: Says whether an extractor must be given one example at a time.
    """

    def __init__(
        self, wired: WiredModel, loss: Loss, may_mix: Callable[[Any], object] = lambda _: False
    ) -> None:
        self.model, self.task = wired.keras, wired.task
        self.loss = loss
        extractor, self.trained = frozen_features.split_wired(wired)
        self.extractor = None
        if extractor is not None:

            def features(x: tf.Tensor) -> tf.Tensor:
                with keras_internals.with_stored_statistics(extractor):
                    if may_mix(extractor):
                        return tf.map_fn(lambda row: extractor(row[None], training=False)[0], x)
                    return extractor(x, training=False)

            self.extractor = _traced(features, wired.batch_specs[0])
        (x, y), key = self.trained.batch_specs, tf.TensorSpec((2,), tf.int64)
        self.batch_spec = collections.OrderedDict(x=x, y=y, key=key)
        self._forward = _traced(self._run, x, y, key)
        handles = {id(variable.handle) for variable in self.model.variables}
        captured = self._forward.captured_inputs
        if any(c.dtype == tf.resource and id(c) not in handles for c in captured):
            raise UserError(
                "The model uses a lookup table or a variable that is not among its weights. Keep "
                "every variable in a layer, and look values up before training."
            )

    def _run(self, x: Any, y: Any, key: Any) -> tuple[tf.Tensor, tf.Tensor]:
        with keyed(self.model, key), keras_internals.with_calls(self.model, lstm.faster_call):
            outputs = self.trained(x, training=True)
        return tf.add_n([self.loss(y, outputs), *self.model.losses]), tf.stop_gradient(outputs)

    def sha256(self) -> str:
        """Hashes all that the model does in training: features, loss, gradients, constraints."""
        trainable = self.model.trainable_variables

        def step(*batch: tf.Tensor) -> Any:
            with tf.GradientTape() as tape:
                loss, _ = self._run(*batch)
            rules = [variable.constraint for variable in trainable]
            return loss, tape.gradient(loss, trainable), apply_constraints(trainable, rules)

        functions = [_traced(step, *self.batch_spec.values()), self.extractor]
        hashes = [function_sha256(f, self.model.weights) for f in functions if f is not None]
        return hashes[0] if len(hashes) == 1 else hashlib.sha256(repr(hashes).encode()).hexdigest()

    def model_fn(self) -> tff.learning.models.VariableModel:
        """Returns a TFF model with new variables, all zero, in the current graph."""
        return _TracedModel(self)

    def reads(self, variable: tf.Variable) -> bool:
        """Whether `call` needs a stand-in for the variable."""
        return any(captured is variable.handle for captured in self._forward.captured_inputs)

    def call(self, batch: Any, stand_ins: StandIns) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the loss and the outputs."""
        return call_with(self._forward, [batch["x"], batch["y"], batch["key"]], stand_ins)


def function_sha256(traced: Any, weights: Sequence[tf.Variable]) -> str:
    """Hashes a concrete function: its graph, its constants and which of the weights it reads."""
    places = {id(v.handle): (i, v.shape, v.trainable) for i, v in enumerate(weights)}
    digest = hashlib.sha256(repr(list(places.values())).encode())
    for captured in traced.captured_inputs:
        place = places.get(id(captured))
        digest.update(repr(place).encode() if place else _bytes_of(captured))
    results = [output.name for output in traced.outputs]
    digest.update(graph_hash.graph_sha256(traced.graph.as_graph_def(), results).encode())
    return digest.hexdigest()


def _traced(function: Callable[..., Any], *specs: tf.TensorSpec) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def _bytes_of(constant: tf.Tensor) -> bytes:
    return tf.io.serialize_tensor(constant).numpy()


def call_with(function: Any, arguments: list[tf.Tensor], stand_ins: StandIns) -> Any:
    """Calls a traced function, with a variable standing in for each handle of the model's."""
    captures = []
    for captured in function.captured_inputs:
        variable = stand_ins.get(id(captured))
        if variable is None:
            captures.append(tf.constant(captured.numpy(), captured.dtype))
        else:
            captures.append(variable.handle)
            variable.read_value()  # A gradient tape watches the variables that it sees read.
    return tf_internals.call_with_captures(function, arguments, captures)


@dataclasses.dataclass(frozen=True)
class FrozenStart:
    """The initializer of the model's non-trainable weight number `place`. It gives zeros."""

    place: int
    like: tf.Variable

    def __call__(self) -> tf.Tensor:
        return tf.zeros(self.like.shape, self.like.dtype)


class _TracedModel(tff.learning.models.VariableModel):
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.stand_ins: StandIns = {}
        self._trainable = [self._copy(each) for each in trace.model.trainable_variables]
        frozen = enumerate(trace.model.non_trainable_variables)
        self.frozen_in_use = {i: self._copy(each, i) for i, each in frozen if trace.reads(each)}
        # The sum of the loss and its number of terms, and likewise for correct predictions.
        self._sums = tf.Variable(tf.zeros(4), trainable=False)

    def _copy(self, variable: tf.Variable, frozen_place: int | None = None) -> tf.Variable:
        if id(variable.handle) not in self.stand_ins:
            zeros, trainable = tf.zeros(variable.shape, variable.dtype), frozen_place is None
            start = zeros if frozen_place is None else FrozenStart(frozen_place, variable)
            self.stand_ins[id(variable.handle)] = tf.Variable(
                start, trainable, constraint=variable.constraint
            )
        return self.stand_ins[id(variable.handle)]

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        return self._trainable

    @functools.cached_property
    def non_trainable_variables(self) -> list[tf.Variable]:
        """Created on demand, so that no client allocates a feature extractor's weights."""
        frozen = enumerate(self._trace.model.non_trainable_variables)
        return [self._copy(each, i) for i, each in frozen]

    @property
    def local_variables(self) -> list[tf.Variable]:
        return [self._sums]

    @property
    def input_spec(self) -> Any:
        return self._trace.batch_spec

    def predict_on_batch(self, batch_input: Any, training: bool = True) -> tf.Tensor:
        return self._trace.call(batch_input, self.stand_ins)[1]

    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        loss, outputs = self._trace.call(batch_input, self.stand_ins)
        self.count(batch_input["y"], outputs, loss)
        return tff.learning.models.BatchOutput(loss, outputs, tf.shape(outputs)[0])

    def count(self, y: tf.Tensor, outputs: tf.Tensor, loss: tf.Tensor) -> None:
        """Adds a batch with this mean loss to the metrics."""
        y, counted = self._trace.task.rows(y, outputs)
        correct = self._trace.task.correct(y, counted)
        correct = tf.zeros([0]) if correct is None else tf.cast(correct, tf.float32)
        rows, scored = (tf.cast(n, tf.float32) for n in (tf.shape(y)[0], tf.size(correct)))
        self._sums.assign_add(tf.stack([loss * rows, rows, tf.reduce_sum(correct), scored]))

    def report_local_unfinalized_metrics(self) -> collections.OrderedDict[str, tf.Tensor]:
        return collections.OrderedDict(sums=self._sums.read_value())

    def metric_finalizers(self) -> Any:
        def finalize(metrics: Any) -> collections.OrderedDict[str, tf.Tensor]:
            loss, rows, correct, scored = tf.unstack(metrics["sums"])
            return collections.OrderedDict(loss=loss / rows, accuracy=correct / scored)

        return finalize

    def reset_metrics(self) -> None:
        self._sums.assign(tf.zeros(4))


def _byte_dropout(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Drops with a random byte for each value, not a float. `256 * rate` must be a whole number."""
    size = tf.size(x)
    words = tf.random.stateless_uniform([(size + 3) // 4], seed, None, None, tf.int32)
    draws = tf.reshape(tf.reshape(tf.bitcast(words, tf.uint8), [-1])[:size], tf.shape(x))
    return x * (tf.cast(draws >= round(256 * rate), x.dtype) / (1 - rate))


@contextlib.contextmanager
def keyed(model: tf.keras.Model, key: tf.Tensor) -> Iterator[None]:
    """Within the block, random layers draw from `key` and batch normalisation is frozen."""
    draws = itertools.count()

    def next_seed() -> tf.Tensor:
        return key + tf.constant([0, next(draws)], tf.int64)

    def dropout(x: tf.Tensor, rate: Any, noise_shape: Any = None) -> tf.Tensor:
        if noise_shape is None and isinstance(rate, float) and rate < 1 and 256 * rate % 1 == 0:
            return _byte_dropout(x, rate, next_seed())
        return tf.nn.experimental.stateless_dropout(x, rate, next_seed(), noise_shape=noise_shape)

    with (
        keras_internals.drawing_from(model, next_seed, dropout),
        keras_internals.with_stored_statistics(model),
    ):
        yield
