"""Prepares a run's data for its model, and says what that costs in privacy."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from tff_adaptive.config.config import DEFAULT_COHORT, Config
from tff_adaptive.config.inputs import initial_record, is_scaled
from tff_adaptive.data.inputs import UNSCALED_NOTE
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError
from tff_adaptive.preprocessing import fitting
from tff_adaptive.preprocessing.encoding import Encoding, has_gaps, is_table
from tff_adaptive.preprocessing.release import Release
from tff_adaptive.problems import warn
from tff_adaptive.runs import exposure
from tff_adaptive.store import folder
from tff_adaptive.tables.names import listed

_SHARE_OF_DELTA = 0.1
# Without a budget, the share is one of what the noise would spend in this many rounds.
_NOMINAL_ROUNDS, _LARGEST_EPSILON = 100, 100.0
_OF_COLUMNS = ("gap_markers", "categories")


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A run's encoding.

    Attributes:
      feature_names: The data's own columns, if it names them.
      charge: The privacy plan's keywords that pay for it.
      unused_flags: Why each flag had no effect, for those that had none.
    """

    encoding: Encoding
    feature_names: tuple[str, ...]
    notes: tuple[str, ...] = ()
    charge: Mapping[str, float] = dataclasses.field(default_factory=dict)
    unused_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def as_json(self) -> dict[str, Any] | None:
        """Returns what a resumed run takes in place of a second release."""
        encoding = self.encoding.as_json()
        return encoding and {"encoding": encoding, "notes": self.notes}

    def fingerprint(self) -> dict[str, str]:
        """Returns what the run's keys mix in, since other inputs give other updates."""
        encoding = self.encoding.as_json()
        return {"encoding": json.dumps(encoding)} if encoding else {}

    def applied(self, population: Population) -> Population:
        """Returns the population as the model gets it."""
        if has_gaps(population.train.x) and not self.encoding.marks_gaps:
            warn(
                "The table has gaps, which the model gets as 0, after any --feature_offset. To let "
                "it tell them from values, give --gap_markers=all."
            )
        encoded = self.encoding.applied(population)
        scaled = any(column.limit for column in self.encoding.columns)
        notes = [note for note in population.notes if not (scaled and note == UNSCALED_NOTE)]
        if encoded is population and not self.notes:
            return population  # What is cached for it stays valid.
        return dataclasses.replace(encoded, notes=(*notes, *self.notes))


def prepare(
    config: Config, population: Population, secret: bytes, record: folder.Record | None
) -> Prepared:
    """Learns what the encoding needs from the training clients, unless the run has done so."""
    if record is not None:
        stored = record.preprocessing or {}
        encoding, said = Encoding.from_json(stored.get("encoding")), stored.get("notes", ())
        return Prepared(encoding, population.feature_names, tuple(said))
    if config.privacy.is_private:
        exposure.warn_of_lone_names(population)
    inherited = _inherited(config, population)
    scaling = is_scaled(config, population)
    unknowns = fitting.to_learn(population, config.preprocessing, scaling, inherited)
    unused = _unused_flags(population, unknowns, inherited is not None)
    notes = ["The inputs are prepared as the initial model's were."] * bool(
        inherited and inherited.columns
    )
    if unknowns.is_empty:
        return Prepared(unknowns.known, population.feature_names, tuple(notes), {}, unused)
    _check_can_be_charged(config, unknowns)

    noise, shares, charge = 0.0, (0.5, 0.5), {}
    delta = (
        _SHARE_OF_DELTA
        * config.privacy.delta_for(len(population.train))
        * bool(unknowns.categorical)
    )
    if config.privacy.is_private:
        if population.simulated_clients and not (
            config.data.client_column or config.data.partition
        ):
            exposure.check_categories(population, unknowns.categorical)
        noise, shares = _noise_and_shares(config, len(population.train), unknowns)
        charge = {"preprocessing_noise_multiplier": noise, "preprocessing_delta": delta}
    # Two runs with one seed draw the same noise only where they add it to the same sums.
    scope = json.dumps([population.sha256, dataclasses.asdict(unknowns), noise, shares, delta])
    whole = Release(noise, secret, ("preprocessing", scope))
    names = "scales", "categories"
    # A part with no share has nothing to release.
    parts = [whole.part(name, share or 1) for name, share in zip(names, shares, strict=True)]
    encoding, said = fitting.learn(unknowns, population, parts[0], parts[1], delta)
    return Prepared(encoding, population.feature_names, (*notes, *said), charge, unused)


