"""Text tables and JSON, as people save them."""

import gzip
import json
import re

import numpy as np
import openpyxl
import pytest

from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError

CLEAN = """client,age,income,label
007,31,1250.5,1
007,45,0.25,0
7,52,-3,2
Zoë,28,4.75,1
7,60,8,0
Zoë,19,2000,2
"""
X = [[31, 1250.5], [45, 0.25], [52, -3], [28, 4.75], [60, 8], [19, 2000]]
Y = [1, 0, 2, 1, 0, 2]
IDS = ["007", "007", "7", "Zoë", "7", "Zoë"]
HEADER, *LINES = CLEAN.splitlines()
BODY = "\n".join(LINES)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
RECORDS = [
    dict(client=c, age=x[0], income=x[1], label=y) for c, x, y in zip(IDS, X, Y, strict=True)
]


def each_line(change):
    return "\n".join(change(i, line) for i, line in enumerate(CLEAN.splitlines()))


SAME = {
    "clean": CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ë", "e\u0308"),
    "gzipped utf-16": gzip.compress(CLEAN.encode("utf-16"), mtime=0),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "padding": CLEAN.replace(",", " , "),
    "decimal commas": GERMAN,
    "grouped thousands": GERMAN.replace("1250", "1.250").replace("2000", "2.000"),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"').replace("2000", '"2,000"'),
    "negatives in brackets": CLEAN.replace("-3", "(3.00)"),
    "trailing minus": GERMAN.replace("-3", "3,00-"),
    "full-width digits": CLEAN.replace("0.25", "\uff10\uff0e\uff12\uff15"),
    "a point among commas": GERMAN.replace("4,75", "4.75"),
    "money": CLEAN.replace("1250.5", '"$1,250.50"').replace("-3", "-$3"),
    "percentages": CLEAN.replace("0.25", "25%").replace(",8,", ",800 %,"),
    "sep line": "sep=;\n" + GERMAN,
    "title": "Survey of 2024, second wave\n\n" + CLEAN,
    "padded title": "Survey;;;\nExported;2024;;\n;;;\n" + GERMAN,
    "remarks": "# made by a script, version 2\n" + CLEAN + "# the end\n",
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n \n,,,\n"),
    "header again": "\n".join([HEADER, *LINES[:3], HEADER, *LINES[3:]]),
    "names": " Writer ID ,AGE,Income, Target\n" + BODY,
    "pandas index": each_line(lambda i, line: f"{i - 1 if i else ''},{line}"),
    "pandas index read back": each_line(lambda i, line: f"{i - 1 if i else 'Unnamed: 0'},{line}"),
    "pandas numbers as names": "user,0,1,label\n" + BODY,
    "r row names": each_line(lambda i, line: f'"{i}",{line}' if i else line),
    "row ids": each_line(lambda i, line: f"{line},{i or 'id'}"),
    "a column of remarks": each_line(lambda i, line: f"{line},{'' if i % 2 else 'Remarks'}"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "quoted": each_line(lambda i, line: '"' + line.replace(",", '","') + '"'),
    "a space before quotes": each_line(lambda i, line: f'{line}, "{"a, b" if i else "notes"}"'),
    "line breaks in quotes": each_line(
        lambda i, line: line + (',"one\ntwo, ""a"", b, c, d\n"' if i else ",notes")
    ),
    "short rows": each_line(lambda i, line: line + [",notes", "", ",ok,,"][i and 1 + i % 2]),
    "excel text": CLEAN.replace("007", '="007"'),
    "float labels": each_line(lambda i, line: line + ".0" * bool(i)),
    "float labels with commas": re.sub(r"(\d)\n", r"\1,0\n", GERMAN),
    "json records": json.dumps(RECORDS, indent=1).encode("utf-16"),
    "json wrapped": json.dumps({"version": 2, "data": RECORDS}),
    "json lines": "\n\n".join(map(json.dumps, RECORDS)),
    "json strings": json.dumps([{k: str(v) for k, v in row.items()} for row in RECORDS]),
    "json arrays": json.dumps({"X": X, "y": Y, "users": IDS}),
    "json columns": json.dumps({k: {i: r[k] for i, r in enumerate(RECORDS)} for k in RECORDS[0]}),
    "json split": json.dumps(
        {"columns": list(RECORDS[0]), "data": [list(row.values()) for row in RECORDS]}
    ),
    "json clients": json.dumps(
        {
            client: {
                "x": [x for x, c in zip(X, IDS, strict=True) if c == client],
                "y": [y for y, c in zip(Y, IDS, strict=True) if c == client],
            }
            for client in [*IDS, "absent"]
        }
    ),
}


@pytest.fixture
def read(load, tmp_path):
    def read(content, **flags):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(path, **flags)

    return read


@pytest.mark.parametrize("form", SAME)
def test_same_as_the_arrays(form, read):
    assert read(SAME[form]).sha256 == Population.from_arrays(X, Y, IDS).sha256


def test_batches_of_any_size_agree(read, monkeypatch):
    monkeypatch.setattr("tff_adaptive.data.readers.table._BLOCK_CELLS", 1)
    remarks = each_line(lambda i, line: line + (',"two\nlines"' if i == 2 else ",note"))
    wanted = Population.from_arrays(X, Y, IDS).sha256
    assert read(remarks, ignore_columns=("note",)).sha256 == read(GERMAN).sha256 == wanted


BROKEN = [
    ("\n\n" + CLEAN.replace("-3,2", "-3,2.5"), "line 6, column 'label': the label is 2.5"),
    (GERMAN.replace("-3;2", "-3;2,5"), "line 4, column 'label': the label is 2.5"),
    (CLEAN.replace("7,52", ",52"), "line 4, column 'client': the client id is missing"),
    (CLEAN.replace("-3,2", "-3,2,9"), "line 4 has 5 cells"),
    (CLEAN.replace("7,52", '"7,52'), "line 4: a quotation mark is never closed"),
    (
        each_line(lambda i, line: line + [",notes", ",ok", ',"5 inch'][i and 1 + (i == 3)]),
        "line 4: a quotation mark is never",
    ),
    (
        each_line(lambda i, line: line + [",notes", ",ok", ',"5 inch'][i and 1 + (i in (2, 4))]),
        "line 3: a quotation mark is never",
    ),
    ("user;a;y\nu;1.234;0\nu;5;1", "line 2, column 'a': '1.234' can be read in two ways"),
    ('user,a,y\nu,"1,234",0\nu,5,1', "two ways. Give --decimal_mark"),
    (CLEAN.replace("label", "result"), "--label_column"),
    (CLEAN.replace("age", "target"), "'target', 'label'. Choose one with --label_column"),
    (CLEAN.replace("age", "client_id"), "Choose one with --client_column"),
    (CLEAN.replace("age", "split"), "is not train, test or validation.*line 2"),
    (CLEAN + "Total,235,3260.5,6", "line 8 is a row of totals"),
    ("// exported\n" + json.dumps(RECORDS), "line 1, column 1 is not valid JSON"),
    ("user,day,y\nu,01/02/2020,0\nu,01/03/2020,1", "--date_order=day"),
    (HEADER, "a header but no examples"),
    (BODY, "no header.*--label_column=4"),
    ("just some words", "no examples|not a table"),
    (json.dumps(RECORDS)[:-9], r"line 1, column \d+ is not valid JSON"),
    (json.dumps({"x": [[1, 2], [3]], "y": [0, 1]}), "example 2, column 'x': the shape"),
    (json.dumps({"x": [[1], [3]], "y": [0]}), "2 of 'x', 1 of 'y'"),
    (json.dumps({"users": ["a"], "user_data": {}}), "'a', who is not in user_data"),
    ('{"user_data": {"a": {"x": [[1]], "y": [0]}, "a": {}}}', "'a' twice"),
    ('{"users": ["a"], "num_samples": [2], "user_data": {"a": {"x": [1], "y": [0]}}}', "says 2"),
    ("[" * 100_000, "nested too deeply"),
]


@pytest.mark.parametrize(("content", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_broken_or_ambiguous(content, message, read):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize(("mark", "value"), [("point", 1.234), ("comma", 1234)])
def test_decimal_mark_settles_it(mark, value, read):
    population = read("user;a;y\nu;1.234;0\nu;1.234;1", decimal_mark=mark)
    assert population.train.x[0, 0] == np.float32(value)


def test_as_numpy_writes_it(load, tmp_path):
    np.savetxt(tmp_path / "t.txt", np.c_[[7, 7, 8, 8, 9, 9], X, Y], header="user age income label")
    assert (
        load(tmp_path / "t.txt").sha256 == Population.from_arrays(X, Y, [7, 7, 8, 8, 9, 9]).sha256
    )


def test_columns_by_flag(read):
    wanted = Population.from_arrays([[x] for _, x in X], Y, IDS).sha256
    flags = dict(client_column="WARD", label_column="final result", ignore_columns=("Label",))
    assert read("ward,label,income,Final_Result\n" + BODY, **flags).sha256 == wanted
    assert read(BODY, client_column="1", label_column="4", ignore_columns=("2",)).sha256 == wanted
    with pytest.raises(UserError, match=r"no 'incme'\. Did you mean 'income'"):
        read(CLEAN, ignore_columns=("incme",))


def test_two_spellings_of_a_client_get_a_warning_that_is_not_published(read, caplog):
    population = read("user,a,y\nann,0,0\nann,1,1\nANN,0,0\n")
    assert "'ANN' and 'ann' are taken to be different clients" in caplog.text
    assert "ANN" not in " ".join(population.notes)


def test_ids_that_look_alike_are_one_client(read):
    spaced = read("user,a,y\nAnn Lee,0,0\nAnn\N{NO-BREAK SPACE}Lee,1,1\n")
    assert spaced.train.ids.tolist() == ["Ann Lee"]
    leaf = {"users": ["Zoe\u0308"], "user_data": {"Zoë": {"x": [[0], [1]], "y": [0, 1]}}}
    assert read(json.dumps(leaf)).train.ids.tolist() == ["Zoë"]


def test_text_labels(read):
    population = read("user,a,class\nu,0,sick\nu,1, well\nv,0,sick\nv,1,well\n")
    assert population.class_names == ("sick", "well")
    assert population.train.y.tolist() == population.train.x[:, 0].tolist()


def test_public_scaling_constants(read):
    wanted = Population.from_arrays([[(a - 40) / 8, i / 8] for a, i in X], Y, IDS).sha256
    assert read(CLEAN, feature_offset=("Age=40",), feature_scale=("8",)).sha256 == wanted
    assert read(CLEAN, feature_offset=("40", "0"), feature_scale=("8", "8")).sha256 == wanted
    with pytest.raises(UserError, match="3 numbers for 2 features"):
        read(CLEAN, feature_scale=("1", "2", "3"))


MANY = "user,a,label\n" + "".join(f"u{i % 10},{i + 0.5},{i % 2}\n" for i in range(100))


@pytest.mark.parametrize("cell", ["fifty", "1e39", "inf"])
def test_a_stray_cell_becomes_a_gap_and_is_named(read, caplog, cell):
    assert (
        read(MANY.replace(",7.5,", f",{cell},")).sha256 == read(MANY.replace(",7.5,", ",,")).sha256
    )
    assert f"line 9, column 'a': '{cell}' is not a finite number. The column has 1" in caplog.text


def test_a_stray_label_leaves_its_row_out_and_is_named(read, caplog):
    assert (
        read(MANY.replace("7.5,1", "7.5,inf", 1)).sha256
        == read(MANY.replace("u7,7.5,1\n", "")).sha256
    )
    assert "line 9, column 'label': the label is 'inf'" in caplog.text


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["0", "1", "2", "1", "0", "0", "1", "0", "0", "3+"], "category", ("0", "1", "2", "3+")),
        (
            ["1234", "5678", "91011", "A/5 21171"],
            "category",
            ("1234", "5678", "91011", "A/5 21171"),
        ),
        (["None", "Mild", ""], "category", ("Mild", "None")),
        (["", "3", "None"], "number", [3]),
        (["1970-01-03", "4 Jan 1970", "13/01/1970", "02/01/1970"], "date", [1, 2, 3, 12]),
    ],
)
@pytest.mark.parametrize("name", ["a", "Note"])
def test_what_a_column_holds(read, name, cells, kind, values):
    rows = "".join(f"u{i % 7},{cell},{i},{i % 2}\n" for i, cell in enumerate(cells * 7))
    population = read(f"user,{name},b,label\n{rows}")
    if (name, kind) == ("Note", "category"):
        assert population.feature_names == ("b",) and "'Note'" in " ".join(population.notes)
        return
    column = population.train.x[:, 0]
    assert population.schema.columns[0].kind == kind
    assert population.categories.get(0, np.unique(column[column == column]).tolist()) == values


