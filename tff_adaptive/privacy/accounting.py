"""From `dp_accounting` events to epsilon, and from epsilon back to the noise."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import dp_accounting
import numpy as np
from dp_accounting.pld import pld_pmf, privacy_loss_distribution, privacy_loss_mechanism
from dp_accounting.rdp import rdp_privacy_accountant
from scipy import optimize

from tff_adaptive.privacy import renyi
from tff_adaptive.privacy.settings import NOISE_RANGE

EPSILON_DECIMALS = 4
# Below these, privacy loss distributions overflow or drown in the rounding of their FFT.
_SMALLEST_PLD_NOISE = 0.1
_SMALLEST_PLD_DELTA = 1e-11
_SMALLEST_EXACT_NOISE = 1e-3
# A divergence below this is rounding error, and one rounded to 0 would give epsilon 0 at any delta.
_SMALLEST_RDP = 1e-15
_MOST_GRID_POINTS = 50_000
_MOST_CASES = 256
_ORDERS = np.array(rdp_privacy_accountant.DEFAULT_RDP_ORDERS, float)
# The library's bound for fixed-size cohorts costs the square of the order, up to order 256.
_FIXED_SIZE_ORDERS = [1.1, 1.25, 1.5, 1.75, *range(2, 25), 28, 32, 40, 48, 63, 128, 512, 1024]
# Every Gaussian event has its divergences at these.
SEARCH_ORDERS = tuple(sorted(set(_ORDERS.tolist()) & set(_FIXED_SIZE_ORDERS)))

Event: TypeAlias = dp_accounting.DpEvent
_Pld: TypeAlias = privacy_loss_distribution.PrivacyLossDistribution


@dataclasses.dataclass(frozen=True)
class SkellamDpEvent(dp_accounting.DpEvent):
    """The Skellam mechanism, for which `dp_accounting` has no event."""

    noise_multiplier: float


@dataclasses.dataclass(frozen=True)
class DearestDpEvent(dp_accounting.DpEvent):
    """Each of `steps` is repeated `count` times, and a unit is in any `held` of them."""

    steps: tuple[Event, ...]
    count: int
    held: int


@dataclasses.dataclass(frozen=True)
class SearchDpEvent(dp_accounting.DpEvent):
    """The best of a Poisson number of trials, with this `mean`, given that there is at least one.

    A trial's Renyi divergence is at most `rho` times the order, at `SEARCH_ORDERS` up to `order`.
    """

    mean: float
    rho: float
    order: float


@dataclasses.dataclass(frozen=True)
class Charge:
    """Everything that is charged to a privacy budget. Adding two charges composes them.

    Attributes:
      events: Each noise multiplier in them is relative to the distance between neighbours' sums.
      failure_probability: A bound, for either neighbour, on the probability of a failure event,
        after which `events` no longer describe the run. It costs `1 + e^epsilon` times as much.
      delta: What is paid from delta directly.
    """

    events: tuple[Event, ...] = ()
    failure_probability: float = 0.0
    delta: float = 0.0

    def __add__(self, other: "Charge") -> "Charge":
        return Charge(
            self.events + other.events,
            self.failure_probability + other.failure_probability,
            self.delta + other.delta,
        )


class _Step(NamedTuple):
    """One event that is no composition. `noise` is the event inside any sampling."""

    event: Event
    noise: Event
    rate: float

    @property
    def is_plain_gaussian(self) -> bool:
        return isinstance(self.event, dp_accounting.GaussianDpEvent)

    @property
    def has_fixed_size(self) -> bool:
        return isinstance(self.event, dp_accounting.SampledWithoutReplacementDpEvent)


_Steps = list[tuple[_Step, int]]


@dataclasses.dataclass(frozen=True)
class Accountant:
    """Computes epsilon at `delta`.

    Attributes:
      preferred: "pld" or "rdp". RDP is also used where a PLD cannot be had.
    """

    delta: float
    preferred: str = "pld"

    def method(self, charge: Charge) -> str:
        """Returns "pld" or "rdp"."""
        if len(cases := _cases(charge)) > 1:
            return max(map(self.method, cases))
        steps = _steps(charge)
        has_pld = self.delta >= _SMALLEST_PLD_DELTA and all(
            isinstance(step.noise, dp_accounting.GaussianDpEvent)
            and step.noise.noise_multiplier >= _SMALLEST_PLD_NOISE
            for step, _ in steps
        )
        return self.preferred if has_pld or self._single_gaussian(charge) else "rdp"

    def epsilon(self, charge: Charge) -> float:
        """Returns epsilon, rounded up. It may be infinite."""
        if len(cases := _cases(charge)) > 1:
            return max(map(self.epsilon, cases))
        events = (dp_accounting.SelfComposedDpEvent(step.event, n) for step, n in _steps(charge))
        return _remembered_epsilon(self, dataclasses.replace(charge, events=tuple(events)))

    def _epsilon(self, charge: Charge) -> float:
        delta, failure = self.delta - charge.delta, charge.failure_probability
        if delta <= 0:
            return math.inf
        if not _steps(charge):
            return 0.0
        curve = self._curve(charge)
        found = round_up(curve(delta))
        # What failure events cost grows with epsilon, so climb to the first that pays for itself.
        while failure and math.isfinite(found):
            spare = delta - failure_delta(found, failure)
            needed = round_up(curve(spare)) if spare > 0 else math.inf
            if needed <= found:
                break
            found = needed
        return found

    def _single_gaussian(self, charge: Charge) -> float | None:
        """Gaussian releases without sampling compose to one. Returns its noise multiplier."""
        rho = zcdp(charge)
        return (2 * rho) ** -0.5 if rho and 2 * rho <= _SMALLEST_EXACT_NOISE**-2 else None

    def _curve(self, charge: Charge) -> Callable[[float], float]:
        """Returns epsilon as a function of delta."""
        steps = _steps(charge)
        if self.method(charge) == "rdp":
            orders, total = zip(*divergences(charge).items(), strict=True)
            return lambda delta: rdp_privacy_accountant.compute_epsilon(orders, total, delta)[0]
        if noise := self._single_gaussian(charge):
            return functools.partial(_gaussian_epsilon, noise)
        interval = max(
            min(_interval(step) for step, _ in steps),
            max(_largest_loss(step) for step, _ in steps) / _MOST_GRID_POINTS,
        )
        parts = [_pld(step, interval).self_compose(count) for step, count in steps]
        return functools.reduce(lambda a, b: a.compose(b), parts).get_epsilon_for_delta


# A sweep's trials ask for the same values. Unfolded events can be hashed.
_remembered_epsilon = functools.lru_cache(maxsize=4096)(Accountant._epsilon)


def divergences(charge: Charge) -> dict[float, float]:
    """Returns the Renyi divergence of a charge's events, by order. It must have some."""
    curves = [(_rdp(step), count) for step, count in _steps(charge)]
    orders = sorted(set.intersection(*(set(curve) for curve, _ in curves)))
    return {a: sum(max(c[a], _SMALLEST_RDP) * n for c, n in curves) for a in orders}


