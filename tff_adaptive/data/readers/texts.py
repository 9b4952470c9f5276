"""Examples from a column of text, whichever format it comes from."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tff_adaptive.data import naming, text
from tff_adaptive.data.examples import Examples, Names, Place, join
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import labels as targets
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables import numerals
from tff_adaptive.tables.names import cleaned, listed, plain
from tff_adaptive.tokens import BEGIN, Vocabulary

if TYPE_CHECKING:
    from tff_adaptive.tables.grid import TextTable

_WORDS = "text snippet sentence speech utterance tweet review message document content body prompt"
_TEXT = (frozenset(word + ending for word in _WORDS.split() for ending in ("", "s")),)
_NUMBERING = re.compile(r"(unnamed\d+|index|(row|sample|example|text)?(id|idx|no|number))?")
_LEAF_MARKS = ("<BOS>", "<EOS>", "<PAD>")
_SENTIMENT_FIELDS = 5


def is_asked_for(settings: DataSettings) -> bool:
    """Whether the flags say that the data is text."""
    given = settings.text_column or settings.sequence_length or settings.vocabulary != "characters"
    return settings.task == "next_token" or bool(given)


def names_text(name: str, settings: DataSettings) -> bool:
    """Whether a column or array may be that of the text."""
    wanted = settings.text_column
    return plain(name) == plain(wanted) if wanted else naming.has_role(name, _TEXT)


def is_usual_name(name: str) -> bool:
    """Whether people call a column of text so."""
    return naming.has_role(name, _TEXT)


def marks_header(cell: str, settings: DataSettings) -> bool:
    """Whether a cell shows its row to be the header of a table that has no labels."""
    return names_text(cell, settings) or is_usual_name(cell) or naming.names_role(cell)


def holds_text(names: Sequence[str], first_row: Sequence[Any], inputs: Inputs) -> bool:
    """Whether to read these columns as text: if told to, or if text is plainly the only input."""
    settings = inputs.settings
    if is_asked_for(settings) or inputs.vocabulary:
        return True
    if not inputs.labelled:  # For a model that takes no text.
        return False
    named = {settings.label_column, settings.client_column, *settings.ignore_columns}
    taken = {plain(name) for name in named if name}
    rest = [
        (name, cell)
        for name, cell in zip(names, first_row, strict=True)
        if not (
            plain(name) in taken
            or naming.has_role(name, naming.CLIENT + naming.LABEL)
            or naming.tells_split(name, cell)
            or _NUMBERING.fullmatch(plain(name))
        )
    ]
    if len(rest) != 1 or not _is_words(rest[0][1]):
        return False
    name, cell = rest[0]
    return is_usual_name(name) or (plain(name) == "x" and " " in str(cell))


class TextRows:
    """Adds the tokens of each batch to `inputs`, and keeps the other columns, as `Table` does.

    Attributes:
        text: The position of the column of text.
    """

    def __init__(
        self,
        names: Sequence[str],
        first_row: Sequence[Any],
        source: str,
        inputs: Inputs,
        *,
        has_clients: bool = False,
    ) -> None:
        settings = inputs.settings
        self.names, self._source, self._inputs = names, source, inputs
        self._next_token = settings.task == "next_token"
        if not self._next_token and settings.task != "classification":
            raise UserError(
                f"{source} is read as text, which is for --task=classification or next_token, "
                f"and not for --task={settings.task}."
            )
        self._client: int | None = None
        self._label: int | None = None
        self._split: int | None = None
        if inputs.labelled:
            unused = self._find_roles(first_row, has_clients)
        else:
            self.text, unused = self._find_text_alone(first_row), []

        inputs.consulted |= {"vocabulary", "sequence_length"}
        inputs.vocabulary = inputs.vocabulary or text.read_vocabulary(settings.vocabulary).tokens
        self._vocabulary = Vocabulary(inputs.vocabulary)
        self._length = text.sequence_length(settings, self._vocabulary)
        roles = {"Texts": self.text, "Labels": self._label, "Clients": self._client}
        self._notes = [
            f"{role} come from the column {names[i]!r}."
            for role, i in roles.items()
            if i is not None
        ] + [f"These columns were left out: {listed(unused)}."] * bool(unused)
        self._parts: list[tuple[str, Examples]] = []

    def _find_roles(self, first_row: Sequence[Any], has_clients: bool) -> list[str]:
        """Gives each column its role, and returns the names of those that have none."""
        names, source, settings = self.names, self._source, self._inputs.settings
        taken: list[int | None] = list(naming.ignored(names, source, settings))
        if settings.text_column:
            taken.append(naming.position(names, settings.text_column, "text_column", source))
        if settings.client_column or not has_clients:
            chosen = naming.find_label(names, source, settings) if settings.label_column else None
            self._client = naming.find_client(names, source, settings, [*taken, chosen])
        self._label = self._find_label(first_row, [*taken, self._client], has_clients)
        rest = [i for i in range(len(names)) if i not in (*taken, self._client, self._label)]
        self._split = next((i for i in rest if naming.tells_split(names[i], first_row[i])), None)
        rest = [i for i in rest if i != self._split]
        named = taken[-1] if settings.text_column else None
        self.text = self._find_text(first_row, rest) if named is None else named
        if self.text in (self._client, self._label, *taken[:-1]):
            raise UserError("--text_column names a column that another flag names too.")
        unused = [names[i] for i in rest if i != self.text]
        if self._client is None and not has_clients and not settings.client_column:
            _refuse_possible_clients(unused, source)
        return unused

    def _find_text_alone(self, first_row: Sequence[Any]) -> int:
        """Data to predict for may have any of the run's other columns, or call its text anew."""
        names, settings = self.names, self._inputs.settings
        rest = [i for i, name in enumerate(names) if names_text(name, settings)]
        others = {settings.label_column, settings.client_column, *settings.ignore_columns}
        rest = rest or [
            i
            for i, name in enumerate(names)
            if name not in others
            and not naming.has_role(name, naming.CLIENT + naming.LABEL)
            and not naming.tells_split(name, first_row[i])
        ]
        return rest[0] if len(rest) == 1 else self._find_text(first_row, rest)

    def _find_label(
        self, first_row: Sequence[Any], taken: list[int | None], has_clients: bool
    ) -> int | None:
        """For the next token, only LEAF has labels: the character that follows each window."""
        names, settings = self.names, self._inputs.settings
        row = dict(zip(names, first_row, strict=True))
        x, y = row.get("x"), row.get("y")
        is_leaf = has_clients and isinstance(x, str) and isinstance(y, str) and len(y) == 1
        if self._next_token:
            return names.index("y") if is_leaf else None
        if is_leaf and len(row["x"]) == 80 and not (settings.label_column or row["y"].isdigit()):
            raise UserError(
                f"{self._source} has windows of text, each with the character that follows. Add "
                "--task=next_token, or --label_column=y if those characters are classes."
            )
        label = naming.find_label(names, self._source, settings, taken)
        if label is None:
            raise UserError(
                f"{self._source} has text and no column of labels. Add --task=next_token to "
                "predict the text itself, or name the labels with --label_column. Its columns "
                f"are {listed(names)}."
            )
        return label

    def _find_text(self, first_row: Sequence[Any], rest: list[int]) -> int:
        names, advice = self.names, "Name the column of text with --text_column."
        others = set(range(len(names))) - set(rest)
        found = naming.detect(names, _TEXT, self._source, advice, others)
        fitting = [i for i in rest if _is_words(first_row[i])] if found is None else [found]
        fitting = [i for i in fitting if plain(names[i]) == "x"] or fitting
        if len(fitting) != 1:
            raise UserError(f"{self._source} has the columns {listed(names)}. {advice}")
        return fitting[0]

    def add(
        self,
        get: Callable[[int], Any],
        place: Place,
        *,
        clients: Any = None,
        split: np.ndarray | None = None,
    ) -> None:
        """Adds a batch whose columns `get` returns by position."""
        texts = [
            _as_text(cell, lambda row=row: f"{place(row)}, column {self.names[self.text]!r}")  # type: ignore[misc]
            for row, cell in enumerate(get(self.text))
        ]
        if not self._inputs.labelled:
            return self._add_unlabelled(texts, place)
        labels: Any = None if self._label is None else get(self._label)
        if self._next_token:
            if labels is not None:
                texts = _joined_windows(texts, list(map(str, labels)))
                self._notes.append("LEAF's overlapping windows were joined into running text.")
            tokens = list(map(self._vocabulary.encode, texts))
            x, labels, rows = text.windows(tokens, self._length)
            if self._label is None:
                self._count("{} empty texts were left out.", sum(not each for each in tokens))
        else:
            rows, x = np.arange(len(texts)), self._padded(list(map(self._vocabulary.encode, texts)))
        if not len(rows):
            return

        def at(row: int) -> str:
            return place(int(rows[row]))

        def named(column: Any, what: str) -> Names:
            return Names.of([column[row] for row in rows], what, at)

        with Problems() as problems:
            with problems.collecting():
                labels = (
                    labels if self._next_token else Names.of(labels, "label", at, optional=True)
                )
            with problems.collecting():
                clients = clients if self._client is None else get(self._client)
                none = clients is None or self._inputs.settings.client_column == "none"
                clients = None if none else named(clients, "client id")
            with problems.collecting():
                split = None if split is None else split[rows]
                if self._split is not None:
                    told = named(get(self._split), "split")
                    split = naming.split_codes(self.names[self._split], told, at)
        self._inputs.add_tokens(x, at)
        outputs = self._vocabulary.tokens if self._next_token else None
        column = None if self._client is None else self.names[self._client]
        part = Examples(labels, at, clients, split, outputs, client_column=column)
        self._parts.append((self._source, part))

    def _add_unlabelled(self, texts: list[str], place: Place) -> None:
        """Adds one row for each text. To be continued, a text needs its last tokens."""
        tokens = list(map(self._vocabulary.encode, texts))
        if self._next_token:
            tokens = [[BEGIN, *each][-self._length :] for each in tokens]
        self._inputs.add_tokens(self._padded(tokens), place)
        self._parts.append((self._source, Examples(targets.none(len(texts))[0], place)))

    def _padded(self, tokens: list[list[int]]) -> np.ndarray:
        cut = f"{{}} texts were cut to their first {self._length:,} tokens (--sequence_length)."
        self._count(cut, sum(len(each) > self._length for each in tokens))
        return text.padded(tokens, self._length)

    def _count(self, warning: str, count: int) -> None:
        self._inputs.changes[warning] += count

    def finish(self) -> Examples:
        """Returns the labels, clients and splits of all the batches."""
        if not self._parts:
            raise UserError(f"{self._source} holds no examples: every text is empty.")
        return dataclasses.replace(join(self._parts), notes=tuple(dict.fromkeys(self._notes)))


