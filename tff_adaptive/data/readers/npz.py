"""NumPy's .npz: our own layout, and the usual other names for its arrays."""

import dataclasses
import errno
import math
import struct
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from tff_adaptive import limits
from tff_adaptive.data.readers import arrays
from tff_adaptive.data.rows import (
    Request,
    Rows,
)
from tff_adaptive.errors import UserError
from tff_adaptive.problems import DamagedFile

_OWN_LAYOUT = {"images", "labels", "client_ids"}
_UNNAMED = {"arr_0": "x", "arr_1": "y", "arr_2": "client_ids"}
_FAULTS: tuple[Any, ...] = (
    zipfile.BadZipFile,
    isal_zlib.IsalError,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    OSError,
    SyntaxError,
    tokenize.TokenError,
)
# Smaller arrays are copied, so that saving over the file cannot disturb a run.
_SMALLEST_MAPPED = 1 << 26
_BLOCK = 1 << 18


def read(path: Path, source: str, request: Request) -> Rows:
    """Reads the .npz at `path`, which messages call `source`. Large stored arrays are mapped."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {
                member.filename.removesuffix(".npy"): member
                for member in archive.infolist()
                if member.filename.endswith(".npy")
            }
            if set(members) in ({"arr_0", "arr_1"}, set(_UNNAMED)):
                members = {_UNNAMED[name]: member for name, member in members.items()}
            rows = arrays.read(
                list(members),
                lambda name: _array(path, source, archive, members[name]),
                source,
                request,
            )
            return dataclasses.replace(rows, conventional=set(members) >= _OWN_LAYOUT)
    except UserError:
        raise
    except _FAULTS as error:
        if getattr(error, "errno", None) == errno.ENOMEM:
            raise
        raise DamagedFile(source, error) from None


def _array(
    path: Path, source: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> np.ndarray:
    place = f"{source}, {member.filename.removesuffix('.npy')!r}"
    with archive.open(member) as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = header(stream)
        skip = stream.tell()
    if dtype.hasobject:
        name = member.filename.removesuffix(".npy")
        load = f"np.load(path, allow_pickle=True)[{name!r}]"
        # PFLlib and others store a dictionary as an array with no axes.
        advice = (
            f"save the dictionary's arrays: np.savez(new_path, **{load}.item())"
            if not shape
            else f"replace it with a plain array: np.array({load}.tolist())"
        )
        raise UserError(
            f"{place} holds pickled Python objects, which could run code and are never loaded. "
            f"If you trust the file, {advice}"
        )
    limits.check_shape(place, shape)
    size = math.prod(shape) * dtype.itemsize
    if skip + size != member.file_size:
        raise ValueError(f"{member.filename} is not as long as its header says")
    if member.compress_type != zipfile.ZIP_STORED:
        limits.check_memory(place, size)
        if len(shape) > 1:  # A sorted column of ids does compress a thousandfold.
            limits.check_expansion(place, member.compress_size, size)
    if not size or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        with archive.open(member) as stream:
            return np.lib.format.read_array(stream, allow_pickle=False)
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    if member.compress_type == zipfile.ZIP_STORED:
        data: np.ndarray = np.memmap(path, np.uint8, "r", start, (member.file_size,))
        if size < _SMALLEST_MAPPED:
            data = np.array(data)
    else:
        data = _inflate(path, start, member)
    if isal_zlib.crc32(data.data) != member.CRC:
        raise ValueError(f"{member.filename} fails its checksum")
    return data[skip:].view(dtype).reshape(shape, order="F" if fortran else "C")


def _inflate(path: Path, start: int, member: zipfile.ZipInfo) -> np.ndarray:
    """Unpacks straight into one array with ISA-L, which is several times faster than np.load."""
    data = np.empty(member.file_size, np.uint8)
    inflater, filled = isal_zlib.decompressobj(-15), 0
    with path.open("rb") as file:
        file.seek(start)
        while filled < len(data):
            packed = inflater.unconsumed_tail or file.read(_BLOCK // 4)
            block = inflater.decompress(packed, min(4 * _BLOCK, len(data) - filled))
            if not block and (inflater.eof or not packed):
                raise EOFError(f"{member.filename} ends early")
            data[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
            filled += len(block)
    return data
