"""What a worksheet shows but its cells do not hold."""

import openpyxl
import pytest

from tff_adaptive.tables.grid import find_table
from tff_adaptive.tables.workbooks import read_grids


@pytest.fixture
def read(tmp_path):
    def read(rows, merged=()):
        book = openpyxl.Workbook()
        book.active.append(["#REF!", "=1"])
        sheet = book.create_sheet("data")
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
        book.save(tmp_path / "t.xlsx")
        (grid,) = read_grids(tmp_path / "t.xlsx", "t", "label".__eq__).values()
        table = find_table(grid, "label".__eq__, "label".__eq__)
        return [table.names, *map(list, zip(*(c.to_pylist() for c in table.columns), strict=True))]

    return read


def test_merged_cells_are_filled_but_for_a_title(read, caplog):
    rows = [[], ["Survey"], ["ward", "a", "b", "label"], ["x", 1, None, 0], [None, 2, None, 1]]
    found = read([[None, *row] for row in rows], ["B2:E2", "B4:B9", "C4:D4", "H1:H2"])
    assert found == [rows[2], ["x", "1", "1", "0"], ["x", "2", "", "1"]]
    assert "gaps" not in caplog.text


def test_a_header_of_two_rows(read):
    rows = [["ward", "BP", None, "label"], [None, "high", "low"], ["x", 120, 80, 1]]
    found = read(rows, ["A1:A2", "B1:C1", "D1:D2"])
    assert found == [["ward", "BP high", "BP low", "label"], ["x", "120", "80", "1"]]


def test_errors_and_unsaved_formulas_are_counted(read, caplog):
    found = read([["a", "label"], ["#DIV/0!", 0], ["#N/A", 1], *[["=B2<1", 0]] * 3, [7, 1]])
    assert [row[0] for row in found] == ["a", "", "", "", "", "", "7"]
    assert "'data': 2 cells with errors" in caplog.text
    assert "'data': 3 formulas have no saved value" in caplog.text
    assert caplog.text.count("gaps") == 2
