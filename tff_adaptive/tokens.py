"""Text as token numbers, and back. A vocabulary is public: it is never learned from the data."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator

MARKS = ("<pad>", "<unk>", "<bos>", "<eos>")
PAD, UNKNOWN, BEGIN, END = range(len(MARKS))
FIRST_REAL = len(MARKS)
_PLAIN_FORMS = str.maketrans(
    {
        "\N{LEFT SINGLE QUOTATION MARK}": "'",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{LEFT DOUBLE QUOTATION MARK}": '"',
        "\N{RIGHT DOUBLE QUOTATION MARK}": '"',
        "\N{NO-BREAK SPACE}": " ",
        "\t": " ",
        "\r": "\n",
        "\N{ZERO WIDTH NO-BREAK SPACE}": None,
    }
)
_WORD = re.compile(r"\w+(?:'\w+)*|\S")


def normalized(text: str) -> str:
    """Undoes what editors and operating systems do to line ends, quotes, spaces and accents."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").translate(_PLAIN_FORMS))


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Token `i` is `tokens[i]`, and `MARKS` come first. With a space among them, they are
    characters. Otherwise they are words.

    >>> words = Vocabulary((*MARKS, "to", "be", ","))
    >>> words.encode("To be, or")
    [4, 5, 6, 1]
    """

    tokens: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.tokens)

    @functools.cached_property
    def of_characters(self) -> bool:
        return " " in self.tokens

    @property
    def unit(self) -> str:
        """What a token is called."""
        return "character" if self.of_characters else "word"

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens) if i >= FIRST_REAL}

    def encode(self, text: str) -> list[int]:
        """Returns a text's tokens. One that is not listed as written is tried in lower case."""
        text, number = normalized(text), self._numbers.get
        pieces = text if self.of_characters else self._words(text)
        return [number(piece) or number(piece.lower(), UNKNOWN) for piece in pieces]

    def decode(self, numbers: Iterable[int]) -> str:
        """Returns the text of tokens. Of the marks, only that of an unknown token shows."""
        shown = (self.tokens[n] for n in numbers if n >= FIRST_REAL or n == UNKNOWN)
        return ("" if self.of_characters else " ").join(shown)

    def _words(self, text: str) -> Iterator[str]:
        """Splits at spaces, and then at punctuation unless the list has the piece whole."""
        for piece in text.split():
            if piece in self._numbers or piece.lower() in self._numbers:
                yield piece
                continue
            # To `re`, the vowel signs of scripts such as Devanagari are not part of a word.
            letters = "".join("a" if unicodedata.category(c)[0] == "M" else c for c in piece)
            yield from (piece[found.start() : found.end()] for found in _WORD.finditer(letters))


def as_row(tokens: list[int], length: int, to_continue: bool = False) -> list[int]:
    """Returns a model's input: a text's first tokens, or to continue it its last, and padding.

    >>> as_row([7, 8], 4), as_row([7, 8], 4, to_continue=True), as_row([7, 8, 9], 2, True)
    ([7, 8, 0, 0], [2, 7, 8, 0], [8, 9])
    """
    kept = [BEGIN, *tokens][-length:] if to_continue else tokens[:length]
    return kept + [PAD] * (length - len(kept))


CHARACTERS = Vocabulary((*MARKS, *map(chr, range(ord(" "), ord("~") + 1)), "\n"))


def visible(token: str) -> str:
    """Returns a token as a label, with a name in place of white space."""
    return {" ": "<space>", "\n": "<newline>"}.get(token, token)
