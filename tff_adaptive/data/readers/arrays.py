"""Named arrays with one row per example, wherever they are kept."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.examples import Coded, Examples, Names, Place, join
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import labels, text_arrays
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables.names import listed, plain

_CLASS_NAMES = ("classnames", "labelnames", "targetnames")
_FEATURE_NAMES = "featurenames"
_CATEGORIES = "categorynames"
_SPLIT_FLAGS = ("istest", "istrain", "isvalidation", "split")


@dataclasses.dataclass(frozen=True)
class _Roles:
    """The names of one split's arrays. `called` is that of the inputs, without the split."""

    x: str
    called: str
    y: list[str]
    client: str | None
    splits: list[str]


@dataclasses.dataclass(frozen=True)
class _Features:
    """What the source says of a table's columns, and those to leave out."""

    names: tuple[str, ...]
    dropped: set[str]
    categories: dict[int, list[str]]


def read(names: Sequence[str], get: Callable[[str], Any], source: str, inputs: Inputs) -> Examples:
    """Reads one set of arrays, or one for each split, as in `x_train` and `x_test`.

    `get` fetches an array by name, and is only called for those that are used.
    """
    get, settings = functools.cache(get), inputs.settings
    if (of_text := text_arrays.read(names, get, source, inputs)) is not None:
        return of_text
    feature_names = next((_texts(get(n)) for n in names if plain(n) == _FEATURE_NAMES), ())
    class_names = next((_texts(get(n)) for n in names if plain(n) in _CLASS_NAMES), None)
    stored = next((get(n) for n in names if plain(n) == _CATEGORIES), None)
    columns = [*map(str, get("x"))] if "x" in names and _is_table(get("x")) else feature_names
    everything = [*names, *(name for name in columns if name not in names)]
    dropped = set(settings.ignore_columns)  # Data to predict for need not have them.
    if inputs.labelled:
        dropped = {everything[i] for i in naming.ignored(everything, source, settings)}
    about = (_FEATURE_NAMES, _CATEGORIES, *_CLASS_NAMES)
    names = [n for n in names if n not in dropped and plain(n) not in about]
    features = _Features(feature_names, dropped, _categories(stored, source))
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
        if None not in told and inputs.labelled and naming.names_clients(name):
            _check_stray_clients(told, name, source, settings)
    parts, unused = [], names
    notes = []
    for split, members in told.items():
        find = _roles if inputs.labelled else _inputs_alone
        roles = find(members, get, source, settings)
        part = _read_set(roles, get, source, inputs, split, features)
        part = dataclasses.replace(part, class_names=class_names or part.class_names)
        if not all(naming.has_role(_split_and_key(y)[1], naming.LABEL) for y in roles.y):
            notes.append(f"Labels come from the array {listed(roles.y)}.")
        parts.append((f"{source}: {listed(list(members.values()))}", part))
        unused = [n for n in unused if n not in (roles.x, *roles.y, roles.client, *roles.splits)]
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


def _categories(stored: Any, source: str) -> dict[int, list[str]]:
    """Reads our layout's pairs of a column's position and a category's name."""
    found: dict[int, list[str]] = {}
    if stored is not None:
        if np.shape(stored)[1:] != (2,) or not all(map(str.isdecimal, _texts(stored[:, 0]))):
            raise UserError(f"{source}: category_names must be pairs of a position and a name.")
        for position, name in map(_texts, stored):
            found.setdefault(int(position), []).append(name)
    return found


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
    found = naming.find_labels(keys, source, settings)
    y, more = next(iter(found), None), found[1:]
    x = naming.detect(
        keys, naming.INPUT, source, "Give the others to --ignore_columns.", [y, *more]
    )
    client = naming.find_client(keys, source, settings, [x, y, *more])
    if x is None or y is None:
        shapes = {
            i: np.shape(get(members[k])) for i, k in enumerate(keys) if i not in (client, *more)
        }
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
    ys = [names[i] for i in (y, *more) if i is not None]
    return _Roles(names[x], keys[x], ys, None if client is None else names[client], splits)


def _inputs_alone(
    members: dict[str, str], get: Callable[[str], Any], source: str, settings: DataSettings
) -> _Roles:
    keys = list(members)
    x = naming.detect(keys, naming.INPUT, source, "Give the others to --ignore_columns.")
    if x is None:
        x = _only([i for i, key in enumerate(keys) if np.ndim(get(members[key])) > 1])
    if x is None:
        raise UserError(
            f"{source} has {listed(list(members.values())) or 'nothing in it'}, and it is not "
            "clear which are the inputs. Call them x, or give the others to --ignore_columns."
        )
    return _Roles(members[keys[x]], keys[x], [], None, [])


def _only(found: list[int]) -> int | None:
    return found[0] if len(found) == 1 else None


