"""Populations from Python's arrays, and to and from TFF's `ClientData`."""

import collections
import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tff_adaptive.data.clients import Clients, model_input
from tff_adaptive.data.examples import TEST, TRAIN, Examples
from tff_adaptive.data.inputs import Inputs
from tff_adaptive.data.readers import arrays
from tff_adaptive.data.readers.table import Batches
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.errors import UserError
from tff_adaptive.settings import declarations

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
        settings[name] = np.ravel(value).tolist() if kinds[name] is tuple else value
    return DataSettings(**settings)


def from_arrays(
    x: Any,
    y: Any,
    client_ids: Any,
    is_test: Any,
    class_names: Sequence[str] | None,
    settings: Mapping[str, Any],
) -> tuple[Inputs, Examples]:
    """See `Population.from_arrays`."""
    inputs = Inputs(data_settings(settings))
    given = dict(x=x, y=y, client_ids=client_ids, is_test=is_test, class_names=class_names)
    names = [name for name, value in given.items() if value is not None]
    return inputs, arrays.read(names, given.get, "from_arrays", inputs)


def from_client_data(
    train: Any, test: Any, class_names: Sequence[str] | None, settings: Mapping[str, Any]
) -> tuple[Inputs, Examples]:
    """See `Population.from_client_data`."""
    inputs = Inputs(data_settings(settings))
    batches = Batches("The ClientData", inputs)
    for name, data, split in (("train", train, TRAIN), ("test", test, TEST)):
        if data is None and split == TEST:
            continue
        if not hasattr(data, "create_tf_dataset_for_client"):
            raise UserError(f"{name} is a {type(data).__name__}. It must be TFF ClientData.")
        for client in data.client_ids:
            dataset = _single_examples(data.create_tf_dataset_for_client(client))
            for number, batch in enumerate(dataset.batch(_BATCH_ROWS).as_numpy_iterator()):
                where, start = f"{name}, client {client!r}", number * _BATCH_ROWS + 1
                batches.add(
                    _named(batch),
                    lambda row, at=where, start=start: f"{at}, example {start + row}",  # type: ignore[misc]
                    clients=client.decode() if isinstance(client, bytes) else str(client),
                    split=split,
                )
    examples = batches.finish()
    if class_names is not None:
        examples = dataclasses.replace(examples, class_names=tuple(map(str, class_names)))
    return inputs, examples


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
