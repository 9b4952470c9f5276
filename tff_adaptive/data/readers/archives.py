"""Unpacks compressed files and archives into a temporary folder, within the size limits."""

import bz2
import contextlib
import dataclasses
import gzip
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tff_adaptive import limits
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile
from tff_adaptive.tables.names import listed

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".lzma")
_OPENERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00|\x5d\x00\x00": lzma.open,
}
_FAULTS = (EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)
_CLUTTER = re.compile(r"__MACOSX|__pycache__|\._.*|\.[^.]*")
_DEEPEST = 3
_NAMED_IN_UTF_8 = 1 << 11


@dataclasses.dataclass(frozen=True)
class File:
    """A file or folder.

    Attributes:
        path: What the user knows it as, such as `data.zip/train.csv`.
        stored: Where it is on disk, perhaps packed.
        content: Where it can be read, unpacked.
    """

    path: Path
    stored: Path
    content: Path


def entries(folder: Path) -> list[Path]:
    """Returns what a folder holds, less what tools leave behind."""
    return sorted(path for path in folder.iterdir() if not _CLUTTER.fullmatch(path.name))


def _visible(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.name[0] != "."]


def zip_kind(path: Path, source: object) -> str:
    """Says what a zip file is: npz, workbook or archive."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, *_FAULTS) as error:
        raise DamagedFile(source, error) from None
    if any(name.endswith(".npy") for name in names):
        return "npz"
    return "workbook" if {"[Content_Types].xml", "mimetype"} & set(names) else "archive"


class Unpacker:
    """Unpacks each file once, into `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._done: dict[Path, Path] = {}
        self._packed = self._unpacked = 0

    def open(self, stored: Path, path: Path) -> File:
        """Unpacks the file at `stored`. An archive of one file or folder stands for that."""
        if stored not in self._done:
            content = stored
            if stored.is_file():
                limits.check(path, "bytes", stored.stat().st_size, limits.FILE_BYTES)
                # What came out of an archive must not raise the allowance for growth.
                self._packed += stored.stat().st_size * (self._folder not in stored.parents)
            for _ in range(_DEEPEST):
                content = self._unpack(content, path) if content.is_file() else content
            self._done[stored] = content
        return File(path, stored, self._done[stored])

    def beside(self, file: File, name: str) -> File:
        return self.open(file.stored.with_name(name), file.path.with_name(name))

    def _unpack(self, packed: Path, path: Path) -> Path:
        with packed.open("rb") as file:
            start = file.read(512)
        opener = next((o for mark, o in _OPENERS.items() if re.match(mark, start)), None)
        is_zip = start.startswith(b"PK\x03\x04") and zip_kind(packed, path) == "archive"
        if not (opener or is_zip or start[257:262] == b"ustar"):
            return packed
        target = Path(tempfile.mkdtemp(dir=self._folder))
        try:
            if opener:
                with opener(packed) as stream, (target / "content").open("wb") as out:
                    while data := stream.read(1 << 20):
                        self._grow(len(data), path)
                        out.write(data)
            elif is_zip:
                self._unzip(packed, target, path)
            else:
                self._untar(packed, target, path)
        except UserError:
            raise
        except (zipfile.BadZipFile, tarfile.TarError, *_FAULTS) as error:
            if getattr(error, "errno", None):
                raise UserError(
                    f"{path} could not be unpacked in {self._folder.parent}: {error}. If there is "
                    "no room, set TMPDIR to a folder with more."
                ) from None
            raise DamagedFile(path, error) from None
        while target.is_dir() and len(inside := _visible(target)) == 1:
            target = inside[0]
        return target

    def _unzip(self, packed: Path, target: Path, path: Path) -> None:
        with zipfile.ZipFile(packed) as archive:
            members = archive.infolist()
            for member in members:
                # macOS writes UTF-8 without saying so, and some Windows programs backslashes.
                if not member.flag_bits & _NAMED_IN_UTF_8:
                    with contextlib.suppress(UnicodeError):
                        member.filename = member.filename.encode("cp437").decode()
                member.filename = member.filename.replace("\\", "/")
            self._admit([(m.filename, m.file_size, True) for m in members], path)
            archive.extractall(target, members)

    def _untar(self, packed: Path, target: Path, path: Path) -> None:
        with packed.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
            members = archive.getmembers()
            # tarfile takes a missing or bad header for the end, which is zeros and nothing else.
            file.seek(archive.offset)
            rest = iter(lambda: file.read(1 << 20), b"")
            if {bool(block.strip(b"\0")) for block in rest} != {False}:
                raise DamagedFile(path, f"it cannot be read past entry {len(members):,}")
            self._admit([(m.name, m.size, m.isfile() or m.isdir()) for m in members], path)
            for member in members:
                archive.extract(member, target, set_attrs=False)  # No owners or permissions.

    def _admit(self, members: list[tuple[str, int, bool]], path: Path) -> None:
        """Checks each member's name, size and whether it is plain, before any is written."""
        limits.check(path, "files", len(members), limits.ARCHIVE_FILES)
        seen, odd = set(), []
        for name, size, is_plain in members:
            member = Path(name)
            if not is_plain or member.is_absolute() or ".." in member.parts or member in seen:
                odd.append(name)
            seen.update([member] * bool(size))
        if odd:
            raise UserError(
                f"{path} has links, repeated names or paths that lead out of it: {listed(odd)}. "
                "Pack it again with plain files only, or unpack it yourself and give the folder."
            )
        self._grow(sum(size for _, size, _ in members), path)

    def _grow(self, size: int, path: Path) -> None:
        self._unpacked += size
        limits.check_expansion(path, self._packed, self._unpacked)
