import sqlite3

import numpy as np
import tensorflow as tf

from tff_adaptive.runtime.functions import Function
from tff_adaptive.runtime.stored_features import StoredFeatures

X = np.float32([[n % 7, 1] for n in range(20)])


def features(file, x):
    """Returns twice each row plus its call's size, and how many rows had to be computed."""
    spec, counts = tf.TensorSpec((None, 2)), []
    graph = Function(lambda rows: 2 * rows + tf.cast(tf.shape(rows)[0], tf.float32), spec).graph()
    store = StoredFeatures(graph, (2,), file, 3, lambda rows: rows[:, 0] % 2)
    found = store.of(x, 2, lambda steps, total: counts.append(total) or steps)
    np.testing.assert_array_equal(found, 2 * x + 3)
    return sum(counts)


def test_each_example_is_computed_once_and_kept_unreadable(tmp_path):
    file = tmp_path / "features/kept.sqlite"
    assert [features(file, x) for x in (X[:2], X, X[::-1])] == [2, 5, 0]
    assert file.stat().st_mode & 0o077 == 0
    assert not any((2 * row + 3).tobytes() in file.read_bytes() for row in X)


def test_damage_and_a_folder_that_cannot_be_written_cost_only_time(tmp_path, caplog):
    features(file := tmp_path / "kept.sqlite", X)
    with sqlite3.connect(file) as table:
        table.execute("UPDATE features SET sealed = zeroblob(36) WHERE rowid < 3")
    assert [features(file, X), features(file, X), features(file / "below.sqlite", X)] == [2, 0, 7]
    assert "cannot be kept" in caplog.text
