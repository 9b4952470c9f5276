"""Adaptive federated learning with client-level differential privacy.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tff_adaptive.aggregation.compression import CompressedSumFactory
    from tff_adaptive.aggregation.private import build_private_aggregator
    from tff_adaptive.aggregation.secure_sum import SecureFixedPointSumFactory
    from tff_adaptive.datasets.population import Population
    from tff_adaptive.learning.algorithms import build_fadabound, build_fadam, build_fedavg
    from tff_adaptive.learning.client_work import build_client_work
    from tff_adaptive.optimizers.keras_adabound import AdaBound
    from tff_adaptive.optimizers.tff_adabound import build_adabound
    from tff_adaptive.participation.fleet import build_fleet
    from tff_adaptive.privacy.plan import PrivacyPlan
    from tff_adaptive.runs.api import train
    from tff_adaptive.runtime.local import set_local_execution_context

__version__ = "0.1.0"
__all__ = [
    "AdaBound",
    "CompressedSumFactory",
    "Population",
    "PrivacyPlan",
    "SecureFixedPointSumFactory",
    "build_adabound",
    "build_client_work",
    "build_fadabound",
    "build_fadam",
    "build_fedavg",
    "build_fleet",
    "build_private_aggregator",
    "set_local_execution_context",
    "train",
]

# Each name is imported on first use, since TFF takes seconds to load.
_MODULES = {
    "AdaBound": "optimizers.keras_adabound",
    "CompressedSumFactory": "aggregation.compression",
    "Population": "datasets.population",
    "PrivacyPlan": "privacy.plan",
    "SecureFixedPointSumFactory": "aggregation.secure_sum",
    "build_adabound": "optimizers.tff_adabound",
    "build_client_work": "learning.client_work",
    "build_fadabound": "learning.algorithms",
    "build_fadam": "learning.algorithms",
    "build_fedavg": "learning.algorithms",
    "build_fleet": "participation.fleet",
    "build_private_aggregator": "aggregation.private",
    "set_local_execution_context": "runtime.local",
    "train": "runs.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
