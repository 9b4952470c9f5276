"""Fadabound, Fadam and FedAvg as standard `LearningProcess`es over one dataset per client."""

from typing import TypeAlias

import tensorflow_federated as tff

from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.composer import build_learning_process
from tff_adaptive.learning.functional import ModelFn
from tff_adaptive.learning.recipes import client_adam
from tff_adaptive.learning.steppers import ClientOptimizer
from tff_adaptive.optimizers.keras_adabound import AdaBound
from tff_adaptive.privacy.plan import PrivacyPlan

_Aggregator: TypeAlias = (
    tff.aggregators.UnweightedAggregationFactory | tff.aggregators.WeightedAggregationFactory
)
_Optimizer: TypeAlias = tff.learning.optimizers.Optimizer
_Process: TypeAlias = tff.learning.templates.LearningProcess


def build_fadabound(
    model_fn: ModelFn,
    client_learning_rate: float = 1e-3,
    final_learning_rate: float = 0.1,
    gamma: float = 1e-3,
    *,
    steps_per_round: int = 10,
    plan: PrivacyPlan | None = None,
    server_optimizer: _Optimizer | None = None,
    aggregator: _Aggregator | None = None,
) -> _Process:
    """Returns federated averaging whose clients train with AdaBound.

    See Wu et al., "An adaptive federated learning scheme with differential privacy preserving",
    2022. A client's moments restart every round, but its bounds go on closing: they count
    `steps_per_round` steps for every completed round. 0 restarts them too, which in practice is
    Fadam. The rates and `gamma` are `AdaBound`'s, and the other arguments are `build_fedavg`'s.

        process = build_fadabound(model_fn, plan=plan)
        state = process.initialize()
        state, metrics = process.next(state, [datasets[i] for i in plan.sample()])
    """
    return build_fedavg(
        model_fn,
        lambda: AdaBound(client_learning_rate, final_learning_rate, gamma=gamma),
        steps_per_round=steps_per_round,
        plan=plan,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
    )


def build_fadam(
    model_fn: ModelFn,
    client_learning_rate: float = 1e-3,
    *,
    plan: PrivacyPlan | None = None,
    server_optimizer: _Optimizer | None = None,
    aggregator: _Aggregator | None = None,
) -> _Process:
    """Returns federated averaging whose clients train with Adam. See `build_fedavg`."""
    return build_fedavg(
        model_fn,
        lambda: client_adam(client_learning_rate),
        plan=plan,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
    )


def build_fedavg(
    model_fn: ModelFn,
    client_optimizer: ClientOptimizer,
    *,
    steps_per_round: int = 10,
    plan: PrivacyPlan | None = None,
    server_optimizer: _Optimizer | None = None,
    aggregator: _Aggregator | None = None,
) -> _Process:
    """Returns federated averaging with any client optimizer.

    Its `next` has the type `<state@SERVER, {dataset}@CLIENTS> -> <state@SERVER, metrics@SERVER>`.

    Args:
      model_fn: A function that returns a new `VariableModel`, or a `FunctionalModel`.
      client_optimizer: A TFF optimizer, or a function that returns a new Keras optimizer.
      steps_per_round: How far the bound clock advances each round, if the optimizer is AdaBound.
      plan: Makes the process private, provided that every round's clients are `plan.sample()`.
      server_optimizer: By default the server adds the mean update to the weights.
      aggregator: In place of a plan. The default is the unweighted mean. A weighted factory
        weighs clients by their number of examples.
    """
    server_optimizer = server_optimizer or tff.learning.optimizers.build_sgdm(1.0)
    algorithm = Algorithm(
        client_optimizer, server_optimizer=server_optimizer, aggregator=aggregator
    )
    return build_learning_process(model_fn, algorithm, plan=plan, steps_per_round=steps_per_round)
