import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from tff_adaptive.runtime import blocks
from tff_adaptive.runtime.cohort import Cohort
from tff_adaptive.runtime.errors import UnsupportedComputation
from tff_adaptive.runtime.local import ExecutionContext, Threads
from tff_adaptive.secagg.session import Bounds, RoundAbandoned, Session

pytestmark = pytest.mark.usefixtures("local_context")
FLOATS = tff.FederatedType(np.float32, tff.CLIENTS)
VECTORS = tff.FederatedType(tff.TensorType(np.int32, [2]), tff.CLIENTS)


def using(workers=2, **options):
    return tff.framework.get_context_stack().install(ExecutionContext(Threads(workers), **options))


@tff.federated_computation(FLOATS)
def total(values):
    return tff.federated_sum(values)


@tff.federated_computation(VECTORS)
def secure_totals(values):
    return (
        tff.federated_secure_sum_bitwidth(values, 4),
        tff.federated_secure_sum(values, 15),
        tff.backends.mapreduce.federated_secure_modular_sum(values, 7),
    )


def test_aggregations_match_hand_arithmetic():
    @tff.federated_computation(tff.FederatedType(np.float32, tff.SERVER), FLOATS, FLOATS)
    def statistics(scale, values, weights):
        multiply = tff.tensorflow.computation(lambda a, b: a * b)
        scaled = tff.federated_map(multiply, (tff.federated_broadcast(scale), values))
        return collections.OrderedDict(
            sum=tff.federated_sum(scaled),
            mean=tff.federated_mean(scaled),
            weighted=tff.federated_mean(scaled, weights),
            least=tff.federated_min(scaled),
            most=tff.federated_max(scaled),
            count=tff.federated_sum(tff.federated_value(1, tff.CLIENTS)),
            scale=scale,
        )

    expected = dict(sum=18, mean=6, weighted=9, least=2, most=12, count=3, scale=2)
    assert statistics(2.0, [1.0, 2.0, 6.0], [0.0, 3.0, 5.0]) == expected


def test_an_empty_cohort_sums_to_zero():
    assert total([]) == 0
    np.testing.assert_array_equal(secure_totals([]), np.zeros((3, 2)))


def test_sums_do_not_depend_on_the_number_of_workers():
    values = list(np.random.default_rng(0).lognormal(0, 5, 500).astype(np.float32))
    sums = []
    for workers in (1, 2, 7):
        with using(workers):
            sums.append(total(values))
    assert len(set(sums)) == 1
    assert sums[0] == pytest.approx(np.sum(values, dtype=np.float64), rel=1e-5)


@pytest.mark.parametrize("size", [0, 1, 17, 120, 3001])
def test_blocks_hold_each_client_once(size):
    assert [i for block in blocks.cut(size) for i in block] == list(range(size))


def test_clients_side_by_side_do_not_share_variables():
    @tff.tensorflow.computation(np.float32)
    def count_up(start):
        variable = tf.Variable(1.0)

        @tf.function
        def run():
            variable.assign_add(start)
            for _ in tf.range(200):
                variable.assign_add(1.0)
            return variable.read_value()

        return run()

    @tff.federated_computation(FLOATS)
    def summed(values):
        return tff.federated_sum(tff.federated_map(count_up, values))

    with using(4):
        assert summed([float(i) for i in range(50)]) == 50 * 201 + 49 * 50 / 2


def test_a_random_value_is_the_same_for_clients_and_server():
    draw = tff.tensorflow.computation(lambda: tf.random.uniform(()))

    @tff.federated_computation(FLOATS)
    def shared(_):
        drawn = tff.federated_eval(draw, tff.SERVER)
        sent = tff.federated_broadcast(drawn)
        return drawn, tff.federated_min(sent), tff.federated_max(sent)

    assert len(set(shared([0.0] * 5))) == 1


def test_datasets_lists_and_strings_go_in_and_out():
    @tff.tensorflow.computation(tff.SequenceType(np.int32), np.str_)
    def double(numbers, word):
        return numbers.map(lambda n: 2 * n), word + "!"

    for numbers in ([1, 2], tf.data.Dataset.from_tensor_slices([1, 2])):
        doubled, word = double(numbers, "né")
        assert (list(doubled.as_numpy_iterator()), word) == ([2, 4], "né!".encode())


def test_arguments_of_the_wrong_type_are_refused():
    with pytest.raises(TypeError, match="shape"):
        secure_totals([[1, 2, 3]])
    with pytest.raises(TypeError, match="do not fit"):
        secure_totals([[1.5, 2]])
    with pytest.raises(TypeError, match="a value per client"):
        total(1.0)


def test_a_second_pass_and_per_client_results_are_refused_with_advice():
    @tff.federated_computation(FLOATS)
    def twice(values):
        return tff.federated_sum(tff.federated_broadcast(tff.federated_sum(values)))

    with pytest.raises(UnsupportedComputation, match=r"second pass.*stock TFF"):
        twice([1.0])
    with pytest.raises(UnsupportedComputation, match="a value for each client"):
        tff.federated_computation(lambda values: values, FLOATS)([1.0])


@pytest.mark.parametrize("masks", [None, Bounds(0.4, 0.05)])
def test_secure_sums_are_exact_with_dropouts(masks):
    values = np.random.default_rng(0).integers(0, 16, (9, 2))
    with using(masks=masks):
        sums = secure_totals(Cohort(values.__getitem__, range(9), dropped=3))
    np.testing.assert_array_equal(sums, [values.sum(0), values.sum(0), values.sum(0) % 7])


def test_the_server_is_handed_masked_vectors(monkeypatch):
    seen, unmask = [], Session.unmask
    monkeypatch.setattr(Session, "unmask", lambda self, s: seen.extend(s) or unmask(self, s))

    @tff.federated_computation(VECTORS)
    def wide(values):
        return tff.federated_secure_sum_bitwidth(values, 24)

    np.testing.assert_array_equal(wide([[1, 2]] * 4), [4, 8])
    assert len(seen) == 1
    assert list(seen[0]) != [4, 8]


def test_too_few_survivors_abandon_the_round():
    with using(masks=Bounds(0.2, 0.05)), pytest.raises(RoundAbandoned):
        secure_totals(Cohort(lambda _: [1, 1], range(5), dropped=5))


def test_a_value_beyond_a_secure_sums_range_is_refused():
    with pytest.raises(ValueError, match="0 to 15"):
        secure_totals([[16, 0]])
