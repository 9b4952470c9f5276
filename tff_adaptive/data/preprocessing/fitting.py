"""Completes a schema with its scales and categories, from flags or from the training split."""

import dataclasses
import math

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.features import category_name
from tff_adaptive.data.population import Population
from tff_adaptive.data.preprocessing import scales
from tff_adaptive.data.preprocessing.settings import PreprocessingSettings
from tff_adaptive.data.release import Release
from tff_adaptive.data.schema import Schema
from tff_adaptive.errors import UserError
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import listed
from tff_adaptive.targets import Target

# A scaled value is cut off this many spreads from the centre.
LIMIT = 5.0
# A unit names at most this many categories of a column: its own commonest.
PER_UNIT = 16
# Each category is an input of the model, and adds to the noise that training must overcome.
MOST_PER_COLUMN = 200
# Scales come out well once a column's noise is this small beside the number of units.
_NOISE_PER_UNIT = 1 / 80
# The threshold should let through a category that about this share of the units have.
_RAREST = 0.03
_SHARES_FOR_SCALES, _SHARES_FOR_CATEGORIES = (0.03, 0.3), (0.02, 0.2)


@dataclasses.dataclass(frozen=True)
class Unknowns:
    """The positions of the columns whose scales or categories are left to learn.

    Attributes:
        targets: The number of targets whose scales are.
    """

    scaled: tuple[int, ...] = ()
    categorical: tuple[int, ...] = ()
    targets: int = 0

    @staticmethod
    def of(schema: Schema, scaling: bool, is_inherited: bool) -> "Unknowns":
        """A model that is trained on keeps its columns as they are."""
        columns = () if is_inherited else tuple(enumerate(schema.columns))
        return Unknowns(
            tuple(i for i, c in columns if scaling and not c.is_categorical and c.spread is None),
            tuple(i for i, c in columns if c.is_categorical and c.categories is None),
            len(schema.classes)
            * (scaling and schema.predicts is Target.NUMBERS and not schema.target_scale),
        )

    @staticmethod
    def expected(columns: int, scaled: bool, words: bool, targets: int) -> "Unknowns":
        """What to budget for, before the kinds of a header's columns are known."""
        categorical = range(math.ceil(columns / 3) * words)
        return Unknowns(tuple(range(columns * scaled)), tuple(categorical), targets)

    @property
    def is_empty(self) -> bool:
        return not (self.scaled or self.categorical or self.targets)

    @property
    def weights(self) -> list[float]:
        """A wrong scale spoils one feature of many, but all of a target."""
        return [1.0] * len(self.scaled) + [max(2, len(self.scaled) / 6)] * self.targets

    def shares(self, whole_noise: float, units: int) -> tuple[float, float]:
        """Returns the shares of the budget for scales and for categories.

        `whole_noise` is the deviation on a total of one release that would spend all of it.
        """
        for_scales = sum(self.weights) * (whole_noise / (_NOISE_PER_UNIT * units)) ** 2
        # The threshold is about 5.5 standard deviations, and a unit has a few of each column's.
        total = _RAREST * units / math.sqrt(3 * len(self.categorical) or 1)
        for_categories = (5.5 * whole_noise / total) ** 2
        return (
            float(np.clip(for_scales, *_SHARES_FOR_SCALES)) * bool(self.weights),
            float(np.clip(for_categories, *_SHARES_FOR_CATEGORIES)) * bool(self.categorical),
        )


def with_flags(
    schema: Schema, settings: PreprocessingSettings, scaling: bool, is_inherited: bool
) -> Schema:
    """Returns the schema with the lists, markers and targets' scales that the flags give."""
    if schema.form == "table" and not is_inherited:
        columns, names = list(schema.columns), [column.name for column in schema.columns]
        for name, given in settings.lists.items():
            i = naming.position(names, name, "categories", "the list of features")
            own = tuple(name for name in dict.fromkeys(map(category_name, given)) if name)
            columns[i] = dataclasses.replace(columns[i], kind="category", categories=own)
        marks = scaling if schema.marks_gaps is None else schema.marks_gaps
        marks = settings.gap_markers == "all" if settings.gap_markers else marks
        schema = dataclasses.replace(schema, columns=tuple(columns), marks_gaps=marks)
    if schema.predicts is Target.NUMBERS and (settings.target_offset or settings.target_scale):
        offset = _for_each_target(settings, "target_offset", len(schema.classes), 0.0)
        scale = _for_each_target(settings, "target_scale", len(schema.classes), 1.0)
        schema = dataclasses.replace(schema, target_offset=offset, target_scale=scale)
    return schema


