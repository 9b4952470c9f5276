"""Whom the guarantee is for: clients, rows, or the people inside silos."""

import dataclasses

import numpy as np

from tff_adaptive.data import naming, ordering, partition
from tff_adaptive.data.cells import Cells, Content
from tff_adaptive.data.rows import Names, Rows
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError

# The ids of rows that are clients of their own. Saving them in any format keeps the fact.
ROW_PREFIX = "row_"
# A column may name people if it has this many values, which repeat, and none of which is common.
_MANY_VALUES, _COMMON, _MANY_IDS = 20, 0.1, 10


@dataclasses.dataclass(frozen=True)
class Units:
    """The units of privacy of some rows, counted before any row is left out.

    Attributes:
        clients: Each row's client.
        of_row: Each row's unit. A person in two silos is two units.
        client: Each unit's client, in rising order.
        keys: A public hash of each unit's name or position, from which splits are drawn.
    """

    clients: Names
    of_row: np.ndarray
    client: np.ndarray
    keys: np.ndarray

    @staticmethod
    def of(clients: Names, persons: Names | None, settings: DataSettings) -> "Units":
        keys = ordering.row_hashes(clients.values)
        if settings.privacy_unit == "client":
            return Units(clients, clients.codes, np.arange(len(keys)), keys)
        codes = clients.codes.astype(np.int64)
        if persons is None:
            order = np.argsort(codes, kind="stable")
            client = codes[order]
            position = np.arange(len(client)) - np.searchsorted(client, client)
            own = ordering.mix(keys[client] + position.astype(np.uint64))
            return Units(clients, np.argsort(order), client, own)
        width = len(persons.values)
        pairs, of_row = np.unique(codes * width + persons.codes, return_inverse=True)
        # A person is held out of every silo or of none.
        own = ordering.row_hashes(persons.values)[pairs % width]
        return Units(clients, of_row, pairs // width, own)

    def __len__(self) -> int:
        return len(self.client)

    def holding(self, rows: np.ndarray) -> np.ndarray:
        """Returns how many of the rows that a mask picks each unit holds."""
        return np.bincount(self.of_row[rows], minlength=len(self))

    def share(self, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Returns the fraction of each unit's rows `among` some that a mask picks."""
        return self.holding(rows & among) / self.holding(among).clip(1)


def one_for_each_row(count: int) -> Names:
    """Returns clients that are named by their rows' positions."""
    width = len(str(count))
    digits = np.arange(1, count + 1)[:, None] // 10 ** np.arange(width)[::-1] % 10 + ord("0")
    prefix = np.broadcast_to([ord(c) for c in ROW_PREFIX], (count, len(ROW_PREFIX)))
    letters = np.concatenate([prefix, digits], axis=1).astype(np.uint32, order="C")
    return Names(letters.view(f"U{letters.shape[1]}")[:, 0], np.arange(count, dtype=np.int32))


def are_simulated(clients: Names | None, settings: DataSettings) -> bool:
    """Whether the run's clients are a made-up partition."""
    if settings.partition or settings.num_clients:
        return True
    return clients is not None and all(n.startswith(partition.PREFIX) for n in clients.values)


def check_rows_are_people(rows: Rows, settings: DataSettings) -> None:
    """Refuses to take each row for a unit while a column shows that people have several."""
    is_silos = settings.privacy_unit == "example"
    has_clients = rows.clients is not None or settings.client_column
    if are_simulated(rows.clients, settings) or (has_clients and not is_silos) or rows.persons:
        return
    columns = {} if rows.is_packed else dict(zip(rows.names, rows.inputs, strict=True))
    for i, name in enumerate(rows.feature_names if rows.is_packed else ()):
        if naming.may_name_people(name):
            columns[name] = Cells(tuple(part[:, i] for part in rows.inputs[0].parts))
    # Only a silo's examples have no other flag to say that a column names nobody.
    said = set(map(naming.plain, settings.categorical_columns + settings.ignore_columns * is_silos))
    for name, cells in (columns | dict(rows.spare)).items():
        is_text = len(columns) == 1 and name in columns and naming.names_text(name, settings)
        if naming.plain(name) in said or is_text or cells.lengths.any():
            continue
        if _names_people(name, cells, name in rows.spare, by_name=is_silos):
            value = naming.as_flag_value([name])
            advice = (
                f"--privacy_unit={value} if it does, or --ignore_columns={value} if it does not"
                if is_silos
                else f"--client_column={value} if it does, or --client_column=none if it does not"
            )
            is_ignored = naming.plain(name) in map(naming.plain, settings.ignore_columns)
            advice += ". A column of clients needs no --ignore_columns" * is_ignored
            raise UserError(
                f"Each row of {rows.source} would be protected on its own, but its column "
                f"{name!r} may name people who have several rows. Give {advice}."
            )


def _names_people(name: str, cells: Cells, is_spare: bool, by_name: bool) -> bool:
    """Whether a column's values repeat, and its name or their spread is that of identifiers."""
    is_person, is_id = naming.names_person(name), naming.names_identifier(name)
    is_named = is_person or is_id
    if not is_named and (
        by_name or not (is_spare or np.mean(cells.contents >= Content.WORD) > 0.5)
    ):
        return False
    counts = np.bincount(cells.texts.codes[cells.contents != Content.GAP])
    counts = counts[counts > 0]
    if len(counts) < 3 or counts.max() == 1:
        return False
    if is_named:
        return is_person or len(counts) >= min(_MANY_IDS, counts.mean())
    is_varied = len(counts) >= _MANY_VALUES and counts.max() < _COMMON * counts.sum()
    return counts.mean() >= 2 and (is_varied or (is_spare and len(counts) >= _MANY_IDS))
