"""TFF's federated Shakespeare: fetched once, then kept as the database itself, which is small."""

import functools
import shutil
from pathlib import Path

from tff_adaptive import files
from tff_adaptive.data import cache
from tff_adaptive.data.readers import sqlite
from tff_adaptive.data.rows import Request, Rows
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile

_DATABASE = "shakespeare.sqlite"


def read(request: Request) -> Rows:
    """Reads our copy of the database, fetching or mending it first if need be."""
    copy = cache.cache_folder() / _DATABASE
    if not _is_whole(copy):
        is_whole, keep = functools.partial(_is_whole, copy), functools.partial(_keep, copy)
        cache.Published("Shakespeare", _DATABASE, "50 MB", copy, is_whole, keep).ensure()
    return sqlite.read(copy, str(copy), request)


def _check(database: Path, source: str) -> None:
    try:
        sqlite.read(database, source, Request(DataSettings(task="next_token")))
    except DamagedFile:
        raise
    except UserError as error:
        raise DamagedFile(source, error) from None


def _is_whole(copy: Path) -> bool:
    try:
        _check(copy, str(copy))
    except (UserError, OSError):
        return False
    return True


def _keep(copy: Path, database: Path, source: str) -> None:
    _check(database, source)
    with files.replacing(copy) as temporary:
        shutil.copyfile(database, temporary)
