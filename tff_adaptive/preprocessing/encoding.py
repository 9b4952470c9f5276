"""How a table's columns become a model's inputs. It is published with the model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError

# A scaled value is cut off this many spreads from the centre.
LIMIT = 5.0


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of numbers or, if it has `categories`, of those.

    A number becomes `(value - centre) / spread`, cut off at `limit`, and 0 in a gap. A column of
    categories becomes an input of 0 or 1 for each, so any other category is 0 in all of them.
    """

    name: str
    centre: float = 0.0
    spread: float = 1.0
    limit: float | None = None
    categories: tuple[str, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Without `columns`, inputs stay as they are, but for a table's gaps, which become 0.

    Attributes:
      marks_gaps: Whether each column is followed by an input that is 1 in its gaps.
      target_offset, target_scale: The model predicts `(target - offset) / scale`.
    """

    columns: tuple[Column, ...] = ()
    marks_gaps: bool = False
    target_offset: tuple[float, ...] = ()
    target_scale: tuple[float, ...] = ()

    @staticmethod
    def from_json(stored: Mapping[str, Any] | None) -> "Encoding":
        """Reads what `as_json` gave."""
        if not stored:
            return Encoding()
        columns = (
            Column(**each | {"categories": _tuple_or_none(each["categories"])})
            for each in stored["columns"]
        )
        targets = tuple(stored["target_offset"]), tuple(stored["target_scale"])
        return Encoding(tuple(columns), stored["marks_gaps"], *targets)

    def as_json(self) -> dict[str, Any] | None:
        return None if self == Encoding() else dataclasses.asdict(self)

    @property
    def categorical(self) -> list[str]:
        """The names of the columns of categories."""
        return [column.name for column in self.columns if column.categories is not None]

    @property
    def input_names(self) -> tuple[str, ...]:
        """What each of the model's inputs is, such as `age`, `age[gap]` or `town=Leeds`."""
        names = []
        for column in self.columns:
            own = [f"={name}" for name in column.categories or ()]
            own = [""] if column.categories is None else own
            names += [column.name + end for end in own + ["[gap]"] * self.marks_gaps]
        return tuple(names)

    def inputs(self, x: np.ndarray, categories: Mapping[int, Sequence[str]]) -> np.ndarray:
        """Encodes rows as they were read. `categories` names the numbers in such columns of `x`."""
        self._check(x, categories)
        if not self.columns:
            return np.nan_to_num(x) if has_gaps(x) else x
        limits.check_memory("Encoding the table", 4 * len(x) * len(self.input_names))
        encoded, start = np.zeros((len(x), len(self.input_names)), np.float32), 0
        for i, column in enumerate(self.columns):
            gaps = np.isnan(x[:, i])
            rows = np.flatnonzero(~gaps)
            values = x[rows, i].astype(np.float64)
            if column.categories is None:
                scaled = (values - column.centre) / column.spread
                limit = column.limit or np.inf
                encoded[rows, start] = scaled.clip(-limit, limit)
                start += 1
            else:
                known = {name: number for number, name in enumerate(column.categories)}
                table = np.array([known.get(name, -1) for name in categories[i]], np.int64)
                numbers = table[values.astype(np.int64)]
                encoded[rows[numbers >= 0], start + numbers[numbers >= 0]] = 1
                start += len(known)
            if self.marks_gaps:
                encoded[:, start] = gaps
                start += 1
        return encoded

    def applied(self, population: Population) -> Population:
        """Returns the population with the model's inputs. Its targets keep their own units."""
        splits = population.splits
        inputs = {name: self.inputs(each.x, population.categories) for name, each in splits.items()}
        if all(inputs[name] is each.x for name, each in splits.items()):
            return population
        changed: dict[str, Any] = {
            name: dataclasses.replace(each, x=inputs[name]) for name, each in splits.items()
        }
        names = self.input_names or population.feature_names
        return dataclasses.replace(population, **changed, feature_names=names, categories={})

    def _check(self, x: np.ndarray, categories: Mapping[int, Sequence[str]]) -> None:
        if self.columns and x.shape[1:] != (len(self.columns),):
            raise UserError(
                f"The model takes a table of {len(self.columns):,} columns, and this data's "
                f"examples have the shape {x.shape[1:]}."
            )
        own = {i for i, column in enumerate(self.columns) if column.categories is not None}
        if odd := sorted(own ^ set(categories)):
            names = [self.columns[i].name if self.columns else str(i + 1) for i in odd]
            raise UserError(
                f"The model and this data differ in whether the columns {', '.join(names)} hold "
                "categories. See --categorical_columns."
            )


def is_table(population: Population) -> bool:
    """Whether each example is one row of columns."""
    return len(population.input_shape) == 1 and population.train.x.dtype == np.float32


def has_gaps(x: np.ndarray) -> bool:
    return x.ndim == 2 and x.dtype.kind == "f" and bool(np.isnan(x.min(initial=0)))


def _tuple_or_none(values: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if values is None else tuple(values)
