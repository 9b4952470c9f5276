"""Settles a run's schema: all that was not declared comes out of one release with noise.

Each choice has a default, and leaves it only when the votes are clear of their noise. How the
release is divided follows from the header, and then from its own earlier results.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from tff_adaptive.data import classes, features, kinds, naming, pixels, splits, text
from tff_adaptive.data.cells import Content
from tff_adaptive.data.release import Release
from tff_adaptive.data.rows import Rows
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.units import Units
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed
from tff_adaptive.targets import Target

# JSON has no header to count, so its cost is that of a table of this many columns.
_NOMINAL_COLUMNS = 20
# The noise that each part wants on a total, as a share of the units, and its most of the budget.
_NOISE = {"splits": 1 / 40, "inputs": 1 / 25, "keys": 1 / 50, "classes": 1 / 150}
_MOST = {"splits": 0.03, "inputs": 0.08, "keys": 0.15, "classes": 0.2}
_LEAST = 0.001
# A class comes out only if several times the noise in units have it, and there may be hundreds. So
# the classes also want at most this noise, in units or as a share of them, for this share at most.
_NOISE_FOR_NAMES, _RELATIVE_NOISE_FOR_NAMES, _MOST_FOR_NAMES = 4, 1 / 5000, 0.04


@dataclasses.dataclass(frozen=True)
class Given:
    """What is known before any cell is looked at.

    Attributes:
        earlier: The schema of a model that is trained on. Its inputs stay as they are.
        categorical: More columns that flags say hold categories.
    """

    rows: Rows
    units: Units
    settings: DataSettings
    earlier: Schema | None = None
    categorical: tuple[str, ...] = ()

    @property
    def is_text(self) -> bool:
        """Whether the header and the flags show that the inputs are text."""
        if self.earlier:
            return self.earlier.form == "text"
        rows = self.rows
        is_alone = len(rows.names) == 1 and not rows.is_packed
        is_named = is_alone and naming.has_role(rows.names[0], naming.TEXT)
        is_named &= self.settings.predicts is Target.CLASS
        return self.settings.names_text or bool(rows.vocabulary) or is_named

    @property
    def columns(self) -> int:
        """How many columns the header shows a table to have, or 0 if it shows something else."""
        rows = self.rows
        if self.earlier or self.is_text:
            return len(self.earlier.columns) if self.earlier else 0
        if not rows.is_packed:
            return _NOMINAL_COLUMNS if rows.is_open else len(rows.names)
        shape = pixels.example_shape(rows)
        is_flat = len(shape) < 2 or self.settings.as_table
        return math.prod(shape) if is_flat and not pixels.are_images(rows, self.settings) else 0

    def questions(self) -> dict[str, float]:
        """Returns how many totals each part of the release may take."""
        rows, settings = self.rows, self.settings
        inputs = 2 * (settings.predicts is Target.NUMBERS)
        if self.is_text:
            inputs = 0
        elif not rows.is_packed:
            inputs = 2 + (0 if self.earlier else self.columns or _NOMINAL_COLUMNS)
        elif not self.columns and not self.is_plain:
            inputs += pixels.QUESTIONS
        has_keys = rows.is_open and not (rows.is_packed or self.earlier or self.is_text)
        return {
            "splits": splits.questions(rows, settings),
            "inputs": inputs,
            "keys": _NOMINAL_COLUMNS * has_keys,
            "classes": classes.are_open(rows, settings),
        }

    @property
    def is_plain(self) -> bool:
        """Whether the inputs are bytes in our own layout, of which nothing is left to decide."""
        parts = self.rows.inputs[0].parts
        return self.rows.conventional and all(part.dtype == np.uint8 for part in parts)

    def shares(self, whole_noise: float) -> dict[str, float]:
        """Returns each part's share of the privacy budget.

        `whole_noise` is the deviation on a total of one release that would spend all of it.
        """
        noise, found = whole_noise / len(self.units), {}
        for name, count in self.questions().items():
            if count:
                found[name] = float(
                    np.clip(count * (noise / _NOISE[name]) ** 2, _LEAST, _MOST[name])
                )
        # Clients that hold arrays have many labels each, and so share even the rare ones.
        has_many = self.rows.is_packed and self.rows.clients and not self.settings.has_silos
        if "classes" in found and not has_many:
            wanted = max(_NOISE_FOR_NAMES, _RELATIVE_NOISE_FOR_NAMES * len(self.units))
            for_names = min((whole_noise / wanted) ** 2, _MOST_FOR_NAMES)
            found["classes"] = max(found["classes"], for_names)
        return found


def _parts(releases: Mapping[str, Release] | None) -> dict[str, Release]:
    """A part that was given no budget has nothing to ask, or takes its defaults."""
    return {
        **dict.fromkeys(_NOISE, Release(0 if releases is None else math.inf)),
        **(releases or {}),
    }


def inputs(given: Given, releases: Mapping[str, Release] | None = None) -> Schema:
    """Returns the part of `settle`'s schema that comes before the classes."""
    rows, units, settings, of = given.rows, given.units, given.settings, _parts(releases)
    schema = Schema(
        task=settings.task,
        label_columns=tuple(rows.labels),
        client_column=settings.client_column or rows.client_column,
        ignored_columns=settings.ignore_columns,
        basis="exact" if releases is None else "noised",
    ).with_flags(vars(settings))
    schema = splits.settle(schema, rows, units, settings, of["splits"])
    schema = _inputs(schema, given, of["inputs"], of["keys"])
    check_flags(schema, settings)
    if rows.is_open:  # Any record could have brought these names.
        named = (
            tuple(rows.labels) if settings.label_column or schema.predicts is Target.NUMBERS else ()
        )
        schema = dataclasses.replace(schema, label_columns=named)
    return schema


