"""Text in every format, `--data=shakespeare` against a server on loopback, and bad input."""

import contextlib
import csv
import functools
import http.server
import json
import lzma
import sqlite3
import threading

import numpy as np
import pyarrow.parquet
import pytest

from tff_adaptive.data import describe, export
from tff_adaptive.data.load import load_inputs, load_population
from tff_adaptive.data.population import Population
from tff_adaptive.data.schema import Schema
from tff_adaptive.data.settings import DataSettings
from tff_adaptive.data.text import read_vocabulary
from tff_adaptive.errors import UserError
from tff_adaptive.tokens import CHARACTERS, Vocabulary

ROWS = [
    ("KING", "train", 'He said, "no; not $1, nor 2".'),
    ("KING", "train", "Two lines,\nand # more: " + "la " * 30),
    ("KING", "test", "=1+1 is it?"),
    ("007", "train", "NULL"),
    ("007", "test", "So, so."),
]
NAMES = ("client_id", "split", "text")
NEXT = {"task": "next_token"}


def write_csv(path, rows, names=NAMES, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([names, *rows])
    return path


def write_database(path):
    def field(number, data):
        size = [len(data)] if len(data) < 128 else [len(data) & 127 | 128, len(data) >> 7]
        return bytes([number << 3 | 2, *size]) + data

    def example(text):
        feature = field(1, field(1, text.encode()))
        return field(1, field(1, field(1, b"snippets") + field(2, feature)))

    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples(split_name, client_id, serialized_example_proto)")
        rows = [(split, client, example(text)) for client, split, text in ROWS]
        database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
    return path


def write_leaf(path, **clients):
    data = {name: {"x": x, "y": y} for name, (x, y) in clients.items()}
    path.write_text(json.dumps({"users": list(data), "user_data": data}))
    return path


def texts_of(population, rows):
    return sorted(map(Vocabulary(population.vocabulary).decode, rows))


@pytest.fixture
def plain(load, tmp_path):
    return load(write_csv(tmp_path / "plain.csv", ROWS), **NEXT)


def test_windows_hold_every_token_once_and_labels_are_the_next(load, tmp_path, caplog):
    rows = [("a", "train", "abcdé"), ("b", "train", "xyz"), ("a", "test", "A")]
    population = load(write_csv(tmp_path / "t.csv", rows), sequence_length=3, **NEXT)
    train, spelled = population.train, np.array(population.vocabulary)
    found = {
        (owner, "".join(spelled[x]), "".join(spelled[y]))
        for owner, x, y in zip(np.repeat(train.ids, train.sizes), train.x, train.y, strict=True)
    }
    assert found == {
        ("a", "<bos>ab", "abc"),
        ("a", "cd<unk>", "d<unk><eos>"),
        ("b", "<bos>xy", "xyz"),
        ("b", "z<pad><pad>", "<eos><pad><pad>"),
    }
    assert population.vocabulary == population.class_names == CHARACTERS.tokens
    assert "11% of the text's characters are not in" in caplog.text


def test_every_format_gives_the_same_population(load, plain, tmp_path):
    assert plain.train.ids.tolist() == ["007", "KING"]
    assert texts_of(plain, plain.test.y) == ["=1+1 is it?", "So, so."]
    records = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    columns = dict(zip(NAMES, zip(*ROWS, strict=True), strict=True))
    np.savez(tmp_path / "strings.npz", **columns)
    export.write_npz(plain, tmp_path / "converted.npz", compress=True)
    curly = [(*row[:2], row[2].replace('"', "\u201c").replace("\n", "\r\n")) for row in ROWS[::-1]]
    write_csv(tmp_path / "excel.csv", curly, encoding="utf-8-sig", delimiter=";")
    write_csv(tmp_path / "unicode.txt", ROWS, encoding="utf-16", delimiter="\t")
    write_database(tmp_path / "a.sqlite")
    for path in tmp_path.glob("*.*"):
        assert load(path, **NEXT).sha256 == plain.sha256, path.name
    is_test = [split == "test" for split in columns["split"]]
    given = Population.from_arrays(
        list(columns["text"]), None, columns["client_id"], is_test=is_test, **NEXT
    )
    assert given.sha256 == plain.sha256


def test_shakespeare_is_downloaded_once_and_mended(load, plain, tmp_path, monkeypatch):
    served = tmp_path / "served"
    served.mkdir()
    body = lzma.compress(write_database(served / "db").read_bytes(), lzma.FORMAT_ALONE)
    (served / "file").write_text("<html>Sign in to use this network</html>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/file"
        monkeypatch.setenv("TFF_ADAPTIVE_SHAKESPEARE_URL", url)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            with pytest.raises(UserError, match=r"Shakespeare could not be downloaded \(what arr"):
                load("shakespeare")
            (served / "file").write_bytes(body)
            assert load("shakespeare").sha256 == plain.sha256
        finally:
            server.shutdown()
    assert load("shakespeare", sequence_length=9).input_shape == (9,)
    (tmp_path / "cache" / "shakespeare.sqlite").write_text("damaged")
    assert load("shakespeare").sha256 == plain.sha256


def test_leaf_windows_become_running_text_again(load, tmp_path):
    speech = "Now is the winter of our discontent. " * 3
    x, y = zip(*((speech[i : i + 80], speech[i + 80]) for i in range(31)), strict=True)
    path = write_leaf(tmp_path / "a.json", R=([*x, "b" * 80], [*y, "c"]))
    population = load(path, sequence_length=200, test_fraction=0.5, **NEXT)
    rows = np.r_[population.train.y, population.test.y]
    assert texts_of(population, rows) == [speech, "b" * 80 + "c"]
    with pytest.raises(UserError, match="Add --task=next_token"):
        load(path)


def test_leaf_tweets_and_comments(load, tmp_path):
    tweets = [["14", "Mon Apr 06 22:19:45 PDT 2009", "NO_QUERY", "ann", t] for t in ("Hi", "Oh no")]
    population = load(write_leaf(tmp_path / "a.json", ann=(tweets, [1, 0])), test_fraction=0.5)
    assert texts_of(population, np.r_[population.train.x, population.test.x]) == ["Hi", "Oh no"]
    assert population.class_names == ("0", "1")
    comments = [[["<BOS>", "a", "b"], [word, "<EOS>", "<PAD>"]] for word in "cd"]
    path = write_leaf(tmp_path / "b.json", bo=(comments, [{"count_tokens": [3, 2]}] * 2))
    population = load(path, test_fraction=0.5, **NEXT)
    assert texts_of(population, np.r_[population.train.y, population.test.y]) == ["a b c", "a b d"]


def test_texts_to_classify_are_cut_and_unlabelled_ones_counted(load, tmp_path, caplog):
    rows = [("a", "good film", "+"), ("a", "bad", "-"), ("b", "who knows", ""), ("b", "", "-")]
    path = write_csv(tmp_path / "t.csv", rows, ("user", "review", "label"))
    population = load(path, sequence_length=4, test_fraction=0.3)
    said = caplog.text
    assert (
        "1 of the 4 examples have no label" in said and "2 texts were cut to their first 4" in said
    )
    assert texts_of(population, np.r_[population.train.x, population.test.x]) == ["", "bad", "good"]
    export.write_npz(population, tmp_path / "t.npz", compress=False)
    again = load(tmp_path / "t.npz")
    assert (again.sha256, again.class_names) == (population.sha256, ("+", "-"))


def test_a_text_that_looks_like_a_columns_name_is_not_the_header(load, tmp_path):
    rows = [("ann", "Is it?"), ("ann", "y"), ("bo", "label"), ("bo", "text")]
    population = load(write_csv(tmp_path / "t.csv", rows, ("user", "said")), **NEXT)
    found = texts_of(population, np.r_[population.train.y, population.test.y])
    assert found == sorted(text for _, text in rows)


def test_a_folder_of_plain_texts(load, tmp_path):
    (tmp_path / "ann.txt").write_text('Hi, Bo; how "are" you?\n\nFine.\n')
    (tmp_path / "bo.txt").write_text("1,2,3\nWell")
    population = load(tmp_path, client_column="filename", test_fraction=0.5, **NEXT)
    assert population.train.ids.tolist() == ["ann", "bo"]
    rows = np.r_[population.train.y, population.test.y]
    assert texts_of(population, rows) == ["1,2,3", "Fine.", 'Hi, Bo; how "are" you?', "Well"]


@pytest.mark.parametrize(("task", "wanted"), [("next_token", ", so"), ("classification", "So, ")])
def test_texts_to_predict_for_keep_their_rows(tmp_path, task, wanted):
    (tmp_path / "a.csv").write_text('prompt\nSo, so\n""\n"a\nb"\n')
    given = ["So, so", "", "a\nb"]
    write_csv(tmp_path / "b.csv", [("u", text, "x") for text in given], ("user", "said", "note"))
    for data in (*tmp_path.glob("*.csv"), given, {"n": [1, 2, 3], "text": given}):
        schema = Schema(task, "text", (4,), text_column="said", vocabulary=CHARACTERS.tokens)
        x = load_inputs(data, DataSettings(task=task), schema).x
        assert list(map(CHARACTERS.decode, x)) == [wanted, "", "a\nb"], data


def test_each_line_of_a_text_file_is_predicted_for_whole(tmp_path):
    lines = ["Awful; text; never again", "", "#fail, it broke"]
    (tmp_path / "a.txt").write_text("\n".join([*lines, ""]))
    schema = Schema(form="text", shape=(30,), vocabulary=CHARACTERS.tokens)
    x = load_inputs(tmp_path / "a.txt", DataSettings(), schema).x
    assert list(map(CHARACTERS.decode, x)) == lines


def test_a_column_called_text_is_the_text_and_a_file_may_lack_a_header(load, tmp_path):
    rows = [(["bad", "good"][i % 2], f"shop{i % 2}", f"it was {'so ' * i}") for i in range(9)]
    named = load(write_csv(tmp_path / "a.csv", rows, ("label", "shop", "text")))
    bare = write_csv(tmp_path / "b.csv", rows[1:], rows[0])
    assert named.sha256 == load(bare, label_column="1", text_column="3").sha256
    assert named.vocabulary and len(named.train) + len(named.test) == 9


def test_word_lists_as_people_save_them(tmp_path):
    path = tmp_path / "words.txt"
    path.write_text(
        "the\t120\r\n\r\n<unk>\r\ne-mail 7\r\ndon\u2019t\r\n.\r\nthe\r\nहिंदी", "utf-8-sig"
    )
    words = read_vocabulary(str(path))
    assert words.tokens[4:] == ("the", "e-mail", "don't", ".", "हिंदी")
    assert words.encode("The e-mail  Don't. <eos> हिंदी.") == [4, 5, 6, 7, 1, 1, 1, 8, 7]
    path.write_text("д\nя\n", "utf-8")
    assert read_vocabulary(str(path)).encode("Я д!") == [5, 6, 4, 1]
    path.write_text("the\nto be or not\n")
    with pytest.raises(UserError, match="line 2 is 'to be or not'"):
        read_vocabulary(str(path))


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (NAMES, {}, "Add --task=next_token"),
        (NAMES, {"text_column": "txt", **NEXT}, "Did you mean 'text'"),
        (
            ("user", "y", "text"),
            {"text_column": "text", "task": "regression"},
            "--task=regression needs a pretrained encoder",
        ),
        (NAMES, {"vocabulary": "nowhere.txt", **NEXT}, "nowhere.txt cannot be read"),
        (("client", "first", "second"), NEXT, "with --text_column"),
    ],
)
def test_refusals(load, tmp_path, names, flags, message):
    with pytest.raises(UserError, match=message):
        load(write_csv(tmp_path / "t.csv", ROWS, names), **flags)


