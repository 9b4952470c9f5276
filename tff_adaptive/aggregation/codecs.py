"""What a client sends for its clipped update, and how the server decodes the sum.

Everything here is plain TensorFlow. `private.py` puts it between TFF's intrinsics.
"""

import abc
from typing import Any, NamedTuple

import tensorflow as tf

from tff_adaptive.aggregation import compression, encoding, gaussian_noise, secure_sum, vectors
from tff_adaptive.privacy import draws, queries
from tff_adaptive.privacy.graph_keys import split_key
from tff_adaptive.privacy.plan import PrivacyPlan


class Round(NamedTuple):
    """All that is broadcast.

    `mask_bounds` holds the fractions of clients that may drop out and that may collude. Our
    runtimes look for a broadcast value of this name, and size secure aggregation's masks by it.
    """

    clip_norm: tf.Tensor
    rotation_key: tf.Tensor
    mask_bounds: tf.Tensor


class Message(NamedTuple):
    """One client's message, or the sum of them all."""

    plain: tuple[tf.Tensor, ...]
    masked: tuple[tf.Tensor, ...]


class Decoded(NamedTuple):
    """The sum of the updates, in the model's coordinates, and the sum of the clipped bits.

    `stddev` is the standard deviation of the updates' noise, whoever adds it. With noise at the
    clients, it is that of each client's noise.
    """

    total: tf.Tensor
    count: tf.Tensor
    stddev: tf.Tensor


class Codec(abc.ABC):
    """Attribute `moduli` has the bits of the modulus for each tensor of `Message.masked`."""

    moduli: tuple[int, ...] = ()

    def __init__(self, plan: PrivacyPlan, size: int) -> None:
        self._plan, self._size = plan, size
        self._adaptive = plan.clipping == "adaptive"

    @abc.abstractmethod
    def encode(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor, sampled: tf.Tensor
    ) -> tuple[Message, Any]:
        """Returns the message for a clipped update and its bit, and what entropy coding saves."""

    @abc.abstractmethod
    def decode(self, public: Round, sums: Message, key: tf.Tensor) -> Decoded:
        """Decodes the sums. With distributed noise, it also adds the missing shares."""


def codec_for(plan: PrivacyPlan, size: int) -> Codec:
    if encoding.rounds_silo_sums(plan):
        return _SiloSums(plan, size)
    if plan.trust.noise_in_shares:
        return _SkellamShares(plan, size)
    if not encoding.value_bits(plan):
        return _Floats(plan, size)
    if plan.clipping != "none":
        return _SharedGrid(plan, size)
    return _FixedPoint(plan, size) if plan.secure_aggregation else _OwnScale(plan, size)


