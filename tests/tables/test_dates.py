"""Dates, cell by cell, against the standard library's calendar."""

from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest

from tff_adaptive.tables.dates import days, order_evidence

EPOCH, DAY = datetime(1970, 1, 1), timedelta(1)
MOMENTS = [
    EPOCH + timedelta(seconds=s) for s in np.random.default_rng(0).integers(3e9, size=300).tolist()
]
FORMS = (
    "%Y-%m-%d|%Y/%-m/%-d|%Y-%m|%Y-%m-%dT%H:%M:%SZ|%Y-%m-%d %H:%M:%S.%f|%d/%m/%Y|%-m/%-d/%y|"
    "%d.%m.%Y %H:%M|%d.%m.%y|%m-%d-%Y|%m/%d/%Y %I:%M:%S %p|%d %b %Y|%d-%b-%y|%d%b%Y|%b %d, %Y|"
    "%A, %B %d, %Y at %I:%M %p|%a, %d %b %Y %H:%M:%S GMT|%B %Y|%Y年%m月%d日"
)


@pytest.mark.parametrize("form", FORMS.split("|"))
def test_as_strptime_reads_it(form):
    cells = [moment.strftime(form) for moment in MOMENTS]
    wanted = [(datetime.strptime(c, form.replace("%-", "%")) - EPOCH) / DAY for c in cells]
    found = days(pa.chunked_array([cells[:7], cells[7:]]), day_first=form.startswith("%d"))
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-9)


def test_the_order_gives_way_only_where_it_cannot_hold():
    cells = pa.array(["02/01/1970", "13/01/1970", "01/13/1970", "1970-01-02", "2nd Jan 1970", "x"])
    np.testing.assert_array_equal(days(cells, True), [1, 12, 12, 1, 1, np.nan])
    np.testing.assert_array_equal(days(cells, False), [31, 12, 12, 1, 1, np.nan])
    np.testing.assert_array_equal(order_evidence(cells), np.int8([0, 1, -1, 0, 0, 0]), strict=True)


def test_offsets_lead_to_utc():
    cells = ["1970-01-02T06:00+06:00", "1970-01-01 18:30:00 -0530", "1970-01-02 01:00:00+01"]
    assert days(pa.array(cells), True).tolist() == [1, 1, 1]


def test_what_is_no_date():
    cells = "|2020|20201231|1.10|3-4|1/2|1.10.12|2021-02-29|31/31/2020|2020-21|May|12:30|Mayor 2020"
    cells = [*cells.split("|"), None, "2020-01-01 25:00", "2020-01-01 and on", "10.0.0.1", "a\x1fb"]
    assert np.isnan(days(pa.array(cells), True)).all()
    assert not order_evidence(pa.array(cells)).any()
    assert days(pa.array([], pa.string()), True).shape == (0,)
