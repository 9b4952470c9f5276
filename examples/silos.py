"""Each record protected inside four silos, which add their own noise, in a loop of your own."""

import numpy as np
import toy

import tff_adaptive

tff_adaptive.set_local_execution_context()

xs, ys = np.split(toy.x.reshape(-1, toy.FEATURES), 4), np.split(toy.y.ravel(), 4)
# Rows with the same number in `units` belong to one person. Here each row is a unit.
silos = [
    {"silo": place, "units": np.arange(len(y), dtype=np.int32), "x": x, "y": y}
    for place, (x, y) in enumerate(zip(xs, ys, strict=True))
]
plan = tff_adaptive.PrivacyPlan.for_silos(
    [len(y) for y in ys], rounds=5, steps_per_round=4, batch_size=200, epsilon=1.0
)
process = tff_adaptive.build_fadabound(toy.model_fn, 0.02, 0.5, 0.1, plan=plan)

state = process.initialize()
for completed in range(1, plan.rounds + 1):
    state = process.next(state, silos).state  # Every silo takes part in every round.
    accuracy = toy.accuracy(process.get_model_weights(state))
    print(f"Round {completed}: accuracy {accuracy:.1%}, epsilon {plan.epsilon_after(completed)}")
assert accuracy > 0.85
assert 0.99 < plan.epsilon_after(plan.rounds) <= 1.0
