"""Canary records in a silo's real step. Only their gradients differ from any other unit's."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.audit.canaries import OVERSIZE, flat
from tff_adaptive.audit.run import Observations
from tff_adaptive.audit.schedule import EveryStep
from tff_adaptive.audit.statistics.cosines import direction
from tff_adaptive.console import Console
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError
from tff_adaptive.keys import derive_key
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.parts import Tensors
from tff_adaptive.learning.silos import layerwise
from tff_adaptive.learning.silos.clipping import Tally
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runs.setup import Code, Setup
from tff_adaptive.runs.trainer import ClientInputs, ClientKeys, Trainer

OrderedDict = collections.OrderedDict
# A clipped gradient may pass the clip norm by float32's rounding.
_ROUNDING = 1 + 1e-4
_MOST_NUMBERS = 200_000_000


class PlantedRecords:
    """Plants `count` canaries in the smallest silo, which samples at the highest rate."""

    def __init__(self, count: int, steps_per_round: int) -> None:
        self._count, self._steps, self._silo = count, steps_per_round, 0

    def code(self, **objects: Any) -> Code:
        return Code(**objects, more_clients=self._with_canaries, instrument=self._instrumented)

    def _with_canaries(self, population: Population) -> Population:
        assert population.num_units is not None
        self._silo, units = int(np.argmin(population.num_units)), population.num_units.copy()
        units[self._silo] += self._count
        return dataclasses.replace(population, num_units=units)

    def _instrumented(self, _: Population, algorithm: Algorithm, feed: Any) -> Any:
        return algorithm, _CanaryFeed(**vars(feed), steps=self._steps)

    def observe(self, ready: Setup, store: IO[bytes], console: Console) -> Observations:
        """Runs every round, and keeps each noised gradient that the canaries may be in."""
        plan, size = ready.schedule.plan, ready.trainable_weights
        if self._count * size > _MOST_NUMBERS:
            raise UserError(
                f"An audit of silos keeps at most {_MOST_NUMBERS:,} numbers of its canaries' "
                f"directions. With {size:,} trainable weights, give --canaries="
                f"{_MOST_NUMBERS // size} or fewer, or a smaller model."
            )
        scope = ready.secret, ready.record.scope, "canary"
        keys = [derive_key(*scope, number) for number in range(self._count)]
        directions = np.stack([direction(key, size) for key in keys])
        trainer = Trainer(ready, _CanaryInputs(ClientInputs.of(ready), self._silo, directions))
        sampled, overlong, squares = 0, 0, 0.0
        with trainer.running(console.say), contextlib.ExitStack() as stack:
            progress = start = trainer.start()
            console.start(0, plan.rounds)
            stack.callback(console.stop)
            while progress.round < plan.rounds:
                played, progress = trainer.advance(progress)
                watched = played.metrics.watched
                store.write(np.asarray(watched["releases"], np.float32).tobytes())
                squares += float(np.square(watched["releases"], dtype=np.float64).sum())
                sampled += int(watched["sampled"])
                overlong += int(watched["overlong"])
                line = {"round": progress.round, "seconds": played.seconds, "epsilon": None}
                console.show(line | {"train_loss": played.metrics.train_loss})
        store.flush()
        steps = plan.rounds * plan.steps_per_round
        return Observations(
            keys=keys,
            releases=np.memmap(store, np.float32, "r+", shape=(steps, size)),
            final_change=flat(start.weights) - flat(progress.weights),
            schedule=EveryStep(opportunities=steps * self._count),
            sampled=sampled,
            reported=sampled,
            noise_energy=squares / _stddev(plan, self._silo) ** 2 if plan.is_private else None,
            silo=self._silo,
            overlong=overlong,
        )


def _stddev(plan: PrivacyPlan, index: int) -> float:
    """The noise that the plan promises on a step's mean gradient, shared or the silo's own."""
    silo = plan.silos[index]
    if plan.trust.silos_share_noise:
        assert plan.divisor is not None
        return silo.noise_multiplier * silo.weight * plan.clip_norm / plan.divisor
    return silo.noise_multiplier * plan.clip_norm / silo.expected_batch


@dataclasses.dataclass(frozen=True, eq=False)
class _CanaryInputs:
    """Adds to a silo's input its canaries' directions, of which the other silos have none."""

    ordinary: ClientInputs
    silo: int
    directions: np.ndarray

    def __call__(self, keys: ClientKeys) -> Any:
        own = self.directions if keys.client == self.silo else self.directions[:0]
        return OrderedDict(self.ordinary(keys), canaries=own)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CanaryFeed(SiloFeed):
    steps: int

    def input_fields(self, batch_spec: Any) -> OrderedDict[str, Any]:
        canaries = tff.TensorType(np.float32, [None, None])
        return OrderedDict(super().input_fields(batch_spec), canaries=canaries)

    def first_tally(self, weights: Tensors) -> Tally:
        releases = tf.zeros([self.steps, sum(part.shape.num_elements() for part in weights)])
        watched = OrderedDict(releases=releases, has_canaries=0.0, sampled=0.0, overlong=0.0)
        return Tally(watched=watched)

    def planted(self, silo_input: Any) -> tf.Tensor:
        return tf.shape(silo_input["canaries"])[0]

    def sum_over(
        self,
        silo_input: Any,
        chosen: tf.Tensor,
        clipped_sum: Callable[[tf.Tensor, Tally], tuple[Tensors, Tally]],
        clip_norm: tf.Tensor,
        tally: Tally,
    ) -> tuple[Tensors, Tally]:
        count = self.planted(silo_input)
        real, canaries = chosen[chosen >= count] - count, chosen[chosen < count]
        sums, tally = clipped_sum(real, tally)
        # Canaries skip the model, so a real unit shows whether its gradients are clipped.
        alone = tf.linalg.global_norm(clipped_sum(real[:1], Tally())[0])
        is_overlong = tf.cast(alone, tf.float32) > _ROUNDING * clip_norm

        length = OVERSIZE * tf.where(tf.math.is_finite(clip_norm), clip_norm, 1.0)
        gradients = length * tf.gather(silo_input["canaries"], canaries)
        scales = layerwise.scales_for(tf.norm(gradients, axis=1), clip_norm)
        total = tf.cast(tf.matmul(scales[None], gradients)[0], tf.float64)
        pieces = tf.split(total, [part.shape.num_elements() for part in sums])
        watched = OrderedDict(
            tally.watched,
            has_canaries=tf.cast(count > 0, tf.float32),
            sampled=tally.watched["sampled"] + tf.cast(tf.size(canaries), tf.float32),
            overlong=tally.watched["overlong"] + tf.cast(is_overlong, tf.float32),
        )
        sums = [a + tf.reshape(b, a.shape) for a, b in zip(sums, pieces, strict=True)]
        return sums, tally._replace(watched=watched)

    def after_noise(self, step: Any, gradient: Tensors, watched: Any) -> Any:
        vector = tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float32) for part in gradient], 0)
        row = watched["has_canaries"] * vector[None]
        releases = tf.tensor_scatter_nd_update(watched["releases"], [[step]], row)
        return OrderedDict(watched, releases=releases)
