"""`--data=emnist`, against a server on loopback."""

import base64
import hashlib
import http.server
import lzma
import socket
import sqlite3
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tff_adaptive.data import download
from tff_adaptive.data.population import Population
from tff_adaptive.errors import UserError


@pytest.fixture(scope="module")
def database(writers, write_sqlite, tmp_path_factory):
    """As in the real file, the digits have a split of their own."""
    w, rows = writers, []
    for i, (client, image) in enumerate(zip(w.ids, w.images, strict=True)):
        rows.append((f"all_{'test' if w.is_test[i] else 'train'}", client, image, 61 - i))
        rows.append((f"digits_only_{'test' if i < 4 else 'train'}", client, image, i % 10))
    return write_sqlite(tmp_path_factory.mktemp("tff") / "emnist_all.sqlite", rows)


@pytest.fixture(scope="module")
def wanted(writers):
    w = writers
    return Population.from_arrays(w.images, 61 - np.arange(24), w.ids, is_test=w.is_test).sha256


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.body`, with one of `server.faults` for each request while they last."""

    def do_GET(self):
        body = self.server.body
        fault = self.server.faults.pop(0) if self.server.faults else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        if fault == "busy":
            self.send_response(503)
            self.send_header("Retry-After", 5)
            return self.end_headers()
        if fault == "slow":
            time.sleep(0.3)
        if fault == "no ranges":
            start = 0
        if isinstance(fault, int) or start >= len(body):
            return self.send_error(fault or 416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(body) - start)
        self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        if self.server.checksum:
            md5 = base64.b64encode(hashlib.md5(body).digest()).decode()
            self.send_header("x-goog-hash", f"md5={md5}")
        self.end_headers()
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        self.wfile.write(body[start : start + 500 if fault == "cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(database, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = lzma.compress(database.read_bytes(), lzma.FORMAT_ALONE, preset=0)
        server.faults, server.starts, server.checksum = [], [], True
        monkeypatch.setenv("TFF_ADAPTIVE_EMNIST_URL", f"http://127.0.0.1:{server.server_port}/e")
        server.pauses = []
        clock = types.SimpleNamespace(sleep=server.pauses.append, time=time.time)
        monkeypatch.setattr("urllib3.util.retry.time", clock)
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def tffs_copy(tmp_path):
    (tmp_path / "home" / ".tff").mkdir(parents=True)
    return tmp_path / "home" / ".tff" / "emnist_all.sqlite"


def test_downloads_once(server, load, wanted, tmp_path, capsys):
    assert load("emnist").sha256 == wanted
    assert "Downloading" in capsys.readouterr().err
    assert load("emnist", classes="digits").num_classes == 10
    (tmp_path / "cache" / "emnist_all.sqlite.lzma").unlink()
    again = load("emnist")
    assert again.sha256 == wanted and isinstance(again.train.x, np.memmap)
    assert load("emnist", validation_fraction=0.25).validation.sizes.tolist() == [1] * 4
    assert server.starts == [0]
    assert not list((tmp_path / "cache").glob(".partial*"))


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        (["cut"] * 6, [0, 500, 1000, 1500, 2000, 2500, 3000]),
        (["cut", "no ranges"], [0, 500]),
        ([503, 429], [0, 0, 0]),
        (["flip"], [0, 0]),
    ],
)
def test_retries(faults, starts, server, load, wanted):
    server.faults = list(faults)
    assert load("emnist").sha256 == wanted
    assert server.starts == starts


def test_a_busy_or_slow_server_is_waited_for(server, load, wanted, monkeypatch):
    # At a hundredth of the real times, this server answers after half a minute.
    monkeypatch.setattr(
        download, "_TIMEOUT_SECONDS", tuple(t / 100 for t in download._TIMEOUT_SECONDS)
    )
    server.faults = ["busy", "busy", "slow"]
    assert load("emnist").sha256 == wanted
    assert (server.pauses, server.starts) == ([5, 5], [0, 0, 0])


@pytest.mark.parametrize("kept", ["sound", "garbage", "too long"])
def test_the_next_run_resumes(kept, server, load, wanted, tmp_path):
    server.faults, server.checksum = ["cut", 404], False
    with pytest.raises(UserError, match="404"):
        load("emnist")
    assert not (tmp_path / "cache" / "emnist_all.sqlite.lzma").exists()
    if kept != "sound":
        part = tmp_path / "cache" / "emnist_all.sqlite.lzma.part"
        part.write_bytes(b"x" * (500 if kept == "garbage" else 10**6))
    assert load("emnist").sha256 == wanted
    assert server.starts[2:] == {"sound": [500], "garbage": [500, 0], "too long": [10**6, 0]}[kept]


def test_runs_that_start_together_download_once(server, load, wanted):
    with ThreadPoolExecutor(3) as pool:
        assert {population.sha256 for population in pool.map(load, ["emnist"] * 3)} == {wanted}
    assert server.starts == [0]


def test_truncated_caches_are_mended(server, load, wanted, tmp_path):
    load("emnist")
    for name in ("emnist_all.v1.npz", "emnist_all.sqlite.lzma"):
        path = tmp_path / "cache" / name
        path.write_bytes(path.read_bytes()[:2000])
    assert load("emnist").sha256 == wanted
    assert server.starts == [0, 0]


def test_a_bad_flag_is_not_blamed_on_the_cache(server, load, tmp_path):
    load("emnist")
    made = (tmp_path / "cache" / "emnist_all.v1.npz").stat().st_ino
    with pytest.raises(UserError, match="does not fit the images' shape, 5,5"):
        load("emnist", image_shape=("5", "5"))
    assert (tmp_path / "cache" / "emnist_all.v1.npz").stat().st_ino == made


def test_tffs_copy_is_reused(server, database, tffs_copy, load, wanted):
    tffs_copy.write_bytes(database.read_bytes())
    assert load("emnist").sha256 == wanted
    assert server.starts == []


@pytest.mark.parametrize("size", [0, 4096 * 9, -1, None])
def test_tffs_copy_is_mended(size, server, database, tffs_copy, load, wanted):
    tffs_copy.write_bytes(database.read_bytes()[:size])
    if size is None:
        connection = sqlite3.connect(tffs_copy, isolation_level=None)
        connection.execute("DELETE FROM examples WHERE rowid = 1")
        connection.close()
    assert load("emnist").sha256 == wanted
    assert tffs_copy.read_bytes() == database.read_bytes()


def test_a_web_page_in_place_of_the_file(server, load):
    server.body = b"<html>Please log in</html>"
    with pytest.raises(UserError, match="not the database"):
        load("emnist")


@pytest.mark.parametrize("silent", [False, True])
def test_without_a_network_the_advice_works(silent, server, load, wanted, monkeypatch, tmp_path):
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", (0.1, 0.1))
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if silent:
            dead.listen()
        monkeypatch.setenv("TFF_ADAPTIVE_EMNIST_URL", f"http://127.0.0.1:{dead.getsockname()[1]}/")
        archive = tmp_path / "cache" / "emnist_all.sqlite.lzma"
        with pytest.raises(UserError, match="timed out" if silent else "refused") as error:
            load("emnist")
        assert f"save it as {archive}" in str(error.value)
        archive.write_bytes(server.body)
        assert load("emnist").sha256 == wanted


@pytest.mark.parametrize("classes", ["all", "digits"])
def test_equal_to_tffs_own_loader(classes, server, database, load, held):
    import tensorflow_federated as tff

    ours = load("emnist", classes=classes)
    # With the database in its cache folder, TFF downloads nothing.
    theirs = tff.simulation.datasets.emnist.load_data(classes == "digits", str(database.parent))
    for clients, data in zip((ours.train, ours.test), theirs, strict=True):
        assert held(clients) == {
            client: sorted(
                (int(row["label"]), np.rint(row["pixels"] * 255).astype(np.uint8).tobytes())
                for row in data.create_tf_dataset_for_client(client).as_numpy_iterator()
            )
            for client in data.client_ids
        }
    assert Population.from_client_data(*theirs).sha256 == ours.sha256
