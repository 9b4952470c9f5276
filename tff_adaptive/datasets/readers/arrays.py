"""Named arrays with one row per example, wherever they are kept."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tff_adaptive.datasets import naming
from tff_adaptive.datasets.examples import Examples, Names, join
from tff_adaptive.datasets.inputs import Inputs
from tff_adaptive.datasets.readers import text_arrays
from tff_adaptive.datasets.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables.names import listed, plain

_CLASS_NAMES = ("classnames", "labelnames", "targetnames")
_FEATURE_NAMES = "featurenames"
_SPLIT_FLAGS = ("istest", "istrain", "isvalidation", "split")


@dataclasses.dataclass(frozen=True)
class _Roles:
    """The names of one split's arrays. `called` is that of the inputs, without the split."""

    x: str
    called: str
    y: str
    client: str | None
    splits: list[str]


def read(names: Sequence[str], get: Callable[[str], Any], source: str, inputs: Inputs) -> Examples:
    """Reads one set of arrays, or one for each split, as in `x_train` and `x_test`.

    `get` fetches an array by name, and is only called for those that are used.
    """
    get, settings = functools.cache(get), inputs.settings
    if (of_text := text_arrays.read(names, get, source, inputs)) is not None:
        return of_text
    feature_names = next((_texts(get(n)) for n in names if plain(n) == _FEATURE_NAMES), ())
    class_names = next((_texts(get(n)) for n in names if plain(n) in _CLASS_NAMES), None)
    everything = [*names, *(name for name in feature_names if name not in names)]
    dropped = {everything[i] for i in naming.ignored(everything, source, settings)}
    names = [
        n for n in names if n not in dropped and plain(n) not in (_FEATURE_NAMES, *_CLASS_NAMES)
    ]
    features = {i: name for i, name in enumerate(feature_names) if name not in dropped}
    sets: dict[int | None, dict[str, str]] = {}
    for name in names:
        split, key = _split_and_key(name)
        sets.setdefault(split, {})[key] = name
    rest = sets.pop(None, {})
    told: dict[int | None, dict[str, str]] = {s: m for s, m in sets.items() if _names_inputs(m)}
    if not told and not _names_inputs(rest):
        told = {split: members for split, members in sets.items() if len(members) > 1}
    told = told or {None: {name: name for name in names}}
    for name in rest:
        if None not in told and naming.names_clients(name):
            _check_stray_clients(told, name, source, settings)
    parts, unused = [], names
    notes = []
    for split, members in told.items():
        roles = _roles(members, get, source, settings)
        part = _read_set(roles, get, source, inputs, split, features, len(feature_names))
        part = dataclasses.replace(part, class_names=class_names or part.class_names)
        if not naming.has_role(_split_and_key(roles.y)[1], naming.LABEL):
            notes.append(f"Labels come from the array {roles.y!r}.")
        parts.append((f"{source}: {listed(list(members.values()))}", part))
        unused = [n for n in unused if n not in (roles.x, roles.y, roles.client, *roles.splits)]
    if unused:
        notes.append(f"These arrays were left out: {listed(unused)}.")
    return dataclasses.replace(join(parts), notes=tuple(notes))


def _split_and_key(name: str) -> tuple[int | None, str]:
    """Returns the split of an array such as `train_set_x`, and its name within the split."""
    split, rest = naming.split_in(name)
    if split is None or plain(name) in _SPLIT_FLAGS:
        return None, name
    return split, rest.removeprefix("set_").removesuffix("_set")


def _names_inputs(members: dict[str, str]) -> bool:
    return any(naming.has_role(key, naming.INPUT) for key in members)


def _texts(array: Any) -> tuple[str, ...]:
    values = np.ravel(array).tolist()
    return tuple(v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values)


def _check_stray_clients(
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
            f"{name}_test, or use --client_column=none to simulate clients."
        )


