"""Random keys inside TensorFlow graphs. A key is an int64[2], and every bit of it counts."""

import tensorflow as tf


def split_key(key: tf.Tensor, count: int) -> list[tf.Tensor]:
    """Returns `count` new keys. A key that is split must not be drawn from as well."""
    words = tf.random.stateless_uniform([count, 2], key, None, None, tf.int64, alg="philox")
    return tf.unstack(words, count)


def fresh_key() -> tf.Tensor:
    """Returns a key read from the operating system each time the graph runs.

    TensorFlow's unseeded ops will not do: they all come from one Mersenne Twister with a 32-bit
    seed, which can be searched.
    """
    # Only the line reader accepts a file without a size. It drops two of the 256 byte values,
    # which leaves 127.8 bits. Sixteen lines hold under 16 bytes with probability below 1e-28.
    lines = tf.data.TextLineDataset("/dev/urandom", buffer_size=4096).take(16).batch(16)
    text = tf.strings.reduce_join(lines.get_single_element())
    return tf.reshape(tf.io.decode_raw(tf.strings.substr(text, 0, 16), tf.int64), [2])