def test_refusals_of_other_data(load, plain, tmp_path):
    with pytest.raises(UserError, match="is not text"):
        load("sample", **NEXT)
    export.write_npz(plain, tmp_path / "t.npz", compress=False)
    with pytest.raises(UserError, match="prepared for --task=next_token"):
        load(tmp_path / "t.npz")
    arrays = dict(np.load(tmp_path / "t.npz"))
    np.savez(tmp_path / "t.npz", **arrays | {"tokens": arrays["tokens"] + 99})
    with pytest.raises(UserError, match="whole numbers from 0 to 99"):
        load(tmp_path / "t.npz", **NEXT)


def test_inspect_counts_tokens_and_shows_text(plain, tmp_path):
    said = "\n".join(describe.summary(plain))
    total = sum(len(text) for _, split, text in ROWS if split == "train")
    assert f"Of {total} in the training split, 0.00% are not" in said and "'NULL'" in said
    # N, U, L, L and the end mark.
    assert describe.label_entropies(plain.train)[0] == pytest.approx(np.log2(5) - 0.4)
    assert all(path.stat().st_size for path in describe.save_pictures(plain, tmp_path))


@pytest.mark.parametrize("header", ["user,said", "who,said"])
def test_a_message_that_is_a_usual_name_is_not_taken_for_the_header(tmp_path, header):
    rows = ["ann,are you coming", "bob,y", "ann,sure", "cy,y", "bob,see you", "cy,bye"]
    path = tmp_path / "chat.csv"
    path.write_text("\n".join([header, *rows]))
    flags = {"client_column": header.split(",")[0], "task": "next_token"}
    population = load_population(DataSettings(data=path, **flags))
    ids = {name for split in population.splits.values() for name in split.ids.tolist()}
    assert ids == {"ann", "bob", "cy"}
    assert sum(len(split.y) for split in population.splits.values()) == len(rows)
