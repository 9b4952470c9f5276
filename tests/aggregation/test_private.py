import copy
import math
import types
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.python.core.backends.test import compiler

from tff_adaptive.aggregation import private
from tff_adaptive.aggregation.private import build_private_aggregator, with_keys
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy import queries
from tff_adaptive.privacy.plan import PrivacyPlan
from tff_adaptive.runtime import secure_sums
from tff_adaptive.secagg.session import Bounds

SECURE = {"secure_aggregation": True}
DISTRIBUTED = {**SECURE, "noise_at": "distributed"}
FIXED_CLIP = {"clipping": "fixed", "sampling": "poisson"}
VECTOR = tff.TensorType(np.float32, [4000])


def test_without_noise_the_mean_and_the_clip_match_hand_arithmetic(local_context):
    plan = PrivacyPlan(population=9, clients_per_round=5, rounds=1, noise_multiplier=0, clip_norm=1)
    process = build_private_aggregator(plan).create(tff.to_type((np.float64, [(np.float32, [1])])))
    cohort = [(x, [np.float32([y])]) for x, y in [(3.0, 4.0), (0.0, -2.0), (0.3, 0.4)]]
    output = process.next(process.initialize(), cohort)
    assert (output.result[0], output.result[1][0][0]) == pytest.approx((0.9 / 3, 0.2 / 3))
    assert output.state["clip_norm"] == pytest.approx(math.exp(-0.2 * (1 / 3 - 0.5)))
    assert output.measurements["unprotected"] == pytest.approx(
        {
            "clients": 3,
            "update_norm": 2.5,
            "clipped_fraction": 2 / 3,
            "non_finite_updates": 0,
            "upload_bytes": 27,
            "entropy_coded_bytes": 27,
        }
    )


@pytest.mark.parametrize("settings", [{}, SECURE, DISTRIBUTED, {"noise_at": "client"}])
def test_the_clip_norm_follows_a_count_with_the_stated_noise(new_rig, settings):
    rig = new_rig(**settings, noise_multiplier=0.1, clients_per_round=20)
    cohort, counts = [rig.update(1), rig.update(5), rig.update(5)], []
    for r in range(120):
        state = with_keys(rig.start, derive_key(b"n", r), derive_key(b"p", r))
        output = rig.run(cohort, state, round_number=r)
        clipped = output.measurements["private"]["clipped_fraction"]
        assert output.state["clip_norm"] == pytest.approx(2 * math.exp(0.2 * (clipped - 0.5)))
        counts.append(20 * (0.5 - clipped))
    stddev = 0.2 * math.sqrt(3) if settings.get("noise_at") == "client" else 1
    assert np.mean(counts) == pytest.approx(0.5 - 0.5 - 0.5, abs=0.3 * stddev)
    assert np.std(counts) == pytest.approx(stddev, rel=0.2)


def test_the_clip_norm_cannot_shrink_to_nothing(rig_for):
    rig = rig_for(noise_multiplier=0)
    output = rig.run([rig.update(1e-12)], OrderedDict(rig.start, clip_norm=np.float32(1e-10)))
    assert output.state["clip_norm"] == np.float32(1e-10)


@pytest.mark.parametrize("settings", [{}, SECURE])
def test_an_update_of_zero_gives_what_an_absent_client_does(rig_for, settings):
    rig = rig_for(**settings)
    cohort = [rig.update(1), rig.update(5)]
    absent = rig.run(cohort)
    for nothing in (np.zeros(rig.size), np.full(rig.size, np.nan)):
        output = rig.run([*cohort, nothing])
        assert output.state["clip_norm"] == absent.state["clip_norm"]
        np.testing.assert_array_equal(output.result, absent.result)


def test_distributed_shares_come_from_the_clients_and_the_rest_from_the_server(rig_for):
    rig = rig_for(**DISTRIBUTED)
    other = with_keys(rig.start, derive_key(b"other"), rig.start["public_key"])
    for reporting in (1, 3, 4):
        cohort = [np.zeros(rig.size)] * reporting
        first, second = rig.run(cohort), rig.run(cohort, other)
        servers = np.var(first.result - second.result) / 2
        variance = first.measurements["private"]["noise_stddev"] ** 2
        assert servers / variance == pytest.approx(1 - reporting / 4, rel=0.06)


def test_nothing_broadcast_depends_on_the_noise_key(rig_for):
    rig = rig_for(**DISTRIBUTED)
    steps = private._Steps(rig.plan, VECTOR)
    other = with_keys(rig.start, derive_key(b"other"), rig.start["public_key"])
    for sent, resent in zip(steps.announce(rig.start), steps.announce(other), strict=True):
        np.testing.assert_array_equal(sent, resent)
    after = rig.run([], other).state, rig.run([]).state
    np.testing.assert_array_equal(after[0]["public_key"], after[1]["public_key"])


def check_fresh_entropy(settings):
    sizes = {"population": 900, "clients_per_round": 60, "rounds": 1}
    plan = PrivacyPlan(**sizes, noise_multiplier=1, clip_norm=1, **settings)
    process = build_private_aggregator(plan).create(VECTOR)
    states = process.initialize(), process.initialize()
    assert len({int(s[name][0]) for s in states for name in ("noise_key", "public_key")}) == 4
    update = np.full(4000, 4000**-0.5, np.float32)
    first, second = (process.next(states[0], [update] * 3).result * 60 for _ in range(2))
    draws = 3 if plan.trust.noise_is_local else 1
    assert np.std(first) == pytest.approx(plan.update_noise_multiplier * draws**0.5, rel=0.07)
    assert np.mean(first != second) > 0.9
    assert np.isfinite(process.next(states[1], []).result).all()
    return process


