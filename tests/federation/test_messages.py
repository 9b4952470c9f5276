import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_adaptive.federation import messages
from tff_adaptive.federation.messages import Malformed, Message

TRAIN = Message(7, messages.Train(run="0" * 64, round=2, mail={"a": {"b": b"\0\xff"}}), b"body")


def test_a_message_comes_back_whole():
    assert Message.decode(TRAIN.encode(), messages.REQUESTS) == TRAIN


def test_a_request_is_no_reply():
    with pytest.raises(Malformed, match="no known kind"):
        Message.decode(TRAIN.encode(), messages.REPLIES)


@pytest.mark.parametrize("wrong", [b'round\\":0', b'round\\":[', b'rouNd\\":2'])
def test_a_wrong_field_is_refused(wrong):
    with pytest.raises(Malformed):
        Message.decode(TRAIN.encode().replace(b'round\\":2', wrong), messages.REQUESTS)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, len(TRAIN.encode()) - 5), st.binary(max_size=3))
def test_a_head_that_is_cut_short_is_refused(length, tail):
    with pytest.raises(Malformed):
        Message.decode(TRAIN.encode()[: max(0, length - 3)] + tail, messages.REQUESTS)


def test_arrays_are_read_by_the_readers_own_shapes():
    arrays = [
        np.int8(3),
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.zeros(0),
        np.float64(1),
    ]
    specs, body = messages.specs_of(arrays), messages.pack(arrays)
    for found, array in zip(messages.unpack(body, specs), arrays, strict=True):
        np.testing.assert_array_equal(found, array, strict=True)
    for wrong in (body[:-1], body + b"\0"):
        with pytest.raises(Malformed, match="where 33 are due"):
            messages.unpack(wrong, specs)
