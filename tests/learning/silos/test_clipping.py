"""Each unit's clipped gradient, against Keras on one unit at a time."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.errors import UserError
from tff_adaptive.learning.silos import layers as known
from tff_adaptive.learning.silos import stock
from tff_adaptive.learning.silos.clipping import Rows, Tally, UnitGradients
from tff_adaptive.learning.silos.factors import Products
from tff_adaptive.learning.silos.layerwise import Layerwise
from tff_adaptive.learning.traced import Trace
from tff_adaptive.tasks import objectives
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.next_token import NextToken
from tff_adaptive.tasks.wiring import wire

L = tf.keras.layers
CLASSES = Classification(("a", "b", "c"))
TOKENS = NextToken(tuple("abcdefg"))
PEOPLE = np.array([5, 0, 5, 9, 2, 5, 9, 7, 5, 3], np.int32)
ROWS = np.arange(10, dtype=np.int32)


def images():
    return [
        L.Input((9, 8, 2)),
        L.Conv2D(4, (4, 3), 2, "same", activation="tanh"),
        L.GroupNormalization(2),
        L.MaxPool2D(2, 1),
        L.Conv2D(24, 2, dilation_rate=(2, 1), use_bias=False),
        L.LayerNormalization(axis=[1, 3]),
        L.Conv2D(40, 2, activation=tf.nn.relu),
        L.BatchNormalization(center=False),
        L.Flatten(),
        L.Dense(3, "softmax"),
    ]


def shared_weights():
    twice, frozen = L.Dense(20, "tanh"), L.Dense(20, trainable=False)
    inputs = L.Input((4,))
    inner = tf.keras.Sequential([L.Input((20,)), twice, frozen])
    return tf.keras.Model(inputs, L.Dense(3)(twice(inner(L.Dense(20)(inputs)))))


def embeddings():
    tokens, table = L.Input((6,)), L.Embedding(7, 5)
    mixed = L.Conv1D(5, 3, padding="causal", dilation_rate=2)(table(tokens))
    return tf.keras.Model(tokens, L.Dense(7)(L.Add()([mixed, table(tokens)])))


class Centred(L.Layer):
    """Mixes the rows of a batch."""

    def call(self, x):
        return x - 0.5 * tf.reduce_mean(x, 0)


def mixing():
    return [L.Input((4,)), L.Dense(6), Centred(), L.Reshape((3, 2)), L.GRU(3), L.Dense(3)]


class Case:
    def __init__(self, build, task=CLASSES, units=ROWS, fast=True):
        rng, built = np.random.default_rng(0), build()
        self.keras = tf.keras.Sequential(built) if isinstance(built, list) else built
        for weight in self.keras.trainable_weights:
            weight.assign(rng.normal(0, 0.4, weight.shape))
        shape = self.keras.input_shape[1:]
        self.wired, self.units = wire(self.keras, task, shape), units
        self.loss = objectives.loss_for(task, None, shape)
        self.x = rng.normal(size=(10, *shape)).astype(np.float32)
        self.y = rng.integers(3, size=10, dtype=np.int32)
        if task is TOKENS:  # With padding, so that rows count for different numbers of tokens.
            self.x = rng.integers(7, size=(10, *shape)).astype(np.float32)
            self.y = rng.integers(7, size=(10, *shape), dtype=np.int32)
        trace = Trace(self.wired, self.loss)
        assert (known.slow_layer(self.keras) is None) == fast
        layerwise = Layerwise(trace, one_row_each=units is ROWS) if fast else None
        if layerwise:
            layerwise.rows_in_a_pass = 6
        model = trace.model_fn()
        for own, given in zip(model.trainable_variables, self.keras.trainable_weights, strict=True):
            own.assign(given)
        for place, own in model.frozen_in_use.items():
            own.assign(self.keras.non_trainable_weights[place])
        gradients = UnitGradients(model, layerwise)

        def run(x, chosen, clip_norm):
            rows, key = Rows.of(x, self.y, units), tf.constant([1, 2], tf.int64)
            return gradients.clipped_sum(rows, chosen, clip_norm, key, Tally())

        specs = tf.TensorSpec(self.x.shape), tf.TensorSpec([None], tf.int32), tf.TensorSpec([])
        self._run = tf.function(run, specs, autograph=False)

    def clipped_sum(self, chosen, clip_norm, x=None):
        sums, tally = self._run(self.x if x is None else x, np.int32(list(chosen)), clip_norm)
        return np.concatenate([np.ravel(part) for part in sums]), Tally(*map(float, tally))

    def one_at_a_time(self):
        found = []
        for unit in dict.fromkeys(self.units):
            own = self.units == unit
            with tf.GradientTape() as tape:
                loss = self.loss(tf.constant(self.y[own]), self.wired(tf.constant(self.x[own])))
            gradient = tape.gradient(loss, self.keras.trainable_weights)
            found.append(np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in gradient]))
        return np.array(found)


CASES = {
    "images": lambda: Case(images),
    "images of people": lambda: Case(images, units=PEOPLE),
    "shared weights": lambda: Case(shared_weights),
    "shared weights of people": lambda: Case(shared_weights, units=PEOPLE),
    "embeddings of people": lambda: Case(embeddings, TOKENS, PEOPLE),
    "a layer that mixes rows": lambda: Case(mixing, units=PEOPLE, fast=False),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return CASES[request.param]()


def test_the_sum_is_that_of_one_unit_at_a_time(case):
    each = case.one_at_a_time()[1:]
    norms = np.linalg.norm(each, axis=1)
    clip_norm = float(np.sort(norms)[1:3].mean())
    found, tally = case.clipped_sum(range(1, len(each) + 1), clip_norm)
    np.testing.assert_allclose(
        found, np.minimum(1, clip_norm / norms) @ each, atol=2e-4 * clip_norm
    )
    assert tally[:4] == pytest.approx((len(each), len(each) - 2, 0, norms.sum()), rel=1e-4)


@pytest.mark.parametrize("value", [3.0, 1e15, 3e38, np.nan])
def test_one_unit_moves_the_sum_by_at_most_the_clip_norm(case, value):
    x, others = case.x.copy(), range(1, len(set(case.units)))
    x[case.units == case.units[0]] = 3 if case.wired.task is TOKENS else value
    without, _ = case.clipped_sum(others, 0.01)
    with_it, _ = case.clipped_sum([0, *others], 0.01, x)
    moved = np.linalg.norm(with_it - without)
    assert moved <= 0.01 * (1 + 1e-5)
    assert value != 3 or moved > 0.0099


def test_an_empty_batch_sums_to_zero(case):
    found, tally = case.clipped_sum([], 1.0)
    assert not found.any() and not any(tally)


@pytest.mark.parametrize(
    ("a", "g"),
    [([[1e4, 1], [1e4, 0]], [[1e4], [-1e4]]), ([[1e-20, 0]], [[1e19]])],
    ids=["terms that cancel", "squares that underflow"],
)
def test_rounding_never_hides_a_norm(a, g):
    a, g = (np.pad(np.float32([each]), [(0, 0), (0, 0), (0, 30)]) for each in (a, g))
    factors = Products(tf.TensorShape([32, 31]), tf.constant(a), tf.constant(g))
    assert factors.squared_norms()[0] >= np.sum((np.float64(a[0]).T @ np.float64(g[0])) ** 2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: L.Softmax(axis=0),
        lambda: L.UnitNormalization(axis=-2),
        lambda: L.Dense(4, lambda x: x - tf.reduce_mean(x)),
        lambda: L.Activation(tf.nn.l2_normalize),
        lambda: L.Lambda(lambda x: x[::-1]),
    ],
)
def test_a_layer_that_may_mix_rows_is_found_at_any_depth(make):
    layer = make()
    inner = tf.keras.Sequential([L.Input((4,)), layer])
    assert known.slow_layer(tf.keras.Sequential([L.Input((4,)), inner, L.Dense(3)])) is layer


@pytest.mark.parametrize(
    ("layer", "reduction", "is_fast"),
    [
        (L.Dense(3), "auto", True),
        (L.Dense(3), "sum", False),
        (L.BatchNormalization(), "auto", False),
        (Centred(), "auto", False),
    ],
)
def test_a_stock_tff_model_has_the_fast_path_only_where_it_agrees(layer, reduction, is_fast):
    keras = tf.keras.Sequential([L.Input((3,)), layer, L.Dense(3)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(True, reduction=reduction)
    spec = tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int32)
    model = tff.learning.models.from_keras_model(keras, loss, spec)
    fast = stock.fast_path(model)
    assert (fast is not None) == is_fast
    if is_fast:
        x = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
        given = Rows.of(x, ROWS % 3, PEOPLE), tf.range(6), 0.8, tf.zeros(2, tf.int64), Tally()
        sums = [UnitGradients(model, path).clipped_sum(*given)[0] for path in (fast, None)]
        for found, expected in zip(*sums, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(("mask", "is_shared"), [((1, 4), True), ((4,), True), ((None, 1), False)])
def test_dropout_that_gives_rows_one_mask_takes_the_slow_path(mask, is_shared):
    model = tf.keras.Sequential([L.Input((4,)), L.Dropout(0.5, mask), L.Dense(3)])
    assert (known.slow_layer(model) is not None) == is_shared


def test_frozen_features_never_use_a_batchs_statistics():
    x = L.Input((4,))
    scaled = L.BatchNormalization(center=False, scale=False)(x, training=True)
    wired = wire(tf.keras.Model(x, L.Dense(3)(scaled)), CLASSES, (4,))
    extractor = Trace(wired, objectives.loss_for(CLASSES, None, (4,)), known.mixing_layer).extractor
    rows = tf.reshape(tf.range(12.0), [3, 4])
    np.testing.assert_allclose(extractor(rows)[:2], extractor(rows[:2]), rtol=1e-6)


def test_a_layer_that_keeps_state_is_refused_by_name():
    keras = tf.keras.Sequential([L.Input((4,)), L.BatchNormalization(name="norm"), L.Dense(1)])
    spec = tf.TensorSpec((None, 4)), tf.TensorSpec((None, 1))
    model = tff.learning.models.from_keras_model(keras, tf.keras.losses.MeanSquaredError(), spec)
    with pytest.raises(UserError, match="changes norm/moving_"):
        UnitGradients(model)