@pytest.mark.parametrize("settings", [{"noise_at": "client"}, DISTRIBUTED])
def test_the_standalone_process_draws_fresh_entropy(local_context, settings):
    process = check_fresh_entropy(settings)

    @tff.federated_computation(*process.next.type_signature.parameter)
    def one_pass(state, value):
        output = process.next(state, value)
        return output.state, output.result

    tff.backends.mapreduce.get_map_reduce_form_for_computation(one_pass)


def test_the_standalone_process_runs_on_stock_tff(on_stock_tff):
    with on_stock_tff():
        check_fresh_entropy({"noise_at": "client", "compression_bits": 24})


def test_stock_tff_agrees_on_the_secure_sum_once_it_is_given_one(rig_for, on_stock_tff):
    rig = rig_for(**DISTRIBUTED)
    cohort, unmasked = [rig.update(1), rig.update(9, seed=1)], copy.copy(rig)
    bare = compiler.replace_secure_intrinsics_with_bodies(rig.process.next)
    unmasked.process = types.SimpleNamespace(next=lambda *a: types.SimpleNamespace(**bare(*a)))
    with on_stock_tff():
        stock = unmasked.run(cohort).result
    # Float rounding may move a rare coordinate by one step of the grid.
    np.testing.assert_allclose(stock, rig.run(cohort).result, atol=1e-3)


def check_mechanism(rig):
    """Measures a Gaussian mechanism of clip 2, multiplier 1 and divisor 4 from its outputs."""
    empty = rig.run([])
    later = rig.run([], empty.state).result
    assert empty.result.std() == pytest.approx(2, rel=0.03), "size of the noise"
    assert abs(np.corrcoef(empty.result, later)[0, 1]) < 0.06, "noise across rounds"
    assert abs(np.corrcoef(empty.result.reshape(2, -1))[0, 1]) < 0.06, "noise across tensors"
    moved = rig.run([rig.update(50)] * 4).result - empty.result
    padded = rig.run([np.zeros(rig.size)] * 2).result
    assert np.array_equal(padded, empty.result), "divisor"
    assert np.linalg.norm(moved) == pytest.approx(8, rel=1e-4), "clipping"


def no_clipping(client, steps, public, *rest):
    return client(steps, public._replace(clip_norm=1e9), *rest)


def a_tenth_of_the_noise(noised, query, total):
    return total + noised(query, tf.zeros_like(total)) / 10


def the_same_noise_in_two_tensors(noised, query, total):
    return total + tf.tile(noised(query, tf.zeros(3000)), [2])


def the_same_noise_every_round(server, steps, state, *sums):
    return state, *server(steps, state, *sums)[1:]


def a_divisor_that_follows_the_cohort(server, steps, state, *sums):
    state, mean, measurements = server(steps, state, *sums)
    clients = tf.cast(measurements["unprotected"]["clients"], tf.float32)
    scale = tf.where(clients > 0, 4 / clients, 1.0)
    return state, tf.nest.map_structure(lambda x: x * scale, mean), measurements


def test_the_mechanism_is_the_one_accounted_for(rig_for):
    check_mechanism(rig_for(**FIXED_CLIP))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "caught_by"),
    [
        (private._Steps, "client", no_clipping, "clipping"),
        (queries, "noised", a_tenth_of_the_noise, "size of the noise"),
        (queries, "noised", the_same_noise_in_two_tensors, "noise across tensors"),
        (private._Steps, "server", the_same_noise_every_round, "noise across rounds"),
        (private._Steps, "server", a_divisor_that_follows_the_cohort, "divisor"),
    ],
)
def test_planted_faults_are_caught(new_rig, monkeypatch, owner, name, fault, caught_by):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: fault(sound, *args))
    rig = new_rig(**FIXED_CLIP)
    with pytest.raises(AssertionError, match=f"^{caught_by}"):
        check_mechanism(rig)


def test_the_masks_withstand_the_bounds_in_the_plan(new_rig, monkeypatch):
    rig = new_rig(**SECURE, max_dropout_fraction=0.25, max_colluding_fraction=0.6)
    seen, session = [], secure_sums.Session
    monkeypatch.setattr(secure_sums, "Session", lambda *a: seen.append(a[2]) or session(*a))
    rig.run([rig.update(1)] * 4)
    assert seen == [Bounds(max_dropout_fraction=0.25, max_colluding_fraction=0.6)]


def test_the_released_name_for_a_keyed_process_still_works(rig_for):
    factory = build_private_aggregator(rig_for().plan)
    types = factory.create(VECTOR, keyed=True).next.type_signature.parameter
    assert len(types) == 3 and types[2].member == private.TICKET_TYPE


def test_the_clip_norm_stops_at_its_limit(rig_for):
    rig = rig_for(noise_multiplier=0, max_clip_norm=2.1)
    assert rig.run([rig.update(5)]).state["clip_norm"] == np.float32(2.1)
