"""Files with nothing but texts: one on each line, or a CSV file of one column."""

import csv
import re
from pathlib import Path

from tff_adaptive.data.examples import Examples
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import texts
from tff_adaptive.errors import UserError
from tff_adaptive.tables.text import read_text


def read(path: Path, source: str, inputs: Inputs) -> Examples | None:
    """Returns the examples, or None if the file is a table or no text is wanted."""
    settings = inputs.settings
    if not (texts.is_asked_for(settings) or inputs.vocabulary):
        return None
    lines = read_text(path, source).removesuffix("\n").split("\n")
    head = re.split(r"[,;\t|]", lines[0])
    has_header = any(texts.names_text(c, settings) or texts.is_usual_name(c) for c in head)
    if has_header and len(head) == 1:
        reader, numbers, found = csv.reader(f"{line}\n" for line in lines), [], []
        try:
            next(reader)
            for cells in reader:
                numbers.append(reader.line_num)
                found.append(",".join(cells))  # With one column, a comma needs no quotes.
        except csv.Error as error:
            raise UserError(f"{source}, line {reader.line_num} is not CSV: {error}.") from None
    elif not has_header and ".txt" in Path(source.lower()).suffixes:
        numbers, found = list(range(1, len(lines) + 1)), lines
    else:
        return None
    if not found:
        raise UserError(f"{source} has a header but no examples.")
    rows = texts.TextRows([settings.text_column or "text"], found[:1], source, inputs)
    rows.add(lambda _: found, lambda row: f"{source}, line {numbers[row]}")
    return rows.finish()
