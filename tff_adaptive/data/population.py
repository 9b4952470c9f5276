"""The examples of every client, as NumPy arrays."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tff_adaptive.data.assemble import assemble
from tff_adaptive.data.clients import Clients, model_input
from tff_adaptive.errors import UserError

__all__ = ["Clients", "Population", "model_input"]

_HASHED_BLOCK = 1 << 24


@dataclasses.dataclass(frozen=True, eq=False)
class Population:
    """Clients' training, test and validation examples. No split lists a client without any.

    Attributes:
        class_names: What each of a model's outputs stands for: the classes, or a regression's
            targets.
        vocabulary: If the inputs are text, the token that each number stands for.
        categories: For each column of categories, by its position, the names that its numbers
            stand for. They are as secret as the examples.
        reading: How the inputs were read, which data to predict for must repeat. It is public.
        task: The value of `--task` that the labels were read for.
        simulated_clients: Whether the clients are a made-up partition, not real people or sites.
        notes: Sentences on how the data was read. They hold only what is treated as public.
        feature_names: A table's columns in the order of the model's input, if it names them.
        has_own_test_split: Whether the test split came with the data.
        unused_flags: For each data flag that had no effect on this data, the words that complete
            "It has no effect ...".
    """

    train: Clients
    test: Clients
    validation: Clients | None
    class_names: tuple[str, ...]
    simulated_clients: bool = False
    notes: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    has_own_test_split: bool = True
    unused_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    task: str = "classification"
    vocabulary: tuple[str, ...] = ()
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    categories: Mapping[int, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.train.x.shape[1:]

    @property
    def has_images(self) -> bool:
        """Whether the inputs are images. If not, they are features, of any shape."""
        return self.train.x.dtype == np.uint8

    @property
    def splits(self) -> dict[str, Clients]:
        """The splits that exist, by name."""
        named = {"train": self.train, "test": self.test, "validation": self.validation}
        return {name: clients for name, clients in named.items() if clients is not None}

    @functools.cached_property
    def sha256(self) -> str:
        """A hash of the examples, their clients and their splits, whatever file they came from."""
        # Version 1 flattened features, and the same values keep its hash.
        shape = self.input_shape if self.has_images else (math.prod(self.input_shape),)
        digest = hashlib.sha256(repr((shape, self.num_classes)).encode())
        if self.task != "classification":
            digest.update(self.task.encode())
        if self.vocabulary:
            digest.update(ascii(self.vocabulary).encode())
        if self.categories:
            digest.update(ascii(sorted(self.categories.items())).encode())
        with ThreadPoolExecutor(4) as pool:
            for name, clients in self.splits.items():
                digest.update(ascii((name, len(clients), clients.ids.tolist())).encode())
                for array in (clients.offsets, clients.y, clients.x):
                    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                    starts = range(0, len(data), _HASHED_BLOCK)
                    blocks = (data[start : start + _HASHED_BLOCK].data for start in starts)
                    for block in pool.map(hashlib.sha256, blocks):
                        digest.update(block.digest())
        return digest.hexdigest()

    @staticmethod
    def from_arrays(
        x: Any,
        y: Any,
        client_ids: Any = None,
        *,
        is_test: Any = None,
        class_names: Sequence[str] | None = None,
        **settings: Any,
    ) -> "Population":
        """Makes a population from arrays with one row per example.

        >>> Population.from_arrays([[0.5], [0.1], [0.7]], ["a", "b", "a"], [7, 7, 9]).class_names
        ('a', 'b')

        Args:
            x: Images, rows of numbers, texts, or a mapping or data frame of named columns. A table
                may have words and gaps.
            y: Class numbers or names. With `task="regression"` or `"multilabel"`: numbers, rows of
                them, or a mapping of named columns; or, for multilabel, lists of names. None with
                `task="next_token"`.
            client_ids: Each example's client. Without it, clients are simulated.
            is_test: Which examples are for testing. Without it, a test split is made.
            class_names: The name of each class number.
            **settings: Any data flag by its name, such as `partition="dirichlet"`.
        """
        from tff_adaptive.data import interchange

        read = interchange.from_arrays(x, y, client_ids, is_test, class_names, settings)
        return Population(**assemble(*read, "from_arrays"))

    @staticmethod
    def from_client_data(
        train: Any, test: Any = None, *, class_names: Sequence[str] | None = None, **settings: Any
    ) -> "Population":
        """Reads `tff.simulation.datasets.ClientData` whose elements are single examples.

        An element is an `(x, y)` pair, or a mapping such as EMNIST's `pixels` and `label`. The
        other arguments are those of `from_arrays`.
        """
        from tff_adaptive.data import interchange

        read = interchange.from_client_data(train, test, class_names, settings)
        return Population(**assemble(*read, "The ClientData"))

    def to_client_data(self, split: str = "train") -> Any:
        """Returns a split as `ClientData` of `OrderedDict(x=model input, y=class number)`."""
        from tff_adaptive.data import interchange

        if split not in self.splits:
            raise UserError(f"split={split!r} must be one of {', '.join(self.splits)}.")
        return interchange.to_client_data(self.splits[split])