def _inherited(config: Config, population: Population) -> Encoding | None:
    """An initial model keeps the inputs that it took, and the scales of targets that it keeps."""
    record = initial_record(config)
    if record is None:
        return None
    encoding = Encoding.from_json(record.encoding)
    if (record.task, record.class_names) == ("regression", population.class_names):
        count = population.num_classes * (population.task == "regression")
        offset, scale = encoding.target_offset or (0.0,) * count, encoding.target_scale
        return dataclasses.replace(
            encoding, target_offset=offset[:count], target_scale=(scale or (1.0,) * count)[:count]
        )
    return dataclasses.replace(encoding, target_offset=(), target_scale=())


def _unused_flags(
    population: Population, unknowns: fitting.Unknowns, is_inherited: bool
) -> dict[str, str]:
    unused = {}
    if unknowns.is_empty:
        unused["preprocessing_share"] = "where nothing is learned from the data before training"
    if is_inherited or not is_table(population):
        why = "on data that is not a table"
        why = "with an --initial_model, which keeps its inputs" if is_inherited else why
        unused |= dict.fromkeys(_OF_COLUMNS, why)
        if population.task != "regression" or (is_inherited and not unknowns.targets):
            unused["feature_scaling"] = why
    return unused


def _check_can_be_charged(config: Config, unknowns: fitting.Unknowns) -> None:
    names = listed([unknowns.known.columns[i].name for i in unknowns.categorical], 100)
    if not config.privacy.trusts_server:
        advice = [f"list the categories of {names} with --categories"] * bool(names)
        advice += [
            "give --feature_scaling=none, with public constants in --feature_offset and "
            "--feature_scale"
        ] * bool(unknowns.weights)
        raise UserError(
            f"--noise_at={config.privacy.noise_at} does not trust the server, which would have to "
            f"add the noise to what is learned from the table. Instead, {', and '.join(advice)}."
        )
    # The categories that are found set the model's size, which must not steer the accounting.
    has_deadlines = config.privacy.secure_aggregation and not config.participation.ideal
    if names and config.privacy.is_private and (config.run.megabytes or has_deadlines):
        cause = "--megabytes, the number of rounds"
        if not config.run.megabytes:
            cause = "--devices and --secure_aggregation, the probability of an abandoned round"
        raise UserError(
            f"With {cause} would depend on which categories are found, which the accounting does "
            f"not cover. List the categories of {names} with --categories, or leave such flags out."
        )


def _noise_and_shares(
    config: Config, clients: int, unknowns: fitting.Unknowns
) -> tuple[float, tuple[float, float]]:
    """Returns the noise multiplier of all preprocessing, and how its budget is divided."""
    # Accounting takes seconds to import, and a mistake in the flags should not wait for it.
    from tff_adaptive.privacy import preprocessing
    from tff_adaptive.privacy.plan import PrivacyPlan

    privacy, epsilon = config.privacy, None
    if privacy.noise_multiplier:
        nominal = PrivacyPlan(
            population=clients,
            clients_per_round=min(config.run.clients_per_round or DEFAULT_COHORT, clients),
            rounds=_NOMINAL_ROUNDS,
            noise_multiplier=privacy.noise_multiplier,
            delta=privacy.delta,
            accountant="rdp",
        )
        epsilon = min(nominal.epsilon_after(_NOMINAL_ROUNDS) or math.inf, _LARGEST_EPSILON)
    whole = preprocessing.noise_multiplier_for_share(privacy, 0.25, clients, epsilon=epsilon) / 2
    for_scales, for_categories = unknowns.shares(whole, clients)
    total = for_scales + for_categories
    noise = whole / math.sqrt(config.preprocessing.preprocessing_share or total)
    return float(f"{noise:.4g}"), (for_scales / total, for_categories / total)
