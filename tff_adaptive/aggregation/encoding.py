"""The shape of a client's message, worked out from public settings. No TensorFlow is needed."""

import dataclasses
import math

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.privacy.renyi import SMALLEST_SKELLAM_NORM

DEFAULT_SECURE_BITS = 16
# The secure sum of the clipped bits is one number, so it can afford room for any cohort.
COUNT_MODULUS_BITS = 30
# With no clip norm to size a grid, a secure sum holds 32-bit fixed-point numbers up to this size.
FIXED_POINT_BITS = 32
FIXED_POINT_BOUND = 128.0
# Poisson draws lose accuracy in float64 when their rate is much above the square of this.
_LARGEST_SKELLAM_STDDEV = 2**17
_FLOAT32_WHOLE = 2**24
# Random rounding passes its norm bound with probability at most exp(-_ROUNDING_TAIL^2 / 2).
_ROUNDING_TAIL = 6.0
# On a grid this fine, rounding takes a hundredth of a unit's norm.
_SILO_STEPS_PER_ROUNDING = 100
# Compression may raise that to a fifth, and leaves room for so many standard deviations of a sum.
_FEWEST_STEPS_PER_ROUNDING, _SILO_SUM_REACH = 5, 4
# In standard deviations. Noise that wraps the sum costs accuracy, and no privacy.
_SILO_NOISE_REACH = 10


@dataclasses.dataclass(frozen=True)
class Grid:
    """The integers that every client rounds to. Lengths are in steps of the grid.

    Attributes:
      clip_steps: the clip norm.
      limit: no coordinate is larger.
      norm_bound: no rounded update is longer.
      count_steps: the size of the clipped bit, which is sent as plus or minus this.
      noise_stddev: the Skellam noise on each coordinate of the sum, if it is distributed.
    """

    clip_steps: float
    limit: int
    norm_bound: float
    count_steps: int = 1
    noise_stddev: float = 0.0


