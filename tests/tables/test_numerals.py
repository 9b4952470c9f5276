"""Numbers, money and percentages, cell by cell."""

import numpy as np
import pyarrow as pa
import pytest

from tff_adaptive.tables.numerals import amounts, mark_evidence

NAN = float("nan")
# A cell, its value with a decimal point and with a decimal comma, and the mark that it shows.
CELLS = [
    *(
        (c, 12, 12, 0)
        for c in ("12", " +12 ", "EUR 12", "12 kr.", "US$12", '="012"', "\uff11\uff12")
    ),
    *((c, -5, -5, 0) for c in ("-$5", "$-5", "($5)", "$ (5)", "\u22125", "-5 €")),
    *((c, 1200.5, 1200.5, 1) for c in ("$1,200.50", "CHF 1\u2019200.50", "1.2005e3")),
    *((c, 1200.5, 1200.5, -1) for c in ("1.200,50 €", "1\u202f200,5\xa0zł", "R$ 1.200,50")),
    ("(12.00)", -12, -12, 1),
    ("1.200,50-", -1200.5, -1200.5, -1),
    ("12.5%", 0.125, 0.125, 1),
    ("-12,5 %", -0.125, -0.125, -1),
    ("2.500", 2.5, 2500, 0),
    ("2,500", 2500, 2.5, 0),
    ("0.125", 0.125, 0.125, 1),
    ("1,234,567", 1234567, 1234567, 1),
    ("₹12,34,567", 1234567, 1234567, 1),
    ("Rs.500", 500, 500, 0),
    (".5", 0.5, 0.5, 1),
    ("5.", 5, 5, 1),
    ("1e-3", 0.001, 0.001, 0),
    *((c, NAN, NAN, 0) for c in (None, "", "nan", "inf", "1e999", "yes", "$", "-", "3+", "65-")),
    *(
        (c, NAN, NAN, 0)
        for c in ("3-4", "1.2.3", "ICD 10", "A12", "5²", "(5", "--5", "0x1F", "1 2")
    ),
]


@pytest.mark.parametrize(("cell", "point", "comma", "shown"), CELLS)
def test_a_cell_alone(cell, point, comma, shown):
    cells = pa.array([cell], pa.string())
    np.testing.assert_equal([*amounts(cells, "point"), *amounts(cells, "comma")], [point, comma])
    assert mark_evidence(cells).tolist() == [shown]


def test_other_cells_change_nothing():
    text, point, comma, shown = zip(*CELLS * 2, strict=True)
    cells = pa.chunked_array([text[:5], text[5:]], pa.string())
    np.testing.assert_array_equal(amounts(cells, "point"), point)
    np.testing.assert_array_equal(amounts(cells, "comma"), comma)
    np.testing.assert_array_equal(mark_evidence(cells), np.int8(shown), strict=True)


def test_no_cells():
    cells = pa.chunked_array([], pa.string())
    assert amounts(cells, "comma").shape == mark_evidence(cells).shape == (0,)
