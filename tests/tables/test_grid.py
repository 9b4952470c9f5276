"""Separators, quotation marks, the header, and which rows are kept."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_adaptive.errors import UserError
from tff_adaptive.tables.delimited import read_grid
from tff_adaptive.tables.grid import find_table


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("grid") / "table"

    def read(text, **options):
        path.write_text(text, "utf-8")
        keys = {"label", "area", "text", "y"}
        known = keys - {"y"} | {"client"}
        table = find_table(read_grid(path, "t"), keys.__contains__, known.__contains__, **options)
        return [table.names, *map(list, zip(*(c.to_pylist() for c in table.columns), strict=True))]

    return read


AWKWARD = [
    "",
    "1",
    "2,5",
    "a;b;c;d;e",
    "a|b",
    "x y",
    "label",
    "y",
    "client",
    '"',
    '5"',
    "é",
    "a\nb",
]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    rows=st.lists(st.lists(st.sampled_from(AWKWARD), min_size=3, max_size=3), max_size=4),
    separator=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "Survey, second wave\n", "# by a script\n\n"]),
)
def test_no_cell_decides_how_other_rows_are_read(read, rows, separator, title):
    table, file = [["client", "a", "note", "label"], *(["c", *row] for row in rows)], io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows(table)
    assert read(title + file.getvalue()) == table


@pytest.mark.parametrize(
    "odd",
    [
        {1: '"so they said and left'},
        {1: '"so they said and left', 4: 'the box measures 12"'},
        {0: '"one', 1: '"two', 5: '"'},
        {2: '"Hello" she said', 3: '"a" or "b"'},
    ],
)
def test_stray_quotation_marks_between_tabs_are_text(read, odd):
    table = [["label", "text"], *(["ham", odd.get(i, "fine, thanks")] for i in range(6))]
    assert read("\n".join(map("\t".join, table))) == table


def test_quoted_cells_between_tabs(read):
    text = 'label\ttext\n0\t"a ""b""\nc"\n1\t"d\te"\n0\tf\n1\tg\n'
    assert [row[1] for row in read(text)[1:]] == ['a "b"\nc', "d\te", "f", "g"]


def test_stray_quotation_marks_between_commas(read, caplog):
    assert read('label,text\n0,"Hello" she said\n')[1] == ["0", '"Hello" she said']
    with pytest.raises(UserError, match="line 3: a quotation mark is never closed"):
        read('label,text\n0,a\n1,"b\n0,c\n')
    assert read('label,text\n0,"a\n1,b\n0,12"\n')[1:] == [["0", "a\n1,b\n0,12"]]
    assert "1 quoted cells whose lines look like rows, the first on line 2" in caplog.text


@pytest.mark.parametrize(
    "cells",
    [
        ["900", "2500"],
        ["2,5", "3,5"],
        ["a big area"],
        ["big, area, x"],
        ["Awful; text; never", "so, so", "#fail a", '"a" b'],
    ],
)
def test_one_column(read, cells):
    assert read("\n".join(["area", *cells]), every_row=True) == [["area"], *([c] for c in cells)]


def test_a_title_that_is_a_name(read):
    assert read("label\na,label\n1,0\n") == [["a", "label"], ["1", "0"]]


def test_only_an_empty_line_is_no_row(read, caplog):
    text = "ref,area,rooms\n#1,900,2\n#2,,\n\n,,\n \nref,area,rooms\n#4,2500,5\n\n"
    wanted = [line.split(",") for line in text.split()]
    assert read(text, every_row=True) == wanted and not caplog.text
    assert read(text) == [wanted[0], wanted[1], wanted[-1]]
    assert "1 lines that start with # were left out as remarks, the first on line 3" in caplog.text
    assert read('area\n""\n\n5\n', every_row=True) == [["area"], [""], ["5"]]
    assert read(",,\n1,,\n1,2,3\n", every_row=True)[1:] == [
        ["", "", ""],
        ["1", "", ""],
        ["1", "2", "3"],
    ]


def test_without_a_header(read):
    rows = [["bad", "it broke"], ["good", "it works, still"], ["bad", "late"], ["y", "text"]]
    text = "\n".join(map("\t".join, rows[:3]))
    assert read(text) == [["1", "2"], *rows[:3]]
    assert read(text, has_header=True) == rows[:3]
    assert read(text + "\ny\ttext", has_header=False) == [["1", "2"], *rows]


@pytest.mark.parametrize("step", [1, -1])
def test_the_order_of_rows_decides_nothing(read, step):
    def check(header, names, lines):
        lines = lines[::step]
        assert read("\n".join(header + lines)) == [names, *(line.split(",") for line in lines)]

    check([], ["1", "2", "3", "4", "5"], ["7,1,,,"] * 150 + ["8,1,2,3,4"])
    check(["who,size"], ["who", "size"], ["ann,NA", "bob,3"])
    check(["a,label"], ["", "a", "label"], ["1,5,0", "2,6,", "3,7,1"])
