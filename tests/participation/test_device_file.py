import datetime

import numpy as np
import openpyxl
import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.participation.devices import build_devices
from tff_adaptive.participation.settings import ParticipationSettings

IDS = ["007", "é"]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "devices.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return build_devices(ParticipationSettings(devices=path), IDS)

    return read


PLAIN = "client_id,availability,peak_hour\n007,0.5,22.5\né,1,3\n"


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("cp1252"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r"),
        "Devices of 2024\n\n" + PLAIN,
        "sep=,\n" + PLAIN,
        PLAIN + "Total,1.5,25.5\n",
        '[{"id": "007", "availability": 0.5, "peak_hour": "22:30"},\n'
        ' {"id": "e\\u0301", "availability": 1, "peak_hour": 3}]',
        '{"007": {"availability": 0.5, "peak_hour": 22.5}, "é": {"availability": 1, '
        '"peak_hour": 3}}',
        "\r\nClient ID;Availability;Peak-Hour;\r\n007;0,5;22,5;\r\n;;;\r\né;1;3;\r\n",
        ',peak_hour, id ,notes,availability\n0,03:00,é,,100%\n1,22:30, "007","old, slow",50 %\n'
        "2,1,stranger,,0",
    ],
)
def test_files_as_people_write_them(read, content):
    devices = read(content)
    assert devices.availability.tolist() == [0.5, 1]
    assert devices.peak_hour.tolist() == [22.5, 3]


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    rows = [["Client ID", "Upload Mbps", "Peak hour"], ["007", 1.234, datetime.time(22, 30)]]
    for row in [["Devices"], [], *rows, ["é", 5, 3]]:
        book.active.append(row)
    book.save(tmp_path / "devices.xlsx")
    devices = build_devices(ParticipationSettings(devices=tmp_path / "devices.xlsx"), IDS)
    assert (devices.upload_mbps.tolist(), devices.peak_hour.tolist()) == ([1.234, 5], [22.5, 3])


def test_numbers_are_read_as_in_data_files(read):
    devices = read("id;availability;examples_per_second\n007;0,9;4.500\né;0,6;6\n")
    assert devices.examples_per_second.tolist() == [4500, 6]


def test_every_mistake_is_named_at_once(read):
    with pytest.raises(UserError, match=r"(?s)line 2: avail.*line 2: upload.*no row for 1"):
        read("id,availability,upload_mbps\n007,2,fast\n")


def test_what_the_file_leaves_out_is_simulated(read, caplog):
    devices = read("client_id,upload_mbps,failure_chance\n007,5,NA\né\n")
    simulated = build_devices(ParticipationSettings(devices="simulated"), IDS)
    assert devices.upload_mbps.tolist() == [5, simulated.upload_mbps[1]]
    assert devices.download_mbps[0] == 20
    assert "lacks 3 of its 4 values" in caplog.text
    assert devices.failure_chance.tolist() == [0.03, 0.03]
    np.testing.assert_array_equal(devices.examples_per_second, simulated.examples_per_second)


def test_the_daily_swing_scales_the_wave(read):
    devices = read("id,availability,daily_swing,peak_hour\n007,0.8,0.5,6\né,0.3,1,6\n")
    assert devices.availability_at(6, np.arange(2)) == pytest.approx([0.9, 0.6])
    assert devices.availability_at(18, np.arange(2)) == pytest.approx([0.7, 0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "is empty"),
        (b"PK\3\4\0\0", "is damaged"),
        (b"id,availability\n\0", "not a text file"),
        ("007,0.5\né,1\n", "first row .* is '007, 0.5'.* client_id"),
        ("client_id,colour\n007,red\n", "at least one of availability"),
        ("client_id,availabilty\n", "'availabilty'. Did you mean availability"),
        ("client_id,upload_mbps,Upload Mbps\n", "two columns named upload_mbps"),
        ("client_id,availability\n", "no row for 2 of the 2 clients"),
        ("client_id,availability\n7,1\né,1\n", "1 of the 2 clients, such as '007'.* first is '7'"),
        ("client_id,availability\n007,1\n\n007,1\n", "line 4 repeats client '007' of line 2"),
        ("client_id,availability\n,1\n", "line 2 has no client_id"),
        ("client_id,availability\n007,0,5\n", "line 2 has 3 cells"),
        ("client_id,availability\n007,85\n", "line 2: availability is '85'.* from 0 to 1"),
        ("client_id,upload_mbps\n007,0\n", "upload_mbps is '0'.* positive"),
        ("client_id,upload_mbps\n007,inf\n", "upload_mbps is 'inf'"),
        ("client_id,upload_mbps\n007,fast\n", "upload_mbps is 'fast'"),
        ('client_id,upload_mbps\n007,"1,500"\n', "'1,500' could be 1500 or 1.5"),
        pytest.param(
            'id,upload_mbps\n"' + "x\n" * 200,
            "line 2: a quotation mark is never closed",
            id="open quote",
        ),
    ],
)
def test_mistakes_are_named(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize("name", ["simulatd", "."])
def test_a_path_that_is_no_file_is_named(tmp_path, name):
    with pytest.raises(UserError, match=r"--devices=.* cannot be read.*'simulated'"):
        build_devices(ParticipationSettings(devices=tmp_path / name), IDS)