def read_table(table: "TextTable", inputs: Inputs) -> Examples:
    """Reads the cells of a CSV file or a worksheet."""
    first_row = [column[0].as_py() for column in table.columns]
    rows = TextRows(table.names, first_row, table.source, inputs)

    def get(column: int) -> list[str]:
        cells = table.columns[column].to_pylist()
        return cells if column == rows.text else list(map(cleaned, cells))

    rows.add(get, dataclasses.replace(table, columns=[]).place)
    return rows.finish()


def _refuse_possible_clients(unused: Sequence[str], source: str) -> None:
    """Simulated clients would silently stand in for real ones, and weaken the guarantee."""
    if suspects := [name for name in unused if plain(name) not in ("", "index", "label")]:
        raise UserError(
            f"{source} has the columns {listed(suspects)}, and one may name clients. Say which "
            "with --client_column, or give --client_column=none to simulate clients."
        )


def _is_words(cell: Any) -> bool:
    if isinstance(cell, list):
        return any(map(_is_words, cell))
    if isinstance(cell, bytes) and b"\0" not in cell:
        cell = cell.decode(errors="replace")
    return isinstance(cell, str) and not numerals.is_number(cell)


def _as_text(cell: Any, place: Callable[[], str]) -> str:
    """Reads a string, a list of words, or one of LEAF's Sentiment140 or Reddit examples."""
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    if isinstance(cell, list):
        if len(cell) == _SENTIMENT_FIELDS and str(cell[0]).isdecimal() and ":" in str(cell[1]):
            return str(cell[-1])  # After the tweet's id, time, query and author.
        words = list(_flattened(cell))
        if all(isinstance(word, str) for word in words):
            return " ".join(word for word in words if word not in _LEAF_MARKS)
    if isinstance(cell, list | dict | np.ndarray):
        raise UserError(f"{place()} is {str(cell)[:40]}, which is not text. See --text_column.")
    return "" if cell is None or cell != cell else str(cell)


def _flattened(items: list[Any]) -> Iterator[Any]:
    for item in items:
        yield from item if isinstance(item, list) else [item]


def _joined_windows(windows: list[str], following: list[str]) -> list[str]:
    """Gives each run of sliding windows to its first row as one text, and empties the others."""
    pieces: list[list[str]] = [[] for _ in windows]
    start, expected = 0, None
    for row, (window, character) in enumerate(zip(windows, following, strict=True)):
        if window != expected:
            start, pieces[row] = row, [window]
        pieces[start].append(character)
        expected = window[1:] + character
    return list(map("".join, pieces))
