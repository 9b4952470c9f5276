"""Rows with named columns, batch by batch, whichever format they come from."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import naming
from tff_adaptive.data.examples import Examples, Names, Place, join
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import columns, labels, texts
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import plain

_BLOCK_CELLS = 1 << 22


class Table:
    """Adds the features of each batch to `inputs`, and keeps the other columns."""

    def __init__(
        self,
        names: Sequence[str],
        first_row: Sequence[Any],
        source: str,
        inputs: Inputs,
        *,
        has_clients: bool = False,
    ) -> None:
        limits.check(source, "columns", len(names), limits.COLUMNS)
        self.names, self._source, self._inputs = names, source, inputs
        self._packed = {i for i, cell in enumerate(first_row) if _is_packed(cell)}
        wanted = set(map(plain, inputs.feature_names))
        own = [i for i, name in enumerate(names) if plain(name) in wanted]
        if own and not inputs.labelled:  # The model's columns are all that counts.
            self.layout = columns.Layout([], None, None, own, False, ())
        else:
            self.layout = columns.lay_out(
                names,
                first_row,
                self._packed,
                source,
                inputs.settings,
                has_clients=has_clients,
                labelled=inputs.labelled,
            )
        self._whole = self.layout.features[0] in self._packed
        if not self._whole and not self.layout.pixels:
            own = self.layout.features
            order = inputs.line_up([names[i] for i in own], source)
            self.layout = dataclasses.replace(self.layout, features=[own[i] for i in order])
        # Images have neither words nor gaps.
        self.is_raw = not (self._whole or self.layout.pixels or inputs.settings.shape_of_images)
        self.may_have_gaps = {*self.layout.labels, *self.layout.features * self.is_raw}
        encoded = isinstance(first_row[self.layout.features[0]], bytes)
        self._pictures = None
        if self._whole and encoded:
            from tff_adaptive.data.readers.pictures import Pictures

            self._pictures = Pictures(inputs)
        self._parts: list[tuple[str, Examples]] = []

    def add(
        self,
        get: Callable[[int], Any],
        place: Place,
        *,
        features: Iterable[tuple[np.ndarray, Place]] | None = None,
        clients: Any = None,
        split: np.ndarray | None = None,
        text: Callable[[int], Any] | None = None,
        mark: str = "",
    ) -> None:
        """Adds a batch whose columns `get` returns by position. Refuses all bad columns at once.

        `features` (blocks of rows), `clients` and `split` stand in for columns. A text table gives
        its decimal `mark`, and its columns of `text` as they are written.
        """
        layout, names, settings = self.layout, self.names, self._inputs.settings
        cells = text or get

        def at(column: int) -> Place:
            return lambda row: f"{place(row)}, column {names[column]!r}"

        label_place = at(layout.labels[0]) if layout.labels else place
        with Problems() as problems:
            with problems.collecting():
                if not layout.labels:
                    y, class_names = labels.none(len(cells(layout.features[0])))
                elif settings.has_targets:
                    given = {names[i]: cells(i) for i in layout.labels}
                    y, class_names = labels.targets(
                        given, settings.task, lambda name: at(names.index(name)), mark
                    )
                elif layout.labels[0] in self._packed:
                    stacked = numerals.stacked(get(layout.labels[0]), label_place)
                    y, class_names = labels.classes(stacked, label_place)
                else:
                    y, class_names = labels.classes(get(layout.labels[0]), label_place)
            with problems.collecting():
                if layout.client is not None:
                    clients = Names.of(get(layout.client), "client id", at(layout.client))
                elif clients is not None and self._inputs.settings.client_column != "none":
                    clients = Names.of(clients, "client id", place)
                else:
                    clients = None
            with problems.collecting():
                if layout.split is not None:
                    told = Names.of(get(layout.split), "split", at(layout.split))
                    split = naming.split_codes(names[layout.split], told, at(layout.split))
            with problems.collecting():
                if self.is_raw:
                    self._add_columns(cells, place, mark)
                else:
                    called = names[layout.features[0]] if self._whole else "pixels"
                    for block, where in features or self._features(get, at, place):
                        called = called if layout.pixels else "features"
                        self._inputs.add(block, where, called=called)
            if problems.found:
                with problems.collecting():
                    self._inputs.words.check()
        column = None if layout.client is None else names[layout.client]
        part = Examples(y, label_place, clients, split, class_names, client_column=column)
        self._parts.append((self._source, part))

    def _add_columns(self, get: Callable[[int], Any], place: Place, mark: str) -> None:
        own = self.layout.features
        names, step = [self.names[i] for i in own], max(1, _BLOCK_CELLS // len(own))

        def add(start: int) -> None:
            def cells(i: int) -> Any:
                return get(own[i])[start : start + step]

            self._inputs.add_columns(names, cells, lambda row: place(start + row), mark=mark)

        for start in range(0, len(get(own[0])), step):
            add(start)

    def _features(
        self, get: Callable[[int], Any], at: Callable[[int], Place], place: Place
    ) -> Iterator[tuple[np.ndarray, Place]]:
        first = self.layout.features[0]
        if self._pictures:
            for row, cell in enumerate(get(first)):
                if not isinstance(cell, bytes):
                    raise UserError(f"{at(first)(row)} holds no image. Remove the example.")
                self._pictures.add(cell, at(first)(row))
        elif self._whole:
            yield numerals.stacked(get(first), at(first)), place
        else:
            each = []
            with Problems() as problems:
                for i in self.layout.features:
                    with problems.collecting():
                        each.append(numerals.stacked(get(i), at(i), single=True))
            yield np.stack(each, axis=1), place

    def finish(self) -> Examples:
        """Returns the labels, clients and splits of all the batches."""
        notes = self.layout.notes + (self._pictures.finish() if self._pictures else ())
        return dataclasses.replace(join(self._parts), notes=notes)


class Batches:
    """A `Table` for sources that give each batch as a mapping from names to columns."""

    def __init__(self, source: str, inputs: Inputs) -> None:
        self._source, self._inputs = source, inputs
        self._table: Table | texts.TextRows | None = None

    def add(
        self,
        batch: Mapping[str, Any],
        place: Place,
        *,
        clients: Any = None,
        split: np.ndarray | int | None = None,
    ) -> None:
        """Adds a batch. `clients` is one id for it all, or one for each row."""
        sizes = {name: len(column) for name, column in batch.items()}
        if len(set(sizes.values())) > 1:
            found = ", ".join(f"{size:,} of {name!r}" for name, size in list(sizes.items())[:6])
            raise UserError(f"{place(0)}: there are {found}. Give one of each for every example.")
        size = max(sizes.values(), default=0)
        if not size:
            return
        if self._table is None:
            first_row = [column[0] for column in batch.values()]
            is_text = texts.holds_text(list(batch), first_row, self._inputs)
            self._table = (texts.TextRows if is_text else Table)(
                list(batch), first_row, self._source, self._inputs, has_clients=clients is not None
            )
        names = self._table.names
        for name in batch.keys() - set(names):
            key = repr(name).replace("{", "{{").replace("}", "}}")
            text = f"{{}} values of {key} were left out, since the first examples have none."
            self._inputs.changes[text] += sum(cell is not None for cell in batch[name])

        may_lack = self._table.may_have_gaps if isinstance(self._table, Table) else ()

        def get(column: int) -> Any:
            if names[column] not in batch and column in may_lack:
                return [None] * size
            if names[column] not in batch:
                raise UserError(f"{place(0)} has no {names[column]!r}, unlike the first example.")
            return batch[names[column]]

        self._table.add(
            get,
            place,
            clients=np.full(size, clients) if isinstance(clients, str) else clients,
            split=None if split is None else np.full(size, split, np.int8),
        )

    def finish(self) -> Examples:
        """Returns the labels, clients and splits of all the batches."""
        if self._table is None:
            raise UserError(f"{self._source} holds no examples.")
        return self._table.finish()


def _is_packed(cell: Any) -> bool:
    if isinstance(cell, bytes):
        return b"\0" in cell or not _is_text(cell)
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim > 0)


def _is_text(cell: bytes) -> bool:
    return cell.decode(errors="ignore").encode() == cell
