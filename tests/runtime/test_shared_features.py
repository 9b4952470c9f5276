"""Features that one process of a sweep computes reach the others, bit for bit."""

import concurrent.futures
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from tff_adaptive.runtime import features, graphs
from tff_adaptive.runtime.shared_features import SharedFeatureCache

ENTRY = 128 + 512  # Ten rows, aligned, and what holds them.


@pytest.fixture
def cache(tmp_path):
    def opened(budget=10**6, name="features"):
        return SharedFeatureCache(graphs.Graph(b"", (), ()), (3,), budget, tmp_path / name, 2)

    return opened


def rows(seed, count=10):
    return np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)


def test_each_cache_reads_what_any_has_kept_under_the_same_name(cache):
    caches, stranger = [cache(), cache()], cache(name="other")
    keys = [*range(20), *(("test", start, start + 1) for start in range(20))]
    for seed, key in enumerate(keys):
        caches[seed % 2].keep(key, rows(seed, 1 + seed % 7))
    for reader in (*caches, cache()):
        for seed, key in enumerate(keys):
            np.testing.assert_array_equal(reader.kept(key), rows(seed, 1 + seed % 7))
        assert reader.kept(20) is None
    assert stranger.kept(0) is None


def test_features_that_two_need_at_once_are_computed_once(cache, monkeypatch):
    calls = []

    def extract(runner, x, shape):
        calls.append(time.sleep(0.05))
        return 2 * x

    monkeypatch.setattr(features, "extract", extract)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda each: each.get(0, rows(0)), [cache(), cache()]))
    np.testing.assert_array_equal(found, [2 * rows(0)] * 2)
    assert len(calls) == 1


def test_processes_keep_to_their_budgets_even_when_they_are_replaced(cache):
    first, keys = cache(3 * ENTRY), iter(range(99))

    def fill(writer):
        return sum(writer.keep(key := next(keys), rows(0)) or key in known() for _ in range(9))

    def known():
        return [key for key in range(99) if first.kept(key) is not None]

    assert [fill(first), fill(cache(3 * ENTRY)), fill(cache(3 * ENTRY))] == [3, 3, 0]


def test_a_writer_that_dies_before_its_header_leaves_no_entry(cache, monkeypatch):
    first, second = cache(), cache()
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", lambda *_: None)
        first.keep("lost", rows(0, 50))
    second.keep("short", rows(1, 2))
    second.keep("next", rows(2))
    assert first.kept("lost") is None
    np.testing.assert_array_equal(first.kept("short"), rows(1, 2))
    np.testing.assert_array_equal(first.kept("next"), rows(2))


def test_a_link_to_a_descriptor_that_now_means_another_file_is_not_followed(cache, tmp_path):
    with open(tmp_path / "precious", "w") as precious:
        (tmp_path / "features.1-2").symlink_to(f"/proc/{os.getpid()}/fd/{precious.fileno()}")
        fresh = cache()
        fresh.keep(0, rows(0))
    np.testing.assert_array_equal(fresh.kept(0), rows(0))
    assert (tmp_path / "precious").read_bytes() == b""


def test_features_outlive_the_process_that_computed_them(cache, tmp_path):
    reader = cache()
    program = f"""
import pathlib, numpy as np
from tff_adaptive.runtime import graphs, shared_features
link = pathlib.Path({str(tmp_path / "features")!r})
cache = shared_features.SharedFeatureCache(graphs.Graph(b"", (), ()), (3,), 10**6, link, 2)
cache.keep(7, np.full((2, 3), 0.1, np.float32))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    for each in (reader, cache()):
        np.testing.assert_array_equal(each.kept(7), np.full((2, 3), 0.1, np.float32))
