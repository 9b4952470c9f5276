"""HDF5: a group for each client, as in TFF's `examples/<client>/<name>`, or named arrays."""

from pathlib import Path

import h5py
import numpy as np

from tff_adaptive import limits
from tff_adaptive.data import naming
from tff_adaptive.data.readers import arrays
from tff_adaptive.data.readers.table import Batches
from tff_adaptive.data.rows import (
    Request,
    Rows,
    numbered,
)
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile


def read(path: Path, source: str, request: Request) -> Rows:
    """Reads the file at `path`, which messages call `source`."""
    try:
        with h5py.File(path, "r") as file:
            if isinstance(file.get("examples"), h5py.Group):
                return _read_clients(file["examples"], source, request)
            if _has_a_group_for_each_client(file):
                return _read_clients(file, source, request)
            names: list[str] = []
            file.visititems(lambda n, i: names.append(n) if isinstance(i, h5py.Dataset) else None)
            return arrays.read(names, lambda name: _array(file[name], source), source, request)
    except (OSError, KeyError, RuntimeError) as error:
        raise DamagedFile(source, error) from None


def _has_a_group_for_each_client(file: h5py.File) -> bool:
    members = {tuple(item) if isinstance(item, h5py.Group) else () for item in file.values()}
    alike = len(file) > 1 and len(members) == 1 and len(members.pop()) > 1
    return alike and all(naming.split_in(name)[0] is None for name in file)


def _read_clients(clients: h5py.Group, source: str, request: Request) -> Rows:
    batches = Batches(source, request, is_open=True)
    for client, group in clients.items():
        where = f"{source}, client {client!r}"
        if not isinstance(group, h5py.Group):
            raise UserError(f"{where} must be a group of arrays, such as pixels and label.")
        columns = {n: _array(d, source) for n, d in group.items() if isinstance(d, h5py.Dataset)}
        batches.add(columns, numbered(f"{where}, example "), clients=client)
    return batches.finish()


def _array(dataset: h5py.Dataset, source: str) -> np.ndarray:
    place = f"{source}, {dataset.name}"
    limits.check_shape(place, dataset.shape or ())
    size = (dataset.size or 0) * dataset.dtype.itemsize
    limits.check_memory(place, size)
    if dataset.ndim > 1:
        limits.check_expansion(place, dataset.id.get_storage_size(), size)
    return arrays.as_array(dataset[()], place)