def _for_each_target(
    settings: PreprocessingSettings, flag: str, count: int, default: float
) -> tuple[float, ...]:
    values = settings.numbers(flag) or [default]
    if len(values) not in (1, count):
        raise UserError(
            f"--{flag} has {len(values)} numbers for {count} targets. Give one, or one for each."
        )
    return tuple(values * (count // len(values)))


def owners(population: Population) -> tuple[np.ndarray, np.ndarray]:
    """Returns the unit of each training row, and the client of each unit."""
    train, clients = population.train, np.arange(len(population.train))
    if train.units is None or population.num_units is None:
        return np.repeat(clients, train.sizes), clients
    firsts = np.cumsum(population.num_units) - population.num_units
    return np.repeat(firsts, train.sizes) + train.units, np.repeat(clients, population.num_units)


def with_scales(
    schema: Schema, unknowns: Unknowns, population: Population, release: Release
) -> tuple[Schema, list[str]]:
    """Returns the schema with the unknown scales, and sentences on them."""
    if not unknowns.weights:
        return schema, []
    train, columns = population.train, list(schema.columns)
    values = [train.x[:, i] for i in unknowns.scaled]
    values += [train.y[:, i] for i in range(unknowns.targets)]
    found = scales.estimate(values, owners(population)[0], unknowns.weights, release)
    names = [*(columns[i].name for i in unknowns.scaled), *schema.classes[: unknowns.targets]]
    used = [each or scales.Scale() for each in found]
    for i, each in zip(unknowns.scaled, used, strict=False):
        columns[i] = dataclasses.replace(columns[i], **vars(each), limit=LIMIT)
    if targets := used[len(unknowns.scaled) :]:
        offset, scale = zip(*map(dataclasses.astuple, targets), strict=True)
        schema = dataclasses.replace(schema, target_offset=offset, target_scale=scale)
    hidden = [name for name, each in zip(names, found, strict=True) if not each]
    return dataclasses.replace(schema, columns=tuple(columns)), _scale_notes(unknowns, hidden)


def _scale_notes(unknowns: Unknowns, hidden: list[str]) -> list[str]:
    what = " and ".join(["features"] * bool(unknowns.scaled) + ["targets"] * bool(unknowns.targets))
    notes = [f"The {what} were centred and scaled by estimates from the training split."]
    if hidden:
        notes.append(
            f"The noise hid the scale of {listed(hidden)}, so these stay unscaled, and features "
            f"among them are cut off at {LIMIT:g}. If their values are far from 1, give public "
            "constants (--feature_scale, --target_scale) or raise --preprocessing_share."
        )
    return notes


def with_categories(
    schema: Schema,
    unknowns: Unknowns,
    population: Population,
    release: Release,
    most: int | None = MOST_PER_COLUMN,
) -> tuple[Schema, list[str]]:
    """Returns the schema with the categories that enough units hold, and a sentence on them."""
    if not unknowns.categorical:
        return schema, []
    units, columns = owners(population)[0], list(schema.columns)
    codes = [np.nan_to_num(population.train.x[:, i], nan=-1) for i in unknowns.categorical]
    chosen = release.names([(units, each.astype(np.int64)) for each in codes], PER_UNIT)
    for i, own in zip(unknowns.categorical, chosen, strict=True):
        names = tuple(population.categories[i][code] for code in np.sort(own[:most]))
        columns[i] = dataclasses.replace(columns[i], categories=names)
    schema = dataclasses.replace(schema, columns=tuple(columns))
    advice = "Declare public ones with --categories or --schema"
    if not any(column.categories != () for column in columns):
        raise UserError(f"Too few units share any category for the model to have inputs. {advice}.")
    if empty := [columns[i].name for i in unknowns.categorical if not columns[i].categories]:
        warn(
            f"Too few units share any value of {listed(empty)}, which therefore gives the model "
            f"nothing. {advice}; or, for free text, give --text_column."
        )
    counts = [
        f"{len(columns[i].categories or ())} in {columns[i].name!r}" for i in unknowns.categorical
    ]
    return schema, [
        f"The model knows the categories that enough units have: {', '.join(counts[:30])}"
        f"{' and more' * (len(counts) > 30)}. It does not tell the others apart."
    ]
