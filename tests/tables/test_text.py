"""Bytes as text."""

import json

import pytest

from tff_adaptive.errors import UserError
from tff_adaptive.tables.text import beginning, is_json, read_text

WESTERN = ["€,£,n°,label\n1,2,3,4\n", "BMI,name\n20,Zoë\n", "a,b\n" + "1,2\n" * 70_000 + "3,café\n"]
OTHER = ["名前,метка\n表ｱ,да\n", "a,b\n<meta charset='latin1'>,é\n", "a,b\n\x1b[1m,2\n\x1a"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_reads_as_it_was_written(encoding, tmp_path, caplog):
    for text in WESTERN + OTHER * (encoding != "cp1252"):
        (tmp_path / "t").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "t", "t") == text
    assert ("Western European" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("shift", range(4))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_lines_are_recognized_wherever_a_letter_is_cut(shift, encoding, tmp_path):
    line = json.dumps({"text": "x" * shift + "привет😀" * 900, "label": 1}, ensure_ascii=False)
    (tmp_path / "t").write_text(f"{line}\n{line}\n", encoding)
    start = beginning(tmp_path / "t")
    assert is_json(start) and start[:500] == line[:500]


@pytest.mark.parametrize("data", ["a,b\n1,「表」\n".encode("shift_jis"), "a,b\n1,да".encode()[:-1]])
def test_bytes_that_fit_no_encoding_are_refused(data, tmp_path):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(UserError, match=r"line 2 .* Save it as UTF-8"):
        read_text(tmp_path / "t", "t")
