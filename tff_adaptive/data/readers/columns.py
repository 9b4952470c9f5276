"""Decides what each column of a table is for."""

import dataclasses
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

from tff_adaptive.data import naming
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import listed, plain

_INDEX = re.compile(r"(unnamed\d+|index|indexlevel\d+|level0|row(id|no|num|number|name|names)?)?")
_EXAMPLE_ID = re.compile(r"(sample|example|record|image)?(id|idx)")
_ANNOTATION = re.compile(
    r"(remark|note|comment|description|file|filename|filepath|path|url|date|datetime|timestamp)s?"
)
_PIXEL = re.compile(r"(?:pixels?|pix|px|p|x)?[\W_]*(\d{1,9})(?:[x\W_]+(\d{1,9}))?\W*", re.I)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Positions of columns.

    Attributes:
        labels: One column, several for some tasks, or none in data to predict for.
        features: One column for each number, or a single column that holds whole inputs.
        pixels: Whether the features may be read as an image.
    """

    labels: list[int]
    client: int | None
    split: int | None
    features: list[int]
    pixels: bool
    notes: tuple[str, ...]


def lay_out(
    names: Sequence[str],
    first_row: Sequence[Any],
    packed: Collection[int],
    source: str,
    settings: DataSettings,
    *,
    has_clients: bool,
    labelled: bool = True,
) -> Layout:
    """Gives each column its role.

    Args:
        packed: The columns whose cells are arrays or encoded images.
        has_clients: Whether the source names clients apart from its columns.
        labelled: Whether labels and clients are wanted. If not, only features are looked for.
    """
    if not labelled:
        return _features_alone(names, packed, source, settings)
    ignored = naming.ignored(names, source, settings)
    client = None
    if settings.client_column or not has_clients:
        chosen = naming.find_labels(names, source, settings) if settings.label_column else []
        client = naming.find_client(names, source, settings, [*ignored, *packed, *chosen])
    labels = naming.find_labels(names, source, settings, [*ignored, client])
    if not labels:
        raise UserError(
            f"{source} has no column called label, class, target or y. Name the one that holds "
            f"the labels with --label_column. Its columns are {listed(names)}."
        )
    if client in labels or ignored & {*labels, client}:
        raise UserError(
            "--label_column, --client_column and --ignore_columns must name different columns."
        )
    rest = [i for i in range(len(names)) if i not in {*labels, client, *ignored}]
    for column in (*labels, client):
        if column is not None and any(names[i] == names[column] for i in rest):
            raise UserError(f"{source} has two columns called {names[column]!r}. Rename one.")
    split = next((i for i in rest if naming.tells_split(names[i], first_row[i])), None)
    declared = set(map(plain, settings.categorical_columns))
    unsure = [i for i in rest if plain(names[i]) not in declared]
    indexes = [i for i in unsure if _INDEX.fullmatch(plain(names[i]))]
    indexes += [i for i in unsure if _is_annotation(names[i], first_row[i])]
    ids = [i for i in unsure if _EXAMPLE_ID.fullmatch(plain(names[i]))]
    rest = [i for i in rest if i not in {split, *indexes, *ids}]

    features = _whole_input(names, rest, packed, source) or _pixels(names, rest, settings)
    pixels = bool(features) and plain(names[features[0]]) not in ("feature", "features")
    features = features or rest
    if not features:
        raise UserError(f"{source} has no column left for features: {listed(names)}.")
    unused = sorted({*rest, *ids} - set(features))
    if client is None and not has_clients and not settings.client_column:
        # Simulated clients would silently stand in for real ones, and weaken the guarantee.
        for i in unused:
            name = naming.as_flag_value([names[i]])
            raise UserError(
                f"{source} has a column {names[i]!r} that may name clients. Say so with "
                f"--client_column={name}, or give --ignore_columns={name} if it does not."
            )

    plural = "s" * (len(labels) > 1)
    notes = [f"Labels come from the column{plural} {listed([names[i] for i in labels])}."]
    if client is not None:
        notes.append(f"Clients come from the column {names[client]!r}.")
    if not pixels and features[0] not in packed:
        notes.append(f"The features are {listed([names[i] for i in features])}.")
    if dropped := sorted({*indexes, *unused}):
        left_out = listed([names[i] or "(no name)" for i in dropped])
        notes.append(f"These columns were left out: {left_out}.")
    return Layout(labels, client, split, features, pixels, tuple(notes))


def _features_alone(
    names: Sequence[str], packed: Collection[int], source: str, settings: DataSettings
) -> Layout:
    """Columns that may be labels or clients are set aside, if the model does not name its own."""
    roles = {plain(name) for name in (*settings.ignore_columns, settings.client_column or "")}
    rest = [
        i
        for i, name in enumerate(names)
        if plain(name) not in roles
        and not (naming.names_label(name, settings) or naming.names_clients(name))
        and not (_INDEX.fullmatch(plain(name)) or _EXAMPLE_ID.fullmatch(plain(name)))
        and not naming.tells_split(name, "")
    ]
    features = _whole_input(names, rest, packed, source) or _pixels(names, rest, settings)
    if not (features or rest):
        raise UserError(f"{source} has no column left for features: {listed(names)}.")
    pixels = bool(features) and plain(names[features[0]]) not in ("feature", "features")
    return Layout([], None, None, features or rest, pixels, ())


def _is_annotation(name: str, first_value: Any) -> bool:
    """Whether a column is text for people to read. Other text is taken for categories."""
    named = _ANNOTATION.fullmatch(plain(name)) is not None
    return named and not isinstance(first_value, bytes) and not numerals.is_number(str(first_value))


def _whole_input(
    names: Sequence[str], rest: list[int], packed: Collection[int], source: str
) -> list[int]:
    found = [i for i in rest if i in packed]
    if len(found) > 1:
        raise UserError(
            f"{source} has arrays in {listed([names[i] for i in found])}. Keep one as the "
            "input, and give the others to --ignore_columns."
        )
    return found


def _pixels(names: Sequence[str], rest: list[int], settings: DataSettings) -> list[int]:
    """Returns the columns that are named as an image's pixels, in the order of their numbers."""
    numbered = {}
    for i in rest:
        if match := _PIXEL.fullmatch(names[i]):
            numbered[i] = (int(match[1]), int(match[2] or 0))
    size = math.prod(settings.shape_of_images or (28, 28))
    if settings.as_table or len(numbered) != size:
        return []
    return sorted(numbered, key=numbered.__getitem__)
