"""A round's clients, each loaded only when its turn comes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class Cohort(Sequence[Any]):
    """A value for a clients-placed argument, in place of a list.

    Attributes:
      load: Returns a client's value from its entry in `tickets`. One object serves every round.
        If it is a dataclass, its arrays must never change: Ray's nodes keep copies of them.
      tickets: Something small for each client that reports, such as its number and its keys.
      dropped: How many more clients began the round and did not report. They contribute nothing,
        but secure aggregation must undo the masks that others share with them.
    """

    load: Callable[[Any], Any]
    tickets: Sequence[Any]
    dropped: int = 0

    def __len__(self) -> int:
        return len(self.tickets)

    def __getitem__(self, position: Any) -> Any:
        return self.load(self.tickets[position])
