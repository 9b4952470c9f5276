"""TFF's federated EMNIST: fetched once, then kept as a compact copy that loads at once."""

import functools
from pathlib import Path

from tff_adaptive.data import cache, export
from tff_adaptive.data.population import Population
from tff_adaptive.data.readers import npz
from tff_adaptive.data.rows import Request, Rows
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.errors import UserError


def read(request: Request) -> Rows:
    """Reads the compact copy, making or mending it first if need be."""
    classes = request.settings.classes
    # TFF's digits have a split of their own, which is not the digits of the full set's split.
    compact = cache.cache_folder() / f"emnist_{classes}.v1.npz"
    try:
        return npz.read(compact, str(compact), request)
    except UserError:
        if _is_whole(compact):  # Then a flag is at fault.
            raise
    is_whole = functools.partial(_is_whole, compact)
    convert = functools.partial(_convert, compact, classes)
    cache.Published("EMNIST", "emnist_all.sqlite", "6 GB", compact, is_whole, convert).ensure()
    return npz.read(compact, str(compact), request)


def _is_whole(compact: Path) -> bool:
    try:
        npz.read(compact, str(compact), Request(DataSettings()))
    except (UserError, OSError):
        return False
    return True


def _convert(compact: Path, classes: str, database: Path, source: str) -> None:
    from tff_adaptive.data.readers import sqlite

    cache.say(f"Making a compact copy of {source}. This is done once.")
    settings = DataSettings(classes=classes, polarity="keep", pixel_range=("0", "1"))
    read = Source(sqlite.read(database, source, Request(settings)), settings)
    population = Population.of(read, read.exact_schema())
    export.write_npz(population, compact, compress=False)
