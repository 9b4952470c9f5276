"""Which earlier runs a warm start must compose with, and when no composition holds.

Epsilons add up only if the runs protect the same clients. If the same examples are divided among
other clients, one client of this run was part of many before, and no earlier epsilon covers it.
Simulated clients are nothing but their examples, so they count as the same only when that is
verified. Real clients are taken to be the same, whatever they are called, unless their examples
show another division.
"""

import collections
import dataclasses
import hashlib
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.data import ordering
from tff_adaptive.data.population import Population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.privacy.lineage import REGROUPED
from tff_adaptive.store import layout, migrations
from tff_adaptive.store.record import ModelRecord
from tff_adaptive.user_code import FROM_PYTHON

_MARKS = 200
# Each example's hash, which a sweep's trials would otherwise all compute again.
_HASHES = weakref.WeakKeyDictionary[Population, np.ndarray]()
# Tables of few distinct rows share some by coincidence.
_COINCIDENT_SHARE = 0.05
REGROUPED_NOTE = (
    "The initial model may have been trained on these examples under another division into "
    "clients, so no epsilon covers both runs. To compose them, give the earlier run's folder as "
    "--initial_model, with its data flags."
)


@dataclasses.dataclass(frozen=True)
class Grouping:
    """How one run's examples, of all splits, were divided among clients. It is secret.

    Attributes:
      marks: The hashes of a few clients' first and last examples, each with the client's name.
      examples: A hash of all the examples, whoever holds them.
      clients: A hash of which examples belong together, whatever their clients are called.
      source, client_column: The data flags. They reveal the same data behind changed values.
      data_sha256: The population's own hash.
    """

    simulated: bool
    marks: list[tuple[int, str]]
    examples: str | None = None
    clients: str | None = None
    source: str | None = None
    client_column: str | None = None
    data_sha256: str | None = None


