"""Finds the files that make up the data at a path, and which split and client each holds."""

import dataclasses
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells
from tff_adaptive.data.readers import archives, formats, idx
from tff_adaptive.data.readers.archives import File, Unpacker
from tff_adaptive.data.rows import (
    TEST,
    TRAIN,
    Names,
    Request,
    Rows,
    join,
)
from tff_adaptive.data.settings import BUILT_IN
from tff_adaptive.errors import UserError
from tff_adaptive.files import scratch
from tff_adaptive.problems import Problems, warn
from tff_adaptive.tables.names import listed, plain

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|citation|(sha|md)\d+sums|_success|_(common_)?metadata)(\.txt)?"
    r"|\..*|~\$.*|thumbs\.db|desktop\.ini|dataset_(infos?|dict)\.json"
    r"|.*(\.(md|rst|py|ipynb|sh|ya?ml|toml|log|pdf|html|names|lock)|mapping\.txt|~)",
    re.IGNORECASE,
)
_DEEPEST = 5


@dataclasses.dataclass(frozen=True)
class _Part:
    file: File
    kind: str
    split: int | None
    # What the file's place is called once its split and suffixes are taken away.
    name: str
    constants: dict[str, str] = dataclasses.field(default_factory=dict)


def read(path: Path, request: Request) -> Rows:
    """Reads the file, folder or archive at `path`."""
    if not path.is_dir() and not path.is_file():
        raise _missing(path)
    with scratch() as folder:
        unpacker = Unpacker(folder)
        given = unpacker.open(path, path)
        if given.content.is_file():
            if not request.labelled and (alone := _one_input(given, request)) is not None:
                return alone
            parts = _with_test_file(given, unpacker)[: None if request.labelled else 1]
            notes = [f"The test split comes from {part.file.path.name}." for part in parts[1:]]
            return _read_parts(given, parts, notes, unpacker, request)

        from tff_adaptive.data.readers import pictures

        suffixes = pictures.SUFFIXES
        found = list(_walk(given.content, _DEEPEST))
        wanted = [p for p in found if not _NOT_DATA.fullmatch(p.name)]
        images = [p for p in wanted if p.suffix.lower() in suffixes]
        others = [p for p in wanted if p.suffix.lower() not in suffixes]
        in_folders = any(p.parent != given.content for p in images)
        if len(images) > len(others) and (in_folders or not request.labelled):
            _count_aloud(given, found, set(images), "named as images of a known type")
            return pictures.read_folder(given, images, request)
        parts, used = _parts_in(given, others, request.settings.classes, unpacker)
        _count_aloud(given, found, used, "part of the data set")
        return _read_parts(given, parts, [], unpacker, request)


