"""The settings that choose a model."""

import dataclasses

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role, Settings, setting

AUTO = "auto"
BUILT_IN = ("fixed_cnn", "small_cnn", "cnn", "cnn_1d", "mlp")


@dataclasses.dataclass(frozen=True)
class ModelSettings(Settings):
    """Model:"""

    model: str = setting(
        AUTO,
        f"{', '.join(BUILT_IN)}, or module:function or file.py:function, where "
        "function(input_shape, num_classes) returns an uncompiled Keras model that gives logits. "
        "auto is --initial_model's own, else fixed_cnn for 28x28 grey images, cnn_1d for features "
        "of shape (steps, channels), and mlp for the rest.",
        role=Role.FILE,
    )
    initial_model: str | None = setting(
        None,
        "A Keras file or a run's folder whose weights to start from. The last layer starts anew "
        "if the classes differ.",
        role=Role.FILE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        place, _, function = self.model.rpartition(":")
        if self.model not in (AUTO, *BUILT_IN) and not (place and function):
            raise UserError(
                f"--model={self.model} must be one of {', '.join(BUILT_IN)}, or module:function, "
                "or file.py:function."
            )
