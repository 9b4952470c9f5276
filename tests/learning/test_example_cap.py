"""`--max_client_examples`."""

import numpy as np
import tensorflow as tf

from tff_adaptive.learning.feeds import ArrayFeed


def uses(count, key, most=4):
    """Returns how often each of a client's examples is trained on, in two epochs."""
    keys = {name: tf.constant([key, 7], tf.int64) for name in ("shuffle_key", "model_key")}
    given = {"x": tf.range(count), "y": tf.range(count), **keys}

    def step(seen, batch):
        np.testing.assert_array_equal(batch["x"], batch["y"])
        return seen + np.bincount(batch["y"], minlength=count)

    return np.array(ArrayFeed(np.dtype(np.int32), 3, 2, most).fold(given, np.zeros(count), step))


def test_every_epoch_uses_one_subset_that_follows_from_the_key():
    rounds = np.array([uses(10, key) for key in range(30)])
    assert (np.sort(rounds) == [0] * 6 + [2] * 4).all()
    assert rounds.any(0).all() and len(np.unique(rounds, axis=0)) > 20
    np.testing.assert_array_equal(uses(10, 5), rounds[5])


def test_a_small_client_uses_all_it_has():
    assert uses(3, 0).tolist() == [2] * 3 and uses(10, 0, most=0).tolist() == [2] * 10
    assert uses(0, 0).tolist() == []
