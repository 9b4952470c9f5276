"""A federation's data as everyone may know it: the schema, and each site's number of units."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from tff_adaptive.data.clients import Clients
from tff_adaptive.data.population import Population
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.source import Outline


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