class Division:
    """The examples of the present run, by client."""

    def __init__(self, population: Population, settings: DataSettings) -> None:
        splits = [split for split in population.splits.values() if len(split)]
        self.train_ids, self.client_column = population.train.ids, population.schema.client_column
        if population not in _HASHES:
            _HASHES[population] = np.concatenate(
                [ordering.input_hashes(split.x, population.categories) for split in splits]
            )
        self._hashes = _HASHES[population]
        self._names, owners = np.unique(
            np.concatenate([split.ids for split in splits]), return_inverse=True
        )
        self._owners = np.repeat(owners, np.concatenate([split.sizes for split in splits]))
        sums = np.zeros(len(self._names), np.uint64)
        np.add.at(sums, self._owners, self._hashes)
        step = -(-len(self.train_ids) // _MARKS)
        offsets = population.train.offsets
        holders = np.flatnonzero(np.diff(offsets))[::step]
        marked = self._hashes[np.r_[offsets[holders], offsets[holders + 1] - 1]]
        names = self.train_ids[np.r_[holders, holders]]
        self.grouping = Grouping(
            simulated=population.simulated_clients,
            marks=list(zip(marked.tolist(), names.tolist(), strict=True)),
            examples=hex(int(sums.sum())),
            clients=hashlib.sha256(np.sort(sums[sums > 0]).tobytes()).hexdigest(),
            source=None if settings.data == FROM_PYTHON else settings.data,
            client_column=settings.client_column,
            data_sha256=population.sha256,
        )

    def is_same_as(self, earlier: Grouping) -> bool:
        now = self.grouping
        return earlier.clients == now.clients or earlier.data_sha256 == now.data_sha256

    def regroups(self, earlier: Grouping) -> bool:
        """Whether these clients may hold the earlier ones' examples, divided otherwise."""
        now = self.grouping
        if self.is_same_as(earlier):
            return False
        holders, marks = self._holders_of(earlier.marks), earlier.marks
        if earlier.simulated and now.simulated:
            # Where only marks were stored, they vouch for the division if none has a second holder.
            unmoved = bool(marks) and all(holders[key] == {name} for key, name in marks)
            return not (earlier.clients is None and unmoved)
        same_source = earlier.source is not None and earlier.source == now.source
        if earlier.simulated or now.simulated:
            suspects = sum(bool(holders[key]) for key, _ in marks)
        else:
            same_source &= earlier.client_column != now.client_column
            suspects = _moved(marks, holders)
        same_examples = earlier.examples == now.examples
        return same_source or same_examples or suspects > _COINCIDENT_SHARE * len(marks)

    def _holders_of(self, marks: list[tuple[int, str]]) -> dict[int, set[str]]:
        rows = np.isin(self._hashes, np.array([key for key, _ in marks], np.uint64))
        names = self._names[self._owners[rows]]
        holders = collections.defaultdict(set)
        for key, name in zip(self._hashes[rows].tolist(), names.tolist(), strict=True):
            holders[key].add(name)
        return holders


def _moved(marks: list[tuple[int, str]], holders: dict[int, set[str]]) -> int:
    """Counts the marks whose present holders no renaming of the earlier clients explains."""
    pairs = [(name, *holders[key]) for key, name in marks if len(holders[key]) == 1]
    earlier, present = (collections.Counter(pair[side] for pair in set(pairs)) for side in (0, 1))
    # With one mark for each of a sample of clients, another division would look like new names.
    names = {name for _, name in marks}
    may_hide = len(names) == len(marks) > _MARKS // 2
    return sum(
        earlier[old] > 1 or present[new] > 1 or (may_hide and old.casefold() != new.casefold())
        for old, new in pairs
    )


@dataclasses.dataclass(frozen=True)
class Lineage:
    """The runs that went into a model's weights.

    Attributes:
      plans: Their privacy plans.
      groupings: Their divisions into clients, as far as they are known.
      is_whole: Whether all those are known.
      any_simulated: Whether any of them had simulated clients.
      from_elsewhere: Whether the weights go back to a Keras file that no run of ours wrote.
      is_safe: Whether the last of them called its model safe to share.
      client_column: That of the model's schema, which serves without `groupings`.
    """

    plans: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    groupings: tuple[Grouping, ...] = ()
    is_whole: bool = True
    any_simulated: bool = False
    from_elsewhere: bool = False
    is_safe: bool = True
    client_column: str | None = None

    @staticmethod
    def of(file: Path, record: ModelRecord | None) -> "Lineage":
        """Reads what a model's record, and the run's folder around its file, say."""
        if record is None:
            return Lineage(from_elsewhere=True)
        plans, groupings, run = list(record.privacy_plans), None, file.parent
        # The list is of the folder's own model, and not of another file that was put beside it.
        if file.name == layout.MODEL and (run / layout.CLIENT_IDS).exists():
            stored = migrations.clients(layout.read_json(run / layout.CLIENT_IDS), run, len(plans))
            groupings = [Grouping(**each) for each in stored["groupings"]]
        known = tuple(groupings or ())
        return Lineage(
            plans,
            known,
            is_whole=groupings is not None and stored["is_whole"],
            any_simulated=record.simulated_clients or any(each.simulated for each in known),
            from_elsewhere=record.from_elsewhere,
            is_safe=not record.not_safe_because,
            client_column=record.schema.client_column,
        )

    def plans_on(self, division: Division, same_clients: bool) -> list[dict[str, Any]]:
        """Returns the plans to compose with: all, unless the user says that the people differ."""
        now = division.grouping
        if not same_clients:
            if any(now.examples == g.examples or division.is_same_as(g) for g in self.groupings):
                raise UserError(
                    "--initial_model_clients=other cannot be so: the initial model was trained on "
                    "these very examples. Leave it out."
                )
            return []
        regrouped = any(map(division.regroups, self.groupings))
        if not self.is_whole:
            regrouped |= self.any_simulated or now.simulated
            if not self.groupings:
                regrouped |= self.client_column not in (now.client_column, division.client_column)
        return [plan | {REGROUPED: True} for plan in self.plans] if regrouped else self.plans

    def with_run(self, division: Division) -> dict[str, Any]:
        """Returns what a later run needs to know of everyone trained on, as far as it is known."""
        groupings = [dataclasses.asdict(each) for each in (*self.groupings, division.grouping)]
        return {"is_whole": self.is_whole, "groupings": groupings}
