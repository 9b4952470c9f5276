"""Named arrays with one row per example, wherever they are kept."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells
from tff_adaptive.data.readers import array_roles, columns, text_arrays
from tff_adaptive.data.rows import (
    TRAIN,
    Names,
    Place,
    Request,
    Rows,
    by_number,
    join,
    numbered,
)
from tff_adaptive.data.schema import positions
from tff_adaptive.errors import UserError
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import listed, plain

_CLASS_NAMES = ("classnames", "labelnames", "targetnames")
_FEATURE_NAMES = "featurenames"
_CATEGORIES, _DATES = "categorynames", "datefeatures"
# In place of feature_names, where these were the keys of records, and so are not public.
_FEATURE_KEYS = "featurekeys"
_EMPTY_CLIENTS = "emptyclients"


@dataclasses.dataclass(frozen=True)
class _Features:
    """What the source says of a table's columns, and those to leave out."""

    names: tuple[str, ...]
    dropped: set[str]
    categories: dict[int, list[str]]
    dates: list[int]
    are_keys: bool


def read(names: Sequence[str], get: Callable[[str], Any], source: str, request: Request) -> Rows:
    """Reads one set of arrays, or one for each split, as in `x_train` and `x_test`.

    `get` fetches an array by name, and is only called for those that are used.
    """
    get, settings = functools.cache(get), request.settings
    if request.constants:
        size, stored_get = max(np.shape(get(name))[:1] for name in names), get
        extra = {name: np.full(size, value) for name, value in request.constants.items()}
        names, get = (
            [*names, *extra],
            lambda name: extra[name] if name in extra else stored_get(name),
        )
    has_tokens = set(names) >= text_arrays.LAYOUT

    def described(*kinds: str) -> Any:
        return next((get(name) for name in names if plain(name) in kinds), None)

    feature_names = _texts(described(_FEATURE_NAMES, _FEATURE_KEYS))
    class_names = by_number(_texts(described(*_CLASS_NAMES)))
    empty = _texts(described(_EMPTY_CLIENTS))
    own = [*map(str, get("x"))] if "x" in names and is_table(get("x")) else feature_names
    everything = [*names, *(name for name in own if name not in names)]
    dropped = set(settings.ignore_columns)  # Data to predict for need not have them.
    if request.labelled:
        dropped = {everything[i] for i in naming.ignored(everything, source, settings)}
    features = _Features(
        feature_names,
        dropped,
        _categories(described(_CATEGORIES), source),
        list(map(int, _texts(described(_DATES)))),
        described(_FEATURE_KEYS) is not None,
    )
    about = (_FEATURE_NAMES, _FEATURE_KEYS, _CATEGORIES, _DATES, _EMPTY_CLIENTS, *_CLASS_NAMES)
    about += ("vocabulary",) * has_tokens  # type: ignore[assignment]
    left_out = [name for name in names if name in dropped]
    names = [n for n in names if n not in dropped and plain(n) not in about]

    sets: dict[int | None, dict[str, str]] = {}
    for name in names:
        split, key = array_roles.split_and_key(name)
        sets.setdefault(split, {})[key] = name
    rest = sets.pop(None, {})
    told: dict[int | None, dict[str, str]] = {
        s: m for s, m in sets.items() if array_roles.names_inputs(m)
    }
    if not told and not array_roles.names_inputs(rest):
        told = {split: members for split, members in sets.items() if len(members) > 1}
    told = told or {None: {name: name for name in names}}
    for name in rest:
        if None not in told and request.labelled and naming.names_clients(name):
            array_roles.check_stray_clients(told, name, source, settings)
    parts, unused = [], names
    notes = []
    for split, members in told.items():
        find = array_roles.find if request.labelled else array_roles.find_inputs_alone
        roles = find(members, get, source, settings)
        parts.append(_read_set(roles, get, source, request, split, features))
        if not all(naming.has_role(array_roles.split_and_key(y)[1], naming.LABEL) for y in roles.y):
            notes.append(f"Labels come from the array {listed(roles.y)}.")
        used = (roles.x, *roles.y, roles.client, roles.person, *roles.splits)
        unused = [name for name in unused if name not in used]
    rows = dataclasses.replace(join(parts, source), class_names=class_names)
    if rows.clients:
        rows = dataclasses.replace(rows, clients=rows.clients.with_empty(empty))
    if unused and not has_tokens:
        notes.append(f"These arrays were left out: {listed(unused)}.")
    maybe = [name for name in (*unused, *left_out) if naming.may_name_people(name)]
    spare = {name: Cells.of(get(name)) for name in maybe if np.shape(get(name)) == (len(rows),)}
    rows = dataclasses.replace(rows, notes=tuple(notes), spare={**rows.spare, **spare})
    return text_arrays.with_vocabulary(rows, get, request) if has_tokens else rows


