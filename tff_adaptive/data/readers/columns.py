"""Gives each column of a table its role, by its name."""

import dataclasses
import math
import re
from collections.abc import Collection, Sequence
from typing import Literal

from tff_adaptive.data import naming
from tff_adaptive.data.rows import Request, line_up
from tff_adaptive.errors import UserError
from tff_adaptive.tables.names import listed, plain
from tff_adaptive.targets import Target

# One column of text or of whole inputs, or a column for each pixel or feature.
Form = Literal["text", "arrays", "pixels", "columns"]
_INDEX = re.compile(r"(unnamed\d+|index|indexlevel\d+|level0|row(id|no|num|number|name|names)?)?")
_EXAMPLE_ID = re.compile(r"(sample|example|record|image|text)?(id|idx)")
_PIXEL = re.compile(r"(?:pixels?|pix|px|p|x)?[\W_]*(\d{1,9})(?:[x\W_]+(\d{1,9}))?\W*", re.I)


@dataclasses.dataclass(frozen=True)
class Header:
    """A source's columns.

    Attributes:
        packed: The columns whose cells are arrays or encoded images.
        rare: In a source without a header, the keys that most clients lack. They may be features,
            and have another role only if a flag names them, or as the splits or the only labels.
    """

    source: str
    names: Sequence[str]
    packed: Collection[int] = ()
    rare: Collection[int] = ()


@dataclasses.dataclass(frozen=True)
class Roles:
    """The positions of the columns that are not inputs."""

    labels: list[int]
    client: int | None
    person: int | None
    splits: list[int]
    ignored: set[int]

    @property
    def taken(self) -> set[int | None]:
        return {*self.labels, self.client, self.person, *self.splits, *self.ignored}


def find_roles(
    header: Header, request: Request, *, has_clients: bool, needs_labels: bool = True
) -> Roles:
    """Finds the roles that flags give, then those that a schema had, and then usual names.

    `has_clients` says that the source names its clients apart from its columns.
    """
    names, source, settings, schema = header.names, header.source, request.settings, request.schema

    def at(wanted: Sequence[str | None]) -> list[int]:
        return [i for i in line_up(names, [name for name in wanted if name]) if i is not None]

    inputs = at([*(c.name for c in schema.columns), schema.text_column]) if schema else []
    inputs += at([settings.text_column])
    left_out = set(at(schema.ignored_columns) if schema else ())
    splits = [i for i, name in enumerate(names) if naming.tells_split(name) and i not in inputs]
    if not request.labelled:
        known = at([*settings.ignore_columns, settings.label_column, settings.client_column])
        known += at([*schema.label_columns, schema.client_column]) if schema else []
        roles = naming.LABEL if request.keeps_ids else naming.CLIENT + naming.LABEL
        usual = [i for i, name in enumerate(names) if naming.has_role(name, roles)]
        return Roles([], None, None, [], {*known, *usual, *splits, *left_out} - set(inputs))

    ignored, person = naming.ignored(names, source, settings), None
    if settings.person_column:
        person = naming.position(names, settings.person_column, "privacy_unit", source)
    labels = naming.find_labels(names, source, settings) if settings.label_column else []
    if not labels and schema and len(at(schema.label_columns)) == len(schema.label_columns):
        labels = at(schema.label_columns)
    others = [*ignored, *left_out, *inputs, person]
    client = None
    if settings.client_column or not has_clients:
        known = at([schema.client_column]) if schema and not settings.client_column else []
        is_none = schema and not settings.client_column and schema.client_column == "none"
        taken = [*others, *labels, *header.packed, *header.rare]
        if not is_none:
            client = known[0] if known else naming.find_client(names, source, settings, taken)
    if settings.predicts is Target.NEXT_TOKEN or not needs_labels:
        labels = []
    elif not labels:
        labels = naming.find_labels(names, source, settings, [*others, client, *header.rare])
        labels = labels or naming.find_labels(names, source, settings, [*others, client])
        if not labels:
            raise UserError(_no_labels(header, request))
    named = [i for i in (*labels, client, person) if i is not None]
    if len({*named, *ignored}) < len(named) + len(ignored):
        raise UserError(
            "--label_column, --client_column, --privacy_unit and --ignore_columns must name "
            "different columns."
        )
    for column in named:
        if any(names[i] == names[column] for i in set(range(len(names))) - {column, *ignored}):
            raise UserError(f"{source} has two columns called {names[column]!r}. Rename one.")
    ignored |= left_out - {*named, *inputs}
    return Roles(
        labels, client, person, [i for i in splits if i not in {*named, *ignored}], ignored
    )


