"""The fast path: many units in one pass, clipped by norms that are found layer by layer."""

import abc
import collections
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tff_adaptive.learning import traced
from tff_adaptive.learning.silos import layers
from tff_adaptive.learning.silos.factors import Factors

# A pass takes as many rows as give this many numbers in all its tensors.
_NUMBERS_IN_A_PASS = 2**23
_FEWEST_ROWS, _MOST_ROWS = 16, 4096


class Clipped(NamedTuple):
    """The sum of some units' clipped gradients, and each unit's norm before clipping."""

    sums: list[tf.Tensor]
    norms: tf.Tensor


def scales_for(norms: tf.Tensor, clip_norm: tf.Tensor) -> tf.Tensor:
    """Returns what clips gradients of these norms. It is 0 where a norm is not finite."""
    return tf.where(tf.math.is_finite(norms), tf.where(norms > clip_norm, clip_norm / norms, 1), 0)


class Network(NamedTuple):
    """A model for which `layers.slow_layer` finds nothing.

    Attributes:
      forward: From rows and a key to the outputs of `keras` in training.
      rows: From labels and outputs to those that the loss is a mean over.
    """

    keras: tf.keras.Model
    forward: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    loss: traced.Loss
    rows: Callable[[tf.Tensor, tf.Tensor], Any]
    x: tf.TensorSpec
    y: tf.TensorSpec
    weights: Sequence[tf.Variable]


class Passes(abc.ABC):
    """A network's clipped gradients for a batch of units.

    Args:
      one_row_each: Whether every unit is a single row, which saves some work.
    """

    def __init__(self, network: Network, one_row_each: bool) -> None:
        self._network = network
        x, y, key = network.x, network.y, tf.TensorSpec((2,), tf.int64)
        is_real = tf.TensorSpec((None, 1 if one_row_each else None), tf.bool)
        function = tf.function(self._run, autograph=False)
        self._function = function.get_concrete_function(x, y, is_real, key, tf.TensorSpec(()))
        shapes = [t.shape for op in self._function.graph.get_operations() for t in op.outputs]
        per_row = [s for s in shapes if s.rank and s[0] is None]
        numbers = sum(math.prod(size or 1 for size in shape) for shape in per_row)
        self.rows_in_a_pass = min(max(_NUMBERS_IN_A_PASS // numbers, _FEWEST_ROWS), _MOST_ROWS)

    @abc.abstractmethod
    def __call__(
        self, model: Any, x: Any, y: Any, is_real: tf.Tensor, key: tf.Tensor, clip_norm: tf.Tensor
    ) -> Clipped:
        """Runs on the variables of `model`, and adds to its metrics.

        Args:
          x, y: As many rows for each unit, one unit after another.
          is_real: By unit and row, false where a row only repeats another to fill its unit up.
        """

    @staticmethod
    def _counted(y: Any, outputs: Any, is_real: tf.Tensor, clipped: Clipped) -> list[tf.Tensor]:
        counted = tf.reshape(is_real & tf.math.is_finite(clipped.norms)[:, None], [-1])
        return [tf.boolean_mask(each, counted) for each in (y, outputs)]

    def _run(self, x: Any, y: Any, is_real: tf.Tensor, key: tf.Tensor, clip_norm: tf.Tensor) -> Any:
        network, units, rows = self._network, tf.shape(is_real)[0], is_real.shape[1]

        def by_unit(tensor: tf.Tensor, *last: int) -> tf.Tensor:
            terms = tensor.shape[1:].num_elements() // math.prod(last) if rows else None
            shaped = tf.reshape(tensor, [units, terms or -1, *last])
            return tf.ensure_shape(shaped, [None, terms, *last])

        with (
            tf.GradientTape(watch_accessed_variables=False) as tape,
            layers.tapped(network.keras, tape) as taps,
        ):
            outputs = network.forward(x, key)
        losses, slopes, counts = self._of_each_row(y, outputs)
        # A unit's loss is the mean over its predictions, as it would be in a batch of its own.
        counts = tf.where(is_real, tf.reshape(counts, tf.shape(is_real)), 0)
        shares = tf.math.divide_no_nan(counts, tf.reduce_sum(counts, 1, keepdims=True))
        slopes *= tf.reshape(shares, [-1] + [1] * (outputs.shape.rank - 1))
        gradients = tape.gradient(outputs, [tap.output for tap in taps], slopes)

        uses = collections.defaultdict(list)
        for tap, gradient in zip(taps, gradients, strict=True):
            if gradient is not None:
                gradient = tf.ensure_shape(tf.convert_to_tensor(gradient), tap.output.shape)
                for weight, factors in tap.factors(gradient, by_unit):
                    uses[id(weight)].append(factors)
        weights = network.weights
        found = {id(w): Factors.joined(uses[id(w)]) for w in weights if id(w) in uses}
        norms = tf.sqrt(sum((each.squared_norms() for each in found.values()), tf.zeros([units])))
        scales = scales_for(norms, clip_norm)
        sums = [
            found[id(w)].weighted_sum(scales) if id(w) in found else tf.zeros(w.shape, w.dtype)
            for w in weights
        ]
        counts = tf.reshape(tf.where(tf.math.is_finite(norms)[:, None], counts, 0), [-1])
        total = tf.reduce_sum(tf.math.multiply_no_nan(losses, counts))
        loss = tf.math.divide_no_nan(total, tf.reduce_sum(counts))
        return Clipped(sums, norms), loss, outputs

    def _of_each_row(self, y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns each row's loss, its gradient by the outputs, and the predictions that count.

        The loss is shown one row at a time, so a user's own cannot mix units.
        """

        def of_one(row: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, ...]:
            labels, values = row[0][None], row[1][None]
            with tf.GradientTape() as tape:
                tape.watch(values)
                loss = tf.cast(self._network.loss(labels, values), tf.float32)
            slope = tf.convert_to_tensor(tape.gradient(loss, values))
            count = tf.shape(self._network.rows(labels, values)[0])[0]
            return loss, tf.reshape(slope, outputs.shape[1:]), tf.cast(count, tf.float32)

        def at_once(y: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            return tf.vectorized_map(of_one, (y, outputs), fallback_to_while_loop=False)

        if self._network.rows(y, outputs)[0] is y:
            try:
                return tf.function(at_once, autograph=False)(y, outputs)
            except ValueError:  # The loss uses an op that has no vectorized form.
                pass
        return tf.map_fn(of_one, (y, outputs), fn_output_signature=(tf.float32,) * 3)


class Layerwise(Passes):
    """For the models that `Trace.model_fn` makes."""

    def __init__(self, trace: traced.Trace, one_row_each: bool) -> None:
        def forward(x: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            with traced.keyed(trace.model, key):
                return trace.trained(x, training=True)

        x, y, _ = trace.batch_spec.values()
        keras, weights = trace.trained.keras, trace.model.trainable_variables
        network = Network(keras, forward, trace.loss, trace.task.rows, x, y, weights)
        super().__init__(network, one_row_each)

    def __call__(
        self, model: Any, x: Any, y: Any, is_real: tf.Tensor, key: tf.Tensor, clip_norm: tf.Tensor
    ) -> Clipped:
        arguments = [x, y, is_real, key, clip_norm]
        clipped, loss, outputs = traced.call_with(self._function, arguments, model.stand_ins)
        model.count(*self._counted(y, outputs, is_real, clipped), loss)
        return clipped
