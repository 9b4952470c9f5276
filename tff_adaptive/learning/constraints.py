"""Keeps the weights' constraints true after the server's step, whose noise would break them."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

Constraint = Callable[[tf.Tensor], tf.Tensor] | None
Optimizer = tff.learning.optimizers.Optimizer


def constrained(optimizer: Any, constraints: Sequence[Constraint]) -> Any:
    """Returns an optimizer that applies each weight's constraint after its step."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"it must be a tff.learning.optimizers.Optimizer, not {optimizer!r}")
    return _Constrained(optimizer, constraints) if any(constraints) else optimizer


def apply_constraints(weights: Sequence[Any], constraints: Sequence[Constraint]) -> list[Any]:
    pairs = zip(weights, constraints, strict=True)
    return [w if rule is None else rule(tf.convert_to_tensor(w)) for w, rule in pairs]


class _Constrained(tff.learning.optimizers.Optimizer):
    def __init__(self, optimizer: Any, constraints: Sequence[Constraint]) -> None:
        self._optimizer, self._constraints = optimizer, constraints

    def initialize(self, specs: Any) -> Any:
        return self._optimizer.initialize(specs)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        state, weights = self._optimizer.next(state, weights, gradients)
        kept = apply_constraints(tf.nest.flatten(weights), self._constraints)
        return state, tf.nest.pack_sequence_as(weights, kept)

    def get_hparams(self, state: Any) -> Any:
        return self._optimizer.get_hparams(state)

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return self._optimizer.set_hparams(state, hparams)