def _one_input(file: File, request: Request) -> Rows | None:
    """Reads one image, or one array of inputs, to predict for."""
    from tff_adaptive.data.readers import arrays, pictures

    if file.path.suffix.lower() in pictures.SUFFIXES:
        return pictures.read_unlabelled(file, {file.path.name: file.content}, request)
    if file.path.suffix != ".npy":
        return None
    try:
        x = np.load(file.content, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise UserError(f"{file.path} cannot be read as a plain array: {error}") from None
    return arrays.read(["x"], {"x": x}.get, str(file.path), request)


def _count_aloud(folder: File, found: list[Path], used: set[Path], what: str) -> None:
    if passed := [path.relative_to(folder.content) for path in found if path not in used]:
        warn(
            f"{len(passed):,} of the {len(found):,} files in {folder.path} were left out, as they "
            f"are hidden or not {what}: {listed(passed, 5)}."
        )


def _read_parts(
    given: File, files: list[_Part], notes: list[str], unpacker: Unpacker, request: Request
) -> Rows:
    settings = request.settings
    by_file = settings.client_column == "filename" and given.content.is_dir()
    if by_file:
        request = dataclasses.replace(
            request, settings=dataclasses.replace(settings, client_column="none")
        )
    parts = []
    with Problems() as problems:
        for file in files:
            with problems.collecting():
                own = dataclasses.replace(request, constants=file.constants)
                parts.append(formats.read_file(file.file, file.kind, unpacker, own))
    is_unsaid = request.labelled and not settings.client_column
    if is_unsaid and all(part.clients is None for part in parts):
        by_file = _are_clients(given.path, files)
    notes += ["Each file is one client."] * by_file
    for i, (file, part) in enumerate(zip(files, parts, strict=True)):
        if file.split is not None and (file.split != TRAIN or part.split is None):
            part = part.in_split(file.split)
        if by_file:
            clients = Names.of(np.full(len(part), file.name), "client id", part.place)
            part = dataclasses.replace(part, clients=clients, client_column=None)
        if _unpacked_name(file.file.path).suffix == ".test":
            part = _without_full_stops(part)
        parts[i] = part
    rows = join(parts, str(given.path))
    return dataclasses.replace(rows, notes=(*notes, *rows.notes))


def _without_full_stops(rows: Rows) -> Rows:
    """In the format of C4.5, which UCI's adult.test has, a full stop may end each record."""
    labels = {}
    for name, cells in rows.labels.items():
        texts, codes = cells.texts
        labels[name] = Cells.of([texts[code].rstrip().removesuffix(".") for code in codes.tolist()])
    return dataclasses.replace(rows, labels=labels)


def _constants(relative: Path) -> dict[str, str]:
    """Returns the columns that folders such as `user=7` stand for, as Hive and Spark write them."""
    pairs = (map(unquote, name.split("=", 1)) for name in relative.parts[:-1] if "=" in name)
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _missing(path: Path) -> UserError:
    if path.exists():
        return UserError(f"{path} is a pipe or a device. Save the data to a file and give that.")
    near = [str(other) for other in path.parent.iterdir()] if path.parent.is_dir() else []
    close = difflib.get_close_matches(str(path), [*BUILT_IN, *near], n=1, cutoff=0.8)
    advice = f"Did you mean {close[0]}?" if close else f"Give {', '.join(BUILT_IN)} or a path."
    return UserError(f"The data {path} does not exist. {advice}")


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for path in archives.entries(folder):
        if path.is_dir() and path.name[0] != ".":
            if not depth:
                raise UserError(f"{path} lies too deep. Give the folder that holds the data alone.")
            yield from _walk(path, depth - 1)
        elif path.is_file() or _NOT_DATA.fullmatch(path.name):
            yield path
        else:
            raise _missing(path)


def _unpacked_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in archives.COMPRESSED_SUFFIXES else path


def _split_and_name(relative: Path) -> tuple[int | None, str]:
    *folders, stem = _unpacked_name(relative).with_suffix("").parts
    folders = [name for name in folders if "=" not in name]
    # The suffix may tell it too, as with adult.data and adult.test.
    places = [*folders, _unpacked_name(relative).suffix[1:]]
    told = [split for split in map(naming.split_named, places) if split is not None]
    split = told[-1] if told else naming.split_in(stem)[0]
    if not told and split is not None:
        stem = naming.without_split(stem)
    words = [name for name in folders if naming.split_named(name) is None] + [stem]
    return split, "/".join(filter(None, words))


def _parts_in(
    folder: File, paths: list[Path], classes: str, unpacker: Unpacker
) -> tuple[list[_Part], set[Path]]:
    """Returns the files to read, and the paths of those and of their labels and copies."""
    # torchvision keeps each file both packed and unpacked.
    there = set(paths)
    used = {p for p in paths if _unpacked_name(p) != p and _unpacked_name(p) in there}
    named = {p: _split_and_name(p.relative_to(folder.content)) for p in paths if p not in used}
    if any(split == TRAIN for split, _ in named.values()):
        named = {path: told for path, told in named.items() if told[0] is not None}
    if len({"digitsonly" in name for _, name in named.values()}) > 1:
        named = {p: t for p, t in named.items() if ("digitsonly" in t[1]) == (classes == "digits")}
    parts = []
    with Problems() as problems:
        for stored, (split, name) in named.items():
            with problems.collecting():
                file = unpacker.open(stored, folder.path / stored.relative_to(folder.content))
                kind = formats.kind_of(file)
                if kind == "IDX":
                    idx.partner(file, unpacker)
                if kind != "IDX" or not idx.holds_labels(file):
                    constants = _constants(stored.relative_to(folder.content))
                    parts.append(_Part(file, kind, split, name, constants))
    if not parts:
        raise UserError(
            f"{folder.path} holds no data files, and no images in LABEL/ or CLIENT/LABEL/ folders."
        )
    kinds = {part.kind: part.file.path.name for part in parts}
    published = {part.name: part.file.path.name for part in parts if _is_published(part)}
    for several in (kinds, published):
        if len(several) > 1:
            raise UserError(
                f"{folder.path} holds several data sets: {listed(list(several.values()))}. Give "
                "the training file of the one you want, or a folder with only its files."
            )
    return parts, used | set(named)


def _is_published(part: _Part) -> bool:
    """Whether a file comes from a set that is known to be one training file and one test file."""
    if part.kind in ("IDX", "SQLite"):
        return True
    return part.kind in ("CSV", "HDF5") and bool(re.match(r"(fed_|e?mnist)", part.file.path.name))


def _with_test_file(file: File, unpacker: Unpacker) -> list[_Part]:
    kind = formats.kind_of(file)
    if kind == "IDX" and idx.holds_labels(file):
        file = idx.partner(file, unpacker)
    part = _Part(file, kind, *_split_and_name(Path(file.path.name)))
    if part.split == TRAIN and _is_published(part):
        for word in ("test", "t10k"):
            name = word.join(file.path.name.rsplit("train", 1))
            if name != file.path.name and file.path.with_name(name).is_file():
                other = unpacker.beside(file, name)
                return [part, _Part(other, formats.kind_of(other), TEST, part.name)]
    return [dataclasses.replace(part, split=None)]


def _are_clients(root: Path, files: list[_Part]) -> bool:
    """Whether files that name no clients are each a client's, and not pieces of one table."""
    if len({file.name for file in files}) == 1 or len({file.split for file in files}) == len(files):
        return False
    if all(file.constants for file in files):
        return False
    words = {plain(re.split(r"[\W\d_]", file.name)[0]) for file in files}
    if all(any(word in rank for rank in naming.CLIENT) for word in words):
        return True
    if all(re.search(r"\d+-of-\d+|^(part|shard|chunk)[-_.]?\d", f.file.path.name) for f in files):
        return False
    raise UserError(
        f"{root} has several files and no client column. Give --client_column=filename if each "
        "file is one client, or --client_column=none to pool them and make each row one."
    )
