"""The settings that choose a model."""

import dataclasses

from tff_adaptive import hub
from tff_adaptive.errors import UserError
from tff_adaptive.settings import Role, Settings, only_with, setting
from tff_adaptive.user_code import names_a_function

AUTO = "auto"
FOR_TABLES = "additive"
ADDITIVE = (FOR_TABLES, "uncentred_additive")
# The expected squared norm of `additive`'s inputs, beside a 1 for its bias. Classes can be far from
# balanced, so their bias is learned first. A regression's targets are centred already, and a bias
# that is learned from clipped updates would drift from their mean to their median.
SQUARED_NORM_FOR_LOGITS, SQUARED_NORM_FOR_VALUES = 6, 50
FOR_TEXT = ("ngram", "large_ngram", "lstm")
FOR_IMAGES = ("fixed_cnn", "small_cnn", "normalized_cnn", "cnn", "colour_cnn")
BUILT_IN = (*FOR_IMAGES, "cnn_1d", "mlp", "uncentred_mlp", *ADDITIVE, *FOR_TEXT)
# The norm of what a pretrained encoder hands to its head.
NORM_OF_ENCODINGS = 4.0


@dataclasses.dataclass(frozen=True)
class ModelSettings(Settings):
    """Model:"""

    model: str = setting(
        AUTO,
        f"{', '.join(BUILT_IN)}; hf:NAME, a pretrained encoder from Hugging Face or a "
        "folder, with a new head; or module:function or file.py:function, where "
        "function(input_shape, num_classes) returns an uncompiled Keras model. auto is "
        "--initial_model's own, else fixed_cnn for 28x28 grey images, colour_cnn for colour "
        "images, cnn_1d for features of shape (steps, channels), ngram for text, additive for a "
        "table that is scaled privately, has categories or is not classified, and mlp for the "
        "rest.",
        role=Role.FILE,
    )
    lora_rank: int = setting(
        0,
        "With --model=hf:NAME, also train adapters of this rank in its attention layers.",
        at_least=0,
        at_most=256,
    )
    initial_model: str | None = setting(
        None,
        "A Keras file, a SavedModel or a run's folder whose weights to start from. The last "
        "layer starts anew if the classes differ.",
        role=Role.FILE,
    )
    initial_model_clients: str = setting(
        "same",
        "Whether --initial_model was trained on these people (same), so that its runs' epsilon is "
        "composed with this one's, or only on others.",
        choices=("same", "other"),
        role=Role.OUTPUT,
        tunable=False,
        needs=[only_with("initial_model")],
    )
    loss: str | None = setting(
        None,
        "The name of a Keras loss, or file.py:function for a function(labels, logits) or one that "
        "returns a Keras loss. By default the task's own.",
        role=Role.FILE,
    )
    metrics: tuple[str, ...] = setting(
        (),
        "More metrics to report, each written like --loss.",
        role=Role.OUTPUT,
    )

    @property
    def starts_from_these_clients(self) -> bool:
        return self.initial_model_clients == "same"

    def __post_init__(self) -> None:
        super().__post_init__()
        if hub.names_an_encoder(self.model):
            return
        if self.lora_rank:
            raise UserError(f"--lora_rank={self.lora_rank} needs --model=hf:NAME.")
        if self.model not in (AUTO, *BUILT_IN) and not names_a_function(self.model):
            raise UserError(
                f"--model={self.model} must be one of {', '.join(BUILT_IN)}, or hf:NAME, "
                "module:function or file.py:function."
            )
