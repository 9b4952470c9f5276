"""Gives each of a source's named arrays its split and its role."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed, plain
from tff_adaptive.targets import Target

_SPLIT_FLAGS = ("istest", "istrain", "isvalidation", "split")


@dataclasses.dataclass(frozen=True)
class Roles:
    """The names of one split's arrays. `called` is that of the inputs, without the split."""

    x: str
    called: str
    y: list[str]
    client: str | None
    person: str | None
    splits: list[str]


def split_and_key(name: str) -> tuple[int | None, str]:
    """Returns the split of an array such as `train_set_x`, and its name within the split."""
    split, rest = naming.split_in(name)
    if split is None or plain(name) in _SPLIT_FLAGS:
        return None, name
    return split, rest.removeprefix("set_").removesuffix("_set")


def names_inputs(members: dict[str, str]) -> bool:
    return any(naming.has_role(key, naming.INPUT) for key in members)


def check_stray_clients(
    sets: dict[int | None, dict[str, str]], name: str, source: str, settings: DataSettings
) -> None:
    """Refuses client ids that belong to no split, which would otherwise be dropped unseen."""
    if settings.client_column != "none" and not any(
        naming.names_clients(key) or plain(key) == plain(settings.client_column or " ")
        for members in sets.values()
        for key in members
    ):
        raise UserError(
            f"{source} has inputs for each split but one {name!r}. Save {name}_train and "
            f"{name}_test, or use --client_column=none to make each row one."
        )


def find(
    members: dict[str, str], get: Callable[[str], Any], source: str, settings: DataSettings
) -> Roles:
    """Finds each array's role by its name or, where only one array could have it, by its shape."""
    splits = [name for name in members.values() if plain(name) in _SPLIT_FLAGS]
    keys = [key for key, name in members.items() if name not in splits]
    # A flag may name an array of one split, and so stand for those of the others.
    flags: dict[str, Any] = {
        flag: split_and_key(value)[1]
        for flag in ("label_column", "client_column")
        if (value := getattr(settings, flag)) and plain(value) not in map(plain, keys)
    }
    settings = dataclasses.replace(settings, **flags)
    found = naming.find_labels(keys, source, settings)
    y, more = next(iter(found), None), found[1:]
    x = _inputs(keys, source, settings, [y, *more])
    person = None
    if settings.person_column:
        person = naming.position(keys, settings.person_column, "privacy_unit", source)
    client = naming.find_client(keys, source, settings, [x, y, *more, person])
    needs_labels = settings.predicts is not Target.NEXT_TOKEN
    if x is None or y is None:
        shapes = {
            i: np.shape(get(members[k]))
            for i, k in enumerate(keys)
            if i not in (client, person, *more)
        }
        if x is None:
            rest = [i for i in shapes if i != y and (y is None or shapes[i][:1] == shapes[y][:1])]
            x = _only([i for i in rest if len(shapes[i]) > 1] or rest)
        if x is not None and y is None and needs_labels:
            y = _only([i for i in shapes if i != x and shapes[i] == shapes[x][:1]])
    if x is None or (y is None and needs_labels):
        raise UserError(
            f"{source} has {listed(list(members.values())) or 'nothing in it'}, and it is not "
            "clear which are the inputs and the labels. Name the labels with --label_column and "
            "any clients with --client_column, and give all but the inputs to --ignore_columns."
        )
    names = [members[key] for key in keys]
    ys = [names[i] for i in (y, *more) if i is not None]
    of_client, of_person = (None if i is None else names[i] for i in (client, person))
    return Roles(names[x], keys[x], ys * needs_labels, of_client, of_person, splits)


def _inputs(
    keys: Sequence[str], source: str, settings: DataSettings, taken: Sequence[int | None] = ()
) -> int | None:
    if settings.text_column and plain(settings.text_column) in map(plain, keys):
        return naming.position(keys, settings.text_column, "text_column", source)
    role = (*naming.INPUT, *naming.TEXT, frozenset({"tokens"}))
    return naming.detect(keys, role, source, "Give the others to --ignore_columns.", taken)


def find_inputs_alone(
    members: dict[str, str], get: Callable[[str], Any], source: str, settings: DataSettings
) -> Roles:
    keys = list(members)
    x = _inputs(keys, source, settings)
    if x is None:
        x = _only([i for i, key in enumerate(keys) if np.ndim(get(members[key])) > 1])
    if x is None:
        raise UserError(
            f"{source} has {listed(list(members.values())) or 'nothing in it'}, and it is not "
            "clear which are the inputs. Call them x, or give the others to --ignore_columns."
        )
    return Roles(members[keys[x]], keys[x], [], None, None, [])


def _only(found: list[int]) -> int | None:
    return found[0] if len(found) == 1 else None