def rotation_factors(size: int) -> list[int]:
    """Returns the sizes of the rotation's stages. Their product pads `size` by under 1/64."""
    doublings = max(0, (size - 1).bit_length() - 7)
    stages = -(-doublings // 5)
    powers = [2 ** ((doublings + stage) // stages) for stage in range(stages)]
    return [-(-size // 2**doublings), *powers]


def rotated_size(size: int) -> int:
    return math.prod(rotation_factors(size))


def sum_bits(bits: int, largest_cohort: int) -> int:
    """The bits in which a sum of signed `bits`-bit numbers cannot overflow."""
    return bits + (largest_cohort - 1).bit_length()


def for_messages(plan: PrivacyPlan) -> PrivacyPlan:
    """Returns the plan of what is done to updates. A silo's with its own noise needs no more."""
    if not plan.silos or plan.trust.silos_share_noise:
        return plan
    kept = ["population", "clients_per_round", "rounds", "compression_bits", "secure_aggregation"]
    kept += ["max_dropout_fraction", "max_colluding_fraction"]
    return PrivacyPlan(noise_multiplier=0, clipping="none", **{n: getattr(plan, n) for n in kept})


def rounds_silo_sums(plan: PrivacyPlan) -> bool:
    """Whether silos round their sums of gradients to a grid, before a noise that they share."""
    return plan.trust.silos_share_noise and bool(plan.secure_aggregation or plan.compression_bits)


def silo_grid(plan: PrivacyPlan, size: int) -> tuple[Grid, int]:
    """Returns the grid for silos' sums of `size` weights, and the bits of each number sent.

    Rounding a silo's sum with a unit and without it errs by at most a step more in each coordinate.
    `norm_bound` has room for that, even in the silo that scales its sum down the most. Cutting
    coordinates to `limit` never moves two sums apart, so it costs no privacy.
    """
    size = rotated_size(size) if plan.compression_bits else size
    noise, lightest = plan.noise_multiplier, min(silo.weight for silo in plan.silos)
    rounding = math.sqrt(size) / lightest
    bound = _SILO_STEPS_PER_ROUNDING * rounding
    if plan.trust.noise_in_shares:
        bound = min(bound, _LARGEST_SKELLAM_STDDEV / noise)
    if bound < max(2 * rounding, SMALLEST_SKELLAM_NORM / lightest):
        raise UserError(
            f"With --noise_at=distributed, rounding would swamp the gradients of {size:,} weights "
            f"at noise multiplier {noise:g}. Lower --rounds or --batch_size, raise --epsilon, or "
            "use a smaller model."
        )
    if not (bits := plan.compression_bits):
        limit = math.ceil(bound * sum(silo.weight * silo.units for silo in plan.silos))
        bits = math.ceil(limit + _SILO_NOISE_REACH * noise * bound).bit_length() + 1
        return Grid(bound - rounding, limit, bound, noise_stddev=noise * bound), bits

    # The largest rotated coordinate in clip norms, if a whole batch points the same way.
    batches = [silo.weight * silo.expected_batch for silo in plan.silos]
    spread = min(_SILO_SUM_REACH / math.sqrt(size), 1)
    if plan.trust.noise_in_shares:  # The bits hold the total, whose wrapping costs no privacy.
        reach = spread * sum(batches) + _ROUNDING_TAIL * noise
    else:
        reach = spread * max(batches)
    limit = 2 ** (bits - 1) - 1
    least = min(bound, max(_FEWEST_STEPS_PER_ROUNDING * rounding, SMALLEST_SKELLAM_NORM / lightest))
    if limit < least * reach:
        needed = math.ceil(least * reach).bit_length() + 1
        advice = f"Give {needed} or more, or leave it out" if needed <= 24 else "Leave it out"
        raise UserError(
            f"--compression_bits={bits} is too few under --noise_at={plan.noise_at}: a silo rounds "
            "its sum before the noise, which must then also hide what rounding adds to one unit. "
            f"{advice}. With --noise_at=client, any number of bits is free of that."
        )
    bound = min(bound, limit / reach)
    if plan.secure_aggregation and not plan.trust.noise_in_shares:
        bits = sum_bits(bits, plan.population)
    return Grid(bound - rounding, limit, bound, noise_stddev=noise * bound), bits


def value_bits(plan: PrivacyPlan) -> int:
    """The bits that each weight is rounded to, or 0 for float32."""
    if plan.compression_bits or not plan.secure_aggregation:
        return plan.compression_bits
    return FIXED_POINT_BITS if plan.clipping == "none" else DEFAULT_SECURE_BITS


def modulus_bits(plan: PrivacyPlan) -> int:
    """The secure sum of the updates is modulo 2 to this power.

    Ahead of the server's noise a wrapped sum would break the sensitivity, so there is room for the
    largest possible cohort. Distributed noise is inside the sum, and wrapping only costs accuracy.
    """
    bits = value_bits(plan)
    return bits if plan.trust.noise_in_shares else sum_bits(bits, plan.largest_cohort)


def upload_bytes_per_client(plan: PrivacyPlan, number_of_weights: int) -> int:
    """The size of one client's message with its numbers packed, without the mask protocol's own."""
    plan = for_messages(plan)
    bits, size = value_bits(plan), rotated_size(number_of_weights)
    if rounds_silo_sums(plan):
        size = size if plan.compression_bits else number_of_weights
        update = -(-size * silo_grid(plan, number_of_weights)[1] // 8)
    elif not bits:
        update = 4 * number_of_weights
    elif plan.secure_aggregation:
        size = number_of_weights if plan.clipping == "none" else size
        update = -(-size * modulus_bits(plan) // 8)
    else:
        own_scale = 4 if plan.clipping == "none" else 0
        update = -(-size * bits // 8) + own_scale
    if plan.clipping != "adaptive":
        return update
    return update + (4 if plan.secure_aggregation or plan.trust.noise_is_local else 1)


def grid_for(plan: PrivacyPlan, number_of_weights: int) -> Grid:
    """Returns the grid for a plan that clips and rounds."""
    bits, size = value_bits(plan), rotated_size(number_of_weights)
    if plan.trust.noise_in_shares:
        return _skellam_grid(plan, bits, size)
    limit = 2 ** (bits - 1) - 1
    # Rotated coordinates are nearly normal, with standard deviation norm / sqrt(size). Few bits are
    # better spent on the bulk than on the far tail.
    stddevs = min(3 + bits / 4, 6, math.sqrt(size))
    longest = limit * math.sqrt(size) / stddevs
    clip_steps = longest
    if plan.trust.noise_is_local:
        noise_norm = plan.update_noise_multiplier * (math.sqrt(size) + _ROUNDING_TAIL)
        clip_steps /= 1 + noise_norm
    return Grid(clip_steps, limit, rounded_norm_bound(longest, size))


def rounded_norm_bound(norm: float, size: int) -> float:
    """A norm that random rounding of `size` numbers almost never passes (Kairouz et al. 2021)."""
    # Rounding x adds frac(x) (1 - frac(x)) to the expected square: at most 1/4, and |x| - x^2.
    typical = min(norm / math.sqrt(size), 0.5)
    expected = norm**2 + size * typical * (1 - typical)
    likely = math.sqrt(expected + _ROUNDING_TAIL * (norm + math.sqrt(size) / 2))
    # The margin covers float32's error in clipping and rotating.
    return min(likely, norm + math.sqrt(size)) * (1 + 1e-5)


def _skellam_grid(plan: PrivacyPlan, bits: int, size: int) -> Grid:
    """Takes the finest grid on which the noised sum hardly ever wraps."""
    noise = plan.noise_multiplier
    cohort = min(plan.most_asked, plan.largest_cohort)
    # Six standard deviations of the noise and of a cohort that agrees, per step of the norm.
    reach = math.hypot(6 * noise, cohort * min(6 / math.sqrt(size), 1))
    joint = min((2 ** (bits - 1) - 1) / reach, _LARGEST_SKELLAM_STDDEV / noise, _FLOAT32_WHOLE)
    count_steps = 0
    if plan.clipping == "adaptive":
        count_steps = max(1, math.floor(joint * noise / (2 * plan.count_noise)))
    norm_bound = math.sqrt(max(joint**2 - count_steps**2, 0))

    low, high = 0.0, norm_bound
    for _ in range(50):
        middle = (low + high) / 2
        fits = rounded_norm_bound(middle, size) <= norm_bound
        low, high = (middle, high) if fits else (low, middle)
    if joint < SMALLEST_SKELLAM_NORM or low < norm_bound / 4:
        advice = "Raise it" if joint * noise < _LARGEST_SKELLAM_STDDEV else "Use less noise"
        raise UserError(
            f"--compression_bits={bits} is too few to hold the sum of {cohort} updates of {size} "
            f"numbers and noise multiplier {noise:g}: with --noise_at=distributed, rounding would "
            f"swamp the updates. {advice}."
        )
    return Grid(low, math.ceil(norm_bound), norm_bound, count_steps, noise * joint)
