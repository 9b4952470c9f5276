"""What runs in a Ray worker. It imports TensorFlow, but neither TFF nor a user's code."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import tff_adaptive
from tff_adaptive import tf_internals
from tff_adaptive.runtime import blocks, features, graphs
from tff_adaptive.runtime.process import tune_process

# Not every TF_ name: other tools keep their passwords under that prefix.
_SHARED_SETTINGS = (
    *("TF_CPP_", "TF_DETERMINISTIC_", "TF_DISABLE_", "TF_ENABLE_", "TF_NUM_", "TF_ONEDNN_"),
    *("TF_OVERRIDE_", "TF_XLA_", "DNNL_", "MALLOC_", "OMP_", "ONEDNN_", "XLA_FLAGS"),
    "TF_FORCE_GPU_",
)


@dataclasses.dataclass(frozen=True)
class Part:
    """Stands for an array that begins at byte `start` of a block's object number `source`."""

    source: int
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, sources: Sequence[np.ndarray]) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, sources[self.source], self.start)


@dataclasses.dataclass(frozen=True)
class Zeros:
    """Stands for an empty accumulator, which would double the bytes of a round's broadcast."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def in_place_of(cls, array: np.ndarray) -> Any:
        # By bytes, since -0.0 equals 0.0.
        empty = array.dtype.kind in "biuf" and not np.frombuffer(array.tobytes(), np.uint8).any()
        return cls(array.shape, array.dtype) if empty else array

    def read(self, sources: Sequence[np.ndarray]) -> np.ndarray:
        return np.zeros(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True)
class Extraction:
    """Stands for the features, each of `shape`, that graph number `graph` computes from `x`."""

    graph: int
    x: np.ndarray | Part
    shape: tuple[int, ...]
    send_back: bool


class Worker:
    """Runs blocks. It keeps only graphs, so any other worker can take its place."""

    def __init__(self) -> None:
        tune_process()
        self._graphs: dict[int, graphs.Graph] = {}
        self._runners: dict[int, graphs.Runner] = {}

    def versions(self) -> dict[str, str]:
        return versions()

    def add_graph(self, number: int, graph: graphs.Graph) -> None:
        self._graphs[number] = graph

    def run(
        self,
        graph: int,
        task: blocks.Task,
        clients: Sequence[tuple[Sequence[Any], Any]],
        *sources: np.ndarray,
    ) -> tuple[blocks.PartialSums, list[np.ndarray]]:
        """Returns the block's sums, and the features that the driver asked to have back."""
        computed = []

        def read(value: Any) -> np.ndarray:
            if not isinstance(value, Extraction):
                return value.read(sources) if isinstance(value, Part | Zeros) else value
            found = features.extract(self._runner(value.graph), read(value.x), value.shape)
            if value.send_back:
                computed.append(np.asarray(found))
            return found

        sums = blocks.run_block(
            self._runner(graph),
            dataclasses.replace(task, zero=list(map(read, task.zero))),
            ((list(map(read, arguments)), masker) for arguments, masker in clients),
        )
        return sums, computed

    def _runner(self, graph: int) -> graphs.Runner:
        if graph not in self._runners:  # Not in `add_graph`, so that a failure reaches the driver.
            self._runners[graph] = graphs.Runner(self._graphs[graph])
        return self._runners[graph]


def versions() -> dict[str, str]:
    """Returns what must be the same on the driver and every worker."""
    return {
        "tff_adaptive": tff_adaptive.__version__,
        "Python": "{}.{}".format(*sys.version_info),
        "TensorFlow": tf.__version__,
        "NumPy": np.__version__,
    }


def process_settings() -> dict[str, str]:
    """Returns the environment that makes another process compute as this one does."""
    shared = {name: text for name, text in os.environ.items() if name.startswith(_SHARED_SETTINGS)}
    # TensorFlow read this variable when it was imported, and it may have changed since.
    return shared | {"TF_ENABLE_ONEDNN_OPTS": str(int(tf_internals.is_onednn_enabled()))}
