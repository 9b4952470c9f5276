"""Quantized downloads are real messages, and clients train from what they decode to."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_adaptive
from tff_adaptive.learning import downloads
from tff_adaptive.runtime.choice import running_on
from tff_adaptive.runtime.settings import RuntimeSettings


def decoded_by_numpy(message, bits, size):
    header = 8 * -(-size // 512)
    low, step = message[:header].view("<f4").reshape(-1, 2)[np.arange(size) // 512].T
    stream = np.unpackbits(message[header:], bitorder="little")[: size * bits]
    return low + step * (stream.reshape(size, bits) @ 2 ** np.arange(bits)), step


@pytest.mark.parametrize(("bits", "shape"), [(1, (3,)), (3, (37, 31)), (4, (512,)), (16, ())])
def test_a_message_has_the_counted_length_and_decodes_to_within_a_step(bits, shape):
    weight = np.float32(np.random.default_rng(0).normal(size=shape))
    message = downloads.encode(tf.constant(weight), bits, [1, 2])
    assert len(message.numpy().tobytes()) == downloads.message_bytes([weight.size], bits)
    wanted, step = decoded_by_numpy(message.numpy(), bits, weight.size)
    found = downloads.decode(message, bits, tf.TensorSpec(shape)).numpy()
    np.testing.assert_allclose(found, wanted.reshape(shape), atol=1e-6)
    assert (np.abs(found - weight).ravel() <= step + 1e-6).all()


def test_rounding_has_no_bias():
    weight = np.tile(np.float32([0, 1, *[0.3] * 510]), 40)
    message = downloads.encode(tf.constant(weight), 1, [0, 0]).numpy()
    rounded = decoded_by_numpy(message, 1, weight.size)[0][weight == np.float32(0.3)]
    assert set(rounded) == {0, 1} and rounded.mean() == pytest.approx(0.3, abs=0.01)


def test_clients_train_from_rounded_weights_and_the_server_keeps_exact_ones():
    start = np.linspace(0, 1, 64, dtype=np.float32)[:, None]

    def model_fn():
        layer = tf.keras.layers.Dense(
            1, use_bias=False, kernel_initializer=tf.constant_initializer(start)
        )
        spec = collections.OrderedDict(x=tf.TensorSpec((None, 64)), y=tf.TensorSpec((None, 1)))
        model = tf.keras.Sequential([tf.keras.Input(64), layer])
        return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), spec)

    algorithm = tff_adaptive.Algorithm(
        lambda: tf.keras.optimizers.legacy.SGD(0.1),
        update_transform=lambda update, client: client.broadcast_weights,
        server_optimizer=tff.learning.optimizers.build_sgdm(1.0),
    )
    process = tff_adaptive.build_learning_process(model_fn, algorithm, download_bits=1)
    batch = collections.OrderedDict(x=np.zeros((1, 64), "f"), y=np.zeros((1, 1), "f"))
    with running_on(RuntimeSettings(), None, print):
        first = process.initialize()
        state, metrics = process.next(first, [[batch]])
        again, _ = process.next(first._replace(distributor=state.distributor), [[batch]])
    sent, sent_later = (start - s.global_model_weights.trainable[0] for s in (state, again))
    assert set(sent.round(5).ravel()) == {0, 1} and sent[:20].mean() < sent[-20:].mean()
    assert not np.allclose(sent, sent_later)
    assert metrics["distributor"]["message_bytes"] == 8 + 64 // 8
