"""Settles a run's schema, applies it to the data, and says what that costs in privacy.

The cost is fixed first, from the number of units, the header and the settings. Then one release
gives whatever was not declared.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tff_adaptive.config.config import DEFAULT_COHORT, Config
from tff_adaptive.config.inputs import initial_schema, scales_privately
from tff_adaptive.data import classes, labels, naming, settle
from tff_adaptive.data.population import Population
from tff_adaptive.data.preprocessing import fitting
from tff_adaptive.data.preprocessing.encoding import encoded, has_gaps
from tff_adaptive.data.release import Release
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.source import Outline, Source
from tff_adaptive.errors import UserError
from tff_adaptive.privacy import normal, preprocessing
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.problems import warn
from tff_adaptive.tables.names import listed
from tff_adaptive.targets import Target

_SHARE_OF_DELTA, _MOST_OF_BUDGET = 0.1, 0.8
# Without a budget, the share is one of what the noise would spend in this many rounds.
_NOMINAL_ROUNDS, _LARGEST_EPSILON = 100, 100.0
_DECLARE = "Declare what is public with --schema=FILE, after `dataset.py schema DATA FILE`."
_BASES = {
    "declared": "The schema, which says how raw data becomes the model's inputs, was declared "
    "public.",
    "noised": "Whatever the flags did not declare of the schema (classes, columns' kinds, images' "
    "scale, splits) was found with noise, within epsilon.",
    "exact": "The schema was taken from the data without noise, so the classes and the columns' "
    "kinds are outside the guarantee.",
}


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A run's complete schema, and its data before a table is encoded.

    Attributes:
      charge: The privacy plan's keywords that pay for the schema.
      unused_flags: Why each flag had no effect, for those that had none.
    """

    schema: Schema
    raw: Population
    notes: tuple[str, ...] = ()
    charge: Mapping[str, float] = dataclasses.field(default_factory=dict)
    unused_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """Returns what a resumed run takes in place of a second release."""
        return {"schema": self.schema.to_json(), "notes": self.notes}

    def fingerprint(self) -> dict[str, str]:
        """Returns what the run's keys mix in, since other inputs give other updates."""
        schema = self.schema
        scaled: list[Any] = [schema.input_names, schema.target_offset, schema.target_scale]
        scaled += [[(column.centre, column.spread, column.limit) for column in schema.columns]]
        return {"encoding": json.dumps(scaled)}

    def applied(self) -> Population:
        """Returns the population as the model gets it."""
        if has_gaps(self.raw.train.x) and not self.schema.marks_gaps:
            warn(
                "The table has gaps, which the model gets as 0, after any --feature_offset. To let "
                "it tell them from values, give --gap_markers=all."
            )
        return encoded(self.raw, self.schema)


def resumed(source: Source, stored: Mapping[str, Any]) -> Prepared:
    """Applies the schema that a run has stored. Where it has only a part, the data has the rest."""
    fields = stored["schema"]
    if "form" not in fields:
        fields = source.exact_schema().to_json() | fields
    schema = Schema.from_json(json.loads(json.dumps(fields)), "The run's schema")
    return Prepared(schema, Population.of(source, schema), tuple(stored["notes"]))