def zcdp(charge: Charge) -> float | None:
    """Returns rho of zero-concentrated DP if all events are Gaussian without sampling."""
    steps = _steps(charge)
    if not all(step.is_plain_gaussian for step, _ in steps):
        return None
    return sum(count / (2 * step.noise.noise_multiplier**2) for step, count in steps)


def failure_delta(epsilon: float, probability: float) -> float:
    """What it adds to delta if either neighbour has a failure event with this probability."""
    if not probability:
        return 0.0
    return (1 + math.exp(epsilon)) * probability if epsilon < 700 else math.inf


def calibrate(
    epsilon_at: Callable[[float], float], budget: float, guess: float = 1.0
) -> float | None:
    """Returns the least noise, to four digits, that keeps `epsilon_at` within `budget`, if any."""
    spent = functools.cache(epsilon_at)
    low = high = guess
    while spent(high) > budget:
        low, high = high, high * 4
        if high > NOISE_RANGE[1]:
            return None
    while spent(low) <= budget:
        low, high = low / 2, low
        if low < NOISE_RANGE[0]:
            return high

    def excess(noise: float) -> float:
        # The nudge keeps the search going across the flat steps that rounding up leaves.
        return math.log(min(max(spent(noise) / budget, 1e-9), 1e300)) - 1e-12

    root = optimize.brentq(excess, low, high, rtol=1e-4) if excess(low) > 0 else low
    decimals = 3 - math.floor(math.log10(root))
    noise, step = round_up(root, decimals), 10.0**-decimals
    while noise < high and spent(noise) > budget:
        noise, step = round(noise + step, decimals), step * 2
    return min(noise, high)


