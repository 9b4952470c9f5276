"""Reads typed records from JSON, and says where a stored or edited one does not fit its type."""

import dataclasses
import difflib
import math
import types
import typing
from typing import Any, TypeVar

from tff_adaptive.errors import UserError

T = TypeVar("T")
_WORDS = {str: "text in quotes", int: "a whole number", float: "a number", bool: "true or false"}


def from_json(kind: type[T], stored: Any, source: object) -> T:
    """Returns a dataclass of scalars, literals, optionals, tuples and other such dataclasses."""
    try:
        return _typed(kind, stored, "")
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def _typed(kind: Any, value: Any, path: str) -> Any:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _typed(options[0], value, path)
    if origin is typing.Literal:
        wanted, fits = f"one of {', '.join(options)}", value in options
    elif origin is tuple:
        wanted, fits = "a list", isinstance(value, list | tuple)
        if fits:
            return tuple(_typed(options[0], item, f"{path}[{i}]") for i, item in enumerate(value))
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind):
        wanted, fits = "an object", isinstance(value, dict)
        if fits:
            return _record(kind, value, f"{path}." if path else "")
    else:
        if (kind, type(value)) in ((float, int), (str, int)):
            value = kind(value)
        wanted = _WORDS[kind]
        fits = type(value) is kind and (kind is not float or math.isfinite(value))
    if not fits:
        raise UserError(f"{path or 'its content'} is {str(value)[:40]!r}, and must be {wanted}.")
    return value


def _record(kind: Any, stored: dict[str, Any], prefix: str) -> Any:
    hints = typing.get_type_hints(kind)
    for name in stored.keys() - hints.keys():
        close = difflib.get_close_matches(name, hints, n=1)
        advice = f"Did you mean {close[0]}?" if close else f"There are {', '.join(hints)}."
        raise UserError(f"there is no field {prefix}{name}. {advice}")
    for field in dataclasses.fields(kind):
        if field.name not in stored and field.default is field.default_factory:
            raise UserError(f"{prefix}{field.name} is missing.")
    return kind(**{name: _typed(hints[name], v, prefix + name) for name, v in stored.items()})
