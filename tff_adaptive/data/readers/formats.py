"""Recognises a file by its content and hands it to its reader."""

import importlib
import os
import re

from tff_adaptive.data.readers import archives, idx
from tff_adaptive.data.rows import (
    Request,
    Rows,
)
from tff_adaptive.errors import UserError

_SIGNATURES = {
    b"SQLite format 3\0": "SQLite",
    b"PAR1\x15": "Parquet",
    b"\xd0\xcf\x11\xe0": "workbook",
}
# Each has `read(path, source, request)`, and is imported only when needed, since some are slow.
_MODULES = {
    "npz": "npz",
    "SQLite": "sqlite",
    "HDF5": "hdf5",
    "Parquet": "parquet",
    "JSON": "json_files",
    "CSV": "grids",
    "workbook": "workbooks",
}
_ADVICE = {
    rb"\x93NUMPY": "is a single array. Save inputs and labels together: np.savez(path, x=x, y=y)",
    rb"\x80[\x02-\x05]|\([dl]p0\n|\}q\0|\]q\0|cnumpy\.": (
        "is a pickle, which could run code and is never loaded. If you trust it, load it with "
        "pickle.load, and save its inputs and labels with np.savez(path, x=x, y=y)"
    ),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "is one image. Give the folder that holds LABEL/*.png",
    rb"version https://git-lfs": "is a Git LFS pointer. Fetch the data with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "is a web page or XML. If it was downloaded, try again",
    rb"\Z": "is empty. Copy or save it again",
}


def kind_of(file: archives.File) -> str:
    """Returns the name of a file's format."""
    if file.content.is_dir():
        raise UserError(
            f"{file.path} is an archive among other files. Give it alone, or unpack it."
        )
    with file.content.open("rb") as stream:
        start = stream.read(4096)
        # HDF5 may follow a block of the user's own, of 512 bytes times a power of two.
        for offset in (0, *(512 << n for n in range(20))):
            if os.pread(stream.fileno(), 8, offset) == b"\x89HDF\r\n\x1a\n":
                return "HDF5"
    if start.startswith(b"PK\x03\x04"):
        kind = archives.zip_kind(file.content, file.path)
        if kind == "archive":
            raise UserError(f"{file.path} holds archives within archives. Unpack it.")
        return kind
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    if idx.is_idx(start):
        return "IDX"
    for pattern, advice in _ADVICE.items():
        if re.match(pattern, start):
            raise UserError(f"{file.path} {advice}.")

    from tff_adaptive.tables import text

    beginning = text.beginning(file.content)
    if len(re.findall(r"[\0-\x08]", beginning)) > len(beginning) / 100:
        raise UserError(
            f"{file.path} is in no format that can be read. Give .npz, CSV, TSV, Excel, JSON, "
            "Parquet, TFF SQLite, HDF5, IDX, or a folder or archive of images."
        )
    return "JSON" if text.is_json(beginning) else "CSV"


def read_file(
    file: archives.File, kind: str, unpacker: archives.Unpacker, request: Request
) -> Rows:
    """Reads one file."""
    if kind == "IDX":
        return idx.read(file, unpacker, request)
    reader = importlib.import_module(f"{__package__}.{_MODULES[kind]}")
    if kind == "CSV":
        from tff_adaptive.data.readers import text_lines

        if (lines := text_lines.read(file.content, str(file.path), request)) is not None:
            return lines
    rows = reader.read(file.content, str(file.path), request)
    return idx.with_emnist_classes(rows, file) if kind == "CSV" else rows
