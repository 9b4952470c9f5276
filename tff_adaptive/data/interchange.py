"""Populations from Python's arrays, and to and from TFF's `ClientData`."""

import collections
import dataclasses
import difflib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tff_adaptive.data import text
from tff_adaptive.data.clients import Clients, model_input
from tff_adaptive.data.readers import arrays
from tff_adaptive.data.readers.table import Batches
from tff_adaptive.data.rows import TEST, TRAIN, Request, Rows, numbered
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.source import Source
from tff_adaptive.errors import UserError
from tff_adaptive.settings import declarations
from tff_adaptive.user_code import FROM_PYTHON

_BATCH_ROWS = 4096


def data_settings(given: Mapping[str, Any]) -> DataSettings:
    """Returns the settings that Python's keywords give."""
    kinds = {d.name: d.kind for d in declarations(DataSettings) if d.name != "data"}
    settings = {}
    for name, value in given.items():
        if name not in kinds:
            close = difflib.get_close_matches(name, kinds, n=1)
            advice = f"Did you mean {close[0]}?" if close else f"There are {', '.join(kinds)}."
            raise UserError(f"There is no data setting {name}. {advice}")
        if kinds[name] is tuple and isinstance(value, Mapping):
            value = [f"{column}={number}" for column, number in value.items()]
        if kinds[name] is tuple and isinstance(value, str):
            value = value.split(",")
        if name == "label_column" and isinstance(value, list | tuple):
            value = ",".join(value)
        settings[name] = np.ravel(value).tolist() if kinds[name] is tuple else value
    return DataSettings(data=FROM_PYTHON, **settings)


def source_of(
    read: Callable[[Request], Rows], settings: DataSettings, schema: Schema | None = None
) -> Source:
    """Reads rows with the columns of a trained model's `schema`, or of the declared one."""
    declared = None
    if settings.schema_file:
        declared = Schema.read(settings.schema_file).with_flags(vars(settings))
        if declared.task != settings.task:
            raise UserError(f"--schema={settings.schema} is for --task={declared.task}. Add that.")
        if settings.class_names:
            declared = dataclasses.replace(declared, classes=settings.class_names)
        declared = text.with_tokenizer(declared, settings)
    return Source(read(Request(settings, schema or declared)), settings, declared)


def read_object(data: Any, request: Request) -> Rows:
    """Reads a table of all columns, a tuple of arrays, `ClientData`, or inputs to predict for.

    `data` may also be a function that reads them.
    """
    if callable(data):
        return data(request)
    if not request.labelled:
        return read_arrays({"x": data}, request, "data")
    each = data if isinstance(data, tuple) else (data,)
    if 0 < len(each) <= 2 and hasattr(each[0], "create_tf_dataset_for_client"):
        return read_client_data(each[0], (*each, None)[1], request)
    if isinstance(data, tuple) and len(data) in (2, 3):
        return read_arrays(dict(zip(("x", "y", "client_ids"), data, strict=False)), request, "data")
    if not arrays.is_table(data):
        raise UserError(
            f"data is a {type(data).__name__}. Give a path, a Population, a data frame, a mapping "
            "of columns, ClientData, or a tuple (x, y) or (x, y, client_ids)."
        )
    batches = Batches("data", request, is_open=False)
    for name, column in data.items():
        if np.ndim(column if not isinstance(column, list) else column[:0]) < 1:
            raise UserError(f"data, {name!r} must have a value for each example.")
    batches.add({str(name): column for name, column in data.items()}, numbered("data, row "))
    return batches.finish()


def read_arrays(given: Mapping[str, Any], request: Request, source: str = "from_arrays") -> Rows:
    """Reads the arguments of `Population.from_arrays`, by their names."""
    names = [name for name, value in given.items() if value is not None]
    return arrays.read(names, given.get, source, request)


def read_client_data(train: Any, test: Any, request: Request) -> Rows:
    """See `Population.from_client_data`."""
    batches = Batches("The ClientData", request, is_open=False)
    for name, data, split in (("train", train, TRAIN), ("test", test, TEST)):
        if data is None and split == TEST:
            continue
        if not hasattr(data, "create_tf_dataset_for_client"):
            raise UserError(f"{name} is a {type(data).__name__}. It must be TFF ClientData.")
        for client in data.client_ids:
            client_id = client.decode() if isinstance(client, bytes) else str(client)
            batches.listed_clients.append(client_id)
            dataset = _single_examples(data.create_tf_dataset_for_client(client))
            for number, batch in enumerate(dataset.batch(_BATCH_ROWS).as_numpy_iterator()):
                where, start = f"{name}, client {client!r}", number * _BATCH_ROWS + 1
                batches.add(
                    _named(batch),
                    numbered(f"{where}, example ", range(start, 2**62)),
                    clients=client_id,
                    split=None if test is None else split,
                )
    return batches.finish()


def _single_examples(dataset: Any) -> Any:
    """Undoes batching, which shows as a first axis of unknown length on every part."""
    shapes = [spec.shape for spec in _named(dataset.element_spec).values()]
    if all(shape.rank and shape[0] is None for shape in shapes):
        return dataset.unbatch()
    return dataset


def _named(element: Any) -> dict[str, Any]:
    if hasattr(element, "_asdict"):
        element = element._asdict()
    if isinstance(element, tuple | list) and len(element) == 2:
        element = {"x": element[0], "y": element[1]}
    if not isinstance(element, Mapping):
        raise UserError(
            "The ClientData's elements must be (x, y) pairs or mappings such as pixels and "
            "label. Reshape them with its preprocess method."
        )
    flat = {}
    for name, value in element.items():
        nested = isinstance(value, Mapping | tuple)
        flat.update(
            {f"{name}.{key}": item for key, item in _named(value).items()}
            if nested
            else {name: value}
        )
    return flat


def to_client_data(clients: Clients) -> Any:
    """See `Population.to_client_data`."""
    import tensorflow as tf
    import tensorflow_federated as tff

    def as_example(x: Any, y: Any) -> Any:
        return collections.OrderedDict(x=x, y=y)

    def in_graph(client_id: Any) -> Any:
        # TFF traces this into a computation, so it has to carry every client's examples.
        found = tf.where(tf.equal(np.char.encode(clients.ids), client_id))
        tf.debugging.assert_equal(tf.size(found), 1, "There is no client of that id.")
        bounds = tf.gather(clients.offsets, found[0, 0] + np.arange(2))
        x = tf.constant(np.asarray(clients.x))[bounds[0] : bounds[1]]
        if x.dtype == tf.uint8:
            x = tf.gather(model_input(np.arange(256, dtype=np.uint8)), tf.cast(x, tf.int32))
        y = tf.constant(clients.y)[bounds[0] : bounds[1]]
        return tf.data.Dataset.from_tensor_slices(as_example(x, y))

    def dataset_of(client_id: Any) -> Any:
        if not isinstance(client_id, str):
            return in_graph(client_id)
        index = int(np.searchsorted(clients.ids, client_id))
        if index == len(clients) or clients.ids[index] != client_id:
            raise UserError(f"There is no client {client_id!r}. See client_ids.")
        x, y = clients.examples(index)
        return tf.data.Dataset.from_tensor_slices(as_example(model_input(x), y))

    return tff.simulation.datasets.ClientData.from_clients_and_tf_fn(
        clients.ids.tolist(), dataset_of
    )