def _texts(array: Any) -> tuple[str, ...]:
    values = [] if array is None else np.ravel(array).tolist()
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


def _read_set(
    roles: array_roles.Roles,
    get: Callable[[str], Any],
    source: str,
    request: Request,
    split: int | None,
    features: _Features,
) -> Rows:
    """Reads one split's arrays. The inputs and the labels may each be a mapping of columns."""
    given, where = get(roles.x), f"{source}, {roles.x!r}"
    place = numbered(f"{source}, {roles.x}[", range(2**62), "]")
    if is_table(given):
        rows = _of_columns(_spread(given, where), features, source, place, request)
    else:
        x = as_array(given, where)
        is_list = x.ndim == 2 and isinstance(given, list | tuple)
        if is_list and not all(isinstance(row, np.ndarray) for row in given):
            # Lists have no type of their own, and one row's cells must not decide it for all.
            is_flat_image = request.image_shape or x.shape[1] == 28 * 28
            x = numerals.stacked(given, place) if is_flat_image else np.array(given, object)
        rows = _of_array(x, features, roles.called, source, place, request)

    def sized(name: str, value: Any) -> Any:
        value = value if isinstance(value, list | tuple) else as_array(value, f"{source}, {name!r}")
        if len(value) != len(rows):
            raise UserError(
                f"{source} has {len(rows):,} rows of {roles.x!r} but {len(value):,} of "
                f"{name!r}. Give one for each example."
            )
        return value

    def ids(name: str | None, what: str) -> Names | None:
        at = numbered(f"{source}, {name}[", range(2**62), "]")
        return None if name is None else Names.of(sized(name, get(name)), what, at)

    codes = None if split is None else np.full(len(rows), split, np.int8)
    for name in roles.splits:
        told = naming.split_codes(name, Cells.of(sized(name, get(name))))
        codes = told if codes is None else np.where(codes == TRAIN, told, codes)
    labels = {array_roles.split_and_key(name)[1] or name: get(name) for name in roles.y}
    if roles.y and is_table(first := get(roles.y[0])):
        labels = {str(name): first[name] for name in first}
    return dataclasses.replace(
        rows,
        labels={name: Cells.of(sized(name, value)) for name, value in labels.items()},
        clients=ids(roles.client, "client id"),
        client_column=roles.client,
        persons=ids(roles.person, "person's id"),
        split=codes,
    )


def is_table(value: Any) -> bool:
    """Whether this is a mapping of columns or a data frame. A pandas Series has keys too."""
    return isinstance(value, Mapping) or hasattr(value, "columns")


def _spread(table: Any, place: str) -> dict[str, np.ndarray]:
    """Returns named inputs as columns. One with several values gives `name[0]`, `name[1]`..."""
    found = {}
    for name in table:
        array = as_array(table[name], f"{place}, {name!r}")
        if array.ndim == 1:
            found[str(name)] = array
        else:
            flat = array.reshape(len(array), -1).T
            found |= {f"{name}[{i}]": column for i, column in enumerate(flat)}
    if len(set(map(len, found.values()))) != 1:
        raise UserError(f"{place} must have columns, all of one length.")
    return found


