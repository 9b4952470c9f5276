import json

import numpy as np
import pytest

from tff_adaptive.participation.fairness import fairness_markdown, fairness_table
from tff_adaptive.participation.fleet import Fleet, Work
from tff_adaptive.participation.settings import ParticipationSettings

WORK = Work(examples=10, download_bytes=0, upload_bytes=0)


def test_a_table_worked_by_hand(tmp_path):
    seconds = np.array([10, 1, 9, 2, 8, 3, 7, 4, 6, 5])
    path = tmp_path / "devices.csv"
    path.write_text("id,examples_per_second\n" + "".join(f"{s},{10 / s}\n" for s in seconds))
    fleet = Fleet(ParticipationSettings(devices=path), [str(s) for s in seconds], WORK)
    table = fairness_table(
        fleet,
        asked=np.full(10, 10),
        reported=10 - seconds,
        correct=20 - seconds,
        total=np.full(10, 20),
    )
    assert json.loads(json.dumps(table, allow_nan=False)) == table
    assert [group["reported"] for group in table["groups"]] == [17, 13, 9, 5, 1]
    page = " ".join(fairness_markdown(table).split())
    assert "| fastest | 2 | 1.50 | 20 | 17 | 85.0% | 37.8% | 40 | 92.50% |" in page
    assert "| slowest | 2 | 9.50 | 20 | 1 | 5.0% | 2.2% | 40 | 52.50% |" in page
    assert "Report rate, fastest minus slowest: +80.00 points." in page
    assert "Accuracy, fastest minus slowest: +40.00 points." in page


def test_equal_devices_are_one_group_and_nothing_is_divided_by_zero():
    fleet = Fleet(ParticipationSettings(), list("abcdefg"), WORK)
    table = fairness_table(fleet, asked=np.zeros(7, int), reported=np.zeros(7, int))
    page = " ".join(fairness_markdown(table).split())
    assert "| all | 7 | 0.00 | 0 | 0 | n/a | n/a | 0 | n/a |" in page
    assert "minus" not in page


def test_counts_of_another_population_are_refused():
    fleet = Fleet(ParticipationSettings(), list("abc"), WORK)
    with pytest.raises(ValueError, match="Expected 3 counts"):
        fairness_table(fleet, asked=np.zeros(3), reported=np.zeros(2))
