"""Algorithms with state, against NumPy, on a linear model with squared error."""

import collections
import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive import Algorithm, PrivacyPlan, build_learning_process, limits
from tff_adaptive.errors import UserError
from tff_adaptive.learning import kept, memory, parts
from tff_adaptive.learning.feeds import ArrayFeed
from tff_adaptive.learning.mrmtl import mrmtl
from tff_adaptive.learning.scaffold import scaffold

pytestmark = pytest.mark.usefixtures("local_context")
EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"
RATE, STEPS, SIZES, SPECS = 0.1, 3, [6, 2, 4], [tf.TensorSpec([2, 1])]
RNG = np.random.default_rng(0)
DATA = [(RNG.normal(size=(n, 2)), RNG.normal(n - 4, size=n)) for n in SIZES]
COHORTS = [[0, 2], [], [2], [1, 0]]


def gradient(client, w):
    x, y = DATA[client]
    return 2 * x.T @ (x @ w - y) / len(y)


class Linear(tff.learning.models.VariableModel):
    """Takes the batches of `ArrayFeed`, which also hold a key."""

    non_trainable_variables = local_variables = ()

    def __init__(self, width=2):
        self.w, self.width = tf.Variable(tf.zeros([width, 1])), width

    @property
    def trainable_variables(self):
        return [self.w]

    @property
    def input_spec(self):
        x, y = tf.TensorSpec([None, self.width]), tf.TensorSpec([None, 1])
        return collections.OrderedDict(x=x, y=y)

    def predict_on_batch(self, x, training=True):
        return x @ self.w

    def forward_pass(self, batch, training=True):
        outputs = batch["x"] @ self.w
        loss = tf.reduce_mean((outputs - batch["y"]) ** 2)
        return tff.learning.models.BatchOutput(loss, outputs, tf.shape(outputs)[0])

    def report_local_unfinalized_metrics(self):
        return collections.OrderedDict(calls=tf.constant(1.0))

    def metric_finalizers(self):
        return collections.OrderedDict(calls=tf.identity)

    def reset_metrics(self):
        pass


def process_of(algorithm, plan, width=2):
    sgd = tff.learning.optimizers.build_sgdm
    algorithm = Algorithm(**vars(algorithm) | {"client_optimizer": sgd(RATE)})
    algorithm = Algorithm(**vars(algorithm) | {"server_optimizer": sgd(1.0)})
    feed = None if plan.silos else ArrayFeed(np.float32, 0, STEPS, is_numbered=True)
    return build_learning_process(lambda: Linear(width), algorithm, plan=plan, _feed=feed)


def input_of(number, in_silo=False):
    x, y = DATA[number]
    rows, key = {"x": np.float32(x), "y": np.float32(y)[:, None]}, np.int64([1, number])
    if in_silo:
        return {"silo": number, "units": np.arange(len(y), dtype=np.int32), **rows}
    ticket = {"key": key, "asked": 3}
    return rows | {"shuffle_key": key, "model_key": key, "ticket": ticket, "client": number}


def run(algorithm, cohorts, plan=None, **given):
    given = {"population": 3, "clients_per_round": 2, "clipping": "none"} | given
    plan = plan or PrivacyPlan(rounds=4, noise_multiplier=0, **given)
    process = process_of(algorithm, plan)
    state = process.initialize()
    for cohort in cohorts:
        inputs = [input_of(number, bool(plan.silos)) for number in cohort]
        after, _ = process.next(kept.of_cohort(state, cohort), inputs)
        state = kept.rejoined(after, state)
    return state.global_model_weights.trainable[0].ravel(), state.client_work


def in_silos():
    return PrivacyPlan.for_silos(
        SIZES, rounds=4, steps_per_round=STEPS, noise_multiplier=0, clipping="none"
    )


def papers_scaffold(cohorts, weights=(1, 1, 1), clip=np.inf):
    """Algorithm 1 with option II. A client's message is its update and half its change of c."""
    x, c, own = np.zeros(2), np.zeros(2), np.zeros((3, 2))
    for cohort in filter(None, cohorts):
        moves, changes = [], []
        for i in cohort:
            y = x
            for _ in range(STEPS):
                y = y - RATE * (gradient(i, y) - own[i] + c)
            change = (x - y) / (STEPS * RATE) - c
            factor = min(1, clip / np.linalg.norm([y - x, change / 2]))
            own[i] += factor * change
            moves.append(factor * weights[i] * (y - x))
            changes.append(factor * weights[i] * change)
        x, c = x + np.mean(moves, 0), c + np.sum(changes, 0) / 3
    return x, c, own


def test_scaffold_with_some_clients_in_each_round_and_one_clip_for_both_sums():
    x, c, own = papers_scaffold(COHORTS, clip=0.8)
    assert not np.allclose(x, papers_scaffold(COHORTS)[0], rtol=0.01)
    found, state = run(scaffold(), COHORTS, clipping="fixed", clip_norm=0.8)
    np.testing.assert_allclose(found, x, rtol=1e-4)
    np.testing.assert_allclose(state["server"][0].ravel(), c, rtol=1e-4)
    np.testing.assert_allclose(state["kept"][1][..., 0], own, rtol=1e-4)


def test_scaffold_in_silos():
    everyone = [[0, 1, 2]] * 3
    expected, *_ = papers_scaffold(everyone, np.array(SIZES) / 4)
    np.testing.assert_allclose(run(scaffold(), everyone, in_silos())[0], expected, rtol=1e-4)