def _of_columns(
    table: Mapping[str, np.ndarray],
    features: _Features,
    source: str,
    place: Place,
    request: Request,
) -> Rows:
    names = [name for name in table if name not in features.dropped]
    if not names or not len(table[names[0]]):
        raise UserError(f"{source} holds no examples.")
    used = names
    if request.wants_text or "text" in names:
        header = columns.Header(source, names)
        rest = [
            i for i, n in enumerate(names) if not (request.wants_text and naming.names_clients(n))
        ]
        used = [names[i] for i in columns.find_inputs(header, rest or [0], request)[0]]
    cells = [Cells.of(table[name]) for name in used]
    others = {
        name: Cells.of(table[name])
        for name in table
        if name not in used and (name in names or naming.may_name_people(name))
    }
    return Rows(source, place, used, cells, spare=others, is_open=features.are_keys)


def _of_array(
    x: np.ndarray, features: _Features, called: str, source: str, place: Place, request: Request
) -> Rows:
    if not len(x):
        raise UserError(f"{source} holds no examples.")
    is_numeric = x.dtype.kind in "biuf"
    if x.ndim == 1 and not is_numeric and any(isinstance(c, str | bytes) for c in x[:100]):
        is_text = (
            request.schema.form == "text" if request.schema else not request.settings.has_targets
        )
        name = (request.settings.text_column or "text") if is_text else "1"
        return Rows(source, place, [name], [Cells.of(x)])
    if x.ndim > 2:
        return Rows(source, place, [called], [Cells((x,))], is_packed=True)
    x = x.reshape(len(x), -1)
    names = features.names or positions(x.shape[1])
    if len(names) != x.shape[1]:
        raise UserError(
            f"{source} has {x.shape[1]:,} features for the {len(names):,} feature names "
            f"{listed(names)}. Give one for each."
        )
    if is_numeric and not (features.categories or features.dates or features.are_keys):
        kept = [i for i, name in enumerate(names) if name not in features.dropped]
        own = tuple(names[i] for i in kept) if features.names else ()
        cells = Cells((x if len(kept) == len(names) else x[:, kept],))
        left_out = (i for i, name in enumerate(names) if name in features.dropped)
        spare = {names[i]: Cells.of(x[:, i]) for i in left_out if naming.may_name_people(names[i])}
        return Rows(source, place, [called], [cells], True, feature_names=own, spare=spare)
    table = {name: _column(x[:, i], i, features, source) for i, name in enumerate(names)}
    categorical = frozenset(names[i] for i in features.categories if i < len(names))
    rows = _of_columns(table, features, source, place, request)
    return dataclasses.replace(rows, categorical=categorical)


def _column(values: np.ndarray, position: int, features: _Features, source: str) -> Any:
    """Undoes the numbering of our layout's categories and dates."""
    if position in features.dates:
        return np.rint(values.astype(float) * 86400).astype("datetime64[s]")
    if (known := features.categories.get(position)) is None:
        return values
    codes = np.nan_to_num(values, nan=len(known))
    if not np.isin(codes, np.arange(len(known) + 1)).all():
        raise UserError(f"{source}: feature {position + 1} is not as category_names describes it.")
    import pyarrow

    return pyarrow.chunked_array(
        [pyarrow.DictionaryArray.from_arrays(codes.astype("i4"), [*known, ""])]
    )


def as_array(value: Any, place: str) -> np.ndarray:
    """Returns `value` as an array with rows. A memory-mapped array stays one."""
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
        if array.dtype.kind == "U" and isinstance(value, list | tuple):
            array = np.array(value, object)  # NumPy pads all to the longest, and respells numbers.
    except ValueError:
        raise UserError(f"{place}: the rows differ in length. All must be alike.") from None
    if not array.ndim:
        raise UserError(f"{place} is a single value. It must have one row for each example.")
    return array
