"""The examples of every client, as NumPy arrays."""

import copy
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import interchange, settle
from tff_adaptive.data.assemble import assemble
from tff_adaptive.data.clients import Clients, model_input
from tff_adaptive.data.rows import Request, Rows
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.errors import UserError
from tff_adaptive.targets import ForATask, Target

__all__ = ["Clients", "Population", "model_input"]

Reader = Callable[[Request], Rows]
_HASHED_BLOCK = 1 << 24


@dataclasses.dataclass(frozen=True, eq=False)
class Population(ForATask):
    """Clients' training, test and validation examples.

    Attributes:
        schema: How they were read.
        simulated_clients: Whether the clients are a made-up partition, not real people or sites.
        notes: Sentences on how the data was read. They say only what the header, the flags and
            the schema hold.
        feature_names: A table's columns in the order of the model's input, if it names them.
        has_own_test_split: Whether the test split came with the data.
        unused_flags: For each data flag that had no effect on this data, the words that complete
            "It has no effect ...".
        categories: For each column of categories, by its position, the names that its numbers
            stand for. They are as secret as the examples.
        num_units: In silos, how many units each training client counts, with those that have no
            training rows. The units of `train.units` are below it.
        origin: What read it, and what was read. A run settles its own schema from those.
    """

    train: Clients
    test: Clients
    validation: Clients | None
    schema: Schema
    simulated_clients: bool = False
    notes: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    has_own_test_split: bool = True
    unused_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    categories: Mapping[int, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    num_units: np.ndarray | None = None
    origin: tuple[Reader, Source] | None = dataclasses.field(default=None, init=False, repr=False)

    @staticmethod
    def of(source: Source, schema: Schema, *, hold_out: bool = True) -> "Population":
        """Applies a schema. Without `hold_out` no split is made, so `test` may be empty."""
        rows, units, settings = source.rows, source.units, source.settings
        if hold_out and schema in source.applied:
            return source.applied[schema]
        source.applied.clear()
        with limits.within_memory(rows.source):
            read = settle.with_decimal_mark(schema, rows, units, settings)
            population = Population(**assemble(rows, units, read, settings, hold_out=hold_out))
        source.applied.update({schema: population} if hold_out else {})
        return population

    @staticmethod
    def read(reader: Reader, settings: DataSettings) -> "Population":
        """Returns the data by its declared or exact schema, in a form that `train` can take."""
        source = interchange.source_of(reader, settings)
        population = dataclasses.replace(Population.of(source, source.exact_schema()))
        source.applied.clear()
        object.__setattr__(population, "origin", (reader, source))
        return population

    @property
    def task(self) -> str:
        return self.schema.task

    @property
    def class_names(self) -> tuple[str, ...]:
        """What each of a model's outputs stands for: the classes, or a regression's targets."""
        return self.schema.outputs

    @property
    def vocabulary(self) -> tuple[str, ...]:
        """If the inputs are text, the token that each number stands for."""
        return self.schema.vocabulary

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
        shape = self.input_shape if self.has_images else (math.prod(self.input_shape),)
        digest = hashlib.sha256(repr((shape, self.num_classes)).encode())
        if self.predicts is not Target.CLASS:
            digest.update(self.task.encode())
        if self.vocabulary:
            digest.update(ascii(self.vocabulary).encode())
        if self.categories:
            digest.update(ascii(sorted(self.categories.items())).encode())
        with ThreadPoolExecutor(4) as pool:
            for name, clients in self.splits.items():
                digest.update(ascii((name, len(clients), clients.ids.tolist())).encode())
                units = () if clients.units is None else (clients.units, self.num_units)
                for array in (clients.offsets, clients.y, clients.x, *units):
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
            client_ids: Each example's client. Without it, each example is one.
            is_test: Which examples are for testing. Without it, a test split is made.
            class_names: The name of each class number. This declares the classes public.
            **settings: Any data flag by its name, such as `partition="dirichlet"`.
        """
        given = dict(x=x, y=y, client_ids=client_ids, is_test=is_test)
        # A run reads them again, and the caller may have reused them by then.
        given = {n: v if isinstance(v, np.memmap) else copy.deepcopy(v) for n, v in given.items()}
        return _from_python(
            functools.partial(interchange.read_arrays, given), class_names, settings
        )

    @staticmethod
    def from_client_data(
        train: Any, test: Any = None, *, class_names: Sequence[str] | None = None, **settings: Any
    ) -> "Population":
        """Reads `tff.simulation.datasets.ClientData` whose elements are single examples.

        An element is an `(x, y)` pair, or a mapping such as EMNIST's `pixels` and `label`. The
        other arguments are those of `from_arrays`.
        """
        read = functools.partial(interchange.read_client_data, train, test)
        return _from_python(read, class_names, settings)

    def to_client_data(self, split: str = "train") -> Any:
        """Returns a split as `ClientData` of `OrderedDict(x=model input, y=class number)`."""
        if split not in self.splits:
            raise UserError(f"split={split!r} must be one of {', '.join(self.splits)}.")
        return interchange.to_client_data(self.splits[split])


def _from_python(read: Any, class_names: Any, settings: dict[str, Any]) -> Population:
    named = {} if class_names is None else {"class_names": class_names}
    return Population.read(read, interchange.data_settings(settings | named))
