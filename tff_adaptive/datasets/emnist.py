"""TFF's federated EMNIST: fetched once, then kept as a compact copy that loads at once."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import filelock

from tff_adaptive import files
from tff_adaptive.datasets import download, export
from tff_adaptive.datasets.assemble import assemble
from tff_adaptive.datasets.examples import Examples
from tff_adaptive.datasets.inputs import Inputs
from tff_adaptive.datasets.population import Population
from tff_adaptive.datasets.readers import archives, npz
from tff_adaptive.datasets.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile

URL = "https://storage.googleapis.com/tff-datasets-public/emnist_all.sqlite.lzma"
_DATABASE = "emnist_all.sqlite"
_ARCHIVE = f"{_DATABASE}.lzma"


def cache_folder() -> Path:
    """Returns where the download and the compact copies are kept."""
    if chosen := os.environ.get("TFF_ADAPTIVE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tff_adaptive"


def read(inputs: Inputs) -> Examples:
    """Reads the compact copy, making or mending it first if need be."""
    folder, classes = cache_folder(), inputs.settings.classes
    # TFF's digits have a split of their own, which is not the digits of the full set's split.
    compact = folder / f"emnist_{classes}.v1.npz"
    try:
        return npz.read(compact, str(compact), inputs)
    except UserError:
        if _is_whole(compact):  # Then a flag is at fault.
            raise
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / "emnist.lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            _say("Waiting for another run that is preparing EMNIST.")
            lock.acquire()
        try:
            if not _is_whole(compact):
                if compact.exists():
                    _say(f"{compact} is damaged, and will be made again.")
                for leftover in folder.glob(".partial-*"):
                    shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
                _prepare(compact, classes)
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"EMNIST could not be prepared in {folder}: {error}. Set TFF_ADAPTIVE_CACHE to a "
            "folder that you can write to, with 6 GB free."
        ) from None
    return npz.read(compact, str(compact), inputs)


def _is_whole(compact: Path) -> bool:
    try:
        npz.read(compact, str(compact), Inputs(DataSettings()))
    except (UserError, OSError):
        return False
    return True


def _prepare(compact: Path, classes: str) -> None:
    """Converts the first sound source: TFF's copy, an archive already here, or a download."""
    theirs = Path.home() / ".tff" / _DATABASE
    archive = compact.with_name(_ARCHIVE)
    broken = None
    if theirs.is_file():
        try:
            return _convert(theirs, str(theirs), compact, classes)
        except DamagedFile as error:
            _say(f"TFF's copy will be replaced. {error}")
            broken = theirs
    for supplied in (archive, theirs.with_name(_ARCHIVE)):
        if supplied.is_file():
            try:
                return _unpack_and_convert(supplied, compact, classes, broken)
            except DamagedFile as error:
                _say(f"It will be downloaded. {error}")
    url = os.environ.get("TFF_ADAPTIVE_EMNIST_URL") or URL
    try:
        try:
            download.download(url, archive)
            return _unpack_and_convert(archive, compact, classes, broken)
        except (DamagedFile, download.WrongChecksum):
            # The part kept from an earlier attempt may have been at fault.
            archive.unlink(missing_ok=True)
            download.download(url, archive)
            return _unpack_and_convert(archive, compact, classes, broken)
    except (download.DownloadError, DamagedFile) as error:
        reason = "what arrived is not the database" if isinstance(error, UserError) else error
        raise UserError(
            f"EMNIST could not be downloaded ({reason}). Run again to resume, or fetch {url} on "
            f"another machine and save it as {archive}. --data=sample needs no network."
        ) from None


def _unpack_and_convert(archive: Path, compact: Path, classes: str, broken: Path | None) -> None:
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=compact.parent) as folder:
        _say(f"Unpacking {archive}.")
        database = archives.Unpacker(Path(folder)).open(archive, archive).content
        _convert(database, str(archive), compact, classes)
        if broken:
            try:
                with files.replacing(broken) as temporary:
                    shutil.copyfile(database, temporary)
            except OSError as error:
                _say(f"TFF's copy could not be replaced, which only TFF will mind: {error}")


def _convert(database: Path, source: str, compact: Path, classes: str) -> None:
    from tff_adaptive.datasets.readers import sqlite

    _say(f"Making a compact copy of {source}. This is done once.")
    inputs = Inputs(DataSettings(classes=classes, polarity="keep", pixel_range=("0", "1")))
    population = Population(**assemble(inputs, sqlite.read(database, source, inputs), source))
    export.write_npz(population, compact, compress=False)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