def prepare(config: Config, source: Source, secret: bytes) -> Prepared:
    """Settles a new run's schema."""
    privacy, earlier = config.privacy, initial_schema(config)
    given = source.given(earlier, tuple(config.preprocessing.lists))
    scaling, is_inherited = scales_privately(config), earlier is not None
    can_release = privacy.trusts_server or config.data.has_silos
    known = None
    if privacy.is_private:
        source.check_units(privacy.max_silos_per_unit)
    if not privacy.is_private or source.is_exact:
        known = source.exact_schema(given)
    elif not can_release:
        known = _assumed(config, source, given)

    def completed(schema: Schema) -> tuple[Schema, fitting.Unknowns]:
        schema = _with_earlier_targets(schema, earlier)
        schema = fitting.with_flags(schema, config.preprocessing, scaling, is_inherited)
        return schema, fitting.Unknowns.of(schema, scaling, is_inherited)

    # The categories of a public benchmark are part of its exact schema.
    are_public = source.is_public or not privacy.is_private
    expected = completed(known)[1] if known else _expected(config, given, scaling)
    if are_public:
        expected = dataclasses.replace(expected, categorical=())
    if not (can_release or expected.is_empty or not privacy.is_private):
        raise _untrusted(config, known, expected)
    outline, clients = source.outline, source.units.client
    budget = _Budget.of(config, outline, clients, None if known else given, expected, secret)

    schema = known or settle.settle(given, budget.parts)
    schema = dataclasses.replace(schema, placeholders=privacy.is_private)
    raw = Population.of(source, schema)
    schema, unknowns = completed(schema)
    of_scales, of_categories = budget.for_encoding(raw, unknowns, are_public)
    schema, on_scales = fitting.with_scales(schema, unknowns, raw, of_scales)
    schema, on_categories = fitting.with_categories(schema, unknowns, raw, of_categories)
    if privacy.is_private:
        is_learned = bool(unknowns.categorical) and not are_public
        _check_size_is_public(config, source, schema, None if known else given, is_learned)

    notes = [_BASES[schema.basis]] * privacy.is_private + on_scales + on_categories
    if is_inherited and schema.columns:
        notes.append("The inputs are prepared as the initial model's were.")
    elif schema.form in ("table", "array") and not _is_scaled(schema):
        notes.append(
            "Features are used unscaled. If they are far from -1 to 1, give public constants with "
            "--feature_offset and --feature_scale."
        )
    unused = _unused_flags(schema, unknowns, is_inherited, bool(budget.charge))
    return Prepared(schema, raw, tuple(notes), budget.charge, unused)


def for_sites(config: Config, empty: Population, outline: Outline) -> tuple[Prepared, bool]:
    """Budgets for a declared schema. Also returns whether real sites have scales to find."""
    scaling, is_private = scales_privately(config), config.privacy.is_private
    schema = fitting.with_flags(empty.schema, config.preprocessing, scaling, False)
    unknowns = fitting.Unknowns.of(schema, scaling, False)
    charge = _Budget.of(config, outline, np.arange(outline.clients), None, unknowns, b"").charge
    categories = {i: () for i, column in enumerate(schema.columns) if column.is_categorical}
    raw = dataclasses.replace(empty, schema=schema, categories=categories)
    notes = (_BASES[schema.basis],) * is_private
    unused = _unused_flags(schema, unknowns, False, bool(charge))
    prepared = Prepared(schema, raw, notes, charge | {"real_sites": True}, unused)
    return prepared, unknowns.has_scales


def _is_scaled(schema: Schema) -> bool:
    numbers = [column for column in schema.columns if not column.is_categorical]
    has_scales = any(column.spread for column in numbers) or (schema.columns and not numbers)
    return bool(has_scales or schema.feature_offset or schema.feature_scale)


def _with_earlier_targets(schema: Schema, earlier: Schema | None) -> Schema:
    """An initial model keeps the scales of the targets that it keeps."""
    if not earlier or (earlier.predicts, earlier.classes) != (Target.NUMBERS, schema.classes):
        return schema
    offset = earlier.target_offset or (0.0,) * len(schema.classes)
    scale = earlier.target_scale or (1.0,) * len(schema.classes)
    return dataclasses.replace(schema, target_offset=offset, target_scale=scale)


def _expected(config: Config, given: settle.Given, scaling: bool) -> fitting.Unknowns:
    """Returns what may be left to learn, as far as the header and the flags tell."""
    rows, flags = given.rows, config.preprocessing
    columns = 0 if given.earlier else given.columns
    targets = 0
    if (
        scaling
        and config.data.predicts is Target.NUMBERS
        and not (flags.target_offset or flags.target_scale)
    ):
        targets = len(labels.column_names(rows, "regression"))
    words = not rows.is_packed or bool(config.data.categorical_columns)
    return fitting.Unknowns.expected(
        columns, scaling, words and columns > len(flags.lists), targets
    )


