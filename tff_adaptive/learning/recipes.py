"""The algorithm that settings describe."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import user_code
from tff_adaptive.errors import UserError
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.centring import with_centring
from tff_adaptive.learning.fedprox import fedprox
from tff_adaptive.learning.mrmtl import mrmtl
from tff_adaptive.learning.scaffold import scaffold
from tff_adaptive.learning.settings import PLAIN, ClientSettings, ServerSettings
from tff_adaptive.learning.steppers import ClientOptimizer
from tff_adaptive.optimizers.keras_adabound import AdaBound
from tff_adaptive.optimizers.tff_adabound import build_adabound
from tff_adaptive.privacy.settings import PrivacySettings

# Reddi et al. 2021 found this value good for every adaptive server optimizer.
_SERVER_EPSILON = 1e-3
# The server's AdaBound becomes plain averaging with momentum, over about a hundred rounds.
_SERVER_FINAL_RATE, _SERVER_GAMMA = 1.0, 0.01
_ALGORITHMS: dict[str, Callable[..., Algorithm]] = {
    "fedadam": lambda: Algorithm(),
    "fedprox": fedprox,
    "scaffold": scaffold,
    "mrmtl": mrmtl,
}


def named_algorithm(settings: ClientSettings) -> Algorithm:
    """Returns the parts that `--algorithm` itself brings."""
    spec = settings.algorithm
    if spec in PLAIN:
        return Algorithm()
    if spec == user_code.FROM_PYTHON:
        raise UserError("This run was given its algorithm from Python. Give the same again.")
    function = _ALGORITHMS.get(spec) or user_code.find_function("algorithm", spec)
    arguments = f" with --algorithm_args={','.join(settings.algorithm_args)}"
    with user_code.blaming(f"--algorithm={spec}{arguments * bool(settings.keywords)} failed"):
        algorithm = function(**settings.keywords)
    if not isinstance(algorithm, Algorithm):
        raise UserError(
            f"--algorithm={spec}{user_code.place_of(function)} returned a "
            f"{type(algorithm).__name__}, not a tff_adaptive.Algorithm."
        )
    return algorithm


def completed(
    algorithm: Algorithm, client: ClientSettings, server: ServerSettings, rounds: int
) -> Algorithm:
    """Fills in the optimizers that `algorithm` leaves to the settings."""
    if algorithm.client_optimizer is None:
        algorithm = dataclasses.replace(algorithm, client_optimizer=client_optimizer(client))
    if algorithm.server_optimizer is None:
        optimizer = server_optimizer(server, rounds)
        algorithm = dataclasses.replace(algorithm, server_optimizer=optimizer)
    return with_centring(algorithm) if client.centre_updates else algorithm


def weighted_mean(settings: PrivacySettings) -> Any:
    """Returns TFF's mean weighted by examples, clipped as `settings` say. It has no privacy."""
    factory = tff.aggregators.MeanFactory(no_nan_division=True)
    if settings.clipping == "none":
        return factory
    clip_norm: Any = settings.clip_norm
    if settings.clipping == "adaptive":
        clip_norm = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(
            settings.clip_norm, settings.clip_quantile, settings.clip_learning_rate
        )
    return tff.aggregators.clipping_factory(clip_norm, factory)


def client_adam(learning_rate: float | None) -> tf.keras.optimizers.Optimizer:
    """Returns Adam with AdaBound's epsilon, so that the bounds are the only difference."""
    # The legacy optimizers step in one fused kernel.
    return tf.keras.optimizers.legacy.Adam(learning_rate, epsilon=1e-8)


def client_optimizer(settings: ClientSettings) -> ClientOptimizer:
    """Returns a function that makes a client's Keras optimizer."""
    rate = settings.client_learning_rate
    assert rate is not None
    return {
        "adabound": lambda: AdaBound(
            rate, settings.final_learning_rate, settings.client_momentum, gamma=settings.gamma
        ),
        "adam": lambda: client_adam(rate),
        "sgd": lambda: tf.keras.optimizers.legacy.SGD(rate),
    }[settings.optimizer]


def server_optimizer(settings: ServerSettings, rounds: int) -> tff.learning.optimizers.Optimizer:
    """Returns the TFF optimizer that takes the mean update as its gradient."""
    stock = tff.learning.optimizers
    name, rate = settings.server_optimizer, settings.server_learning_rate
    momentum = settings.server_momentum
    assert rate is not None and momentum is not None
    optimizer = {
        "sgd": lambda: stock.build_sgdm(rate, momentum or None),
        "momentum": lambda: stock.build_sgdm(rate, momentum or None),
        "adagrad": lambda: stock.build_adagrad(rate, 0.0, _SERVER_EPSILON),
        "adam": lambda: stock.build_adam(rate, momentum, 0.99, _SERVER_EPSILON),
        "yogi": lambda: stock.build_yogi(rate, momentum, 0.99, _SERVER_EPSILON),
        "adabound": lambda: build_adabound(
            rate, _SERVER_FINAL_RATE, momentum, 0.99, _SERVER_GAMMA, _SERVER_EPSILON
        ),
    }[name]()

    def cosine(completed: tf.Tensor) -> tf.Tensor:
        return rate * (1 + tf.cos(math.pi * tf.cast(completed, tf.float32) / rounds)) / 2

    if settings.server_schedule != "constant":
        optimizer = stock.schedule_learning_rate(optimizer, cosine)
    # TFF's finalizer would have AutoGraph rewrite its source, which is slow and changes nothing.
    optimizer.next = tf.autograph.experimental.do_not_convert(optimizer.next)
    return optimizer