def round_up(value: float, decimals: int = EPSILON_DECIMALS) -> float:
    if not math.isfinite(value):
        return math.inf
    nearest = round(float(value), decimals)
    return nearest if nearest >= value else round(nearest + 10.0**-decimals, decimals)


def format_epsilon(epsilon: float | None) -> str:
    """Writes every decimal that the plan kept, because dropping one could round down."""
    if epsilon is None or math.isinf(epsilon):
        return "unbounded"
    return f"{epsilon:.4f}".rstrip("0").rstrip(".")


def _steps(charge: Charge) -> _Steps:
    """Unfolds compositions, and refuses any event that this module cannot account for."""

    def unfolded(event: Event, count: int) -> _Steps:
        if isinstance(event, dp_accounting.SelfComposedDpEvent):
            return unfolded(event.event, count * event.count)
        if isinstance(event, dp_accounting.ComposedDpEvent):
            return [step for part in event.events for step in unfolded(part, count)]
        if isinstance(event, dp_accounting.NoOpDpEvent) or not count * getattr(event, "count", 1):
            return []
        step = _Step(event, event, 1.0)
        if isinstance(event, DearestDpEvent):
            if (known := _known_dearest(event)) is None:
                once = dataclasses.replace(event, count=1)
                return [(_Step(once, once, 1.0), count * event.count)]
            return [step for part in known for step in unfolded(part, count * event.count)]
        if isinstance(event, dp_accounting.PoissonSampledDpEvent):
            step = _Step(event, event.event, event.sampling_probability)
        elif isinstance(event, dp_accounting.SampledWithoutReplacementDpEvent):
            step = _Step(event, event.event, event.sample_size / event.source_dataset_size)
        if not isinstance(
            step.noise, dp_accounting.GaussianDpEvent | SkellamDpEvent | SearchDpEvent
        ):
            raise dp_accounting.UnsupportedEventError(f"There is no accounting for {event}.")
        return [(step, count)]

    return [step for event in charge.events for step in unfolded(event, 1)]


def _known_dearest(event: DearestDpEvent) -> list[Event] | None:
    """Returns the steps that cost the most at every delta, where that can be told."""
    if len(set(event.steps)) == 1 or event.held == len(event.steps):
        return list(event.steps[: event.held])
    if all(isinstance(step, dp_accounting.GaussianDpEvent) for step in event.steps):
        return sorted(event.steps, key=lambda step: step.noise_multiplier)[: event.held]
    return None


def _cases(charge: Charge) -> list[Charge]:
    """Returns a charge for each place where a unit can be, unless RDP must bound them all."""
    choices = [
        [dp_accounting.SelfComposedDpEvent(each, count) for each in dict.fromkeys(step.event.steps)]
        if isinstance(step.event, DearestDpEvent) and step.event.held == 1
        else [dp_accounting.SelfComposedDpEvent(step.event, count)]
        for step, count in _steps(charge)
    ]
    if math.prod(map(len, choices)) > max([_MOST_CASES, *map(len, choices)]):
        return [charge]
    return [dataclasses.replace(charge, events=case) for case in itertools.product(*choices)]


def _gaussian_epsilon(noise: float, delta: float) -> float:
    """The exact epsilon of one Gaussian release."""
    delta_at = privacy_loss_mechanism.GaussianPrivacyLoss(noise).get_delta_for_epsilon
    if delta_at(0.0) <= delta:
        return 0.0
    enough = 0.5 / noise**2 + math.sqrt(-2 * math.log(delta)) / noise
    return optimize.brentq(lambda epsilon: delta_at(epsilon) - delta, 0, enough) * (1 + 1e-9)


