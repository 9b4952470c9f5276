"""Python values to flat NumPy arrays and back, led by their TFF types.

A sequence travels as the serialized graph of its `tf.data.Dataset`, as it does in stock TFF.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.runtime.errors import UnsupportedComputation
from tff_adaptive.runtime.features import Features

_Reader = Callable[[Any], list[Any]]


def leaf_types(spec: tff.Type) -> list[tff.Type]:
    """Returns the tensor and sequence types within `spec`, in order."""
    if isinstance(spec, tff.FederatedType):
        return leaf_types(spec.member)
    if isinstance(spec, tff.StructType):
        return [leaf for child in spec.children() for leaf in leaf_types(child)]
    return [spec]


@dataclasses.dataclass
class Arguments:
    """A call's arguments. Clients' values stay as given until each client's turn comes."""

    server: list[np.ndarray] = dataclasses.field(default_factory=list)
    clients: list[tuple[Sequence[Any], _Reader]] = dataclasses.field(default_factory=list)

    def add(self, value: Any, spec: tff.Type) -> None:
        if isinstance(spec, tff.StructType):
            for element, child in _elements(value, spec):
                self.add(element, child)
        elif not isinstance(spec, tff.FederatedType):
            self.server += _reader(spec)(value)
        elif spec.all_equal:
            self.add(value, spec.member)
        elif not isinstance(value, Sequence):
            raise TypeError(f"{spec} takes a list with a value per client, not {type(value)}.")
        elif self.clients and len(value) != self.cohort_size:
            raise ValueError(f"Arguments disagree: {self.cohort_size} and {len(value)} clients.")
        else:
            self.clients.append((value, _reader(spec.member)))

    @property
    def cohort_size(self) -> int:
        return len(self.clients[0][0]) if self.clients else 0

    def of_client(self, position: int) -> list[Any]:
        """Returns a client's arrays. `Features` are left for a worker to compute."""
        return [a for values, read in self.clients for a in read(values[position])]


def from_arrays(arrays: Sequence[np.ndarray], spec: tff.Type) -> Any:
    """Returns the value with these leaves, in the Python containers that `spec` names."""
    return tff.types.type_to_py_container(_structure(iter(arrays), spec), spec)


def check_returnable(spec: tff.Type) -> None:
    """Refuses a result that holds a value per client, which this runtime does not keep."""
    if isinstance(spec, tff.StructType):
        for child in spec.children():
            check_returnable(child)
    elif isinstance(spec, tff.FederatedType) and not spec.all_equal:
        raise UnsupportedComputation(f"it returns {spec}, a value for each client")


def _structure(arrays: Iterator[np.ndarray], spec: tff.Type) -> Any:
    if isinstance(spec, tff.FederatedType):
        return _structure(arrays, spec.member)
    if isinstance(spec, tff.StructType):
        return tff.structure.Struct(
            [(n, _structure(arrays, child)) for n, child in tff.structure.iter_elements(spec)]
        )
    array = np.asarray(next(arrays))
    if isinstance(spec, tff.SequenceType):
        variant = tf.raw_ops.DatasetFromGraph(graph_def=array.item())
        return tf.data.experimental.from_variant(variant, _element_spec(spec.element))
    return array[()] if array.ndim == 0 else array


def _element_spec(spec: tff.Type) -> Any:
    def convert(part: tff.Type) -> Any:
        if isinstance(part, tff.StructType):
            return tff.structure.Struct(
                [(name, convert(child)) for name, child in tff.structure.iter_elements(part)]
            )
        return tf.TensorSpec(part.shape, part.dtype)

    return tff.types.type_to_py_container(convert(spec), spec)


def _elements(value: Any, spec: tff.StructType) -> list[tuple[Any, tff.Type]]:
    struct = tff.structure.from_container(value)
    names = tff.structure.name_list(struct)
    if len(struct) != len(spec) or not set(names) <= set(tff.structure.name_list(spec) or names):
        raise TypeError(f"Expected {spec}, found {len(struct)} elements named {names}.")
    return [
        (struct[name] if name in names else struct[position], child)
        for position, (name, child) in enumerate(tff.structure.iter_elements(spec))
    ]


def _reader(spec: tff.Type) -> _Reader:
    """Returns a function from a value to its leaves. A type is too slow to walk for each client."""
    if isinstance(spec, tff.SequenceType):
        return lambda value: [np.asarray(_serialize(value, spec), object)]
    if not isinstance(spec, tff.StructType):
        wanted = np.dtype(object if spec.dtype.kind in "SU" else spec.dtype)
        return lambda v: [v if isinstance(v, Features) else _to_array(v, wanted, spec)]
    names, readers = tff.structure.name_list(spec), list(map(_reader, spec.children()))

    def read(value: Any) -> list[np.ndarray]:
        if isinstance(value, dict) and list(value) == names and len(names) == len(readers):
            elements = list(value.values())
        else:
            elements = [element for element, _ in _elements(value, spec)]
        return [a for each, element in zip(readers, elements, strict=True) for a in each(element)]

    return read


def _to_array(value: Any, wanted: np.dtype, spec: tff.TensorType) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype != wanted:
        loses = array.dtype.kind == "f" and wanted.kind != "f" and array.size
        converted = array.astype(wanted)
        if loses or (wanted.kind in "iub" and not np.array_equal(converted, array)):
            raise TypeError(f"Expected {spec}, found {array.dtype} values that do not fit it.")
        array = converted
    if spec.shape not in (None, array.shape) and (
        len(spec.shape) != array.ndim
        or any(size not in (None, got) for size, got in zip(spec.shape, array.shape, strict=True))
    ):
        raise TypeError(f"Expected {spec}, found an array of shape {array.shape}.")
    return array


def _serialize(value: Any, spec: tff.SequenceType) -> bytes:
    if not isinstance(value, tf.data.Dataset):
        value = _dataset_of(list(value), spec.element)
    found, wanted = (
        tf.nest.flatten(value.element_spec),
        tf.nest.flatten(_element_spec(spec.element)),
    )
    if len(found) != len(wanted) or not all(
        expected.is_compatible_with(got) for expected, got in zip(wanted, found, strict=True)
    ):
        raise TypeError(f"Expected {spec}, found a dataset of {value.element_spec}.")
    variant = tf.data.experimental.to_variant(value)
    return tf.raw_ops.DatasetToGraphV2(input_dataset=variant).numpy()


def _dataset_of(elements: list[Any], spec: tff.Type) -> tf.data.Dataset:
    structure = _element_spec(spec)
    parts = tf.nest.flatten(structure)
    rows = list(map(_reader(spec), elements))
    columns = [[row[i] for row in rows] for i in range(len(parts))]
    # Elements may differ in shape, which strings can hold and a stacked tensor cannot.
    packed = tuple(
        tf.constant([tf.io.serialize_tensor(array).numpy() for array in column], tf.string)
        for column in columns
    )

    def parse(*texts: tf.Tensor) -> Any:
        tensors = [
            tf.ensure_shape(tf.io.parse_tensor(text, part.dtype), part.shape)
            for text, part in zip(texts, parts, strict=True)
        ]
        return tf.nest.pack_sequence_as(structure, tensors)

    return tf.data.Dataset.from_tensor_slices(packed).map(parse)