def settle(given: Given, releases: Mapping[str, Release] | None = None) -> Schema:
    """Returns the schema, but for its categories and scales. Without `releases` it is exact."""
    settings, earlier, of_classes = given.settings, given.earlier, _parts(releases)["classes"]
    schema = inputs(given, releases)
    if not earlier or earlier.task != schema.task or not classes.are_open(given.rows, settings):
        return classes.settle(schema, given.rows, given.units, settings, of_classes)
    # An earlier model keeps its classes if the data shows no others.
    kept = dataclasses.replace(
        schema, classes=earlier.classes, numbered_labels=earlier.numbered_labels
    )
    is_exact = earlier.basis == "exact"
    try:
        found = classes.settle(schema, given.rows, given.units, settings, of_classes)
    except classes.TooFewUnits:
        return dataclasses.replace(kept, basis="exact") if is_exact else kept
    may_keep = not is_exact or releases is None
    return kept if may_keep and set(found.classes) <= set(earlier.classes) else found


def _inputs(schema: Schema, given: Given, release: Release, of_keys: Release) -> Schema:
    rows, units, settings, earlier = given.rows, given.units, given.settings, given.earlier
    count = max(1, given.questions()["inputs"])
    if earlier and earlier.form != "text":
        return _inherited(schema, earlier, given, release)
    # A key of JSON has passed no threshold, so its name is not stored.
    first = None if rows.is_open or not rows.names else rows.names[0]
    if earlier and earlier.tokenizer and settings.vocabulary == "characters":
        return with_inputs_of(text.with_column(schema, first, settings), earlier)
    if given.is_text:
        return text.settle(schema, rows, first, settings)
    if rows.is_packed:
        of_pixels = release.part("pixels", min(1, pixels.QUESTIONS / count))
        are_images = pixels.are_images(rows, settings)
        if are_images is None:
            are_images = given.is_plain or pixels.look_like_images(
                rows, units, of_pixels.part("form", 1 / pixels.QUESTIONS)
            )
        if are_images:
            schema = pixels.settle(schema, rows, units, settings, of_pixels)
        elif not given.columns:
            schema = dataclasses.replace(schema, form="array", shape=pixels.example_shape(rows))
        else:
            own = features.column_names(rows)
            schema = _table(schema, given, own, [Content.NUMBER] * len(own))
    else:
        chosen = list(range(len(rows.names)))
        if rows.is_open:
            named = kinds.declared(rows.names, _categorical(given), "categorical_columns")
            chosen = kinds.keys(rows, units, of_keys, named)
        chosen = [
            i for i in chosen if not (schema.own_splits and rows.names[i] == rows.unsure_split)
        ]
        names, share = [rows.names[i] for i in chosen], (1 - 2 / count) / max(1, len(chosen))
        found = [
            kinds.vote(rows.inputs[i], units, release.part(f"column {n}", share))
            for n, i in enumerate(chosen)
        ]
        if (name := kinds.text_column(names, found, settings)) is not None:
            return text.settle(schema, rows, name, settings)
        schema = _table(schema, given, names, found)
    return kinds.styles(schema, rows, units, settings, release.part("styles", min(1, 2 / count)))


