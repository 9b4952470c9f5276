"""One interface to both kinds of client optimizer: Keras's and TFF's."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import keras_internals
from tff_adaptive.optimizers import keras_adabound

ClientOptimizer: TypeAlias = Callable[[], Any] | tff.learning.optimizers.Optimizer
Report = collections.OrderedDict[str, tf.Tensor]
# One layer with fewer weights than this is stepped in less time than it takes to call XLA.
_SMALL_LAYER = 50_000


class Stepper:
    """Steps `variables` with a new optimizer. Make it outside `tf.function`, and use it inside."""

    def start(self, clock_offset: tf.Tensor) -> Any:
        """Returns the state that `step` takes, with AdaBound's clock set forward."""
        raise NotImplementedError

    def step(self, state: Any, gradients: Sequence[Any]) -> Any:
        """Updates the variables and returns the new state."""
        raise NotImplementedError

    def saved(self, state: Any) -> list[tf.Tensor]:
        """Returns all that the optimizer has learned, for a client that keeps it between rounds."""
        raise NotImplementedError

    def restore(self, state: Any, saved: Sequence[tf.Tensor]) -> Any:
        """Takes up what `saved` gave, and returns the state to go on from."""
        raise NotImplementedError

    def report(self) -> Report:
        """Returns scalars that describe the last step."""
        return collections.OrderedDict()


def build_stepper(optimizer: ClientOptimizer | None, variables: Sequence[tf.Variable]) -> Stepper:
    """Returns the stepper for a TFF optimizer, or for a function that makes a Keras one."""
    if isinstance(optimizer, tff.learning.optimizers.Optimizer):
        return _TffStepper(optimizer, variables)
    with tf.variable_creator_scope(_unscheduled_start):
        made = optimizer() if callable(optimizer) else None
    if not hasattr(made, "apply_gradients"):
        raise TypeError(
            "The client optimizer must be a TFF optimizer, or a function that returns a new Keras "
            f"optimizer, such as `lambda: tf.keras.optimizers.Adam()`. Found {optimizer!r}."
        )
    return _KerasStepper(made, variables)


def _unscheduled_start(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    """Keras starts a schedule's rate from the step count, which TFF has not initialised by then.

    Every step sets the rate before it uses it.
    """
    if arguments.get("name") == "current_learning_rate":
        arguments["initial_value"] = tf.zeros([], arguments["dtype"])
    return create(**arguments)


class _KerasStepper(Stepper):
    def __init__(self, optimizer: Any, variables: Sequence[tf.Variable]) -> None:
        self._optimizer, self._variables = optimizer, variables
        keras_internals.build_optimizer(optimizer, variables)

    def start(self, clock_offset: tf.Tensor) -> tuple[()]:
        if isinstance(self._optimizer, keras_adabound.AdaBound):
            self._optimizer.clock_offset.assign(tf.cast(clock_offset, tf.int64))
        return ()

    def step(self, state: tuple[()], gradients: Sequence[Any]) -> tuple[()]:
        def apply(gradients: Sequence[Any]) -> None:
            self._optimizer.apply_gradients(zip(gradients, self._variables, strict=True))

        size = sum(variable.shape.num_elements() for variable in self._variables)
        is_small = len(self._variables) <= 2 and size < _SMALL_LAYER
        if isinstance(self._optimizer, keras_adabound.AdaBound):
            # The rule is a dozen passes over the weights. In a function of its own, the runtime
            # can fuse them into one, and failing that XLA into three.
            dense = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
            tf.function(apply, jit_compile=not is_small, autograph=False)(dense)
        else:
            apply(gradients)
        return state

    def saved(self, state: tuple[()]) -> list[tf.Tensor]:
        return list(map(tf.convert_to_tensor, self._optimizer.variables()))

    def restore(self, state: tuple[()], saved: Sequence[tf.Tensor]) -> tuple[()]:
        for variable, value in zip(self._optimizer.variables(), saved, strict=True):
            variable.assign(value)
        return state

    def report(self) -> Report:
        if not isinstance(self._optimizer, keras_adabound.AdaBound):
            return super().report()
        rule, rates, velocities = keras_adabound.last_step(self._optimizer)
        shares = rule.shares_at_bounds(rates, [tf.convert_to_tensor(v) for v in velocities])
        return collections.OrderedDict(
            lower_bound=tf.cast(rates.lower, tf.float32),
            upper_bound=tf.cast(rates.upper, tf.float32),
            share_at_lower_bound=shares[0],
            share_at_upper_bound=shares[1],
        )


class _TffStepper(Stepper):
    def __init__(self, optimizer: Any, variables: Sequence[tf.Variable]) -> None:
        self._optimizer, self._variables = optimizer, variables

    def start(self, clock_offset: tf.Tensor) -> Any:
        specs = tuple(tf.TensorSpec(v.shape, v.dtype) for v in self._variables)
        state = self._optimizer.initialize(specs)
        hparams = self._optimizer.get_hparams(state)
        if "clock_offset" in hparams:
            hparams["clock_offset"] = clock_offset
            state = self._optimizer.set_hparams(state, hparams)
        return tf.nest.map_structure(tf.convert_to_tensor, state)

    def step(self, state: Any, gradients: Sequence[Any]) -> Any:
        weights = tuple(tf.convert_to_tensor(variable) for variable in self._variables)
        state, weights = self._optimizer.next(state, weights, tuple(gradients))
        for variable, weight in zip(self._variables, weights, strict=True):
            variable.assign(weight)
        return state

    def saved(self, state: Any) -> list[tf.Tensor]:
        return tf.nest.flatten(state)

    def restore(self, state: Any, saved: Sequence[tf.Tensor]) -> Any:
        return tf.nest.pack_sequence_as(state, list(saved))
