import numpy as np
import pytest
import tensorflow_federated as tff

from tff_adaptive import PrivacyPlan, build_private_aggregator
from tff_adaptive.errors import UserError

VALUE = tff.TensorType(np.float32, [3])


def test_a_round_may_take_one_sum_under_a_plan():
    plan = PrivacyPlan(population=100, clients_per_round=10, rounds=5, noise_multiplier=1.2)
    first, second = (build_private_aggregator(plan).create(VALUE) for _ in range(2))

    def round_with(*processes):
        @tff.federated_computation(first.state_type, tff.FederatedType(VALUE, tff.CLIENTS))
        def one_round(state, value):
            return [process.next(state, value).result for process in processes]

        return one_round

    assert round_with(first).type_signature == round_with(second).type_signature
    for processes in [(first, second), (first, first)]:
        with pytest.raises(UserError, match="second private sum"):
            round_with(*processes)
