"""Refuses a round that takes two private sums under one plan.

The plan charges for one. Two from the same cohort cost even more than two rounds do, since a client
who is sampled for one is in both.
"""

import weakref
from typing import Any

import tensorflow_federated as tff

from tff_adaptive.errors import UserError
from tff_adaptive.privacy.plan import PrivacyPlan

# By the outermost federated computation that is being traced.
_PLANS_USED = weakref.WeakKeyDictionary[Any, list[PrivacyPlan]]()


class OncePerRound(tff.templates.AggregationProcess):
    """Sees only calls within one tracing, and so not those in computations traced apart."""

    def __init__(self, initialize: tff.Computation, next_fn: Any, plan: PrivacyPlan) -> None:
        self._counted = None
        super().__init__(initialize, next_fn)
        self._counted = _Counted(next_fn, plan) if plan.is_private else None

    @property
    def next(self) -> tff.Computation:
        return self._counted if self._counted and _tracing() else super().next


def _tracing() -> Any:
    context, outermost = tff.framework.get_context_stack().current, None
    while context is not None and hasattr(context, "parent"):
        context, outermost = context.parent, context
    return outermost


class _Counted(tff.Computation):
    def __init__(self, computation: tff.Computation, plan: PrivacyPlan) -> None:
        self._computation, self._plan = computation, plan

    @property
    def type_signature(self) -> tff.FunctionType:
        return self._computation.type_signature

    def __hash__(self) -> int:
        return hash(self._computation)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        used = _PLANS_USED.setdefault(_tracing(), []) if _tracing() else []
        if any(plan is self._plan for plan in used):
            raise UserError(
                "This round takes a second private sum under one PrivacyPlan, which pays for one. "
                "Aggregate both values as one structure, as an Algorithm's second_sum does."
            )
        used.append(self._plan)
        return self._computation(*arguments, **keywords)
