"""The names that people give to columns, arrays, files and splits."""

import difflib
import re
import shlex
from collections.abc import Collection, Sequence

import numpy as np

from tff_adaptive.data.cells import Cells
from tff_adaptive.data.rows import NO_SPLIT, TEST, TRAIN, VALIDATION, line_up
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import Problems
from tff_adaptive.tables.names import as_name, cleaned, listed, plain


def _forms(words: str, endings: Sequence[str]) -> frozenset[str]:
    return frozenset(word + ending for word in words.split() for ending in ("", *endings))


_ID = ("s", "id", "ids", "idx", "index", "name", "no", "nr", "num", "number", "key", "code")
# Each role's names come in ranks: a name of a later rank counts only if no earlier one is there.
CLIENT = (
    _forms("client", _ID),
    _forms("user writer author subject participant patient person customer speaker", _ID)
    | {"cid", "uid"},
    _forms("device site hospital silo node owner account member student", _ID)
    | {"group", "groups", "groupid", "groupids", "partitionid"},
)
LABEL = (
    _forms("label target class", ("s", "es", "id", "name", "idx")) | {"y", "ys"},
    _forms("character digit category outcome diagnosis species activity", ()) | {"finelabel"},
)
INPUT = (_forms("image img pixel feature input x", ("s",)), frozenset({"data"}))
TEXT = (
    _forms("text snippet sentence speech utterance tweet review message", ("s",))
    | _forms("document content body prompt", ("s",)),
)
_PERSON = _forms("employee staff worker doctor nurse teacher pupil child respondent", _ID) | _forms(
    "name fullname surname lastname email phone mrn ssn nhs passport iban household", _ID
)
_IDENTIFIER = {"id", "idx", "uid", "uuid", "idcode", "no", "nr", "serial", "key", "mrn", "ssn"}
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing", "t10k", "publictest", "privatetest"), TEST),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
}
_TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}


def words_of(name: str) -> list[str]:
    """Returns the words of a name such as `trainImages` or `x_test`, in lower case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def has_role(name: str, role: Sequence[frozenset[str]]) -> bool:
    return any(plain(name) in rank for rank in role)


def names_clients(name: str) -> bool:
    return has_role(name, CLIENT)


def names_person(name: str) -> bool:
    return plain(name) in _PERSON or has_role(name, CLIENT[1:2])


def names_identifier(name: str) -> bool:
    return (words_of(name) or [""])[-1] in _IDENTIFIER


def may_name_people(name: str) -> bool:
    return names_person(name) or names_identifier(name)


def names_text(name: str, settings: DataSettings) -> bool:
    """Whether a column or array may be that of the text."""
    return has_role(name, TEXT) or plain(name) == plain(settings.text_column or "text")


def names_label(name: str, settings: DataSettings) -> bool:
    """Whether a header's cell may be that of the labels."""
    wanted = settings.label_column
    if not wanted:
        return has_role(name, LABEL)
    return plain(name) in map(plain, [wanted, *wanted.split(",")])


def names_role(name: str) -> bool:
    """Whether a cell is surely a column's name. A lone y may be a value, for yes."""
    return has_role(name, CLIENT + LABEL) and plain(name) != "y"


def names_images(name: str) -> bool:
    return any(re.fullmatch(r"(image|img|pixel|picture|photo)s?\d*", w) for w in words_of(name))


def as_flag_value(names: Sequence[str]) -> str:
    """Returns names as a list that can be pasted into a shell."""
    return shlex.quote(",".join(name.replace(",", " ") for name in names))