@dataclasses.dataclass(frozen=True)
class _Budget:
    """One release, and its parts that come before the scales and the categories.

    Attributes:
      whole_noise: The deviation on a total of a release that would spend all of epsilon.
      delta_left: The share of the release's delta that those parts leave.
    """

    release: Release
    parts: Mapping[str, Release] = dataclasses.field(default_factory=dict)
    whole_noise: float = 0.0
    delta_left: float = 1.0

    @staticmethod
    def of(
        config: Config,
        outline: Outline,
        client_of_unit: np.ndarray,
        given: settle.Given | None,
        expected: fitting.Unknowns,
        secret: bytes,
    ) -> "_Budget":
        asked = {name for name, count in given.questions().items() if count} if given else set()
        if not config.privacy.is_private:
            return _Budget(Release())
        if not asked and expected.is_empty:
            return _Budget(Release(math.inf))
        units, clients, silos = outline.units, outline.clients, None
        if config.data.has_silos and config.privacy.silos_preprocess_apart:
            silos = client_of_unit
        # A person in several silos is in the release of each.
        releases = 1 if silos is None else min(config.privacy.max_silos_per_unit, clients)
        noise = _noise_for_whole_budget(config, outline) * math.sqrt(releases)
        whole = noise * math.sqrt(1 if silos is None else clients)
        shares = given.shares(whole) if given else {}
        total = sum(shares.values()) + sum(expected.shares(whole, units))
        share = config.preprocessing.preprocessing_share or min(total, _MOST_OF_BUDGET)
        names = asked & {"keys", "classes"}
        thresholds = len(names) + bool(expected.categorical)
        delta = _SHARE_OF_DELTA * config.privacy.delta_for(units) * bool(thresholds) / releases
        stddev = float(f"{noise / math.sqrt(share):.4g}")
        release = Release(stddev, delta, secret, add_noise, silos)
        each = 1 / max(1, thresholds)
        parts = {n: release.part(n, own / total, each * (n in names)) for n, own in shares.items()}
        return _Budget(release, parts, whole, each * bool(expected.categorical))

    @property
    def charge(self) -> dict[str, float]:
        noise, delta = self.release.stddev, self.release.delta
        if noise in (0, math.inf):
            return {}
        return {"preprocessing_noise_multiplier": noise, "preprocessing_delta": delta}

    def for_encoding(
        self, population: Population, unknowns: fitting.Unknowns, are_public: bool
    ) -> tuple[Release, Release]:
        """Divides what is left between the scales and the categories."""
        clients = fitting.owners(population)[1]
        rest = self.release.rest("encoding", self.delta_left)
        if rest.silos is not None:
            rest = dataclasses.replace(rest, silos=clients)
        if are_public:
            return rest, Release()
        scales, categories = unknowns.shares(self.whole_noise, len(clients))
        total = scales + categories or 1
        return rest.part("scales", scales / total), rest.part("categories", categories / total)


def add_noise(total: np.ndarray, stddev: float, key: np.ndarray) -> np.ndarray:
    """Draws a release's noise as the rounds draw theirs."""
    unit = normal.standard_normal(total.shape, key)
    return normal.add_noise(total, stddev, unit).numpy().astype(np.float64)


def _noise_for_whole_budget(config: Config, outline: Outline) -> float:
    privacy, epsilon, units = config.privacy, None, outline.units
    if privacy.noise_multiplier and config.data.has_silos:
        batch = config.client.batch_size * outline.clients
        cohort, steps = min(batch or units, units), config.client.steps_per_round
        steps *= config.run.rounds or _NOMINAL_ROUNDS
        epsilon = _nominal_epsilon(units, cohort, privacy.noise_multiplier, privacy.delta, steps)
    elif privacy.noise_multiplier:
        cohort = min(config.run.clients_per_round or DEFAULT_COHORT, units)
        epsilon = _nominal_epsilon(units, cohort, privacy.noise_multiplier, privacy.delta)
    return preprocessing.noise_multiplier_for_share(privacy, 0.25, units, epsilon=epsilon) / 2


