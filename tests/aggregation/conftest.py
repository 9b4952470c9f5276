import functools
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow_federated as tff

from tff_adaptive.aggregation.private import build_private_aggregator, with_keys
from tff_adaptive.keys import derive_key
from tff_adaptive.privacy.plan import PrivacyPlan


class Rig:
    """A keyed aggregator of two tensors, fed and read as one vector."""

    size = 6000

    def __init__(self, **settings):
        base = {"population": 50, "clients_per_round": 4, "rounds": 3, "sampling": "fixed"}
        self.plan = PrivacyPlan(**{**base, "noise_multiplier": 1, "clip_norm": 2, **settings})
        halves = OrderedDict(z=(np.float32, [60, 50]), a=(np.float32, [3000]))
        self.process = build_private_aggregator(self.plan).create(tff.to_type(halves), keyed=True)
        self.start = with_keys(self.process.initialize(), derive_key(b"n"), derive_key(b"p"))

    def run(self, updates, state=None, asked=4, round_number=0):
        """Returns the process's output, with the result turned back into a sum."""
        halves = (np.float32(update).reshape(2, -1) for update in updates)
        values = [OrderedDict(z=z.reshape(60, 50), a=a) for z, a in halves]
        tickets = [
            OrderedDict(key=derive_key(b"c", round_number, i), asked=asked)
            for i in range(len(values))
        ]
        output = self.process.next(state or self.start, values, tickets)
        mean = np.concatenate([output.result["z"].ravel(), output.result["a"]], dtype=float)
        total = mean * (self.plan.divisor or max(len(values), 1))
        return tff.templates.MeasuredProcessOutput(output.state, total, output.measurements)

    def update(self, norm, seed=0):
        direction = np.random.default_rng(seed).normal(size=self.size)
        return direction * norm / np.linalg.norm(direction)


@pytest.fixture(scope="session")
def new_rig(local_context):
    return Rig


@pytest.fixture(scope="session")
def rig_for(new_rig):
    """Shares each rig between tests, because tracing one takes most of a second."""
    build = functools.cache(new_rig)
    return lambda **settings: build(**dict(sorted(settings.items())))