def _largest_loss(step: _Step) -> float:
    """The privacy loss of one step when its noise is ten standard deviations out."""
    inverse = 1 / step.noise.noise_multiplier
    return math.log1p(step.rate * math.expm1(inverse**2 / 2 + 10 * inverse))


def _interval(step: _Step) -> float:
    """The grid for privacy losses: any gives an upper bound, and this one is tight yet quick.

    It follows the spread of one round's loss and not the number of rounds, so a run that is
    extended reports the same epsilon for the rounds it has had.
    """
    spread = step.rate * math.sqrt(math.expm1((1 / step.noise.noise_multiplier) ** 2))
    largest = _largest_loss(step)
    return min(max(spread / 10, largest / _MOST_GRID_POINTS), largest / 1000)


@functools.lru_cache(maxsize=16)
def _pld(step: _Step, interval: float) -> _Pld:
    noise = step.noise.noise_multiplier
    if not step.has_fixed_size:
        return privacy_loss_distribution.from_gaussian_mechanism(
            noise, sampling_prob=step.rate, value_discretization_interval=interval
        )
    # Sampling without replacement has the symmetrised trade-off curve of Dong, Roth and Su. For
    # epsilon >= 0 its delta is that of Poisson sampling, and symmetry gives the rest.
    last = math.ceil(_largest_loss(step) / interval)
    losses = np.arange(last + 1) * interval
    sampled = privacy_loss_mechanism.GaussianPrivacyLoss(noise, sampling_prob=step.rate)
    above = np.asarray(sampled.get_delta_for_epsilon(losses))
    below = -np.expm1(-losses) + np.exp(-losses) * above
    rising = np.clip(np.concatenate([above[::-1], below[1:]]), 0, 1)
    deltas = np.maximum.accumulate(rising)[::-1]  # Rounding must not break their order.
    return _Pld(
        pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(interval, -last, last, deltas)
    )


@functools.lru_cache(maxsize=256)
def _rdp(step: _Step) -> dict[float, float]:
    """Returns one step's Renyi divergence by order."""
    if isinstance(step.event, SearchDpEvent):
        return _search_rdp(step.event)
    if isinstance(step.event, DearestDpEvent):
        steps = _steps(Charge(step.event.steps))
        curves, held = [_rdp(each) for each, _ in steps], step.event.held
        common = set.intersection(*map(set, curves))
        return {a: sum(sorted(curve[a] for curve in curves)[-held:]) for a in common}
    noise = step.noise.noise_multiplier
    if isinstance(step.noise, SkellamDpEvent):
        rdp = renyi.skellam(noise)
        if step.has_fixed_size:
            rdp = renyi.sampled_without_replacement(rdp, step.rate)
        else:
            rdp = renyi.poisson_sampled(rdp, step.rate)
        return dict(zip(renyi.ORDERS.tolist(), rdp.tolist(), strict=True))

    orders, relation = _ORDERS, dp_accounting.NeighboringRelation.ADD_OR_REMOVE_ONE
    if step.has_fixed_size:
        orders = np.array(_FIXED_SIZE_ORDERS)
        relation = dp_accounting.NeighboringRelation.REPLACE_ONE
    rdp = dp_accounting.rdp.RdpAccountant(orders, relation).compose(step.event).rdp
    # Sampling never hurts, which the bound for fixed-size cohorts forgets at high rates.
    rdp = np.clip(rdp, 0, orders / (2 * noise**2))
    return dict(zip(orders.tolist(), rdp.tolist(), strict=True))


def _search_rdp(search: SearchDpEvent) -> dict[float, float]:
    orders = np.array([order for order in SEARCH_ORDERS if order <= search.order])
    # At these orders, the bound on a trial is the divergence of this Gaussian.
    trial = dp_accounting.GaussianDpEvent((2 * search.rho) ** -0.5)
    event = dp_accounting.dp_event.RepeatAndSelectDpEvent(trial, search.mean, math.inf)
    rdp = dp_accounting.rdp.RdpAccountant(orders).compose(event).rdp
    # Given at least one trial, every outcome is more probable by one factor, for both neighbours.
    rdp = rdp - math.log1p(-math.exp(-search.mean)) / (orders - 1)
    return dict(zip(orders.tolist(), rdp.tolist(), strict=True))