def _categorical(given: Given) -> list[str]:
    return [*given.settings.categorical_columns, *given.categorical]


def _table(schema: Schema, given: Given, names: Sequence[str], found: Sequence[Content]) -> Schema:
    rows = given.rows
    coded = kinds.declared(names, _categorical(given), "categorical_columns") | rows.categorical
    columns = kinds.as_columns(names, found, coded)
    if not columns:
        raise UserError(
            f"{rows.source} has no column left for features"
            + (
                ": too few units share its keys for them to be found privately. Declare them with "
                "--schema=FILE, after `dataset.py schema DATA FILE`."
                if rows.is_open and schema.basis == "noised"
                else f": {listed(rows.names)}."
            )
        )
    return dataclasses.replace(schema, columns=columns, shape=(len(columns),))


def with_inputs_of(schema: Schema, earlier: Schema) -> Schema:
    """Returns the schema with the inputs that an earlier model takes."""
    kept = ("form", "shape", "columns", "decimal_mark", "date_order", "marks_gaps", "images")
    kept += ("feature_offset", "feature_scale", "vocabulary", "tokenizer")  # type: ignore[assignment]
    return dataclasses.replace(schema, **{name: getattr(earlier, name) for name in kept})


def with_decimal_mark(schema: Schema, rows: Rows, units: Units, settings: DataSettings) -> Schema:
    """Returns the schema with the mark that these rows show, if it has none of its own."""
    if schema.decimal_mark != "auto":
        return schema
    flags = dataclasses.replace(settings, date_order=schema.date_order)
    usual = dataclasses.replace(schema, decimal_mark="point")
    return kinds.styles(usual, rows, units, flags, Release())


def _inherited(schema: Schema, earlier: Schema, given: Given, release: Release) -> Schema:
    """An earlier model's inputs are read as they were for it, unless flags say otherwise."""
    rows, settings = given.rows, given.settings
    schema = with_inputs_of(schema, earlier)
    images = earlier.images
    # Data in our own layout says nothing of how other files store their images.
    if images and rows.is_packed and (images.conventional or images.inverted is None):
        return pixels.settle(schema, rows, given.units, settings, release)
    return schema.with_flags(vars(settings))


def check_flags(schema: Schema, settings: DataSettings) -> None:
    """Refuses flags that are for another form of data."""
    if schema.images and (settings.feature_offset or settings.feature_scale):
        raise UserError(
            "--feature_offset and --feature_scale are for tables, and these are images. Use "
            "--pixel_range, or --image_shape=none to read them as a table."
        )
    for flag in ("pixel_range", "polarity", "orientation"):
        if schema.form in ("table", "array") and getattr(settings, flag) not in (
            (),
            "auto",
            "keep",
        ):
            raise UserError(
                f"--{flag} is for images, and this is a table. Leave it out, or give "
                "--image_shape to read the rows as images."
            )