def test_mimelite():
    x, m = np.zeros(2), np.zeros(2)
    for cohort in COHORTS:
        trained = {i: x for i in cohort}
        for i in cohort * STEPS:
            trained[i] = trained[i] - RATE * (0.4 * gradient(i, trained[i]) + 0.6 * m)
        m = 0.6 * m + 0.4 * sum(gradient(i, x) / len(cohort) for i in cohort)
        x = np.mean([*trained.values()] or [x], 0)
    mimelite = runpy.run_path(EXAMPLES / "mimelite.py")["mimelite"]
    np.testing.assert_allclose(run(mimelite(beta=0.6), COHORTS)[0], x, rtol=1e-4)


def test_dp2_scales_each_units_gradient_before_the_clip_and_broadcasts_only_the_scales():
    w, v = np.zeros(2), np.zeros(2)
    x, y = (np.concatenate(each) for each in zip(*DATA, strict=True))
    for number in range(4):
        scales = 1.1 / (np.sqrt(v) / np.sqrt(v).mean() + 0.1) if number % 2 else 1
        each = 2 * (x @ w - y)[:, None] * x * scales
        update = RATE * np.minimum(1, 1 / np.linalg.norm(each, axis=1)) @ each / len(y)
        w, v = w - update, v if number % 2 else (v + update**2) / 2
    dp2 = runpy.run_path(EXAMPLES / "dp2.py")["dp2"](floor=0.1)
    plan = PrivacyPlan.for_silos(SIZES, rounds=4, noise_at="server", noise_multiplier=1e-6)
    np.testing.assert_allclose(run(dp2, [[0, 1, 2]] * 4, plan)[0], w, rtol=1e-3)
    assert memory.Memory(dp2, SPECS).bytes_broadcast == 2 * 4


@pytest.mark.parametrize("silos", [False, True])
def test_mrmtl_and_that_only_those_who_took_part_have_state(silos):
    cohorts, weights = ([[0, 1, 2]] * 3, SIZES) if silos else ([[2], [0, 2], [0]], [1, 1, 1])
    mean, history = np.zeros(2), {}
    for cohort in cohorts:
        for i in cohort:
            w = history.get(i, [mean])[-1]
            for _ in range(STEPS):
                w = w - RATE * (gradient(i, w) + 2 * (w - mean))
            history.setdefault(i, []).append(w)
        mean = np.average([history[i][-1] for i in cohort], 0, [weights[i] for i in cohort])
    found, state = run(mrmtl(2, averaging_power=0), cohorts, in_silos() if silos else None)
    np.testing.assert_allclose(found, mean, rtol=1e-4)
    clients, *_, average, _, _ = state["kept"]
    assert clients.tolist() == sorted(history)
    expected = [np.mean(history[i], 0) for i in clients]
    np.testing.assert_allclose(average[..., 0], expected, rtol=1e-4)


def test_the_server_keeps_only_noised_sums_and_a_public_fraction():
    algorithm = Algorithm(
        second_sum=lambda client: client.weights,
        initial_server_state=lambda zeros: [zeros, 0.0],
        next_server_state=lambda _, server: [server.second_mean, server.fraction],
    )
    given = {"noise_multiplier": 1.5, "clipping": "fixed", "clip_norm": 2.0}
    plan = PrivacyPlan(population=100, clients_per_round=10, rounds=1, **given)
    process = process_of(algorithm, plan, 5000)
    state, _ = process.next(process.initialize(), [])
    second, fraction = state.client_work["server"]
    update = state.global_model_weights.trainable[0]
    assert [second.std(), update.std()] == pytest.approx([0.3, 0.3], rel=0.05)
    assert abs(np.corrcoef(second.ravel(), update.ravel())[0, 1]) < 0.07
    assert fraction == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("given", "refusal"),
    [
        ({}, None),
        ({"sampling": "min_separation", "mechanism": "blt"}, None),
        ({"sampling": "fixed"}, "--sampling=fixed"),
        ({"sampling": "cyclic", "mechanism": "banded", "bands": 2}, "--sampling=cyclic"),
        ({"quorum": 5}, "with --quorum"),
    ],
)
def test_clients_keep_state_only_where_there_is_an_argument(given, refusal):
    plan = PrivacyPlan(population=100, clients_per_round=10, rounds=4, noise_multiplier=1, **given)
    if refusal is None:
        assert memory.check(scaffold(), plan, True) is None
    else:
        with pytest.raises(UserError, match=refusal):
            process_of(scaffold(), plan)


def test_other_refusals(monkeypatch):
    shared = PrivacyPlan.for_silos(SIZES, rounds=1, noise_at="server", noise_multiplier=1)
    with pytest.raises(UserError, match="Use --noise_at=client"):
        process_of(mrmtl(), shared)
    with pytest.raises(UserError, match="does not say which client"):
        build_learning_process(Linear, scaffold())
    with pytest.raises(UserError, match="also needs next_server_state"):
        Algorithm(second_sum=lambda client: client.weights)

    monkeypatch.setattr(limits, "memory", lambda: 6 * 8 * 40)
    sizes = {"population": 1000, "clients_per_round": 10, "noise_multiplier": 0}
    memory.Memory(scaffold(), SPECS).check_size(PrivacyPlan(rounds=4, **sizes))
    with pytest.raises(UserError, match="for the 50 clients"):
        memory.Memory(scaffold(), SPECS).check_size(PrivacyPlan(rounds=5, **sizes))


@pytest.mark.parametrize(
    ("next_state", "words"),
    [
        (lambda state, client: {"other": state}, "keep the structure"),
        (lambda state, client: [state[0][:1]], "returns the shapes"),
        (lambda state, client: [tf.py_function(abs, state, tf.float32)], "PyFunc"),
    ],
)
def test_a_mistake_in_a_state_is_named(next_state, words):
    algorithm = Algorithm(initial_client_state=list, next_client_state=next_state)
    with pytest.raises(UserError, match=f"next_client_state.*{words}"):
        parts.checked_graphs(algorithm, SPECS)
