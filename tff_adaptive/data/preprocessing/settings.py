"""The flags that say how a table's columns become a model's inputs."""

import dataclasses
import math

from tff_adaptive.errors import UserError
from tff_adaptive.settings import Settings, not_with, only_with, setting

_REGRESSION = only_with("task", "regression")


@dataclasses.dataclass(frozen=True)
class PreprocessingSettings(Settings):
    """Preprocessing of tables and targets:"""

    feature_scaling: str | None = setting(
        None,
        "private centres and scales a table's numbers and a regression's targets, and charges that "
        "to epsilon. It is the default for a built-in model, unless --feature_offset or "
        "--feature_scale is given or --noise_at is not the server.",
        choices=("private", "none"),
    )
    gap_markers: str | None = setting(
        None,
        "all gives every column a second input that marks its gaps. It is the default with private "
        "scaling.",
        choices=("all", "none"),
    )
    categories: tuple[str, ...] = setting(
        (),
        "Public lists of categories, each written COLUMN=a|b|c. They cost no privacy. Other "
        "columns keep the categories that enough clients have.",
    )
    target_offset: tuple[str, ...] = setting(
        (),
        "A public constant to subtract from a regression's targets, or one for each.",
        needs=[_REGRESSION],
    )
    target_scale: tuple[str, ...] = setting(
        (),
        "A public constant to divide the targets by, after --target_offset, or one for each.",
        needs=[_REGRESSION],
    )
    preprocessing_share: float | None = setting(
        None,
        "The share of the privacy budget for private scaling and categories. By default it is from "
        "2% to 80%, by the columns, the population and epsilon.",
        at_least=1e-4,
        at_most=0.9,
        needs=[not_with("noise_multiplier", 0)],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # Reading these checks them, so that a bad flag is refused before any file is opened.
        _ = self.lists, self.numbers("target_offset")
        if any(value <= 0 for value in self.numbers("target_scale")):
            raise UserError(f"--target_scale={','.join(self.target_scale)} must be above 0.")

    @property
    def lists(self) -> dict[str, list[str]]:
        """`--categories` by column."""
        found: dict[str, list[str]] = {}
        for item in self.categories:
            column, _, names = item.partition("=")
            if not (column.strip() and names.strip()):
                raise UserError(
                    f"--categories has {item!r}. Write each list as COLUMN=a|b|c, with commas "
                    "between the lists, and put the flag in quotes."
                )
            found.setdefault(column.strip(), []).extend(names.split("|"))
        return found

    def numbers(self, flag: str) -> list[float]:
        """Returns `--target_offset` or `--target_scale`."""
        words = getattr(self, flag)
        try:
            values = [float(word) for word in words]
        except ValueError:
            values = [math.nan]
        if not all(map(math.isfinite, values)):
            raise UserError(f"--{flag}={','.join(words)} must be finite numbers.")
        return values