@functools.lru_cache
def _nominal_epsilon(
    units: int, cohort: int, noise: float, delta: float | None, rounds: int = _NOMINAL_ROUNDS
) -> float:
    plan = PrivacyPlan(
        population=units,
        clients_per_round=cohort,
        rounds=rounds,
        noise_multiplier=noise,
        delta=delta,
        accountant="rdp",
    )
    return min(plan.epsilon_after(rounds) or math.inf, _LARGEST_EPSILON)


def _assumed(config: Config, source: Source, given: settle.Given) -> Schema:
    """Returns the schema that the header and the flags give alone, if the data fits it."""
    exact = source.exact_schema(given)
    assumed = None if given.questions()["keys"] else settle.inputs(given, {})
    inputs = ("form", "shape", "columns", "decimal_mark", "date_order", "images")
    if assumed is None or any(getattr(assumed, name) != getattr(exact, name) for name in inputs):
        raise UserError(
            f"--noise_at={config.privacy.noise_at} does not trust the server, which would have to "
            f"find how the inputs are stored. {_DECLARE}"
        )
    return dataclasses.replace(settle.settle(given, {}), basis="declared")


def _untrusted(config: Config, schema: Schema | None, unknowns: fitting.Unknowns) -> UserError:
    names = listed([schema.columns[i].name for i in unknowns.categorical], 100) if schema else ""
    advice = [f"list the categories of {names} with --categories or --schema"] * bool(names)
    advice += [
        "give --feature_scaling=none, with public constants in --feature_offset and --feature_scale"
    ] * bool(unknowns.has_scales)
    return UserError(
        f"--noise_at={config.privacy.noise_at} does not trust the server, which would have to add "
        f"the noise to what is learned from the table. Instead, {', and '.join(advice)}."
    )


def _check_size_is_public(
    config: Config, source: Source, schema: Schema, given: settle.Given | None, is_learned: bool
) -> None:
    """Refuses where the accounting would follow a model's size that the release has chosen.

    One outcome can be allowed, since every run that goes on then has the same accounting: columns
    of numbers or the header's shape, with EMNIST's classes for its images and else two.
    """
    has_deadlines = config.privacy.secure_aggregation and not config.participation.ideal
    if not (config.run.megabytes or has_deadlines):
        return
    advice, outline = _DECLARE * is_learned, source.outline
    if given is not None:
        usual = len(classes.EMNIST_CLASSES) if schema.shape == (28, 28, 1) else 2
        if given.questions()["classes"] and len(schema.classes) != usual:
            advice = advice or f"Declare them: --class_names={naming.as_flag_value(schema.classes)}"
        is_chosen = given.questions()["keys"] > 0 or len(schema.columns) != outline.columns
        is_chosen |= (schema.form == "images") != outline.has_images and not given.is_plain
        is_chosen |= any(c.is_categorical and not c.categories for c in schema.columns)
        if is_chosen or (source.rows.format == "pictures" and len(config.data.image_shape) < 3):
            advice = _DECLARE
    if advice:
        cause = "--megabytes, the number of rounds"
        if not config.run.megabytes:
            cause = "--devices and --secure_aggregation, the probability of an abandoned round"
        raise UserError(
            f"With {cause} would depend on the classes, columns or categories that are found, "
            f"which the accounting does not cover. {advice}"
        )


def _unused_flags(
    schema: Schema, unknowns: fitting.Unknowns, is_inherited: bool, is_charged: bool
) -> dict[str, str]:
    unused = {}
    if not is_charged:
        unused["preprocessing_share"] = "where nothing is learned from the data before training"
    if is_inherited or schema.form != "table":
        why = "on data that is not a table"
        why = "with an --initial_model, which keeps its inputs" if is_inherited else why
        unused |= dict.fromkeys(("gap_markers", "categories"), why)
        if schema.predicts is not Target.NUMBERS or (is_inherited and not unknowns.targets):
            unused["feature_scaling"] = why
    return unused