def _roles(
    members: dict[str, str], get: Callable[[str], Any], source: str, settings: DataSettings
) -> _Roles:
    """Finds each array's role by its name or, where only one array could have it, by its shape."""
    splits = [name for name in members.values() if plain(name) in _SPLIT_FLAGS]
    keys = [key for key, name in members.items() if name not in splits]
    # A flag may name an array of one split, and so stand for those of the others.
    flags: dict[str, Any] = {
        flag: _split_and_key(value)[1]
        for flag in ("label_column", "client_column")
        if (value := getattr(settings, flag)) and plain(value) not in map(plain, keys)
    }
    settings = dataclasses.replace(settings, **flags)
    y = naming.find_label(keys, source, settings)
    x = naming.detect(keys, naming.INPUT, source, "Give the others to --ignore_columns.", [y])
    client = naming.find_client(keys, source, settings, [x, y])
    if x is None or y is None:
        shapes = {i: np.shape(get(members[k])) for i, k in enumerate(keys) if i != client}
        if x is None:
            rest = [i for i in shapes if i != y and (y is None or shapes[i][:1] == shapes[y][:1])]
            x = _only([i for i in rest if len(shapes[i]) > 1] or rest)
        if x is not None and y is None:
            y = _only([i for i in shapes if i != x and shapes[i] == shapes[x][:1]])
    if x is None or y is None:
        raise UserError(
            f"{source} has {listed(list(members.values())) or 'nothing in it'}, and it is not "
            "clear which are the inputs and the labels. Name the labels with --label_column and "
            "any clients with --client_column, and give all but the inputs to --ignore_columns."
        )
    names = [members[key] for key in keys]
    return _Roles(names[x], keys[x], names[y], None if client is None else names[client], splits)


def _only(found: list[int]) -> int | None:
    return found[0] if len(found) == 1 else None


def _read_set(
    roles: _Roles,
    get: Callable[[str], Any],
    source: str,
    inputs: Inputs,
    split: int | None,
    features: dict[int, str],
    named_features: int,
) -> Examples:
    """Reads one split's arrays. `features` are those to keep, of the `named_features`."""
    x = as_array(get(roles.x), f"{source}, {roles.x!r}")

    def place_in(name: str) -> Callable[[int], str]:
        return lambda row: f"{source}, {name}[{row}]"

    def column(name: str) -> np.ndarray:
        array = as_array(get(name), f"{source}, {name!r}")
        if len(array) != len(x):
            raise UserError(
                f"{source} has {len(x):,} rows of {roles.x!r} but {len(array):,} of "
                f"{name!r}. Give one for each example."
            )
        return array

    def named(name: str, what: str) -> Names:
        return Names.of(column(name), what, place_in(name))

    codes = None if split is None else np.full(len(x), split, np.int8)
    with Problems() as problems:
        with problems.collecting():
            y, numbered = from_one_hot(column(roles.y))
            labels = Names.of(y, "label", place_in(roles.y))
        with problems.collecting():
            clients = named(roles.client, "client id") if roles.client else None
        for name in roles.splits:
            with problems.collecting():
                told = naming.split_codes(name, named(name, "split"), place_in(name))
                codes = told if codes is None else np.where(codes == 0, told, codes)
        with problems.collecting():
            if named_features and x.ndim == 2:
                if named_features != x.shape[1]:
                    raise UserError(
                        f"{source} has {named_features:,} feature names for {x.shape[1]:,} "
                        "features. Give one for each."
                    )
                order = np.take(list(features), inputs.line_up(list(features.values()), source))
                x = x if np.array_equal(order, range(x.shape[1])) else x[:, order]
            inputs.add(x, place_in(roles.x), called=roles.called)
    return Examples(labels, place_in(roles.y), clients, codes, numbered, client_column=roles.client)


def from_one_hot(y: np.ndarray) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Returns class numbers and names if each row is zeros with a single one, or else `y`."""
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind not in "biuf":
        return y, None
    if ((y == 1).sum(axis=1) != 1).any() or np.count_nonzero(y) != len(y):
        return y, None
    return y.argmax(axis=1), tuple(map(str, range(y.shape[1])))


def as_array(value: Any, place: str) -> np.ndarray:
    """Returns `value` as an array with rows. A memory-mapped array stays one."""
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError:
        raise UserError(f"{place}: the rows differ in length. All must be alike.") from None
    if not array.ndim:
        raise UserError(f"{place} is a single value. It must have one row for each example.")
    return array