def _no_labels(header: Header, request: Request) -> str:
    names, schema = header.names, request.schema
    if schema and schema.label_columns:
        lack = f"lacks {listed(schema.label_columns)}, which had the model's labels. Name the one"
    elif any(naming.has_role(name, naming.TEXT) for name in names):
        lack = (
            "has text and no column of labels. Add --task=next_token to predict the text itself, "
            "or name the one"
        )
    else:
        lack = "has no column called label, class, target or y. Name the one"
    return (
        f"{header.source} {lack} that holds the labels with --label_column. Its columns are "
        f"{listed(names)}."
    )


def find_inputs(header: Header, rest: Sequence[int], request: Request) -> tuple[list[int], Form]:
    """Returns the columns among `rest` that may be inputs, and what they are."""
    names, settings, schema = header.names, request.settings, request.schema
    wanted = [*settings.categorical_columns, *(schema.feature_names if schema else ())]
    kept = set(line_up(names, wanted))
    rest = [i for i in rest if i in kept or not is_numbering(names[i])]
    common = [i for i in rest if i not in header.rare]
    packed = [i for i in common if i in header.packed]
    if (text := _text(header, common, request)) is not None:
        return [text], "text"
    if schema and not kept.isdisjoint(rest) and schema.feature_names:
        return rest, "columns"
    if len(packed) > 1:
        raise UserError(
            f"{header.source} has arrays in {listed([names[i] for i in packed])}. Keep one as the "
            "input, and give the others to --ignore_columns."
        )
    if pixels := _pixels(names, common, request):
        return pixels, "pixels"
    if not rest:
        raise UserError(f"{header.source} has no column left for features: {listed(names)}.")
    if packed:
        return packed, "arrays"
    return (common, "pixels") if request.image_shape else (rest, "columns")


def is_numbering(name: str) -> bool:
    """Whether a column only tells rows apart."""
    return bool(_INDEX.fullmatch(plain(name)) or _EXAMPLE_ID.fullmatch(plain(name)))


def _text(header: Header, rest: Sequence[int], request: Request) -> int | None:
    names, settings, schema = header.names, request.settings, request.schema
    if settings.text_column:
        found = naming.position(names, settings.text_column, "text_column", header.source)
        if found not in rest and found not in header.rare:
            raise UserError("--text_column names a column that another flag names too.")
        return found
    own = line_up(names, [schema.text_column])[0] if schema and schema.text_column else None
    if own in rest or own in header.rare:
        return own
    if not request.wants_text:
        may_be = not schema and settings.predicts is Target.CLASS and not header.packed
        usual = [i for i in rest if naming.has_role(names[i], naming.TEXT)] * may_be
        return next((i for i in usual if len(rest) == 1 or plain(names[i]) == "text"), None)
    others = set(range(len(names))) - set(rest)
    advice = "Name the column of text with --text_column."
    usual_one = naming.detect(names, (*naming.TEXT, frozenset("x")), header.source, advice, others)
    if usual_one is None and len(rest) != 1:
        raise UserError(f"{header.source} has the columns {listed(names)}. {advice}")
    return rest[0] if usual_one is None else usual_one


def _pixels(names: Sequence[str], rest: Sequence[int], request: Request) -> list[int]:
    """Returns the columns that are named as an image's pixels, in the order of their numbers."""
    numbered = {}
    for i in rest:
        if match := _PIXEL.fullmatch(names[i]):
            numbered[i] = (int(match[1]), int(match[2] or 0))
    is_table = request.schema.form != "images" if request.schema else request.settings.as_table
    if is_table or len(numbered) != math.prod(request.image_shape or (28, 28)):
        return []
    return sorted(numbered, key=numbered.__getitem__)
