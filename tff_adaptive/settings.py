"""Frozen dataclasses whose fields describe and check themselves.

A field made with `setting` is the one declaration of the flag of the same name. Modules that
define settings import no TensorFlow, so that `--help` and a bad flag answer at once.
"""

import csv
import dataclasses
import enum
import functools
import math
import numbers
import operator
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tff_adaptive.errors import UserError

_LIMITS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
# TensorFlow counts in int32 and computes in float32, so larger values would overflow unseen.
_LARGEST = {int: 2**31 - 1, float: 1e30}


class Role(enum.Enum):
    """What a setting does to a run. Resuming, the run's keys and sweeps all follow from it.

    | role       | may change on a resume | hashed into keys | hashed into a trial's name |
    |------------|------------------------|------------------|----------------------------|
    | SHAPES     | no                     | yes              | yes                        |
    | FILE       | may move               | by content       | by content                 |
    | BUDGET     | may grow               | through the noise| yes                        |
    | LENGTH     | may grow               | no               | yes                        |
    | OUTPUT     | no                     | no               | yes                        |
    | INCIDENTAL | yes                    | no               | no                         |

    OUTPUT changes what is reported or exported, and no round. INCIDENTAL changes the weights by
    rounding at most. SECRET and LAUNCH settings are never stored with the others.
    """

    SHAPES = enum.auto()
    FILE = enum.auto()
    BUDGET = enum.auto()
    LENGTH = enum.auto()
    OUTPUT = enum.auto()
    INCIDENTAL = enum.auto()
    SECRET = enum.auto()
    LAUNCH = enum.auto()


@dataclasses.dataclass(frozen=True)
class Need:
    """A condition on a run's flags without which a setting has no effect.

    Attributes:
      flag: The flag that decides it.
      words: They complete "It has no effect ...".
    """

    flag: str
    words: str
    is_met: Callable[[Mapping[str, Any]], object]


def only_with(flag: str, *values: Any) -> Need:
    """The need for `flag` to have one of `values` or, if none are given, to be on."""
    if not values:
        return Need(flag, f"without --{flag}", lambda flags: flags[flag])
    words = f"without --{flag}={' or '.join(map(str, values))}"
    return Need(flag, words, lambda flags: flags[flag] in values)


def not_with(flag: str, value: Any) -> Need:
    """The need for `flag` not to have `value`."""
    return Need(flag, f"with --{flag}={value}", lambda flags: flags[flag] != value)


def setting(
    default: Any,
    help: str,
    *,
    role: Role = Role.SHAPES,
    tunable: bool = True,
    needs: Sequence[Need] = (),
    choices: Sequence[str] | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> Any:
    """Declares a field of type bool, int, float, str or tuple[str, ...], each optionally None.

    Args:
      tunable: Whether a sweep may choose its best value. If not, each value is reported apart,
        since a choice would pick the weakest guarantee, the most traffic or the easiest data.
      needs: A user who types the flag is warned if one of these is not met.
    """
    limits = {"at_least": at_least, "above": above, "at_most": at_most, "below": below}
    metadata = {
        "help": help,
        "role": role,
        "tunable": tunable,
        "needs": tuple(needs),
        "choices": choices,
        "limits": {name: limit for name, limit in limits.items() if limit is not None},
    }
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What `setting` and the annotation say of one field."""

    name: str
    kind: type
    optional: bool
    default: Any
    help: str
    role: Role
    tunable: bool
    needs: tuple[Need, ...]
    choices: Sequence[str] | None
    limits: dict[str, float]


def declarations(cls: type) -> tuple[Declaration, ...]:
    """Returns the fields of a dataclass that were made with `setting`."""
    return _read_declarations(cls)


@functools.cache
def _read_declarations(cls: type) -> tuple[Declaration, ...]:
    hints = typing.get_type_hints(cls)
    found = []
    for field in dataclasses.fields(cls):
        if "help" not in field.metadata:
            continue
        hint = hints[field.name]
        optional = type(None) in typing.get_args(hint)
        if optional:
            hint = typing.get_args(hint)[0]
        kind = typing.get_origin(hint) or hint
        found.append(Declaration(field.name, kind, optional, field.default, **field.metadata))
    return tuple(found)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checks each field's type and range. Subclasses add the checks that span fields."""

    def __post_init__(self) -> None:
        for declared in declarations(type(self)):
            value = getattr(self, declared.name)
            if value is not None or not declared.optional:
                object.__setattr__(self, declared.name, _checked(declared, value))


def _checked(declared: Declaration, value: Any) -> Any:
    """Returns `value` as the declared type, so that equal settings print and hash alike."""

    def refuse(wanted: str) -> UserError:
        return UserError(f"--{declared.name}={value} must be {wanted}.")

    if declared.kind is bool:
        if not isinstance(value, bool):
            raise refuse("true or false")
        return value
    if declared.kind is tuple:
        if isinstance(value, str | numbers.Real):  # As on the command line.
            value = next(csv.reader([str(value).replace("\n", " ")]), [])
        if not isinstance(value, list | tuple):
            raise refuse("a list")
        return tuple(str(item) for item in value)
    if declared.kind is str:
        text = value.__fspath__() if hasattr(value, "__fspath__") else value
        if not isinstance(text, str) or not text or "\n" in text or "\r" in text:
            raise refuse("one line of text")
        if declared.choices and text not in declared.choices:
            raise refuse("one of " + ", ".join(declared.choices))
        return text

    whole = declared.kind is int
    if isinstance(value, bool) or not isinstance(
        value, numbers.Integral if whole else numbers.Real
    ):
        raise refuse("a whole number" if whole else "a number")
    if not whole and not math.isfinite(value):
        raise refuse("a finite number")
    if not all(_LIMITS[name](value, limit) for name, limit in declared.limits.items()):
        limits = (f"{name.replace('_', ' ')} {limit}" for name, limit in declared.limits.items())
        raise refuse(" and ".join(limits))
    if "at_most" not in declared.limits and abs(declared.kind(value)) > _LARGEST[declared.kind]:
        raise refuse(f"at most {_LARGEST[declared.kind]} in size")
    return declared.kind(value)
