from tff_adaptive.text_tables import markdown


def test_cells_stay_as_they_were_written():
    table = markdown([["007", "b"], ["1e3", "a|b"], ["0.10", "<i>\n\x01"]])
    cells = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in table.splitlines()]
    assert cells[:1] + cells[2:] == [["007", "b"], ["1e3", r"a\|b"], ["0.10", r"\<i\>"]]
    assert len(set(map(len, table.splitlines()))) == 1
    assert markdown([]) == ""
