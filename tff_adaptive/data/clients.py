"""The examples of one split, grouped by client."""

import dataclasses

import numpy as np


def model_input(x: np.ndarray) -> np.ndarray:
    """Returns what a model takes: float32, images from 0 to 1 and features as they are."""
    if x.dtype == np.uint8:
        return np.divide(x, np.float32(255), dtype=np.float32)
    return np.asarray(x, np.float32)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Clients:
    """One split. Client `i` is called `ids[i]` and holds rows `offsets[i]` to `offsets[i + 1]`.

    Attributes:
        x: uint8 images `(N, H, W, C)`, float32 features `(N, ...)`, or int32 tokens `(N, L)`.
            May be memory-mapped. A gap in a table is NaN.
        y: int32 class numbers `(N,)`, or a row of targets for each example `(N, K)`.
        offsets: int64, one longer than `ids`.
        ids: The clients' names, sorted. In a private run, a client may hold no rows.
        units: In silos, each row's unit, counted from 0 in each silo. A unit's rows are together.
    """

    x: np.ndarray
    y: np.ndarray
    offsets: np.ndarray
    ids: np.ndarray
    units: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"<{len(self):,} clients with {len(self.y):,} examples>"

    @property
    def sizes(self) -> np.ndarray:
        """The number of examples of each client."""
        return np.diff(self.offsets)

    def examples(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns views of one client's inputs and labels."""
        index = range(len(self))[index]
        rows = slice(self.offsets[index], self.offsets[index + 1])
        return self.x[rows], self.y[rows]