class _Clipped(Codec):
    """A codec for Gaussian noise, which each client adds here or the server adds after decoding."""

    def _stddev(self, norm_bound: tf.Tensor) -> tf.Tensor:
        return norm_bound * self._plan.update_noise_multiplier

    def _with_client_noise(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if not self._plan.trust.noise_is_local:
            return update, bit
        stddev = self._stddev(public.clip_norm)
        return gaussian_noise.add_noise(self._plan, update, bit, stddev, key)[:2]


class _Floats(_Clipped):
    def encode(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor, sampled: tf.Tensor
    ) -> tuple[Message, Any]:
        update, bit = self._with_client_noise(public, update, bit, key)
        return Message((update, bit) if self._adaptive else (update,), ()), 0

    def decode(self, public: Round, sums: Message, key: tf.Tensor) -> Decoded:
        count = sums.plain[1] if self._adaptive else tf.zeros([])
        return Decoded(sums.plain[0], count, self._stddev(public.clip_norm))


class _SharedGrid(_Clipped):
    """Rotated updates rounded to one grid, which gives the same sum with masks as without."""

    def __init__(self, plan: PrivacyPlan, size: int) -> None:
        super().__init__(plan, size)
        self._grid = encoding.grid_for(plan, size)
        self._width = encoding.modulus_bits(plan)
        # A bit with its own noise is private already, and is no longer a whole number.
        self._masks_bit = (
            self._adaptive and plan.secure_aggregation and not plan.trust.noise_is_local
        )
        if plan.secure_aggregation:
            self.moduli = (self._width, encoding.COUNT_MODULUS_BITS)[: 1 + self._masks_bit]

    def encode(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor, sampled: tf.Tensor
    ) -> tuple[Message, Any]:
        noise_key, rounding_key = split_key(key, 2)
        update, bit = self._with_client_noise(public, update, bit, noise_key)
        steps = vectors.rotate(update, public.rotation_key) / self._step(public)
        integers = compression.round_to_grid(steps, self._grid, rounding_key)
        plain_bit = (bit,) if self._adaptive and not self._masks_bit else ()
        if not self.moduli:
            saved = compression.entropy_coding_saves(integers, self._plan.compression_bits)
            wide = tf.cast(integers, tf.int32 if self._width <= 32 else tf.int64)
            return Message((wide, *plain_bit), ()), saved
        masked = tuple(map(secure_sum.to_residues, (integers, 2 * bit), self.moduli))
        return Message(plain_bit, masked), 0

    def decode(self, public: Round, sums: Message, key: tf.Tensor) -> Decoded:
        integers, *bits = *map(secure_sum.to_signed, sums.masked, self.moduli), *sums.plain
        count = tf.cast(bits[0], tf.float32) if bits else tf.zeros([])
        count = count / 2 if self._masks_bit else count
        step = self._step(public)
        norm = public.clip_norm if self._plan.trust.noise_is_local else self._grid.norm_bound * step
        rotated = tf.cast(integers, tf.float64) * tf.cast(step, tf.float64)
        total = vectors.unrotate(rotated, public.rotation_key, self._size)
        return Decoded(total, count, self._stddev(norm))

    def _step(self, public: Round) -> tf.Tensor:
        return public.clip_norm / self._grid.clip_steps


class _SkellamShares(Codec):
    """Each sampled client adds an equal share of the noise, and the server adds the rest."""

    def __init__(self, plan: PrivacyPlan, size: int) -> None:
        super().__init__(plan, size)
        self._grid = encoding.grid_for(plan, size)
        widths = encoding.modulus_bits(plan), encoding.COUNT_MODULUS_BITS
        self.moduli = widths[: 1 + self._adaptive]

    def encode(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor, sampled: tf.Tensor
    ) -> tuple[Message, Any]:
        noise_key, rounding_key = split_key(key, 2)
        steps = vectors.rotate(update, public.rotation_key) / self._step(public)
        integers = compression.round_to_grid(steps, self._grid, rounding_key)
        values = [integers, 2 * bit * self._grid.count_steps][: len(self.moduli)]
        share = 1 / tf.cast(tf.maximum(sampled, 1), tf.float64)
        noised = self._noised(values, share, noise_key)
        return Message((share,), tuple(map(secure_sum.to_residues, noised, self.moduli))), 0

    def decode(self, public: Round, sums: Message, key: tf.Tensor) -> Decoded:
        # Wrapping comes after the last share, so the result depends on the fully noised sum alone.
        noised = self._noised(sums.masked, tf.maximum(1 - sums.plain[0], 0), key)
        signed = map(secure_sum.to_signed, noised, self.moduli)
        total, *bits = (tf.cast(integers, tf.float32) for integers in signed)
        count = bits[0] / (2 * self._grid.count_steps) if bits else tf.zeros([])
        step = self._step(public)
        total = vectors.unrotate(total * step, public.rotation_key, self._size)
        return Decoded(total, count, self._grid.noise_stddev * step)

    def _noised(self, values: Any, share: tf.Tensor, key: tf.Tensor) -> list[tf.Tensor]:
        stddev = self._grid.noise_stddev
        joint_norm = stddev / self._plan.noise_multiplier
        query = queries.KeyedSkellamSumQuery(joint_norm, stddev * tf.sqrt(share), key)
        return queries.noised(query, [tf.cast(value, tf.int64) for value in values])

    def _step(self, public: Round) -> tf.Tensor:
        return public.clip_norm / self._grid.clip_steps


class _SiloSums(Codec):
    """Silos' sums of clipped gradients on one grid, with their shares of any Skellam noise."""

    def __init__(self, plan: PrivacyPlan, size: int) -> None:
        super().__init__(plan, size)
        self._grid, self._bits = encoding.silo_grid(plan, size)
        self._step = plan.clip_norm / self._grid.clip_steps
        self.moduli = (self._bits,) * plan.secure_aggregation

    def encode(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor, sampled: tf.Tensor
    ) -> tuple[Message, Any]:
        if self._plan.compression_bits:
            update = vectors.rotate(update, public.rotation_key)
        steps, limit = tf.cast(update, tf.float64) / self._step, float(self._grid.limit)
        integers = tf.cast(tf.math.rint(tf.clip_by_value(steps, -limit, limit)), tf.int64)
        if not self.moduli:
            saved = compression.entropy_coding_saves(tf.cast(integers, tf.int32), self._bits)
            return Message((integers,), ()), saved
        noised = self._with_shares(integers, 1, key)
        return Message((tf.constant(1),), (secure_sum.to_residues(noised, self._bits),)), 0

    def decode(self, public: Round, sums: Message, key: tf.Tensor) -> Decoded:
        integers = sums.plain[0]
        if self.moduli:
            missing = tf.maximum(self._plan.population - sums.plain[0], 0)
            noised = self._with_shares(tf.cast(sums.masked[0], tf.int64), missing, key)
            integers = secure_sum.to_signed(noised, self._bits)
        total = tf.cast(integers, tf.float64) * self._step
        if self._plan.compression_bits:
            total = vectors.unrotate(total, public.rotation_key, self._size)
        stddev = tf.constant(self._grid.noise_stddev * self._step, tf.float32)
        in_shares = self._plan.trust.noise_in_shares
        return Decoded(tf.cast(total, tf.float32) if in_shares else total, tf.zeros([]), stddev)

    def _with_shares(self, integers: tf.Tensor, shares: Any, key: tf.Tensor) -> tf.Tensor:
        if not self._plan.trust.noise_in_shares:
            return integers
        variance = tf.cast(shares, tf.float64) * self._grid.noise_stddev**2 / self._plan.population
        source = draws.for_plan(self._plan)
        query = queries.KeyedSkellamSumQuery(self._grid.norm_bound, tf.sqrt(variance), key, source)
        return queries.noised(query, integers)


class _OwnScale(Codec):
    """Compression without clipping: each client sends the step of its own grid."""

    def encode(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor, sampled: tf.Tensor
    ) -> tuple[Message, Any]:
        bits = self._plan.compression_bits
        rotated = vectors.rotate(update, public.rotation_key)
        integers, step = compression.round_to_own_scale(rotated, bits, key)
        saved = compression.entropy_coding_saves(integers, bits)
        return Message((tf.cast(integers, tf.float32) * step,), ()), saved

    def decode(self, public: Round, sums: Message, key: tf.Tensor) -> Decoded:
        total = vectors.unrotate(sums.plain[0], public.rotation_key, self._size)
        return Decoded(total, tf.zeros([]), tf.zeros([]))


class _FixedPoint(Codec):
    """A secure sum without clipping: wide fixed-point numbers."""

    _FORMAT = encoding.FIXED_POINT_BOUND, encoding.FIXED_POINT_BITS

    def __init__(self, plan: PrivacyPlan, size: int) -> None:
        super().__init__(plan, size)
        self.moduli = (encoding.modulus_bits(plan),)

    def encode(
        self, public: Round, update: tf.Tensor, bit: tf.Tensor, key: tf.Tensor, sampled: tf.Tensor
    ) -> tuple[Message, Any]:
        integers = secure_sum.to_fixed_point(update, *self._FORMAT, key)
        return Message((), (secure_sum.to_residues(integers, self.moduli[0]),)), 0

    def decode(self, public: Round, sums: Message, key: tf.Tensor) -> Decoded:
        integers = secure_sum.to_signed(sums.masked[0], self.moduli[0])
        total = secure_sum.from_fixed_point(integers, *self._FORMAT)
        return Decoded(total, tf.zeros([]), tf.zeros([]))
