"""TFF's own FedAvg, Adam, DP aggregator and worker, on datasets that are batched beforehand."""

import os

import numpy as np
import workload


def main() -> None:
    given = workload.arguments()
    workload.isolate()  # TFF's worker listens on every interface.
    if given.spread == "clients":
        os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    import tensorflow as tf
    import tensorflow_federated as tff

    def batches(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, given.batch, *array.shape[1:])

    datasets = [
        tf.data.Dataset.from_tensor_slices((batches(x), batches(y)))
        for x, y in workload.load_clients(given.data)
    ]

    def model_fn() -> tff.learning.models.VariableModel:
        return tff.learning.models.from_keras_model(
            workload.keras_model(given.model),
            tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            datasets[0].element_spec,
        )

    tff.backends.native.set_sync_local_cpp_execution_context(
        max_concurrent_computation_calls=int(os.environ.get("CALLS", -1))
    )
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        model_fn,
        tff.learning.optimizers.build_adam(workload.LEARNING_RATE),
        model_aggregator=tff.aggregators.DifferentiallyPrivateFactory.gaussian_fixed(
            workload.NOISE_MULTIPLIER, given.cohort, workload.CLIP_NORM
        ),
        loop_implementation=tff.learning.LoopImplementation.DATASET_ITERATOR,
    )
    state, rng = process.initialize(), np.random.default_rng(0)
    for _ in range(workload.ROUNDS):
        chosen = rng.choice(len(datasets), given.cohort, replace=False)
        state = process.next(state, [datasets[i] for i in chosen]).state
        workload.end_round()


if __name__ == "__main__":
    main()
