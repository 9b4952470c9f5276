import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_adaptive.secagg import graph, keys, sharing
from tff_adaptive.secagg.client import Client
from tff_adaptive.secagg.server import Server
from tff_adaptive.secagg.session import (
    Bounds,
    RoundAbandoned,
    Session,
    add,
    protocol_bytes,
)

BOUNDS = Bounds(max_dropout_fraction=0.3, max_colluding_fraction=0.1)


def masked_round(started, dropped, moduli=(2**32,), sizes=(5,), bounds=BOUNDS):
    """Returns the session, the sums of the masked vectors, and the plain sums in Python's ints."""
    session = Session(started, dropped, bounds, moduli, sizes)
    rng = np.random.default_rng(0)
    masked, plain = session.zeros(), [np.zeros(size, object) for size in sizes]
    for client in set(range(started)) - set(dropped):
        vectors = [rng.integers(m, size=size) for m, size in zip(moduli, sizes, strict=True)]
        masked = add(masked, session.masker(client).mask(vectors), moduli)
        plain = [(p + v.astype(object)) % m for p, v, m in zip(plain, vectors, moduli, strict=True)]
    return session, masked, [vector.tolist() for vector in plain]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_the_sum_is_exact_or_the_round_is_abandoned_and_the_bytes_are_foretold(data):
    started = data.draw(st.integers(1, 20))
    dropped = data.draw(st.lists(st.integers(0, started - 1), unique=True))
    bounds = Bounds(data.draw(st.sampled_from([0, 0.25, 0.75])), data.draw(st.floats(0, 0.2)))
    modulus = st.integers(0, 62).map(lambda bits: 2**bits) | st.integers(1, 2**62)
    moduli = data.draw(st.lists(modulus, max_size=3))
    sizes = [data.draw(st.integers(0, 9)) for _ in moduli]
    session, masked, plain = masked_round(started, dropped, moduli, sizes, bounds)
    if len(dropped) > bounds.max_dropout_fraction * started:
        with pytest.raises(RoundAbandoned, match=f"{len(dropped)} of {started}"):
            session.unmask(masked)
    else:
        assert [vector.tolist() for vector in session.unmask(masked)] == plain
    sent = session.upload_bytes, session.download_bytes
    assert sent == protocol_bytes(started, len(dropped), bounds)


@pytest.mark.parametrize(
    ("started", "dropped"), [(0, []), (1, []), (2, []), (120, list(range(0, 108, 3)))]
)
def test_tiny_cohorts_and_a_large_one_at_its_limit(started, dropped):
    moduli = [2**16, 2**62, 2**62 - 1, 1000]
    session, masked, plain = masked_round(started, dropped, moduli, [300, 2, 20, 1])
    assert [vector.tolist() for vector in session.unmask(masked)] == plain
    sent = session.upload_bytes, session.download_bytes
    assert sent == protocol_bytes(started, len(dropped), BOUNDS)


def test_bytes_worked_by_hand():
    # Four clients with three neighbours each, of whom three survive.
    upload = 4 * (96 + 3 * 48) + 3 * (4 * 16)
    download = 4 * (8 + 3 * 68 + 3 * 48) + 3 * 1
    assert protocol_bytes(4, 1, Bounds(0.25, 0.25)) == (upload, download)


def test_no_mask_is_used_by_two_clients_or_rounds():
    sessions = [Session(4, [], BOUNDS, [2**62], [8]) for _ in range(2)]
    masks = [s.masker(client).mask(s.zeros())[0] for s in sessions for client in range(4)]
    assert np.unique(masks).size == 2 * 4 * 8


def test_either_secret_alone_leaves_a_vector_masked():
    session = Session(5, [], BOUNDS, [2**62], [8])
    session.masker(0)  # So client 2 is the second end of one edge, and the first of the others.
    masker, client = session.masker(2), session._clients[2]
    layout, key = masker.layout, keys.mask_key(client._key_secret)
    masked = masker.mask(layout.zeros())
    own = [(keys.self_seed(client._self_secret), False)]
    pairwise = [(keys.agree(key, public), number < 2) for number, public in client._neighbours]
    assert layout.apply_masks(masked, own)[0].all()
    assert layout.apply_masks(masked, pairwise)[0].all()
    assert not layout.apply_masks(masked, own + pairwise)[0].any()


def test_the_server_sees_one_kind_of_share_for_each_client_and_no_secret(monkeypatch):
    dealt, seen = {}, []
    split = sharing.split
    monkeypatch.setattr(sharing, "split", lambda s, *a: dealt.setdefault(s, split(s, *a)))
    for name in ("__init__", "forward", "unmask"):
        original = getattr(Server, name)

        def spy(self, *args, method=original):
            seen.append(pickle.dumps(args))
            return method(self, *args)

        monkeypatch.setattr(Server, name, spy)
    dropped = [3, 7, 8]
    session, masked, _ = masked_round(20, dropped)
    session.unmask(masked)

    view = b"".join(seen)
    assert len(dealt) == 2 * 20
    assert not any(secret in view for secret in dealt)
    for number, client in enumerate(session._clients):
        key_seen = any(share in view for share in dealt[client._key_secret])
        self_seen = any(share in view for share in dealt[client._self_secret])
        assert (key_seen, self_seen) == (number in dropped, number not in dropped)


def test_clients_answer_only_one_request_for_shares():
    session, masked, _ = masked_round(4, [])
    session.unmask(masked)
    with pytest.raises(RuntimeError, match="already revealed"):
        session.unmask(masked)


def test_an_unlucky_graph_abandons_the_round(monkeypatch):
    monkeypatch.setattr(graph, "choose_shape", lambda *_: graph.Shape(degree=2, threshold=2))
    ring = [sorted([(client - 1) % 10, (client + 1) % 10]) for client in range(10)]
    monkeypatch.setattr(graph, "draw_neighbours", lambda *_: ring)
    session, masked, _ = masked_round(10, [4, 5])
    with pytest.raises(RoundAbandoned, match="Only 1 shares of client 4"):
        session.unmask(masked)


@pytest.mark.parametrize(("dropped", "secret"), [([], "self mask"), ([0], "mask key")])
def test_a_damaged_share_abandons_the_round(monkeypatch, dropped, secret):
    reveal = Client.reveal
    monkeypatch.setattr(Client, "reveal", lambda *args: bytes(8) + reveal(*args)[8:])
    session, masked, _ = masked_round(4, dropped)
    with pytest.raises(RoundAbandoned, match=f"client 0's {secret}"):
        session.unmask(masked)


def test_a_masker_is_small_travels_and_works_on_many_threads():
    size = 200_000
    masker = Session(10, [], BOUNDS, [2**32], [size]).masker(3)
    assert len(pickle.dumps(masker)) < 1000
    assert str(masker.seeds[0][0]) not in repr(masker)
    vector = np.arange(size)
    expected = copy.deepcopy(masker).mask([vector])
    with ThreadPoolExecutor(4) as pool:
        for masked in pool.map(masker.mask, [[vector]] * 8):
            np.testing.assert_array_equal(masked, expected)
    np.testing.assert_array_equal(vector, np.arange(size))


@pytest.mark.parametrize("dropped", [[4], [-1], [1, 1]])
def test_dropouts_must_be_clients(dropped):
    with pytest.raises(ValueError, match="distinct and below 4"):
        Session(4, dropped, BOUNDS, [2], [1])


def test_a_dropped_client_sends_no_vector():
    with pytest.raises(ValueError, match="Client 1 dropped out"):
        Session(4, [1], BOUNDS, [2], [1]).masker(1)