def test_categories_are_kept_as_they_are_written(read):
    rows = "".join(f"u,{code},0\n" for code in ("1.1", "1.10", "1E2", "100", "100.0", "007", "7"))
    found = read("user,version,y\n" + rows, categorical_columns=("version",)).categories[0]
    assert found == ("007", "1.1", "1.10", "100", "1E2", "7")


def test_text_that_is_not_latin_keeps_its_letters(read):
    ids = ["表ｱ", "€5", "Иван", "40 ℃ № ㎡"]
    text = "user,a,y\n" + "".join(f"{name},{i},{i}\n" for name in ids for i in (0, 1))
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert read(text.encode(encoding)).train.ids.tolist() == sorted(ids)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


SHEET = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]


def test_a_workbook_with_a_title_a_margin_and_notes(load, tmp_path, caplog):
    rows = [["Survey"], [], *([None, *row] for row in SHEET)]
    path = workbook(tmp_path / "t.xlsx", about=[["Exported", "today"]], data=rows)
    assert load(path).sha256 == Population.from_arrays(X, Y, IDS).sha256
    assert "1 of 2 sheets were left out: 'about'" in caplog.text


def test_a_workbook_with_several_tables(load, tmp_path):
    path = workbook(tmp_path / "t.xlsx", Train=SHEET[:5], Test=SHEET[:1] + SHEET[5:])
    assert load(path).sha256 == Population.from_arrays(X, Y, IDS, is_test=np.arange(6) > 3).sha256
    path = workbook(tmp_path / "t.xlsx", old=SHEET[:3], new=SHEET)
    with pytest.raises(UserError, match=r"'old', 'new'\. Choose one with --sheet"):
        load(path)
    assert load(path, sheet="New").sha256 == Population.from_arrays(X, Y, IDS).sha256


