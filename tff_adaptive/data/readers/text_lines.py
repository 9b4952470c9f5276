"""Files with nothing but texts, one on each line."""

import re
from pathlib import Path

from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells
from tff_adaptive.data.readers.table import rows_of
from tff_adaptive.data.rows import Request, Rows, numbered
from tff_adaptive.tables.text import read_text
from tff_adaptive.targets import Target


def read(path: Path, source: str, request: Request) -> Rows | None:
    """Returns the rows, or None if the file is a table or no text is wanted."""
    settings = request.settings
    has_labels = request.labelled and settings.predicts is not Target.NEXT_TOKEN
    if not request.wants_text or has_labels or ".txt" not in Path(source.lower()).suffixes:
        return None
    lines = read_text(path, source).removesuffix("\n").split("\n")
    head = re.split(r"[,;\t|]", lines[0])
    # A sentence may have the word "text" in it, but hardly beside "label" or "user".
    has_roles = (
        len(head) == 1 or any(map(naming.names_role, head)) or settings.client_column in head
    )
    if has_roles and any(naming.names_text(cell, settings) for cell in head):
        return None
    place = numbered(f"{source}, line ")
    return rows_of([settings.text_column or "text"], [Cells.of(lines)], source, place, request)
