"""A federation's data as everyone may know it: the schema, and each site's number of units."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from tff_adaptive.data.clients import Clients
from tff_adaptive.data.population import Population
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.source import Outline
from tff_adaptive.errors import UserError


@dataclasses.dataclass(frozen=True)
class Members:
    """Stands in for the data wherever a run is resolved and built."""

    schema: Schema
    units: Mapping[str, int]

    @property
    def names(self) -> list[str]:
        return sorted(self.units)

    @property
    def outline(self) -> Outline:
        schema = self.schema
        return Outline(
            units=sum(self.units.values()),
            clients=len(self.units),
            task=schema.task,
            columns=len(schema.columns),
            shape=schema.shape if schema.form in ("images", "array") else (),
            has_images=schema.form == "images",
            is_text=schema.form == "text",
            rows_are_clients=False,
        )

    def with_rows(self, site: str, x: np.ndarray, y: np.ndarray, units: np.ndarray) -> Population:
        """Returns the population in which one site has training rows."""
        empty = self.population()
        for ours, theirs in [(x, empty.train.x), (y, empty.train.y)]:
            if (ours.dtype, ours.shape[1:]) != (theirs.dtype, theirs.shape[1:]):
                raise UserError(f"The rows are {ours.dtype} {ours.shape[1:]}, unlike the schema's.")
        offsets = (np.arange(len(self.names) + 1) > self.names.index(site)) * len(y)
        own = Clients(x, y, offsets, empty.train.ids, units.astype(np.int32))
        return dataclasses.replace(empty, train=own)

    def made_up(self, site: str, units: int) -> Population:
        """Returns the population in which one site has rows of zeros."""
        empty = self.population()
        x, y = (np.zeros((units, *a.shape[1:]), a.dtype) for a in (empty.train.x, empty.train.y))
        names = dict.fromkeys(empty.categories, ("0",))
        return dataclasses.replace(self.with_rows(site, x, y, np.arange(units)), categories=names)

    def population(self) -> Population:
        """Returns the population without any row, before a table is encoded."""
        schema, ids = self.schema, np.array(self.names)
        dtype = {"images": np.uint8, "text": np.int32}.get(schema.form, np.float32)
        y = np.zeros((0, len(schema.classes)), np.float32)
        if schema.task in ("classification", "next_token"):
            y = np.zeros((0, *schema.shape) if schema.task == "next_token" else 0, np.int32)
        x, offsets = np.zeros((0, *schema.shape), dtype), np.zeros(len(ids) + 1, np.int64)
        train = Clients(x, y, offsets, ids, np.zeros(0, np.int32))
        return Population(
            train=train,
            test=dataclasses.replace(train, offsets=offsets[:1], ids=ids[:0]),
            validation=None,
            schema=schema,
            feature_names=schema.feature_names,
            categories={i: () for i, column in enumerate(schema.columns) if column.is_categorical},
            num_units=np.array([self.units[name] for name in self.names]),
        )
