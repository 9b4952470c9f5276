"""Data that has been read, and to which no schema has been applied yet."""

import dataclasses
import functools
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import assemble, naming, partition, pixels, settle, splits, units
from tff_adaptive.data.rows import TRAIN, Rows
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import BUILT_IN, EXACT, PUBLIC, DataSettings
from tff_adaptive.errors import UserError


@dataclasses.dataclass(frozen=True)
class Outline:
    """What is public of some data before any cell is looked at. Defaults may use only this.

    Attributes:
        units: How many units of privacy a private run counts.
        clients: How many clients hold them. That is as many, unless they are silos.
        columns: How many columns the header shows a table to have, or 0 for other data.
        shape: That of one example, if the inputs are arrays. Of image files, only their size.
        has_images: Whether names and shapes suggest images. The values may yet say otherwise.
        rows_are_clients: Whether the data names no clients, so that each row is one.
    """

    units: int
    clients: int
    task: str
    columns: int
    shape: tuple[int, ...]
    has_images: bool
    is_text: bool
    rows_are_clients: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A source's rows, with the data flags that they were read by.

    Attributes:
        declared: The schema in the file that `--schema` names.
        applied: The last schema that was applied, with its result, which trials can share.
    """

    rows: Rows
    settings: DataSettings
    declared: Schema | None = None
    applied: dict[Schema, Any] = dataclasses.field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        rows, settings = self.rows, self.settings
        limits.check(rows.source, "examples", len(rows), limits.EXAMPLES)
        has_own = rows.clients is not None and not units.are_simulated(rows.clients, DataSettings())
        if settings.num_clients and not settings.partition and has_own:
            raise UserError(
                f"--num_clients={settings.num_clients} is for simulated clients, and this data "
                "has its own. Leave it out, or add --partition to replace them."
            )
        if settings.privacy_unit != "client" and rows.clients is None and not self.is_simulated:
            raise UserError(
                f"--privacy_unit={settings.privacy_unit} is for silos, and {rows.source} names "
                "none. Give --client_column. Or, without silos, leave the flag out: each row is "
                "then a unit, or each person if --client_column names them."
            )

    @property
    def is_simulated(self) -> bool:
        return units.are_simulated(self.rows.clients, self.settings)

    @property
    def is_public(self) -> bool:
        """Whether the data is a public benchmark, whose exact schema may be used."""
        return self.settings.schema == PUBLIC or self.settings.data in BUILT_IN

    @functools.cached_property
    def units(self) -> units.Units:
        """The data's own units. Simulated clients follow from the labels, and so come later."""
        clients, settings = self.rows.clients, self.settings
        if settings.partition or settings.num_clients:
            settings = DataSettings()
        clients = clients or units.one_for_each_row(len(self.rows))
        return units.Units.of(clients, self.rows.persons, settings)

    @property
    def is_exact(self) -> bool:
        """Whether even a private run takes the schema without noise.

        Simulated clients follow from the labels, so they could not vote on those.
        """
        is_said = self.declared is not None or self.settings.schema == EXACT
        return is_said or self.is_public or self.is_simulated

    @functools.cached_property
    def outline(self) -> Outline:
        rows, settings, given = self.rows, self.settings, self.given()
        counted = ~assemble.held_out_by_flags(rows, self.units, settings)
        size, clients = int(counted.sum()), len(np.unique(self.units.client[counted]))
        if settings.partition or settings.num_clients:
            is_training = splits.marked(rows, Schema(), settings) == TRAIN
            training = int(is_training.sum()) or len(rows)
            if rows.persons:
                training = len(np.unique(rows.persons.codes[is_training | ~is_training.any()]))
            clients = partition.count_of_clients(training, settings)
            size = clients if settings.privacy_unit == "client" else training
        declared, first = self.declared, str(self.units.clients.values[0])
        shape = pixels.example_shape(rows) if rows.is_packed else ()
        has_images = rows.is_packed and not rows.vocabulary and pixels.are_images(rows, settings)
        if has_images is None:
            has_images = len(shape) == 3 or shape[0] == shape[1]
        return Outline(
            units=size,
            clients=clients,
            task=settings.task,
            columns=len(declared.columns) if declared else given.columns,
            shape=shape[:2] if rows.format == "pictures" else shape,
            has_images=declared.form == "images" if declared else has_images,
            is_text=declared.form == "text" if declared else given.is_text,
            rows_are_clients=first.startswith(units.ROW_PREFIX) and not self.is_simulated,
        )

    def given(self, earlier: Schema | None = None, more: tuple[str, ...] = ()) -> settle.Given:
        """Returns what a schema is settled from. `more` are further columns of categories."""
        return settle.Given(self.rows, self.units, self.settings, earlier, more)

    def exact_schema(self, given: settle.Given | None = None) -> Schema:
        """Returns the declared schema, or else the one that the data has without noise."""
        if self.declared is not None:
            earlier = given and given.earlier
            return settle.with_inputs_of(self.declared, earlier) if earlier else self.declared
        schema = settle.settle(given or self.given())
        return dataclasses.replace(schema, basis="declared") if self.is_public else schema

    def check_units(self, max_silos_per_unit: int = 1) -> None:
        """Refuses where people seem to have more rows, or do have more silos, than is charged."""
        column = self.rows.client_column or self.settings.client_column or ""
        if self.settings.has_silos and not self.is_exact and naming.names_person(column):
            raise UserError(
                f"The column {column!r} would name the silos, whose names and sizes are public, "
                "but it seems to name people. To protect each of them whole, leave out "
                "--privacy_unit. Otherwise give the column of institutions as --client_column, or "
                "rename this one if it is that."
            )
        if self.rows.persons and not (self.settings.partition or self.settings.num_clients):
            pairs = np.unique([self.rows.persons.codes, self.units.clients.codes], axis=1)
            if (most := np.bincount(pairs[0]).max()) > max_silos_per_unit:
                raise UserError(
                    f"By the column {self.settings.privacy_unit!r}, a person has rows in {most} "
                    f"silos, and --max_silos_per_unit is {max_silos_per_unit}. Raise it. If each "
                    "silo numbers its people by itself, put its name in front of their numbers."
                )
        if not (self.declared and self.declared.client_column == "none"):
            units.check_rows_are_people(self.rows, self.settings)
