"""The settings of personalization."""

import dataclasses
from typing import Any

from tff_adaptive.settings import Settings, only_with, setting

_NEEDS: dict[str, Any] = {"needs": [only_with("personalize")]}


@dataclasses.dataclass(frozen=True)
class PersonalizationSettings(Settings):
    """Personalization:"""

    personalize: bool = setting(
        False,
        "Also score each client after it fine-tunes the model on its own training data, and after "
        "it trains alone from a fresh start. This costs no privacy.",
    )
    personalize_epochs: int = setting(
        5, "Passes of SGD over a client's data in fine-tuning.", at_least=1, at_most=10**4, **_NEEDS
    )
    personalize_learning_rate: float = setting(0.01, "The rate of that SGD.", above=0, **_NEEDS)
    personalize_batch_size: int = setting(
        20, "Examples in a step, in fine-tuning and alone.", at_least=1, **_NEEDS
    )
    alone_epochs: int = setting(
        20, "Passes of SGD for a client that trains alone.", at_least=1, at_most=10**4, **_NEEDS
    )
    alone_learning_rate: float = setting(0.1, "The rate of that SGD.", above=0, **_NEEDS)
