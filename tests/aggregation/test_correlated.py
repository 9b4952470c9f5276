"""The noise that lands across rounds has the covariance that is charged."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from scipy import linalg

from tff_adaptive.aggregation.private import build_private_aggregator, with_keys
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy.plan import PrivacyPlan

LIMITED = {"sampling": "min_separation", "rounds": 7, "clip_learning_rate": 1.0}
BANDED = {**LIMITED, "mechanism": "banded", "bands": 3}
BLT = {**LIMITED, "mechanism": "blt"}


def strategy(plan, rounds):
    column = plan.strategy_coefficients(rounds)
    return np.tril(linalg.toeplitz(np.pad(column, (0, rounds - len(column)))))


def check_covariance(rig, next_state=lambda number, before, output: output.state):
    """Rounds 2 and 4 are empty, and the others send zeros, which makes the clip norm fall."""
    state, rows, clips = rig.start, [], []
    for number in range(7):
        cohort = [] if number in (2, 4) else [np.zeros(rig.size)] * 4
        output = rig.run(cohort, state, round_number=number)
        rows.append(output.result / output.measurements["private"]["noise_stddev"])
        clips.append(state["clip_norm"])
        state = next_state(number, state, output)
    assert max(clips) > 1.5 * min(clips)
    unit = strategy(rig.plan, 7) @ rows
    np.testing.assert_allclose(np.cov(unit), np.eye(7), atol=0.06, err_msg="covariance")


@pytest.mark.parametrize(
    "settings", [BANDED, BLT, {**BANDED, "compression_bits": 8, "secure_aggregation": True}]
)
def test_the_strategy_turns_the_noise_back_into_independent_unit_noise(rig_for, settings):
    check_covariance(rig_for(**settings))


def buffers_lost_on_resuming(number, before, output):
    zeros = tf.nest.map_structure(np.zeros_like, output.state["noise_buffers"])
    return OrderedDict(output.state, noise_buffers=zeros) if number == 3 else output.state


def an_empty_round_is_skipped(number, before, output):
    empty = not output.measurements["unprotected"]["clients"]
    return OrderedDict(
        output.state, noise_buffers=(before if empty else output.state)["noise_buffers"]
    )


def buffers_hold_scaled_noise(number, before, output):
    ratio = before["clip_norm"] / output.state["clip_norm"]
    scaled = tf.nest.map_structure(lambda x: x * float(ratio), output.state["noise_buffers"])
    return OrderedDict(output.state, noise_buffers=scaled)


@pytest.mark.parametrize("settings", [BANDED, BLT])
@pytest.mark.parametrize(
    "fault", [buffers_lost_on_resuming, an_empty_round_is_skipped, buffers_hold_scaled_noise]
)
def test_planted_faults_are_caught(rig_for, settings, fault):
    with pytest.raises(AssertionError, match="covariance"):
        check_covariance(rig_for(**settings), fault)


def test_the_count_has_the_same_strategy_and_noise_of_its_own(local_context):
    sizes = {"population": 5000, "clients_per_round": 1000}
    plan = PrivacyPlan(**sizes, **BANDED | {"clip_learning_rate": 0.01}, noise_multiplier=1)
    process = build_private_aggregator(plan).create(tff.TensorType(np.float32, [1]))
    state, rows = with_keys(process.initialize(), derive_key(b"n"), derive_key(b"p")), []
    for _ in range(400):
        output = process.next(state, [])
        state, private = output.state, output.measurements["private"]
        count = 1000 * (0.5 - private["clipped_fraction"]) / 50
        rows.append([count, 1000 * output.result[0] / private["noise_stddev"]])
    unit = strategy(plan, 400) @ rows
    with_previous = np.hstack([unit[1:], unit[:-1]])
    np.testing.assert_allclose(np.cov(with_previous.T), np.eye(4), atol=0.2)


@pytest.mark.parametrize("settings", [BANDED, BLT])
def test_stock_tff_gives_the_same_correlated_noise(local_context, on_stock_tff, settings):
    plan = PrivacyPlan(population=50, clients_per_round=4, noise_multiplier=1, **settings)
    process = build_private_aggregator(plan).create(tff.TensorType(np.float32, [5]))

    def second_round(state):
        return process.next(process.next(state, []).state, [np.ones(5, np.float32)]).result

    with on_stock_tff():
        state = process.initialize()
        stock = second_round(state)
    np.testing.assert_allclose(stock, second_round(state), rtol=1e-5)