def test_a_typed_number_is_never_read_as_thousands(load, tmp_path):
    path = workbook(tmp_path / "t.xlsx", s=[["user", "a", "y"], ["u", "2,5", 0], ["u", 1.234, 1]])
    assert load(path).sha256 == Population.from_arrays([2.5, 1.234], [0, 1], ["u", "u"]).sha256


def test_dates_written_as_numbers_get_a_warning(read, caplog):
    read("\n".join(["client,day,label", *(f"{i % 4},{20240101 + i % 28},1" for i in range(40))]))
    assert "'day' looks like a timestamp" in caplog.text


def test_columns_that_only_tell_rows_apart_get_a_warning_whose_advice_works(read, caplog):
    rows = (f"{i + 1},{1700000000 + 60 * i},{7000 + i % 9},c{i % 5},{i % 7},1" for i in range(40))
    text = "\n".join(["No.,when,Patient ID,client,a,label", *rows])
    assert read(text).feature_names == ("No.", "when", "Patient ID", "a")
    assert (
        "'No.' looks like a row number; 'when' looks like a timestamp; 'Patient ID'" in caplog.text
    )
    assert "--ignore_columns='No.,when,Patient ID'" in caplog.text
    inexact = sum((1700000000 + 60 * i) % 128 > 0 for i in range(40))
    assert f"{inexact} values above 16,777,216 were rounded" in caplog.text
    caplog.clear()
    assert read(text, ignore_columns=("No.", "when", "Patient ID")).feature_names == ("a",)
    assert "looks like" not in caplog.text


@pytest.mark.parametrize("twin", ["LYON", "Lyon.", "\N{FULLWIDTH LATIN CAPITAL LETTER L}yon"])
def test_two_spellings_of_a_category_get_a_warning_that_is_not_published(read, caplog, twin):
    population = read(f"user,town,y\nann,Lyon,0\nann,York,1\nbob,{twin},0\n")
    assert "are taken to be different categories of 'town'" in caplog.text
    assert "Lyon" not in str(population.notes)
