"""Completes a schema with its scales and categories, from flags or from the training split."""

import dataclasses
import math

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.classes import TooFewUnits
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
# The spread of a column whose scale the noise hid. Each of its values becomes 0.
HIDDEN = 1e30
# A unit names at most this many categories of a column: its own commonest.
PER_UNIT = 64
# Each category is an input of the model, and takes memory in every row.
MOST_PER_COLUMN = 500
# By `scales.clarity_of`, a column's scale is a guess below the first of these, seldom wrong from
# the second, and exact enough for a column that is mostly 0 from the third.
_LEAST_CLARITY, _FAIR_CLARITY, _GOOD_CLARITY = 7, 16, 80
# A wrong scale spoils one feature of many, but all of a target.
_LEAST_FOR_TARGETS, _FAIR_FOR_TARGETS = 12, 30
# Shares of the budget: the least for a part, the most for what is only better with more, and the
# most for scales that need it. Classes leave more to the rounds, which must find their balance.
_LEAST_SHARE, _USUAL_SHARE, _MOST_WITH_CLASSES, _MOST_WITH_TARGETS = 0.02, 0.2, 0.4, 0.75
# The threshold should let through a category that about this share of the units have.
_RAREST = 0.03
# With this much clarity for each column, training can spare half of the budget for rarer ones.
_AMPLE = 400
DECLARE_SCALES = (
    "Public values cost nothing: write a file with `dataset.py schema DATA FILE`, add each "
    "column's typical `centre` and `spread`, and give --schema=FILE."
)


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
    def has_scales(self) -> bool:
        return bool(self.scaled or self.targets)

    def shares(self, whole_noise: float, units: int) -> tuple[float, float]:
        """Returns the shares of the budget for scales and for categories.

        `whole_noise` is the deviation on a total of one release that would spend all of it. A part
        that even its largest share could not pay for gets the least.
        """
        clarity, features = scales.clarity_of(1, whole_noise, units), len(self.scaled)
        most = _MOST_WITH_TARGETS if self.targets else _MOST_WITH_CLASSES
        features *= features * (_LEAST_CLARITY / clarity) ** 2 < most
        good = (features + 2 * self.targets) * (_GOOD_CLARITY / clarity) ** 2
        fair = (features * _FAIR_CLARITY**2 + self.targets * _FAIR_FOR_TARGETS**2) / clarity**2
        for_scales = max(_LEAST_SHARE, min(good, _USUAL_SHARE), min(fair, most))

        # The threshold is about 5.5 standard deviations, and a unit has a few of each column's.
        for_all = 3 * len(self.categorical) * (5.5 / clarity) ** 2
        usual = min(for_all / _RAREST**2, _USUAL_SHARE) * (for_all < _USUAL_SHARE)
        spare = 0.5 * min(1, clarity / max(features, len(self.categorical), 1) / _AMPLE)
        for_categories = max(_LEAST_SHARE, usual, spare)
        return for_scales * self.has_scales, for_categories * bool(self.categorical)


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
    if not unknowns.has_scales:
        return schema, []
    (of_row, units), count = owners(population), len(unknowns.scaled)
    left, targets = 1.0, unknowns.targets
    if targets:
        schema, left = _with_target_scales(schema, count, population, release)
    found: list[scales.Scale | None] = [None] * count
    if count and _clarity(count, left, release, len(units)) >= _LEAST_CLARITY:
        values = [population.train.x[:, i] for i in unknowns.scaled]
        found = scales.estimate(values, of_row, release.part("features", left), len(units))
    columns = list(schema.columns)
    for i, each in zip(unknowns.scaled, found, strict=True):
        own = each or scales.Scale(spread=HIDDEN)
        columns[i] = dataclasses.replace(columns[i], **vars(own), limit=LIMIT)
    schema = dataclasses.replace(schema, columns=tuple(columns))
    what = " and ".join(["features"] * any(found) + ["targets"] * bool(targets))
    notes = [f"The {what} were centred and scaled by estimates from the training split."]
    missing = [column.name for column in columns if column.spread == HIDDEN]
    lost = f"No scale was found for {listed(missing)}, which the model therefore ignores."
    if not all(found):
        warn(f"{lost} Too few units have values for this budget. {DECLARE_SCALES}")
    return schema, notes * bool(what) + [lost] * (not all(found))


def _with_target_scales(
    schema: Schema, features: int, population: Population, release: Release
) -> tuple[Schema, float]:
    """Also returns the share of the release that is left for so many features."""
    (of_row, units), values = owners(population), list(population.train.y.T)
    clarity = _clarity(len(values), 1, release, len(units))
    share = max((_FAIR_FOR_TARGETS / clarity) ** 2, 2 * len(values) / (2 * len(values) + features))
    if share >= 1 or _clarity(features, 1 - share, release, len(units)) < _LEAST_CLARITY:
        share = 1.0
    # A target that is mostly 0 may need more than its share, at the features' cost.
    attempts, left = [share, 0.8 * (1 - share)][: 1 + (share < 0.4)], 1.0
    for number, share in enumerate(attempts if clarity >= _LEAST_FOR_TARGETS else ()):
        part, left = release.part(f"targets {number}", share), left - share
        found = scales.estimate(values, of_row, part, len(units), strict=True)
        if len(known := [dataclasses.astuple(each) for each in found if each]) == len(values):
            offset, scale = zip(*known, strict=True)
            return dataclasses.replace(schema, target_offset=offset, target_scale=scale), left
    raise TooFewUnits(
        f"Among {len(units):,} units, the noise at this budget hides the scale of "
        f"{listed(schema.classes)}. Give a typical value and spread that are public, with "
        "--target_offset and --target_scale, or raise --epsilon."
    )


def _clarity(columns: int, share: float, release: Release, units: int) -> float:
    return scales.clarity_of(columns, release.deviation, units) * math.sqrt(share)


def hidden(schema: Schema) -> list[str]:
    """Returns the columns that the model ignores, for want of a scale or categories."""
    return [c.name for c in schema.columns if c.spread == HIDDEN or c.categories == ()]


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
