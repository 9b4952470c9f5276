"""What each silo would train without the others, with the same steps and noise of its own."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.learning import kept
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.functional import ModelFn
from tff_adaptive.learning.local_training import assign, read
from tff_adaptive.learning.silos.clipping import Tally
from tff_adaptive.learning.silos.feed import SiloFeed
from tff_adaptive.learning.silos.training import Descent, SampledSums
from tff_adaptive.learning.silos.work import LocalSteps
from tff_adaptive.privacy.plan import PrivacyPlan


def build_training_alone(
    model_fn: ModelFn,
    algorithm: Algorithm,
    feed: SiloFeed,
    plan: PrivacyPlan,
    gains: Sequence[float],
    averaging_power: float,
) -> tff.Computation:
    """Returns a computation from first weights and silos' inputs to a table of their own weights.

    Args:
      plan: Has one round, of all the steps.
      gains: What each silo multiplies its steps by, since it has more noise than all together.
    """
    parts = Algorithm(algorithm.client_optimizer, gradient_transform=algorithm.gradient_transform)
    work = _Alone(gains, averaging_power, model_fn, parts, feed, plan)

    @tff.federated_computation(
        tff.FederatedType(work.weights_type, tff.SERVER),
        tff.FederatedType(work.input_type, tff.CLIENTS),
    )
    def train(weights: Any, silo_inputs: Any) -> Any:
        trained = work.next(work.initialize(), tff.federated_broadcast(weights), silo_inputs, None)
        return trained.state["kept"]

    return train


class _Alone(LocalSteps):
    """A silo keeps the average of its weights over the steps, and sends nothing."""

    def __init__(self, gains: Sequence[float], averaging_power: float, *arguments: Any) -> None:
        self._gains, self._power = gains, averaging_power
        super().__init__(*arguments)

    def _state_from(self, saved: list[tf.Tensor]) -> Any:
        return super()._state_from([tf.zeros(spec.shape, spec.dtype) for spec in self._specs])

    def _sender(self, sums: SampledSums) -> Any:
        descent = Descent(sums.trainable, self._algorithm, self._clip_norm)

        def send(state: Any, silo_input: Any, rate: tf.Tensor) -> Any:
            first, gain = read(sums.trainable), tf.gather(self._gains, silo_input["silo"])
            of_step = sums.of_silo(silo_input, rate, first, {})
            noised, key = self._noised_gradients(of_step, silo_input)

            def settled(number: Any, before: Any, mean: Any) -> Any:
                """Shortens the last step, and takes its weights into the average."""
                weights = _towards(before, read(sums.trainable), gain)
                assign(sums.trainable, weights)
                share = (self._power + 1) / (self._power + tf.cast(number + 1, tf.float32))
                return weights, _towards(mean, weights, share)

            def gradient(number: tf.Tensor, carried: Any) -> Any:
                carried = settled(number, *carried)
                return noised(number, Tally())[0], carried

            steps = self._plan.steps_per_round
            done = descent.run(descent.first_state(), steps, key, gradient, (first, first), {})
            row = kept.as_table(silo_input["silo"], settled(steps, *done.carried)[1])
            return (done.update, []), Tally(), {}, row

        return send


def _towards(start: Any, end: Any, share: tf.Tensor) -> list[tf.Tensor]:
    return [a + tf.cast(share, a.dtype) * (b - a) for a, b in zip(start, end, strict=True)]
