"""Fetches one of TFF's published databases once, and keeps a copy that loads quickly."""

import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock

from tff_adaptive import files
from tff_adaptive.data import download
from tff_adaptive.data.readers import archives
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile

_PUBLISHER = "https://storage.googleapis.com/tff-datasets-public"


def cache_folder() -> Path:
    """Returns where downloads and their copies are kept."""
    if chosen := os.environ.get("TFF_ADAPTIVE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tff_adaptive"


@dataclasses.dataclass(frozen=True)
class Published:
    """A data set that TFF publishes, and our copy of it.

    Attributes:
        title: Its name in messages. `TFF_ADAPTIVE_<TITLE>_URL` names a mirror.
        database: The name of TFF's file, once unpacked.
        space: The disk space that preparing it takes.
        is_whole: Whether `copy` exists and can be read.
        convert: Makes `copy` from a database, which messages call by the second argument.
    """

    title: str
    database: str
    space: str
    copy: Path
    is_whole: Callable[[], bool]
    convert: Callable[[Path, str], None]

    def ensure(self) -> None:
        """Makes or mends the copy, unless another process has done so meanwhile."""
        folder = self.copy.parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # One lock for every data set, since they share the folder's temporary files.
            lock = filelock.FileLock(folder / "emnist.lock")
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                say("Waiting for another run that is preparing data.")
                lock.acquire()
            try:
                if not self.is_whole():
                    if self.copy.exists():
                        say(f"{self.copy} is damaged, and will be made again.")
                    for leftover in folder.glob(".partial-*"):
                        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
                    self._prepare()
            finally:
                lock.release()
        except OSError as error:
            raise UserError(
                f"{self.title} could not be prepared in {folder}: {error}. Set TFF_ADAPTIVE_CACHE "
                f"to a folder that you can write to, with {self.space} free."
            ) from None

    def _prepare(self) -> None:
        """Converts the first sound source: TFF's copy, an archive already here, or a download."""
        theirs = Path.home() / ".tff" / self.database
        archive = self.copy.with_name(f"{self.database}.lzma")
        broken = None
        if theirs.is_file():
            try:
                return self.convert(theirs, str(theirs))
            except DamagedFile as error:
                say(f"TFF's copy will be replaced. {error}")
                broken = theirs
        for supplied in (archive, theirs.with_name(archive.name)):
            if supplied.is_file():
                try:
                    return self._unpack_and_convert(supplied, broken)
                except DamagedFile as error:
                    say(f"It will be downloaded. {error}")
        mirror = os.environ.get(f"TFF_ADAPTIVE_{self.title.upper()}_URL")
        url = mirror or f"{_PUBLISHER}/{archive.name}"
        try:
            try:
                download.download(url, archive)
                return self._unpack_and_convert(archive, broken)
            except (DamagedFile, download.WrongChecksum):
                # The part kept from an earlier attempt may have been at fault.
                archive.unlink(missing_ok=True)
                download.download(url, archive)
                return self._unpack_and_convert(archive, broken)
        except (download.DownloadError, DamagedFile) as error:
            reason = "what arrived is not the database" if isinstance(error, UserError) else error
            raise UserError(
                f"{self.title} could not be downloaded ({reason}). Run again to resume, or fetch "
                f"{url} on another machine and save it as {archive}. --data=sample needs no "
                "network."
            ) from None

    def _unpack_and_convert(self, archive: Path, broken: Path | None) -> None:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.copy.parent) as folder:
            say(f"Unpacking {archive}.")
            database = archives.Unpacker(Path(folder)).open(archive, archive).content
            self.convert(database, str(archive))
            if broken:
                try:
                    with files.replacing(broken) as temporary:
                        shutil.copyfile(database, temporary)
                except OSError as error:
                    say(f"TFF's copy could not be replaced, which only TFF will mind: {error}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
