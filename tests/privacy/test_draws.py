import gc
import hashlib

import numpy as np
import tensorflow as tf
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

from tff_adaptive import graph_hash
from tff_adaptive.privacy import normal
from tff_adaptive.privacy.draws import CHACHA

KEY = np.array([3, -7])


def test_a_sites_words_are_the_chacha20_stream_of_its_hashed_key():
    cipher = algorithms.ChaCha20(hashlib.sha256(KEY.tobytes()).digest(), bytes(16))
    stream = Cipher(cipher, None).encryptor().update(bytes(8 * 300))
    assert CHACHA.words([3, 100], KEY).numpy().tobytes() == stream


def test_a_sites_draws_have_their_distributions():
    noise = normal.standard_normal(tf.TensorShape([20_001]), KEY, CHACHA)
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert stats.kstest(CHACHA.uniform([20_000], KEY), "uniform").pvalue > 0.01
    counts = CHACHA.poisson([20_000], KEY, tf.constant(1e9, tf.float64)).numpy()
    assert stats.kstest((counts - 1e9) / 1e9**0.5, "norm").pvalue > 0.01


def test_a_graph_of_draws_outlives_its_builder_and_counts_as_repeatable():
    with tf.Graph().as_default() as graph:
        tf.identity(CHACHA.words([2], tf.constant(KEY)), "drawn")
    definition = graph.as_graph_def()
    del graph
    gc.collect()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.graph_util.import_graph_def(definition, name="")
        drawn = session.run("drawn:0")
    assert drawn.tolist() == CHACHA.words([2], KEY).numpy().tolist()
    assert graph_hash.is_repeatable(definition) and not graph_hash.calls_python(definition)