def position(names: Sequence[str], wanted: str, flag: str, place: object) -> int:
    """Returns which of `names` a flag means."""
    exact = line_up(names, [wanted])[0]
    if exact is not None and names.count(wanted) < 2:
        return exact
    if found := [name for name in names if plain(name) == plain(wanted)]:
        raise UserError(f"--{flag}={wanted} fits {len(found)} columns of {place}. Rename one.")
    close = difflib.get_close_matches(wanted, names, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else f"It has {listed(names)}."
    raise UserError(f"--{flag}: {place} has no {wanted!r}. {advice}")


def ignored(names: Sequence[str], source: str, settings: DataSettings) -> set[int]:
    """Returns the positions that `--ignore_columns` names."""
    found = set()
    with Problems() as problems:
        for name in settings.ignore_columns:
            with problems.collecting():
                found.add(position(names, name, "ignore_columns", source))
    return found


def detect(
    names: Sequence[str],
    role: Sequence[frozenset[str]],
    place: object,
    advice: str,
    taken: Collection[int | None] = (),
) -> int | None:
    """Returns which of `names` plays `role`, if one does. Refuses to choose between equals."""
    for rank in role:
        found = [i for i, name in enumerate(names) if i not in taken and plain(name) in rank]
        if role is LABEL and len(found) > 1:
            # Beside a column called label, y is a coordinate.
            found = [i for i in found if plain(names[i]) != "y"] or found
        if len(found) > 1:
            raise UserError(f"{place} has {listed([names[i] for i in found])}. {advice}")
        if found:
            return found[0]
    return None


def find_label(
    names: Sequence[str], source: str, settings: DataSettings, taken: Sequence[int | None] = ()
) -> int | None:
    """Returns which of `names` holds the labels."""
    if settings.label_column:
        return position(names, settings.label_column, "label_column", source)
    return detect(names, LABEL, source, "Choose one with --label_column.", taken)


def find_labels(
    names: Sequence[str], source: str, settings: DataSettings, taken: Sequence[int | None] = ()
) -> list[int]:
    """Like `find_label`, for a `--label_column` that may list several."""
    wanted = settings.label_column or ""
    parts = [part.strip() for part in wanted.split(",")]
    if len(parts) == 1 or plain(wanted) in map(plain, names):
        found = find_label(names, source, settings, taken)
        return [] if found is None else [found]
    if not settings.has_targets:
        raise UserError(
            f"--label_column={wanted} names several columns, which needs --task=multilabel or "
            "--task=regression."
        )
    return list(dict.fromkeys(position(names, part, "label_column", source) for part in parts))


def find_client(
    names: Sequence[str], source: str, settings: DataSettings, taken: Sequence[int | None] = ()
) -> int | None:
    """Returns which of `names` holds the client ids."""
    if settings.client_column == "none":
        return None
    if settings.client_column:
        return position(names, settings.client_column, "client_column", source)
    return detect(names, CLIENT, source, "Choose one with --client_column.", taken)


def split_named(name: str) -> int | None:
    """Returns the split that a name such as `Test` or `train_data` stands for, if any."""
    split, rest = split_in(name)
    return split if rest in ("", "data", "set", "images") else None


def without_split(name: str) -> str:
    """Returns `site_a` for `site_a_train`."""
    pattern = rf"(?:^|[\W_])(?:{'|'.join(_SPLIT_WORDS)})(?![^\W_])"
    return re.sub(pattern, "", name, flags=re.IGNORECASE).strip("_-. ")


def tells_split(name: str) -> bool:
    """Whether a column says which split each row is in."""
    return plain(name) in ("split", "splitname", "istest", "istrain", "isvalidation")


def may_tell_split(name: str) -> bool:
    return plain(name) in ("set", "subset", "usage", "partition", "fold", "dataset")


def split_in(name: str) -> tuple[int | None, str]:
    """Returns the split that a name such as `x_train` tells, and the name's other words."""
    words = words_of(name)
    told = [i for i, word in enumerate(words) if word in _SPLIT_WORDS]
    if not told:
        return None, "_".join(words)
    split = _SPLIT_WORDS[words.pop(told[-1])]
    return split, "_".join(words)


def split_codes(name: str, column: Cells) -> np.ndarray:
    """Reads a column of train, test and validation, or a true-or-false one such as `is_test`."""
    flagged, _ = split_in(re.sub(r"^is", "is_", plain(name)))
    meanings = _SPLIT_WORDS
    if flagged is not None:
        other = TEST if flagged == TRAIN else TRAIN
        meanings = {word: flagged if true else other for word, true in _TRUTH.items()}
    values, codes = column.texts
    words = (as_name(cleaned(value)).lower() for value in values)
    return np.array([meanings.get(word, NO_SPLIT) if word else TRAIN for word in words], np.int8)[
        codes
    ]
