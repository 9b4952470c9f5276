"""A row's input to a trained model depends on that row and the model's schema alone."""

import csv
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from tff_adaptive.data.load import load_inputs
from tff_adaptive.data.preprocessing.encoding import encode
from tff_adaptive.data.schema import Column, Images, Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.tokens import CHARACTERS

CELLS = {
    "area": [
        "900",
        "2.500",
        "1,5",
        "2,500",
        "-3",
        "$1,200",
        "15%",
        "old",
        "",
        "NA",
        "1e30",
        "-nan",
    ],
    "CD4+": ["1400", "7", ""],
    "CD4-": ["300", "0.25", "?"],
    "town": ["Leeds", "york", "None", "#2", "1.10", "1.1", "a; b", 'the "Fen"', "Total", ""],
    "sold": ["2020-03-01", "01/02/2021", "13/01/2020", "12/25/2019", "soon", ""],
}
COLUMNS = (
    *(Column(name) for name in ("area", "CD4+", "CD4-")),
    Column("town", "category", ("Leeds", "York", "None", "1.10", "1.1", "a; b", "Total")),
    Column("sold", "date"),
)
FORMATS = ("csv", "tsv", "ssv", "jsonl", "json", "xlsx", "parquet", "mapping")


def table(columns=COLUMNS, **more):
    return Schema(classes=("y",), columns=columns, shape=(len(columns),), **more)


def inputs(data, schema):
    read = load_inputs(data, DataSettings(task=schema.task), schema)
    return encode(read.x, read.categories, schema)


def saved(columns, form, path):
    rows = [list(columns), *zip(*columns.values(), strict=True)]
    records = [dict(zip(columns, row, strict=True)) for row in rows[1:]]
    if form == "mapping":
        return columns
    if form == "parquet":
        pq.write_table(pa.table(columns), path)
    elif form == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    elif form == "json":
        path.write_text(json.dumps(records))
    elif form == "jsonl":  # Gaps are left out, as exporters of JSON do.
        kept = ({k: v for k, v in each.items() if v} for each in records)
        path.write_text("\n".join(map(json.dumps, kept)))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter={"csv": ",", "tsv": "\t", "ssv": ";"}[form]).writerows(rows)
    return path


@pytest.mark.parametrize("mark", ["point", "comma"])
def test_no_other_row_order_or_format_changes_a_rows_input(mark, tmp_path):
    schema, rng = table(marks_gaps=True, decimal_mark=mark), np.random.default_rng(0)
    pool = [{name: str(rng.choice(cells)) for name, cells in CELLS.items()} for _ in range(30)]
    pool[0] = dict.fromkeys(CELLS, "")
    alone = np.concatenate([inputs({n: [c] for n, c in row.items()}, schema) for row in pool])
    assert len(np.unique(alone, axis=0)) == len(pool)
    for attempt, form in enumerate(FORMATS * 6):
        rows = rng.choice(len(pool), rng.choice([1, 2, 3, 20]))
        columns = {str(n): [pool[r][n] for r in rows] for n in rng.permutation(list(CELLS))}
        # A spreadsheet cannot tell a row of gaps from no row.
        if form in ("xlsx", "jsonl") or rng.random() < 0.5:
            columns["ref"] = [f"#{i}" for i in range(len(rows))]
        found = inputs(saved(columns, form, tmp_path / f"{attempt}.{form}"), schema)
        np.testing.assert_array_equal(found, alone[rows], f"{form}: {columns}")


@pytest.mark.parametrize(
    ("text", "names", "mark", "expected"),
    [
        ("ref,a,b\n#1,9,2\n#2,,\n,,\n\n#4,5,1\n", "ab", "point", [[9, 2], [0, 0], [0, 0], [5, 1]]),
        ("a\tb\n2.500\t3\n900\t1.5\n", "ab", "comma", [[2500, 3], [900, 1.5]]),
        ("CD4-,CD4+\n300,1400\n", ["CD4+", "CD4-"], "point", [[1400, 300]]),
        ("area\n900\n2500\n", ["area"], "point", [[900], [2500]]),
    ],
)
def test_tables_by_hand(text, names, mark, expected, tmp_path):
    (tmp_path / "new.csv").write_text(text)
    schema = table(tuple(map(Column, names)), decimal_mark=mark)
    assert inputs(tmp_path / "new.csv", schema).tolist() == expected


def test_each_line_of_a_text_file_is_one_whole_text(tmp_path):
    lines = ["Awful; text; never again", "works well", "#fail, arrived broken"]
    (tmp_path / "new.txt").write_text("\n".join(lines) + "\n")
    schema = Schema(form="text", shape=(30,), vocabulary=CHARACTERS.tokens, text_column="text")
    found = inputs(tmp_path / "new.txt", schema)
    assert [row[row > 0].tolist() for row in found] == list(map(CHARACTERS.encode, lines))


@pytest.mark.parametrize("inverted", [False, True])
def test_an_image_has_the_runs_polarity_alone_and_among_others(inverted, tmp_path):
    schema = Schema(form="images", shape=(6, 6, 1), images=Images(inverted=inverted))
    for i, level in enumerate([3, 250, 250, 250]):
        Image.fromarray(np.full((6, 6), level, np.uint8)).save(tmp_path / f"{i}.png")
    for path in (tmp_path / "0.png", tmp_path):
        assert (inputs(path, schema)[0] == (252 if inverted else 3)).all()


@pytest.mark.parametrize(
    ("cells", "day", "warns"),
    [
        (["01/02/1970", "12/25/1970"], 1, False),
        (["01/02/1970", "25/12/1970"], 1, True),
        (["01/02/1970"], 1, True),
        (["01.02.1970"], 31, False),
    ],
)
def test_a_date_that_the_schema_may_misread_is_named(cells, day, warns, caplog):
    assert inputs({"sold": cells}, table(COLUMNS[-1:]))[0, 0] == day
    assert ("--date_order=day" in caplog.text) == warns
