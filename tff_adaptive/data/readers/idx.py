"""IDX, the format of MNIST and of NIST's EMNIST."""

import dataclasses
import math
import re
from pathlib import Path

import numpy as np

from tff_adaptive import limits
from tff_adaptive.data.cells import Cells
from tff_adaptive.data.readers.archives import File, Unpacker
from tff_adaptive.data.rows import (
    Request,
    Rows,
    by_number,
    numbered,
)
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile
from tff_adaptive.tables.names import plain

TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_LETTERS = tuple("ABCDEFGHIJKLMNOPQRSTUVWXYZ")


def holds_labels(file: File) -> bool | None:
    """Whether an IDX file holds labels and not images, or None for any other file."""
    with file.content.open("rb") as stream:
        start = stream.read(4)
    return start[3] == 1 if is_idx(start) else None


def partner(file: File, unpacker: Unpacker) -> File:
    """Returns the labels that go with a file of images, or the reverse."""
    labels, path = holds_labels(file), file.path
    for stored in sorted(file.stored.parent.iterdir()):
        if stored.is_file() and _stem(stored) == _stem(path):
            other = unpacker.beside(file, stored.name)
            if other.content.is_file() and holds_labels(other) is (not labels):
                return other
    have, lack = ("labels", "images") if labels else ("images", "labels")
    raise UserError(
        f"{path} holds IDX {have}, but its {lack} are not beside it. Name the two alike, as in "
        "train-images-idx3-ubyte and train-labels-idx1-ubyte."
    )


def is_idx(start: bytes) -> bool:
    """Whether a file that begins so is IDX."""
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in TYPES and 1 <= start[3] <= 4


def _stem(path: Path) -> str:
    return plain(re.sub(r"images?|labels?|idx\d?|ubyte|\.(gz|bz2|xz)$", "", path.name.lower()))


def read(file: File, unpacker: Unpacker, request: Request) -> Rows:
    """Reads a file of images and the labels beside it."""
    labels = partner(file, unpacker) if request.labelled else file
    x, path, labels_path = _array(file), file.path, labels.path
    y = _array(labels) if request.labelled else np.zeros(len(x), np.uint8)
    if len(x) != len(y):
        raise UserError(
            f"{path} has {len(x):,} images but {labels_path} has {len(y):,} labels. Check that "
            "they belong together."
        )
    rows = Rows(
        str(path),
        numbered(f"{path}, image "),
        ["images" if x.dtype == np.uint8 else "x"],
        [Cells.of(x)],
        is_packed=True,
        labels={"label": Cells.of(y)},
        transposed="EMNIST's IDX files store them column by column" if _is_emnist(file) else None,
        format="mnist" if "mnist" in path.name.lower() else "idx",
    )
    return with_emnist_classes(rows, file)


def _is_emnist(file: File) -> bool:
    return bool(re.search(r"(?<!f)emnist", file.path.name.lower()))


def with_emnist_classes(rows: Rows, file: File) -> Rows:
    """Names the classes of NIST's EMNIST sets, whether they come as IDX or as Kaggle's CSV."""
    if not _is_emnist(file) or not rows.is_packed:
        return rows
    if "letters" in file.path.name.lower():  # They are numbered from 1.
        names = {str(number): letter for number, letter in enumerate(_LETTERS, 1)}
        return dataclasses.replace(rows, class_names=names)
    return dataclasses.replace(rows, class_names=by_number(_mapping(file.stored) or ()))


def _mapping(path: Path) -> tuple[str, ...] | None:
    """Returns the characters listed in `emnist-<set>-mapping.txt`, if it is there."""
    mapping = path.with_name("-".join(path.name.split("-")[:2]) + "-mapping.txt")
    try:
        rows = [line.split() for line in mapping.read_text().splitlines() if line.strip()]
        characters = {int(row[0]): chr(int(row[1])) for row in rows}
        return tuple(characters[number] for number in range(len(characters))) or None
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, OverflowError):
        raise UserError(
            f"{mapping} must have a class number and a character code on each line. Correct or "
            "remove it."
        ) from None


def _array(file: File) -> np.ndarray:
    path = file.path
    with file.content.open("rb") as stream:
        _, _, code, rank = stream.read(4)
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise DamagedFile(path, "its header is incomplete")
        shape, dtype = np.frombuffer(sizes, ">u4").tolist(), np.dtype(TYPES[code])
        limits.check_shape(path, shape)
        size = math.prod(shape) * dtype.itemsize
        limits.check_memory(path, size)
        data = np.empty(size, np.uint8)
        if stream.readinto(data.data) != size or stream.read(1):
            raise DamagedFile(path, f"its length does not fit the shape {tuple(shape)}")
    return data.view(dtype).reshape(shape)
