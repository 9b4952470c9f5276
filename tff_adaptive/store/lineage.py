"""Which earlier runs a warm start must compose with, and when no composition holds.

Epsilons add up only if the runs protect the same clients. If the same examples are divided among
other clients, one client of this run was part of many before, and no earlier epsilon covers it.
Simulated clients are nothing but their examples, so they count as the same only when that is
verified. Real clients are known by their names, unless the data shows otherwise.
"""

import collections
import dataclasses
import hashlib
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from tff_adaptive.data import ordering, partition
from tff_adaptive.data.population import Population
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.privacy.lineage import OLD_NOISE_ROUNDS, REGROUPED
from tff_adaptive.store import folder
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
      marks: The hashes of a few examples, each with the name of the client that held it.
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
        self.train_ids = population.train.ids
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
        marked = self._hashes[population.train.offsets[:-1:step].clip(max=len(self._hashes) - 1)]
        self.grouping = Grouping(
            simulated=population.simulated_clients,
            marks=list(zip(marked.tolist(), self.train_ids[::step].tolist(), strict=True)),
            examples=hex(int(sums.sum())),
            clients=hashlib.sha256(np.sort(sums).tobytes()).hexdigest(),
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
            # Version 1 stored only marks, which vouch for the division if none has a second holder.
            unmoved = bool(marks) and all(holders[key] == {name} for key, name in marks)
            return not (earlier.clients is None and unmoved)
        same_source = earlier.source is not None and earlier.source == now.source
        if earlier.simulated or now.simulated:
            suspects = sum(bool(holders[key]) for key, _ in marks)
        else:
            same_source &= earlier.client_column != now.client_column
            suspects = sum(
                len(holders[key]) == 1 and name not in holders[key] for key, name in marks
            )
        same_examples = earlier.examples == now.examples
        return same_source or same_examples or suspects > _COINCIDENT_SHARE * len(marks)

    def _holders_of(self, marks: list[tuple[int, str]]) -> dict[int, set[str]]:
        rows = np.isin(self._hashes, np.array([key for key, _ in marks], np.uint64))
        names = self._names[self._owners[rows]]
        holders = collections.defaultdict(set)
        for key, name in zip(self._hashes[rows].tolist(), names.tolist(), strict=True):
            holders[key].add(name)
        return holders


@dataclasses.dataclass(frozen=True)
class Lineage:
    """The runs that went into a model's weights.

    Attributes:
      plans: Their privacy plans.
      ids: Their clients, or None if they are not known.
      groupings: Their divisions into clients, as far as they are known.
      any_simulated: Whether any of them had simulated clients.
      from_elsewhere: Whether the weights go back to a Keras file that no run of ours wrote.
      reading: The data flags that the model's file states, which serve where `ids` is None.
    """

    plans: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    ids: frozenset[str] | None = frozenset()
    groupings: tuple[Grouping, ...] = ()
    any_simulated: bool = False
    from_elsewhere: bool = False
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(file: Path, origin: dict[str, Any]) -> "Lineage":
        """Reads what a model's file, and the run's folder around it, say."""
        if not origin:
            return Lineage(from_elsewhere=True)
        plans = [with_noise_version(plan) for plan in origin.get("privacy_plans", [])]
        ids, groupings = None, []
        # The list is of the folder's own model, and not of another file that was put beside it.
        if file.name == folder.MODEL and (file.parent / folder.CLIENT_IDS).exists():
            stored = folder.read_json(file.parent / folder.CLIENT_IDS)
            ids = None if stored["ids"] is None else frozenset(stored["ids"])
            groupings = [Grouping(**each) for each in stored.get("groupings", ())]
            groupings = groupings or _version_1_groupings(stored, file.parent, len(plans))
        simulated = origin.get("simulated_clients") or any(each.simulated for each in groupings)
        elsewhere, reading = origin.get("from_elsewhere", False), origin.get("reading") or {}
        return Lineage(plans, ids, tuple(groupings), simulated, elsewhere, reading)

    def plans_on(self, division: Division) -> list[dict[str, Any]]:
        """Returns the plans to compose with: all, unless no client can have been in them."""
        now = division.grouping
        regrouped = any(map(division.regroups, self.groupings))
        if self.ids is None:
            regrouped |= self.any_simulated or now.simulated
            if not self.groupings and "client_column" in self.reading:
                regrouped |= self.reading["client_column"] != now.client_column
        if regrouped:
            return [plan | {REGROUPED: True} for plan in self.plans]
        strangers = self.ids is not None and self.ids.isdisjoint(division.train_ids)
        return [] if strangers and not any(map(division.is_same_as, self.groupings)) else self.plans

    def with_run(self, division: Division) -> dict[str, Any]:
        """Returns what a later run needs to know of everyone trained on, as far as it is known."""
        groupings = [dataclasses.asdict(each) for each in (*self.groupings, division.grouping)]
        ids = None if self.ids is None else sorted(self.ids.union(division.train_ids.tolist()))
        return {"ids": ids, "groupings": groupings}


def with_noise_version(plan: dict[str, Any]) -> dict[str, Any]:
    """A stored plan that does not count its rounds with version 1's noise had it in all."""
    return {OLD_NOISE_ROUNDS: plan.get("rounds", 0), **plan}


def _version_1_groupings(stored: dict[str, Any], run: Path, runs: int) -> list[Grouping]:
    """Version 1 kept the marks of all runs together, and the data flags of the last."""
    known = {}
    if runs == 1 and (run / folder.RECORD).exists():
        record = folder.read_json(run / folder.RECORD)
        source = record["flags"]["data"]
        known = {
            "source": None if source == FROM_PYTHON else source,
            "client_column": record["flags"]["client_column"],
            "data_sha256": record["fingerprints"]["data"],
        }
    marks = collections.defaultdict(list)
    for key, name in stored.get("marks", ()):
        marks[name.startswith(partition.PREFIX)].append((key, name))
    return [Grouping(simulated, own, **known) for simulated, own in marks.items()]
