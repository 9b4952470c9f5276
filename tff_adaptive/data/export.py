"""Saves a population in our own .npz layout."""

import zipfile
from pathlib import Path

import numpy as np

from tff_adaptive import files
from tff_adaptive.data.population import Population
from tff_adaptive.data.rows import TEST, VALIDATION, blocks
from tff_adaptive.errors import UserError


def write_npz(population: Population, path: Path, *, compress: bool) -> None:
    """Saves our layout, in the order that lets an uncompressed file be used in place."""
    if population.schema.tokenizer:
        raise UserError("An encoder's tokens cannot be saved. Train on the file of text itself.")
    source = population.origin and population.origin[1]
    splits = list(population.splits.values())
    part = np.repeat(np.arange(len(splits), dtype=np.int8), [len(s.y) for s in splits])
    x = [split.x for split in splits]
    if population.has_images:
        columns = {"images": [images[..., 0] for images in x] if x[0].shape[3] == 1 else x}
    elif population.vocabulary:
        columns = {"tokens": x, "vocabulary": [np.array(population.vocabulary)]}
    else:
        columns = {"features": x}
    columns["labels"] = [split.y for split in splits]
    columns["client_ids"] = [np.repeat(split.ids, split.sizes) for split in splits]
    if source and not source.is_simulated:
        held = np.concatenate([split.ids for split in splits])
        if len(empty := np.setdiff1d(source.units.clients.values, held)):
            columns["empty_clients"] = [empty]
    columns["is_test"] = [part == TEST]
    if population.validation is not None:
        columns["is_validation"] = [part == VALIDATION]
    columns["class_names"] = [np.array(population.class_names)]
    if population.feature_names:
        # Records' keys stay as private as they were.
        name = "feature_keys" if source and source.rows.is_open else "feature_names"
        columns[name] = [np.array(population.feature_names)]
    if dates := [i for i, each in enumerate(population.schema.columns) if each.kind == "date"]:
        columns["date_features"] = [np.array(dates)]
    if population.categories:
        # A column with nothing but gaps has no name, and must stay one of categories.
        pairs = [(i, n) for i, names in population.categories.items() for n in names or [""]]
        columns["category_names"] = [np.array(pairs, str)]
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with (
        files.replacing(path) as temporary,
        zipfile.ZipFile(temporary, "w", method, compresslevel=3) as archive,
    ):
        for name, pieces in columns.items():
            dtype = np.result_type(*(piece.dtype for piece in pieces))
            shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(stream, header)
                for piece in pieces:
                    for rows in blocks(piece):
                        stream.write(piece[rows].astype(dtype, copy=False).tobytes())