def _read_set(
    roles: _Roles,
    get: Callable[[str], Any],
    source: str,
    inputs: Inputs,
    split: int | None,
    features: _Features,
) -> Examples:
    """Reads one split's arrays. The inputs and the labels may each be a mapping of columns."""
    given, settings = get(roles.x), inputs.settings
    table = _spread(given, f"{source}, {roles.x!r}") if _is_table(given) else {}
    x = next(iter(table.values())) if table else as_array(given, f"{source}, {roles.x!r}")

    def place_in(name: str) -> Place:
        return lambda row: f"{source}, {name}[{row}]"

    def sized(name: str, value: Any) -> Any:
        ragged = settings.task == "multilabel" and isinstance(value, list)
        array = value if ragged else as_array(value, f"{source}, {name!r}")
        if len(array) != len(x):
            raise UserError(
                f"{source} has {len(x):,} rows of {roles.x!r} but {len(array):,} of "
                f"{name!r}. Give one for each example."
            )
        return array

    def named(name: str, what: str) -> Names:
        return Names.of(sized(name, get(name)), what, place_in(name))

    codes = None if split is None else np.full(len(x), split, np.int8)
    place = place_in(roles.y[0] if roles.y else roles.x)
    with Problems() as problems:
        with problems.collecting():
            if not roles.y:
                y, names = labels.none(len(x))
            elif settings.has_targets:
                first = get(roles.y[0])
                keys = {n: _split_and_key(n)[1] or n for n in roles.y}
                own = first if _is_table(first) else {keys[n]: get(n) for n in roles.y}
                own = {str(name): sized(name, own[name]) for name in own}
                y, names = labels.targets(own, settings.task, place_in)
            else:
                y, names = labels.classes(sized(roles.y[0], get(roles.y[0])), place)
        with problems.collecting():
            clients = named(roles.client, "client id") if roles.client else None
        for name in roles.splits:
            with problems.collecting():
                told = naming.split_codes(name, named(name, "split"), place_in(name))
                codes = told if codes is None else np.where(codes == 0, told, codes)
        with problems.collecting():
            if table:
                kept = [name for name in table if name not in features.dropped]
                order = [kept[i] for i in inputs.line_up(kept, source)]
                cells = [sized(name, table[name]) for name in order]
                inputs.add_columns(order, cells.__getitem__, place_in(roles.x))
            else:
                _add_array(x, features, place_in(roles.x), roles.called, source, inputs)
    return Examples(y, place, clients, codes, names, client_column=roles.client)


def _is_table(value: Any) -> bool:
    """Whether this is a mapping of columns or a data frame. A pandas Series has keys too."""
    return isinstance(value, Mapping) or hasattr(value, "columns")


def _spread(table: Any, place: str) -> dict[str, np.ndarray]:
    """Returns named inputs as columns. One with several values gives `name[0]`, `name[1]`..."""
    columns = {}
    for name in table:
        array = as_array(table[name], f"{place}, {name!r}")
        if array.ndim == 1:
            columns[str(name)] = array
        else:
            flat = array.reshape(len(array), -1).T
            columns |= {f"{name}[{i}]": column for i, column in enumerate(flat)}
    if not columns:
        raise UserError(f"{place} has no columns.")
    return columns


def _add_array(
    x: np.ndarray, features: _Features, place: Place, called: str, source: str, inputs: Inputs
) -> None:
    if x.ndim != 2:
        return inputs.add(x, place, called=called)
    order = list(range(x.shape[1]))
    names = features.names or [str(i + 1) for i in order]
    wanted = features.names or inputs.feature_names or names
    if len(wanted) != x.shape[1]:
        raise UserError(
            f"{source} has {x.shape[1]:,} features for the {len(wanted):,} feature names "
            f"{listed(wanted)}. Give one for each."
        )
    if features.names:
        order = [i for i in order if names[i] not in features.dropped]
        order = [order[i] for i in inputs.line_up([names[i] for i in order], source)]
    if not (features.categories or inputs.words.are_expected or x.dtype.kind in "OSU"):
        return inputs.add(
            x if order == list(range(x.shape[1])) else x[:, order], place, called=called
        )

    def cells(i: int) -> Any:
        column, known = x[:, order[i]], features.categories.get(order[i])
        if known is None:
            return column
        codes = np.nan_to_num(column, nan=len(known))
        if not np.isin(codes, np.arange(len(known) + 1)).all():
            raise UserError(f"{source}: {names[order[i]]!r} is not as category_names describes it.")
        return Coded([*known, ""], codes.astype(np.int32))

    coded = [i for i, position in enumerate(order) if position in features.categories]
    return inputs.add_columns([names[i] for i in order], cells, place, categorical=coded)


def as_array(value: Any, place: str) -> np.ndarray:
    """Returns `value` as an array with rows. A memory-mapped array stays one."""
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError:
        raise UserError(f"{place}: the rows differ in length. All must be alike.") from None
    if not array.ndim:
        raise UserError(f"{place} is a single value. It must have one row for each example.")
    return array
