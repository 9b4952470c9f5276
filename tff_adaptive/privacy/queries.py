"""TF Privacy queries whose draws come from a key in their state.

The library's own draw from stateful generators or seed from the clock, so runs would not repeat
and two tensors could share noise.
"""

from typing import Any, NamedTuple

import dp_accounting
import tensorflow as tf
import tensorflow_privacy as tfp

from tff_adaptive.privacy import normal
from tff_adaptive.privacy.draws import PHILOX, Philox
from tff_adaptive.privacy.graph_keys import split_key
from tff_adaptive.privacy.mechanisms.base import Mechanism


class KeyedState(NamedTuple):
    l2_norm_clip: tf.Tensor
    stddev: tf.Tensor
    key: tf.Tensor


class KeyedGaussianSumQuery(tfp.GaussianSumQuery):
    """Clips each record and adds Gaussian noise to their sum. The result is float32."""

    def __init__(self, l2_norm_clip: Any, stddev: Any, key: tf.Tensor) -> None:
        super().__init__(l2_norm_clip, stddev)
        self._key = key

    def initial_global_state(self) -> KeyedState:
        clip, stddev = super().initial_global_state()
        return KeyedState(clip, stddev, self._key)

    def get_noised_result(self, sample_state: Any, global_state: KeyedState) -> tuple[Any, ...]:
        def add(total: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            unit_noise = normal.standard_normal(total.shape, key)
            return normal.add_noise(total, global_state.stddev, unit_noise)

        event = dp_accounting.GaussianDpEvent(global_state.stddev / global_state.l2_norm_clip)
        return *_add_noise(sample_state, global_state, add), event


class CorrelatedState(NamedTuple):
    """`buffers` hold unit noise. Scaled noise would not cancel as charged once the clip moves."""

    l2_norm_clip: tf.Tensor
    stddev: tf.Tensor
    key: tf.Tensor
    buffers: tf.Tensor


class KeyedCorrelatedSumQuery(tfp.GaussianSumQuery):
    """Adds noise that a mechanism correlates across rounds to one tensor. The result is float32.

    A round has no event of its own: `PrivacyPlan` accounts for the run as a whole.
    """

    def __init__(
        self, mechanism: Mechanism, l2_norm_clip: Any, stddev: Any, key: tf.Tensor, buffers: Any
    ) -> None:
        super().__init__(l2_norm_clip, stddev)
        self._mechanism, self._key, self._buffers = mechanism, key, buffers

    def initial_global_state(self) -> CorrelatedState:
        clip, stddev = super().initial_global_state()
        return CorrelatedState(clip, stddev, self._key, self._buffers)

    def get_noised_result(
        self, sample_state: Any, global_state: CorrelatedState
    ) -> tuple[Any, ...]:
        next_key, key = split_key(global_state.key, 2)
        fresh = normal.standard_normal(sample_state.shape, key)
        noise, buffers = self._mechanism.correlate(fresh, tf.unstack(global_state.buffers))
        state = global_state._replace(key=next_key, buffers=tf.stack(buffers))
        noised = normal.add_noise(sample_state, global_state.stddev, noise)
        return noised, state, dp_accounting.UnsupportedDpEvent()


class KeyedSkellamSumQuery(tfp.SumAggregationDPQuery):
    """Adds Skellam noise to int64 tensors whose joint norm the caller has bounded.

    Skellam noises add up to Skellam noise, so clients and the server can each add a part of the
    variance. `dp_accounting` has no event for it: `PrivacyPlan` does the accounting.
    """

    def __init__(
        self, l2_norm_bound: Any, stddev: Any, key: tf.Tensor, draws: Philox = PHILOX
    ) -> None:
        self._draws = draws
        self._state = KeyedState(l2_norm_bound, tf.cast(stddev, tf.float64), key)

    def initial_global_state(self) -> KeyedState:
        return self._state

    def get_noised_result(self, sample_state: Any, global_state: KeyedState) -> tuple[Any, ...]:
        rate = global_state.stddev**2 / 2

        def add(total: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
            shape = tf.concat([[2], tf.shape(total)], 0)
            up, down = tf.unstack(self._draws.poisson(shape, key, rate), 2)
            return total + tf.ensure_shape(up - down, total.shape)

        return *_add_noise(sample_state, global_state, add), dp_accounting.UnsupportedDpEvent()


class _NoisedCountQuantileQuery(tfp.QuantileEstimatorQuery):
    """The library's quantile step, for a count that has had its noise already."""

    def _construct_below_estimate_query(self, stddev: Any, divisor: Any) -> tfp.DPQuery:
        return tfp.NormalizedQuery(tfp.NoPrivacySumQuery(), divisor)


def noised(query: tfp.DPQuery, total: Any) -> Any:
    """Returns `total` with one draw of the query's noise."""
    return query.get_noised_result(total, query.initial_global_state())[0]


def next_clip_norm(
    clip_norm: tf.Tensor, noised_count: tf.Tensor, divisor: Any, quantile: float, rate: float
) -> tf.Tensor:
    """Takes the geometric step of Andrew et al. 2021. Unclipped updates count +1/2, others -1/2."""
    query = _NoisedCountQuantileQuery(clip_norm, quantile, rate, 0, divisor, geometric_update=True)
    return noised(query, noised_count)


def _add_noise(total: Any, state: KeyedState, add: Any) -> tuple[Any, KeyedState]:
    tensors = tf.nest.flatten(total)
    next_key, *keys = split_key(state.key, len(tensors) + 1)
    sums = [add(tensor, key) for tensor, key in zip(tensors, keys, strict=True)]
    return tf.nest.pack_sequence_as(total, sums), state._replace(key=next_key)
