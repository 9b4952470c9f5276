"""Parquet: Flower's FEMNIST and other Hugging Face image sets, and plain tables."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet
from pyarrow import types

from tff_adaptive import limits
from tff_adaptive.data import naming
from tff_adaptive.data.cells import Cells
from tff_adaptive.data.readers.table import Batches
from tff_adaptive.data.rows import (
    Request,
    Rows,
    by_number,
    numbered,
)
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile
from tff_adaptive.tables.names import plain
from tff_adaptive.targets import Target

_BATCH_VALUES = 1 << 21


def read(path: Path, source: str, request: Request) -> Rows:
    """Reads the file at `path`, which messages call `source`."""
    batches = Batches(source, request, is_open=False)
    ignored = {plain(n) for n in request.settings.ignore_columns if not naming.may_name_people(n)}
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            about = file.metadata
            limits.check(source, "examples", about.num_rows, limits.EXAMPLES)
            groups = [about.row_group(i) for i in range(about.num_row_groups)]
            limits.check_expansion(
                source, path.stat().st_size, sum(g.total_byte_size for g in groups)
            )
            values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
            limits.check_memory(source, values)
            start, size = 0, min(16384, 1 + _BATCH_VALUES * about.num_rows // max(1, values))
            for batch in file.iter_batches(size):
                if len(set(batch.schema.names)) < batch.num_columns:
                    raise UserError(f"{source} has two columns of the same name. Rename one.")
                columns = {
                    name: Cells.gaps(len(array)) if plain(name) in ignored else _column(array)
                    for name, array in zip(batch.schema.names, batch.columns, strict=True)
                }
                batches.add(columns, numbered(f"{source}, row ", range(start + 1, 2**62)))
                start += batch.num_rows
            schema = file.schema_arrow
    except (pyarrow.ArrowException, OSError) as error:
        raise DamagedFile(source, error) from None
    rows = batches.finish()
    label = next(iter(rows.labels), "")
    if request.settings.predicts is Target.CLASS and label in schema.names:
        # Hugging Face keeps the names of class numbers beside the schema.
        with contextlib.suppress(KeyError, TypeError, ValueError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            return dataclasses.replace(rows, class_names=by_number(features[label]["names"]))
    return rows


def _column(array: Any) -> Any:
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if types.is_struct(array.type) and array.type.get_field_index("bytes") >= 0:
        return array.flatten()[array.type.get_field_index("bytes")].to_pylist()
    if types.is_timestamp(array.type) or types.is_date(array.type):
        return array.to_numpy(zero_copy_only=False).astype("datetime64[s]")
    if types.is_temporal(array.type):  # A time of day or a duration, in its own unit.
        array = array.view(pyarrow.int32() if array.type.bit_width == 32 else pyarrow.int64())
    if types.is_string(array.type) or types.is_large_string(array.type):
        return pyarrow.chunked_array([array.cast(pyarrow.string()).fill_null("")])
    if types.is_map(array.type):
        return [None if cell is None else str(cell) for cell in array.to_pylist()]
    shape, flat = [len(array)], array
    while hasattr(flat, "value_lengths") and types.is_nested(flat.type) and not flat.null_count:
        lengths = np.unique(flat.value_lengths().to_numpy())
        if len(lengths) != 1:
            break
        shape.append(lengths[0])
        flat = flat.flatten()
    if (types.is_integer(flat.type) or types.is_floating(flat.type)) and not flat.null_count:
        return flat.to_numpy().reshape(shape)
    return array.to_pylist()
