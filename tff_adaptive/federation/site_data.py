"""A site's own file, read by a run's schema.

The schema comes from the server, which must learn nothing from how the site takes it. So only the
header can make a site refuse, and the flags that decide its number of units are the site's own.
What is wrong with the cells is told to the operator alone.
"""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import assemble, features, naming
from tff_adaptive.data.clients import Clients
from tff_adaptive.data.load import read
from tff_adaptive.data.population import Population
from tff_adaptive.data.rows import Names, Request, in_column, line_up
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.data.units import check_rows_are_people
from tff_adaptive.errors import UserError
from tff_adaptive.federation.outline import Members
from tff_adaptive.federation.settings import SiteSettings
from tff_adaptive.tables.names import listed


def without_scales(schema: Schema) -> Schema:
    """Returns the part of a schema that reading depends on."""
    columns = (dataclasses.replace(c, centre=0.0, spread=None, limit=None) for c in schema.columns)
    unused: dict[str, Any] = dict(marks_gaps=None, target_offset=(), target_scale=())
    return dataclasses.replace(
        schema, columns=tuple(columns), basis="declared", placeholders=False, **unused
    )


def reads_alike(pinned: Schema, schema: Schema) -> bool:
    """Whether a run's schema is the operator's. An encoder brings its own tokens."""
    if schema.tokenizer and pinned.form == "text":
        tokens: dict[str, Any] = dict(shape=schema.shape, vocabulary=(), tokenizer=schema.tokenizer)
        pinned = dataclasses.replace(pinned, **tokens)
    return pinned == schema


class SiteData:
    """Reads the file, or raises a `UserError` that follows from its structure alone.

    `is_operators` says that the operator gave the schema, so that its effect may depend on cells.

    Attributes:
      units: The public number of units that may be trained on.
      fault: Why no row could be used, if so. The site then takes part with noise alone.
    """

    def __init__(
        self, site: str, settings: DataSettings, schema: Schema, is_operators: bool = False
    ) -> None:
        if schema.decimal_mark == "auto":  # One cell could then change how all are read.
            raise UserError("The schema's decimal_mark must be point or comma.")
        self.schema, self._site = without_scales(schema), site
        # All rows are this site's, whatever a column of clients says.
        ignored = (*schema.ignored_columns, *filter(None, [schema.client_column]))
        schema = dataclasses.replace(self.schema, client_column=None, ignored_columns=ignored)
        settings = dataclasses.replace(settings, task=schema.task, client_column="none")
        rows = read(Request(settings, schema, trusts_schema=is_operators))
        if rows.is_open:
            raise UserError(
                f"{rows.source} has no header, and the keys of its records are not public. Save it "
                "as CSV or Parquet."
            )
        if schema.feature_names and rows.has_header and not rows.is_packed:
            found = line_up(features.column_names(rows), schema.feature_names)
            if lacking := [
                n for n, i in zip(schema.feature_names, found, strict=True) if i is None
            ]:
                raise UserError(f"{rows.source} lacks the columns {listed(lacking, 100)}.")
        # Checked for all rows, since later it would depend on how many have a label.
        limits.check_memory(rows.source, 8 * len(rows) * len(schema.input_names))
        clients = Names(np.array([site]), np.zeros(len(rows), np.int32))
        rows = dataclasses.replace(rows, clients=clients, is_forgiven=not is_operators)
        source = Source(rows, settings, schema)
        self._is_held = assemble.held_out_by_flags(source.rows, source.units, settings)
        self.units = int(np.count_nonzero(~self._is_held))
        if not self.units:
            raise UserError(f"The test split takes every unit of {rows.source}.")

        self.fault: Exception | None = None
        self._read: Population | None = None
        try:
            # A split that is made can fail for want of one row, which would then show.
            self._read = Population.of(source, schema, hold_out=False)
            self.among(Members(self.schema, {site: self.units}))
        except Exception as error:
            self.fault, self._read = error, None

    def among(self, members: Members) -> Population:
        """Returns the federation's population with this site's rows, before a table is encoded."""
        if self._read is None:
            return members.population()
        train = self._read.train
        assert train.units is not None
        is_held = self._is_held[train.units]
        kept = ~is_held if is_held.any() else slice(None)
        numbers = (np.cumsum(~self._is_held) - 1)[train.units[kept]]
        own = members.with_rows(self._site, train.x[kept], train.y[kept], numbers)

        test = self._read.test
        if is_held.any():
            ends, name = np.array([0, is_held.sum()]), np.array([self._site])
            test = Clients(train.x[is_held], train.y[is_held], ends, name, train.units[is_held])
        return dataclasses.replace(own, test=test, categories=self._read.categories)


def stamps(data: str) -> list[tuple[int, int]]:
    """Returns what changes with a file, or with any file in a folder."""
    path = Path(data).expanduser()
    files = sorted(path.rglob("*")) if path.is_dir() else [path] * path.exists()
    return [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, files)]


def checked_at_start(site: str, settings: SiteSettings) -> SiteData | None:
    """Reads the file before any server is heard, when a fault in it can still stop the site."""
    reading = settings.for_reading()
    rows = read(Request(reading, labelled=False, keeps_ids=True))
    columns = dict(zip(rows.names, rows.inputs, strict=True)) | dict(rows.spare)
    if not reading.person_column:
        clients = Names(np.array([site]), np.zeros(len(rows), np.int32))
        check_rows_are_people(dataclasses.replace(rows, clients=clients), reading)
    elif not rows.is_packed:
        names = list(columns)
        name = names[naming.position(names, reading.person_column, "privacy_unit", rows.source)]
        Names.of(columns[name], "person's id", in_column(rows.place, name))
    if settings.schema is None:
        return None
    data = SiteData(site, reading, Schema.read(settings.schema), is_operators=True)
    if data.fault:
        raise data.fault
    return data
