"""AdaBound as a Keras optimizer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from tff_adaptive import tf_internals
from tff_adaptive.keras_internals import OptimizerBase
from tff_adaptive.optimizers.rule import Rule

Schedule: TypeAlias = tf.keras.optimizers.schedules.LearningRateSchedule
_LAST_STEP_SEARCHED = 10**7


@tf.keras.utils.register_keras_serializable(package="tff_adaptive")
class AdaBound(OptimizerBase):
    """Adam whose per-weight rates are clipped to bounds that close on an SGD rate.

    See Luo et al., "Adaptive gradient methods with dynamic bound of learning rate", ICLR 2019.
    The defaults are the paper's.

    >>> weight = tf.Variable(1.0)
    >>> _ = AdaBound(1e-3, final_learning_rate=0.1).minimize(lambda: weight**2, [weight])
    >>> round(float(weight), 5)  # The bounds are still wide, so the first step is Adam's.
    0.999

    Args:
      learning_rate: Adam's rate: a number or a `LearningRateSchedule`.
      final_learning_rate: The SGD rate that the bounds converge on. It follows `learning_rate`
        in proportion when that changes.
      beta_1: Decay of the mean of the gradients.
      beta_2: Decay of the mean of their squares.
      gamma: How fast the bounds close. After `1 / gamma` steps they are half and twice the final
        rate.
      epsilon: Added to the root of the mean square.
      amsbound: Whether to use the largest mean square so far.
      weight_decay: Added to the gradient as `weight_decay * weight`. Keras's own optimizers
        shrink the weights directly instead.
      base_learning_rate: The learning rate at which the bounds converge on `final_learning_rate`
        itself. By default `learning_rate`, or a schedule's peak, so that a warm-up may start at 0.
      name: The optimizer's name.
      **kwargs: What every Keras optimizer takes, such as `clipnorm`.

    Attributes:
      clock_offset: A variable: steps that the bounds count as already taken.
    """

    def __init__(
        self,
        learning_rate: float | Schedule = 1e-3,
        final_learning_rate: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        gamma: float = 1e-3,
        epsilon: float = 1e-8,
        amsbound: bool = False,
        weight_decay: float | None = 0.0,
        *,
        base_learning_rate: float | None = None,
        name: str = "AdaBound",
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, weight_decay=weight_decay, **kwargs)
        if base_learning_rate is None:
            base_learning_rate = base_rate(learning_rate)
        self._rule = Rule(
            float(base_learning_rate),
            float(final_learning_rate),
            float(beta_1),
            float(beta_2),
            float(gamma),
            float(epsilon),
            bool(amsbound),
            float(weight_decay or 0),
        )
        self._set_first_learning_rate(learning_rate)
        with tf.init_scope():
            self.clock_offset = self.add_variable((), tf.int64, name="clock_offset")

    def build(self, var_list: Sequence[tf.Variable]) -> None:
        """Makes the moments of each variable."""
        super().build(var_list)
        if not self._is_first_build():
            return
        self._moments = [
            [self.add_variable_from_reference(variable, name) for name in self._rule.moment_names]
            for variable in var_list
        ]

    def update_step(self, gradient: tf.Tensor | tf.IndexedSlices, variable: tf.Variable) -> None:
        """Takes one step for one variable."""
        moments = self._moments[self._position_of(variable)]
        rates = self._rule.rates(self.learning_rate, self.iterations + 1, self.clock_offset)
        weight, updated = self._rule.update(
            rates, variable, gradient, moments, decay=self._decays(variable)
        )
        for target, value in zip([*moments, variable], [*updated, weight], strict=True):
            target.assign(value)

    def get_config(self) -> dict[str, Any]:
        """Returns the arguments that rebuild this optimizer."""
        rate = self._serialized_learning_rate()
        rate = rate if isinstance(rate, dict) else float(rate)
        return {**super().get_config(), **dataclasses.asdict(self._rule), "learning_rate": rate}


def last_step(optimizer: AdaBound) -> tuple[Rule, Any, list[tf.Variable]]:
    """Returns the rule, the rates of the optimizer's last step, and the velocities it used."""
    rule = optimizer._rule
    step = tf.maximum(optimizer.iterations, 1)
    rates = rule.rates(optimizer.learning_rate, step, optimizer.clock_offset)
    return rule, rates, [moments[-1] for moments in optimizer._moments]


def base_rate(learning_rate: float | Schedule) -> float:
    """Returns a constant rate itself, and the peak of a schedule."""
    if not callable(learning_rate):
        return float(learning_rate)
    # A coarse search, then finer ones around the best step. TFF traces with eager mode off.
    steps = np.unique(np.geomspace(1, _LAST_STEP_SEARCHED, 96).astype(np.int64) - 1)
    with tf_internals.eagerly():
        while True:
            rates = [float(learning_rate(tf.constant(step))) for step in steps]
            best = int(np.nanargmax(rates))
            low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
            if high - low <= 2:
                return rates[best]
            steps = np.unique(np.linspace(low, high, 17).astype(np.int64))
