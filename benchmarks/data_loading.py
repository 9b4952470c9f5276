"""Times loading data, and reports peak memory. Each load runs in a new process.

python benchmarks/data_loading.py load PATH      any data that --data takes
python benchmarks/data_loading.py emnist PATH    TFF's database, built from PATH, as --data=emnist
python benchmarks/data_loading.py rows           tables of 1 and 10 times EMNIST's rows
python benchmarks/data_loading.py million        a million memory-mapped clients
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import sqlite3
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tff_adaptive.data.load import load_population
from tff_adaptive.data.population import Population, model_input
from tff_adaptive.data.settings import DataSettings

_EMNIST_ROWS = 814_255


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _gigabytes(field: str) -> float:
    (size,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(size) * 1024 / 1e9


def _load(title: str, data: str) -> None:
    start, cpu = time.perf_counter(), time.process_time()
    train = load_population(DataSettings(data=data)).train
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    random, times = np.random.default_rng(0), []
    for _ in range(50):
        start = time.perf_counter()
        for client in random.integers(len(train), size=100):
            model_input(train.examples(client)[0])
        times.append(time.perf_counter() - start)
    print(
        f"{title}: {len(train):,} clients in {seconds:.2f} s ({cpu:.2f} s of CPU), peak "
        f"{_gigabytes('VmHWM'):.2f} GB, {_gigabytes('RssAnon'):.2f} GB kept that is not mapped, "
        f"{1000 * np.median(times):.2f} ms for a cohort of 100",
        flush=True,
    )


def _write_database(data: str, path: Path) -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from tensorflow.core.example.example_pb2 import Example

    population = load_population(DataSettings(data=data))
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            "CREATE TABLE examples(split_name TEXT, client_id TEXT, serialized_example_proto BLOB);"
            "CREATE TABLE client_metadata(client_id TEXT, split_name TEXT, num_examples INTEGER);"
        )
        for split, clients in population.splits.items():
            for index, client in enumerate(clients.ids.tolist()):
                x, y = clients.examples(index)
                protos = []
                for pixels, label in zip(model_input(x), y, strict=True):
                    example = Example()
                    # A packed list of 784 floats, which is far quicker than adding each.
                    packed = b"\x0a\xc0\x18" + pixels.tobytes()
                    example.features.feature["pixels"].float_list.MergeFromString(packed)
                    example.features.feature["label"].int64_list.value.append(label)
                    protos.append(example.SerializeToString())
                digits = [proto for proto, label in zip(protos, y, strict=True) if label < 10]
                for name, own in ((f"all_{split}", protos), (f"digits_only_{split}", digits)):
                    rows = [(name, client, proto) for proto in own]
                    database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
                    row = client, name, len(own)
                    database.execute("INSERT INTO client_metadata VALUES (?, ?, ?)", row)


def _emnist(data: str, folder: Path) -> None:
    database = folder / ".tff" / "emnist_all.sqlite"
    database.parent.mkdir()
    _apart(_write_database, data, database)
    print(f"The database has {database.stat().st_size / 1e9:.1f} GB.")
    os.environ.update(HOME=str(folder), TFF_ADAPTIVE_CACHE=str(folder), TFF_ADAPTIVE_EMNIST_URL="-")
    _apart(_load, "First run", "emnist")
    _apart(_load, "Later run", "emnist")


def _write_rows(path: Path, times: int) -> None:
    random = np.random.default_rng(0)
    values = random.integers(10_000, size=(_EMNIST_ROWS, 4)).tolist()
    rows = [f"0.{a},0.{b},0.{c},0.{d}" for a, b, c, d in values]
    is_csv = path.suffix == ".csv"
    line = "c{},{},{}\n" if is_csv else '{{"client": {}, "label": {}, "x": [{}]}}\n'
    with path.open("w") as file:
        file.write("client,label,a,b,c,d\n" * is_csv)
        for _ in range(times):
            clients = random.integers(3600 * times, size=_EMNIST_ROWS).tolist()
            file.writelines(line.format(clients[i], i % 10, x) for i, x in enumerate(rows))


def _rows(folder: Path) -> None:
    for name, times in (("t.csv", 1), ("t.csv", 10), ("t.jsonl", 1)):
        path = folder / name
        _write_rows(path, times)
        title = f"{times * _EMNIST_ROWS:,} rows of {name[2:]}, {path.stat().st_size / 1e6:.0f} MB"
        _apart(_load, title, str(path))


def _write_clients(count: int, path: Path) -> None:
    from tff_adaptive.data.export import write_npz

    x = np.random.default_rng(0).integers(256, size=(4 * count, 28, 28), dtype=np.uint8)
    population = Population.from_arrays(x, x[:, 0, 0] % 10, num_clients=count)
    write_npz(population, path, compress=False)


def _million(folder: Path) -> None:
    for count in (10_000, 1_000_000):
        _apart(_write_clients, count, folder / "clients.npz")
        size = (folder / "clients.npz").stat().st_size
        _apart(_load, f"{size / 1e9:.2f} GB on disk", str(folder / "clients.npz"))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=("load", "emnist", "rows", "million"))
    parser.add_argument("path", nargs="?", default="sample")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "load":
            for _ in range(3):
                _apart(_load, arguments.path, arguments.path)
        elif arguments.what == "emnist":
            _emnist(arguments.path, Path(folder))
        else:
            {"rows": _rows, "million": _million}[arguments.what](Path(folder))


if __name__ == "__main__":
    main()
