"""Decides what must be learned from a table, what that may cost, and then learns it."""

import dataclasses
import math

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.population import Population
from tff_adaptive.data.words import category_name
from tff_adaptive.errors import UserError
from tff_adaptive.preprocessing import categories, scales
from tff_adaptive.preprocessing.encoding import LIMIT, Column, Encoding, is_table
from tff_adaptive.preprocessing.release import Release
from tff_adaptive.preprocessing.settings import PreprocessingSettings
from tff_adaptive.tables.names import listed

# Scales come out well once a column's noise is this small beside the number of clients.
_NOISE_PER_CLIENT = 1 / 80
# The threshold should let through a category that about this share of the clients have.
_RAREST = 0.03
_SHARES_FOR_SCALES, _SHARES_FOR_CATEGORIES = (0.03, 0.3), (0.02, 0.2)


@dataclasses.dataclass(frozen=True)
class Unknowns:
    """What is left to learn. It follows from the flags and the columns' names and kinds alone.

    Attributes:
      known: The encoding, as far as it is public.
      scaled, categorical: The positions of the columns whose scales or categories are unknown.
      targets: The number of targets whose scales are unknown.
    """

    known: Encoding
    scaled: tuple[int, ...] = ()
    categorical: tuple[int, ...] = ()
    targets: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.scaled or self.categorical or self.targets)

    @property
    def weights(self) -> list[float]:
        """A wrong scale spoils one feature of many, but all of a target."""
        return [1.0] * len(self.scaled) + [max(2, len(self.scaled) / 6)] * self.targets

    def shares(self, whole_noise: float, clients: int) -> tuple[float, float]:
        """Returns the shares of the budget for scales and for categories.

        `whole_noise` is the noise multiplier of one release that would spend all of it.
        """
        for_scales = sum(self.weights) * (whole_noise / (_NOISE_PER_CLIENT * clients)) ** 2
        # The threshold is about 5.5 standard deviations, and a client has a few of each column's.
        total = _RAREST * clients / math.sqrt(3 * len(self.categorical) or 1)
        for_categories = (5.5 * whole_noise / total) ** 2
        return (
            float(np.clip(for_scales, *_SHARES_FOR_SCALES)) * bool(self.weights),
            float(np.clip(for_categories, *_SHARES_FOR_CATEGORIES)) * bool(self.categorical),
        )


def to_learn(
    population: Population,
    settings: PreprocessingSettings,
    scaling: bool,
    inherited: Encoding | None = None,
) -> Unknowns:
    """Returns what the flags leave open. A model that is trained on has `inherited` columns."""
    known, scaled, categorical = inherited or Encoding(), [], []
    if inherited is None and is_table(population):
        names = population.feature_names or [str(i + 1) for i in range(population.input_shape[0])]
        lists = _given_lists(population, list(names), settings)
        marks = settings.gap_markers == "all" if settings.gap_markers else scaling
        if scaling or marks or population.categories:
            columns = (Column(name, categories=lists.get(i)) for i, name in enumerate(names))
            known = Encoding(tuple(columns), marks)
        categorical = [i for i in population.categories if i not in lists]
        scaled = [i for i in range(len(names)) if scaling and i not in population.categories]
    targets = population.num_classes * (population.task == "regression")
    if targets and (settings.target_offset or settings.target_scale):
        offset = _for_each_target(settings, "target_offset", targets, 0.0)
        scale = _for_each_target(settings, "target_scale", targets, 1.0)
        known = dataclasses.replace(known, target_offset=offset, target_scale=scale)
    targets *= scaling and not known.target_scale
    return Unknowns(known, tuple(scaled), tuple(categorical), targets)


def _given_lists(
    population: Population, names: list[str], settings: PreprocessingSettings
) -> dict[int, tuple[str, ...]]:
    lists = {}
    for column, given in settings.lists.items():
        position = naming.position(names, column, "categories", "the list of features")
        if position not in population.categories:
            raise UserError(
                f"--categories has a list for {column!r}, which was read as numbers. Name it in "
                "--categorical_columns too."
            )
        lists[position] = tuple(name for name in dict.fromkeys(map(category_name, given)) if name)
    return lists


def _for_each_target(
    settings: PreprocessingSettings, flag: str, count: int, default: float
) -> tuple[float, ...]:
    values = settings.numbers(flag) or [default]
    if len(values) not in (1, count):
        raise UserError(
            f"--{flag} has {len(values)} numbers for {count} targets. Give one, or one for each."
        )
    return tuple(values * (count // len(values)))


def learn(
    unknowns: Unknowns,
    population: Population,
    of_scales: Release,
    of_categories: Release,
    delta: float,
) -> tuple[Encoding, list[str]]:
    """Returns the whole encoding, from the training split alone, and sentences on what is in it."""
    train, columns, notes = population.train, list(unknowns.known.columns), []
    owners = np.repeat(np.arange(len(train)), train.sizes)
    encoding = unknowns.known
    if unknowns.weights:
        values = [train.x[:, i] for i in unknowns.scaled]
        values += [train.y[:, i] for i in range(unknowns.targets)]
        found = scales.estimate(values, owners, unknowns.weights, of_scales)
        names = [columns[i].name for i in unknowns.scaled] + [
            *population.class_names[: unknowns.targets]
        ]
        notes += _scale_notes(
            unknowns, [n for n, each in zip(names, found, strict=True) if not each]
        )
        used = [each or scales.Scale() for each in found]
        for i, each in zip(unknowns.scaled, used, strict=False):
            columns[i] = Column(columns[i].name, each.centre, each.spread, LIMIT)
        if targets := used[len(unknowns.scaled) :]:
            offset, scale = zip(*map(dataclasses.astuple, targets), strict=True)
            encoding = dataclasses.replace(encoding, target_offset=offset, target_scale=scale)
    if unknowns.categorical:
        held = {i: population.categories[i] for i in unknowns.categorical}
        for i, chosen in categories.select(train.x, held, owners, of_categories, delta).items():
            columns[i] = Column(columns[i].name, categories=chosen)
        counts = [f"{len(columns[i].categories or ())} in {columns[i].name!r}" for i in held]
        notes.append(
            f"The model knows the categories that enough clients have: {', '.join(counts[:30])}"
            f"{' and more' * (len(counts) > 30)}. It does not tell the others apart. Public lists "
            "in --categories would be kept whole."
        )
    encoding = dataclasses.replace(encoding, columns=tuple(columns))
    if columns and not encoding.input_names:
        raise UserError(
            "No category is held by enough clients, so the model would have no inputs. Give public "
            "lists with --categories."
        )
    return encoding, notes


def _scale_notes(unknowns: Unknowns, hidden: list[str]) -> list[str]:
    what = " and ".join(["features"] * bool(unknowns.scaled) + ["targets"] * bool(unknowns.targets))
    notes = [f"The {what} were centred and scaled by estimates from the training clients."]
    if hidden:
        notes.append(
            f"Too few clients have values other than 0 in {listed(hidden)} to find a scale, so "
            f"these stay unscaled, and features among them are cut off at {LIMIT:g}. If their "
            "values are far from 1, give public constants (--feature_scale, --target_scale) or "
            "raise --preprocessing_share."
        )
    return notes
