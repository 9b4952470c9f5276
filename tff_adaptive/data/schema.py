"""The record of how raw data becomes a model's inputs and targets.

It is settled once for a run and stored in its model. Every other command applies it.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from tff_adaptive import limits, records
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed
from tff_adaptive.targets import TARGETS, ForATask, Target
from tff_adaptive.tokens import MARKS

Form = Literal["table", "array", "images", "text"]
Kind = Literal["number", "date", "category", "code"]
Basis = Literal["declared", "noised", "exact"]


@dataclasses.dataclass(frozen=True)
class Column:
    """One column of a table's features.

    A number, or a date in days since 1970, becomes `(value - centre) / spread`, cut off at `limit`,
    and 0 in a gap. A category becomes an input of 0 or 1 for each of `categories`, so any other is
    0 in all of them. A code is a category that is named by its value, so that 1.10 is 1.1.
    `spread` and `categories` are None while they are not known.
    """

    name: str
    kind: Kind = "number"
    categories: tuple[str, ...] | None = None
    centre: float = 0.0
    spread: float | None = None
    limit: float | None = None

    def __post_init__(self) -> None:
        if self.spread is not None and not 0 < self.spread < math.inf:
            raise UserError(f"The spread of {self.name!r} is {self.spread}. It must be above 0.")
        if self.categories is not None and not self.is_categorical:
            raise UserError(f"{self.name!r} has categories, so its kind must be category.")

    @property
    def is_categorical(self) -> bool:
        return self.kind in ("category", "code")


@dataclasses.dataclass(frozen=True)
class Images:
    """How the images of a run's data are stored.

    Attributes:
        black, white: The pixel values that become 0 and 255.
        inverted: Whether they are inverted. With None, each is if its own corners are black.
        orientation: As `--orientation`. With auto, a file's format decides.
        conventional: Whether they came in our own layout, whose background is white.
    """

    black: float = 0.0
    white: float = 255.0
    inverted: bool | None = False
    orientation: Literal["auto", "keep", "transpose"] = "auto"
    conventional: bool = False

    def __post_init__(self) -> None:
        if not self.black < self.white:
            raise UserError(f"black is {self.black:g}, and must be below white, {self.white:g}.")


@dataclasses.dataclass(frozen=True)
class Schema(ForATask):
    """How raw data becomes a model's inputs and targets.

    Attributes:
        shape: That of one example before a table is encoded.
        classes: What the model's outputs stand for: classes, labels or a regression's targets.
        numbered_labels: Whether a label that is a number may be a position in `classes`.
        label_columns, client_column, text_column, ignored_columns: The columns of those roles.
        decimal_mark: auto, where a model did not store its own, leaves it to each file.
        feature_offset, feature_scale: As the flags of those names. They come before `centre`.
        marks_gaps: Whether each column is followed by an input that is 1 in its gaps.
        target_offset, target_scale: The model predicts `(target - offset) / scale`.
        tokenizer: In place of a vocabulary, the JSON of a pretrained encoder's own tokenizer.
        own_splits: The splits that come with the data, if it marks any. The others are made.
            Without train, its marks are ignored.
        single_rows: Whether a client with one row may be held out, by a draw of its own.
        placeholders: Whether a client with nothing to train on still counts in the population.
        basis: Where all this came from: the user, a release with noise, or the data as it is.
    """

    task: str = "classification"
    form: Form = "table"
    shape: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    numbered_labels: bool = False
    label_columns: tuple[str, ...] = ()
    client_column: str | None = None
    text_column: str | None = None
    ignored_columns: tuple[str, ...] = ()
    columns: tuple[Column, ...] = ()
    decimal_mark: Literal["point", "comma", "auto"] = "point"
    date_order: Literal["month", "day"] = "month"
    feature_offset: tuple[str, ...] = ()
    feature_scale: tuple[str, ...] = ()
    marks_gaps: bool | None = None
    target_offset: tuple[float, ...] = ()
    target_scale: tuple[float, ...] = ()
    images: Images | None = None
    vocabulary: tuple[str, ...] = ()
    tokenizer: str | None = dataclasses.field(default=None, repr=False)
    own_splits: tuple[Literal["train", "test", "validation"], ...] = ("train", "test")
    single_rows: bool = False
    placeholders: bool = False
    basis: Basis = "exact"

    @staticmethod
    def from_json(stored: Any, source: object = "The schema") -> "Schema":
        """Reads what `to_json` gave, or what a user made of it."""
        schema = records.from_json(Schema, stored, source)
        if schema.form == "table":
            schema = dataclasses.replace(schema, shape=(len(schema.columns),))
        if fault := schema._fault():
            raise UserError(f"{source}: {fault}.")
        return schema

    @staticmethod
    def read(path: str) -> "Schema":
        """Returns the schema that a user declares in a file."""
        source = f"--schema={path}"
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(
                f"{source} cannot be read: {error}. Give public, or a file that "
                "`dataset.py schema` wrote."
            ) from None
        schema = Schema.from_json(stored, source)
        if schema.decimal_mark == "auto":
            raise UserError(f"{source}: decimal_mark must be point or comma.")
        return dataclasses.replace(schema, basis="declared")

    def to_json(self) -> dict[str, Any]:
        """Returns the fields that are not at their defaults, and each column's kind."""
        found = {"task": self.task, "form": self.form} | _set_fields(self)
        if self.columns:
            found["columns"] = [
                {"name": each.name, "kind": each.kind} | _set_fields(each) for each in self.columns
            ]
            found.pop("shape", None)
        if self.images:
            found["images"] = dataclasses.asdict(self.images)
        return found

    def _fault(self) -> str | None:
        if self.task not in TARGETS:
            return f"task must be one of {', '.join(TARGETS)}, and is {self.task!r}"
        if self.columns and self.form != "table":
            return "columns go with the form table"
        if not self.shape or min(self.shape) < 1:
            return "it needs columns" if self.form == "table" else "it needs a shape"
        if math.prod(self.shape) > limits.VALUES_PER_EXAMPLE:
            return f"an example may have {limits.VALUES_PER_EXAMPLE:,} values at most"
        if (self.form == "images") != (self.images is not None and len(self.shape) == 3):
            return "the form images goes with images and a shape of height, width and channels"
        if (self.form == "text") != (
            self.vocabulary[: len(MARKS)] == MARKS or bool(self.tokenizer)
        ):
            return f"the form text goes with a vocabulary that begins with {', '.join(MARKS)}"
        if not self.outputs or len(set(self.outputs)) < len(self.outputs):
            return f"classes must be different names, and are {listed(self.classes) or 'missing'}"
        if {len(self.target_offset), len(self.target_scale)} not in ({0}, {len(self.classes)}):
            return "target_offset and target_scale must both have a number for each target"
        return "target_scale must be above 0" if min(self.target_scale, default=1) <= 0 else None

    @property
    def outputs(self) -> tuple[str, ...]:
        """What each of the model's outputs stands for."""
        return self.vocabulary if self.predicts is Target.NEXT_TOKEN else self.classes

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of a table's columns, unless they only have positions."""
        names = tuple(column.name for column in self.columns)
        return () if names == positions(len(names)) else names

    @property
    def is_encoded(self) -> bool:
        """Whether the model's inputs are other than the columns as they were read."""
        return bool(self.marks_gaps) or any(
            each.is_categorical or each.centre or each.spread or each.limit for each in self.columns
        )

    @property
    def input_names(self) -> tuple[str, ...]:
        """What each of the model's inputs is, such as `age`, `age[gap]` or `town=Leeds`."""
        if not self.is_encoded:
            return self.feature_names
        names = []
        for column in self.columns:
            own = [f"={name}" for name in column.categories or ()]
            own = own if column.is_categorical else [""]
            names += [column.name + end for end in own + ["[gap]"] * bool(self.marks_gaps)]
        return tuple(names)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example as the model gets it."""
        if self.images and self.images.orientation == "transpose":
            return self.shape[1], self.shape[0], self.shape[2]
        return (len(self.input_names),) if self.is_encoded else self.shape

    def with_flags(self, flags: Mapping[str, Any]) -> "Schema":
        """Returns the schema for data that these flags say is stored in another way."""
        changes = {
            name: flags[name]
            for name in ("decimal_mark", "date_order", "feature_offset", "feature_scale")
            if flags[name] and flags[name] != "auto"
        }
        if images := self.images:
            if flags["pixel_range"]:
                black, white = map(float, flags["pixel_range"])
                images = dataclasses.replace(images, black=black, white=white)
            if flags["polarity"] != "auto":
                inverted = flags["polarity"] == "invert"
                images = dataclasses.replace(images, inverted=inverted)
            if flags["orientation"] != "auto":
                images = dataclasses.replace(images, orientation=flags["orientation"])
        return dataclasses.replace(self, **changes, images=images)


def positions(count: int) -> tuple[str, ...]:
    """Returns the names of columns that have none."""
    return tuple(str(i + 1) for i in range(count))


def _set_fields(record: Any) -> dict[str, Any]:
    values = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {field.name: value for field, value in values if value != field.default}
