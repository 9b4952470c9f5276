"""The sum of the clipped gradients of some of a silo's units.

A unit's gradient is that of the mean loss of its rows. It is computed from those rows alone and is
clipped alone, so adding a unit moves the sum by at most the clip norm.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tff_adaptive import tf_internals
from tff_adaptive.errors import UserError
from tff_adaptive.learning import parts
from tff_adaptive.learning.feeds import as_float
from tff_adaptive.learning.parts import Tensors
from tff_adaptive.learning.silos.layerwise import Clipped, Passes, scales_for

# From what computes a unit's gradient at the present weights, and a key, to the gradient to clip.
Transform = Callable[[Callable[[], Tensors], tf.Tensor], Tensors]


class Rows(NamedTuple):
    """A silo's rows. Unit `i` has the `sizes[i]` rows that `order` lists from `starts[i]` on."""

    x: tf.Tensor
    y: tf.Tensor
    order: tf.Tensor
    starts: tf.Tensor
    sizes: tf.Tensor

    @staticmethod
    def of(x: tf.Tensor, y: tf.Tensor, units: tf.Tensor) -> "Rows":
        """`units` has a number for each row, which is the same for the rows of one unit."""
        _, numbers, sizes = tf.unique_with_counts(units)
        return Rows(x, y, tf.argsort(numbers, stable=True), tf.cumsum(sizes, exclusive=True), sizes)

    def at(self, places: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = tf.gather(self.order, places)
        return as_float(tf.gather(self.x, rows)), tf.gather(self.y, rows)


class Tally(NamedTuple):
    """Counts without noise: the units, those clipped and those not finite, and the sum of norms.

    `watched` is whatever the audit keeps track of.
    """

    units: Any = 0.0
    clipped: Any = 0.0
    non_finite: Any = 0.0
    norms: Any = 0.0
    watched: Any = 0.0

    def after(self, norms: tf.Tensor, clip_norm: tf.Tensor) -> "Tally":
        finite = tf.math.is_finite(norms)
        norms = tf.where(finite, norms, 0)
        terms = tf.ones_like(norms), norms > clip_norm, ~finite, norms
        more = (tf.reduce_sum(tf.cast(term, tf.float32)) for term in terms)
        return Tally._make([*map(tf.add, self, more), self.watched])


class UnitGradients:
    """Clips a `VariableModel`'s gradients. Make it outside `tf.function`, and use it inside.

    Without `layerwise`, or with a `transform`, the model runs on one unit at a time. That takes any
    model, and keeps units apart whatever its layers do with a batch.
    """

    def __init__(
        self, model: Any, layerwise: Passes | None = None, transform: Transform | None = None
    ) -> None:
        self._model, self._transform = model, transform
        self._layerwise = None if transform else layerwise
        self._trainable = tf.nest.flatten(model.trainable_variables)
        if self._layerwise is None:
            self._refuse_state()

    def clipped_sum(
        self, rows: Rows, chosen: tf.Tensor, clip_norm: tf.Tensor, key: tf.Tensor, tally: Tally
    ) -> tuple[Tensors, Tally]:
        """Returns float64 sums over the `chosen` units, of which there may be none."""
        # The largest first, so that the units of a pass have about as many rows.
        sizes = tf.gather(rows.sizes, chosen)
        order = tf.argsort(sizes, direction="DESCENDING", stable=True)
        starts, sizes = tf.gather(tf.gather(rows.starts, chosen), order), tf.gather(sizes, order)
        count, budget = tf.size(chosen), self._layerwise.rows_in_a_pass if self._layerwise else 1

        def add(done: tf.Tensor, totals: Tensors, tally: Tally) -> Any:
            most = tf.gather(sizes, done)
            taken = tf.range(done, tf.minimum(done + tf.maximum(budget // most, 1), count))
            own = tf.random.stateless_uniform(
                [2], key + tf.cast([0, done], tf.int64), None, None, tf.int64
            )
            is_real = tf.range(most) < tf.gather(sizes, taken)[:, None]
            places = tf.gather(starts, taken)[:, None] + tf.where(is_real, tf.range(most), 0)
            x, y = rows.at(tf.reshape(places, [-1]))
            if self._layerwise:
                clipped = self._layerwise(self._model, x, y, is_real, own, clip_norm)
            else:
                clipped = self._of_one_unit(x, y, own, clip_norm)
            pairs = zip(totals, clipped.sums, strict=True)
            totals = [t + tf.cast(tf.ensure_shape(s, t.shape), tf.float64) for t, s in pairs]
            return done + tf.size(taken), totals, tally.after(clipped.norms, clip_norm)

        zeros = [tf.zeros(variable.shape, tf.float64) for variable in self._trainable]
        _, totals, tally = tf.while_loop(
            lambda done, *_: done < count, add, (0, zeros, tally), parallel_iterations=1
        )
        return totals, tally

    def _of_one_unit(self, x: Any, y: Any, key: tf.Tensor, clip_norm: tf.Tensor) -> Clipped:
        def gradient() -> Tensors:
            return self._gradient(self._batch(x, y, key))

        found = self._transform(gradient, key) if self._transform else gradient()
        found = [tf.cast(part, tf.float32) for part in found]
        norm = tf.sqrt(2 * tf.add_n([tf.nn.l2_loss(part) for part in found]))
        scale = scales_for(norm, clip_norm)
        return Clipped([tf.math.multiply_no_nan(part, scale) for part in found], norm[None])

    def _batch(self, x: Any, y: Any, key: tf.Tensor) -> Any:
        spec = self._model.input_spec
        if not isinstance(spec, Mapping):
            return tf.cast(x, spec[0].dtype), y
        given = {"x": tf.cast(x, spec["x"].dtype), "y": y, "key": key}
        return collections.OrderedDict((name, given[name]) for name in spec)

    def _gradient(self, batch: Any) -> Tensors:
        with tf.GradientTape() as tape:
            output = self._model.forward_pass(batch, training=True)
        return parts.dense(tape.gradient(output.loss, self._trainable), self._trainable)

    def _refuse_state(self) -> None:
        """A variable that training writes would carry one unit's rows into the next's gradient."""
        spec = tf.nest.map_structure(
            lambda each: tf.TensorSpec(each.shape, each.dtype), self._model.input_spec
        )
        step = tf.function(self._gradient, autograph=False).get_concrete_function(spec)
        metrics = {id(variable.handle) for variable in self._model.local_variables}
        names = {id(variable.handle): variable.name for variable in step.graph.variables}
        for handle in tf_internals.resources_written(step):
            if id(handle) not in metrics:
                name = names.get(id(handle), "a variable").removesuffix(":0")
                raise UserError(
                    f"The model changes {name} as it trains, which would carry one unit's data "
                    "into another's gradient. Remove that layer. In place of batch normalization, "
                    "use GroupNormalization."
                )
