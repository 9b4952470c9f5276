"""The metrics by which runs are compared, which depend on their task."""

import dataclasses
from collections.abc import Mapping
from typing import Any

_WORST = "test_worst_tenth_"
_TITLES = {"r2": "R²", "auc": "AUC"}


@dataclasses.dataclass(frozen=True)
class Measure:
    """A task's main metric, in which higher is better, and the one that it has for each client."""

    metric: str = "accuracy"
    client_metric: str = "accuracy"

    @staticmethod
    def of(summary: Mapping[str, Any]) -> "Measure":
        by_client = (key.removeprefix(_WORST) for key in summary if key.startswith(_WORST))
        return Measure(summary.get("main_metric", "accuracy"), next(by_client, "accuracy"))

    @property
    def title(self) -> str:
        return _TITLES.get(self.metric, self.metric.replace("_", " "))

    @property
    def validation(self) -> str:
        return f"validation_{self.metric}"

    @property
    def test(self) -> str:
        return f"test_{self.metric}"

    @property
    def baseline(self) -> str:
        return f"test_baseline_{self.metric}"

    @property
    def worst_tenth(self) -> str:
        return _WORST + self.client_metric

    @property
    def keys(self) -> tuple[str, ...]:
        """The entries of `summary.json` that a report lists."""
        return self.validation, self.test, self.worst_tenth, self.baseline


def is_share(key: str) -> bool:
    """Whether a metric is shown as a percentage."""
    return key.endswith("accuracy")


def shown(key: str, mean: float, stddev: float | None = None) -> str:
    if is_share(key):
        return f"{mean:.2%}" + ("" if stddev is None else f" ± {100 * stddev:.2f}")
    return f"{mean:.4g}" + ("" if stddev is None else f" ± {stddev:.2g}")
