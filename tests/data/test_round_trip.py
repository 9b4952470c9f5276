"""Any population, written in any format, is read back with the same rows in the same clients."""

import csv
import json
import shutil

import h5py
import numpy as np
import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

NAMES = ["007", "7", "Zoë", "Ann Lee", "北京", 'say "hi"', "a,b;c", "two\nlines", "O'Neil", "x|y"]


def records(x, y, ids, split):
    return [
        dict(client=c, split=s, label=label, **{f"f{i}": value for i, value in enumerate(row)})
        for row, label, c, s in zip(x.tolist(), y, ids, split, strict=True)
    ]


def delimited(separator, encoding):
    def write(path, *data):
        rows = records(*data)
        with path.open("w", encoding=encoding, newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=separator)
            writer.writeheader()
            writer.writerows(rows)

    return write


def xlsx(path, *data):
    book, rows = openpyxl.Workbook(), records(*data)
    for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
        book.active.append(row)
    book.save(path)


def npz(path, x, y, ids, split):
    with path.open("wb") as file:
        np.savez(file, x=x, y=y, client=ids, split=split)


def hdf5(path, x, y, ids, split):
    with h5py.File(path, "w") as file:
        file.update(x=x, y=y, client=ids, split=split)


def json_arrays(path, x, y, ids, split):
    path.write_text(json.dumps(dict(x=x.tolist(), y=y, client=ids, split=split)))


def parquet_arrays(path, x, y, ids, split):
    parquet.write_table(pyarrow.table(dict(x=x.tolist(), y=y, client=ids, split=split)), path)


def pictures(path, *data):
    for i, (image, label, client, split) in enumerate(zip(*data, strict=True)):
        (path / split / client / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path / split / client / label / f"{i}.png")


def archive(kind):
    def write(path, *data):
        pictures(path.with_name("folder"), *data)
        shutil.move(shutil.make_archive(path, kind, path.parent, "folder"), path)

    return write


ANY_SHAPE = {"npz": npz, "hdf5": hdf5, "json": json_arrays, "parquet": parquet_arrays}
FORMATS = {
    "table": ANY_SHAPE
    | {
        "csv": delimited(",", "utf-8"),
        "tsv": delimited("\t", "utf-16"),
        "semicolons": delimited(";", "utf-8-sig"),
        "xlsx": xlsx,
        "jsonl": lambda path, *data: path.write_text("\n".join(map(json.dumps, records(*data)))),
    },
    "series": ANY_SHAPE,
    "images": ANY_SHAPE | {"folder": pictures, "zip": archive("zip"), "tar": archive("xztar")},
}


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in FORMATS for name in FORMATS[k]])
@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), count=st.integers(2, 20), width=st.integers(2, 5))
def test_round_trip(kind, name, load, tmp_path_factory, seed, count, width):
    random = np.random.default_rng(seed)
    x = {
        "table": np.float32(random.normal(size=(count, width)) * 10.0 ** random.integers(-6, 7)),
        "series": np.float32(random.normal(size=(count, 7, width))),
        "images": random.integers(20, 256, (count, 6, width, 3), np.uint8),
    }[kind]
    y, ids = (random.choice(NAMES[start:], count).tolist() for start in (2, 0))
    split = ["train", "test", *random.choice(["train", "test", "validation"], count - 2).tolist()]
    path = tmp_path_factory.mktemp("trip") / "data"
    FORMATS[kind][name](path, x, y, ids, split)

    population = load(path)
    found = [
        (part, client, population.class_names[label], row.tolist())
        for part, clients in population.splits.items()
        for i, client in enumerate(clients.ids)
        for row, label in zip(*clients.examples(i), strict=True)
    ]
    assert sorted(found) == sorted(zip(split, ids, y, x.tolist(), strict=True))
