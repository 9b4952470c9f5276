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
from tff_adaptive.data.examples import Examples
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers.table import Batches
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile

_BATCH_VALUES = 1 << 21


def read(path: Path, source: str, inputs: Inputs) -> Examples:
    """Reads the file at `path`, which messages call `source`."""
    batches = Batches(source, inputs)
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
                columns = dict(zip(batch.schema.names, map(_column, batch.columns), strict=True))
                batches.add(columns, lambda row, at=start: f"{source}, row {at + row + 1}")  # type: ignore[misc]
                start += batch.num_rows
            schema = file.schema_arrow
    except (pyarrow.ArrowException, OSError) as error:
        raise DamagedFile(source, error) from None
    examples = batches.finish()
    if inputs.settings.task != "classification" or not inputs.labelled:
        return examples
    label = naming.find_label(schema.names, source, inputs.settings)
    if label is not None and types.is_integer(schema.types[label]):
        # Hugging Face keeps the names of class numbers beside the schema.
        with contextlib.suppress(KeyError, TypeError, ValueError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
            names = tuple(map(str, features[schema.names[label]]["names"]))
            return dataclasses.replace(examples, class_names=names)
    return examples


def _column(array: Any) -> Any:
    if types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if types.is_struct(array.type) and array.type.get_field_index("bytes") >= 0:
        return array.flatten()[array.type.get_field_index("bytes")].to_pylist()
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
