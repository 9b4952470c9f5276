"""What every aggregator must do."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

SECURE = {"secure_aggregation": True}
DISTRIBUTED = {**SECURE, "noise_at": "distributed"}
OFF = {"noise_multiplier": 0, "clipping": "none"}
PRIVATE = {
    "server": {},
    "fixed clip": {"clipping": "fixed", "sampling": "poisson"},
    "8 bits": {"compression_bits": 8},
    "2 bits": {"compression_bits": 2},
    "secure": SECURE,
    "secure 8 bits": {**SECURE, "compression_bits": 8},
    "distributed": DISTRIBUTED,
    "distributed 11 bits": {**DISTRIBUTED, "compression_bits": 11, "clipping": "fixed"},
    "banded": {"sampling": "cyclic", "mechanism": "banded", "bands": 3},
    "client": {"noise_at": "client"},
    "client secure": {"noise_at": "client", **SECURE},
}
OPEN = {
    "plain": OFF,
    "clipped": {"noise_multiplier": 0},
    "own scale": {**OFF, "compression_bits": 8},
    "fixed point": {**OFF, **SECURE},
}


@pytest.fixture(scope="module", params=[*PRIVATE, *OPEN])
def rig(request, rig_for):
    return rig_for(**{**PRIVATE, **OPEN}[request.param])


@pytest.fixture(scope="module", params=PRIVATE)
def private(request, rig_for):
    return rig_for(**PRIVATE[request.param])


def moved_by(rig, update, others=()):
    """How far an update moves the sum, with the same noise as for an empty client."""
    return rig.run([*others, update]).result - rig.run([*others, np.zeros(rig.size)]).result


def test_an_empty_cohort_gives_finite_figures_and_advances_the_keys(rig):
    output = rig.run([])
    assert np.isfinite(output.result).all()
    assert np.isfinite(tf.nest.flatten(output.measurements)).all()
    assert not any(output.measurements["unprotected"].values())
    assert output.result.any() == (rig.plan.is_private and rig.plan.noise_at != "client")
    for name in ("noise_key", "public_key"):
        assert np.all(output.state[name] != rig.start[name])


def test_one_short_update_arrives_whole(rig):
    update = rig.update(1.5)
    moved = moved_by(rig, update)
    assert moved @ update / 1.5**2 == pytest.approx(1, abs=0.1)
    if rig.plan.compression_bits in (0, 8):
        assert np.linalg.norm(moved - update) < 0.06


def test_an_empty_client_counts_and_adds_nothing(rig):
    output = rig.run([np.zeros(rig.size)])
    figures = output.measurements["unprotected"]
    assert (figures["clients"], figures["update_norm"], figures["non_finite_updates"]) == (1, 0, 0)
    assert np.isfinite(output.result).all()
    if rig.plan.noise_at == "server":
        np.testing.assert_array_equal(output.result, rig.run([]).result)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e20])
def test_an_update_without_a_finite_norm_becomes_zero(rig, bad):
    update, good = np.ones(rig.size), rig.update(1)
    update[0] = bad
    output, expected = rig.run([good, update]), rig.run([good, np.zeros(rig.size)])
    np.testing.assert_array_equal(output.result, expected.result)
    assert output.state["clip_norm"] == expected.state["clip_norm"]
    assert output.measurements["unprotected"]["non_finite_updates"] == 1
    assert output.measurements["unprotected"]["update_norm"] == pytest.approx(0.5)


def test_a_huge_update_stays_finite(rig):
    output = rig.run([rig.update(1e19)] * 2)
    assert np.isfinite(output.result).all()
    assert output.measurements["unprotected"]["clipped_fraction"] == (rig.plan.clipping != "none")


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(
    exponent=st.floats(-1, 21),
    support=st.sampled_from([1, 2, 64, 6000]),
    even=st.booleans(),
    seed=st.integers(0, 1000),
    others=st.integers(0, 3),
)
def test_no_client_moves_the_sum_by_more_than_is_charged(
    private, exponent, support, even, seed, others
):
    update = np.ones(private.size) if even else private.update(80, seed)
    update = np.roll(np.where(np.arange(private.size) < support, update, 0), seed) * 10**exponent
    cohort = [update] * others
    output = private.run([*cohort, update])
    # Taking a client away would change the noise too, unless the server adds it all.
    absent = [] if private.plan.noise_at == "server" else [np.zeros(private.size)]
    moved = np.linalg.norm(output.result - private.run([*cohort, *absent]).result)
    stddev = output.measurements["private"]["noise_stddev"]
    # A client that adds its own noise rounds afterwards, which blurs this view but costs nothing.
    slack = 2e-3 if private.plan.trust.noise_is_local and private.plan.secure_aggregation else 1e-5
    assert moved <= stddev / private.plan.update_noise_multiplier * (1 + slack)


@pytest.mark.parametrize("reporting", [0, 1, 4])
def test_the_stated_noise_lands_whatever_the_cohort(private, reporting):
    output = private.run([np.zeros(private.size)] * reporting)
    stated = output.measurements["private"]["noise_stddev"]
    assert stated >= 2 * private.plan.update_noise_multiplier * (1 - 1e-6)
    draws = reporting if private.plan.trust.noise_is_local else 1
    assert output.result.std() == pytest.approx(stated * draws**0.5, rel=0.03)


def test_no_two_rounds_or_tensors_share_noise(private):
    cohort = [np.zeros(private.size)] * 2
    first = private.run(cohort)
    second = private.run(cohort, first.state, round_number=1)
    growth = first.state["clip_norm"] / private.start["clip_norm"]
    lagged = [*private.plan.strategy_coefficients(2), 0][1]
    parts = np.concatenate([first.result, second.result + lagged * first.result * growth]).reshape(
        4, -1
    )
    np.testing.assert_allclose(np.corrcoef(parts), np.eye(4), atol=0.07)
    np.testing.assert_array_equal(private.run(cohort).result, first.result)
