"""A hand-written round: a client per core, static shapes, stock layers and TensorFlow's Adam."""

import concurrent.futures
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import workload

Tensors = list[tf.Tensor]


def client_function(model: tf.keras.Model, batch: int) -> Callable[..., Tensors]:
    """Returns a function that trains `model` on one client and adds the clipped update to a sum."""
    variables = model.trainable_variables
    optimizer = tf.keras.optimizers.legacy.Adam(workload.LEARNING_RATE)
    optimizer._create_all_weights(variables)

    @tf.function
    def train(weights: Tensors, total: Tensors, x: tf.Tensor, y: tf.Tensor) -> Tensors:
        for variable, weight in zip(variables, weights, strict=True):
            variable.assign(weight)
        for variable in optimizer.variables():
            variable.assign(tf.zeros(variable.shape, variable.dtype))
        for rows in tf.reshape(tf.random.shuffle(tf.range(len(y))), [-1, batch]):
            with tf.GradientTape() as tape:
                logits = model(tf.gather(x, rows), training=True)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.gather(y, rows), logits)
                loss = tf.reduce_mean(losses)
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        update = tf.nest.map_structure(tf.subtract, list(variables), weights)
        clipped, _ = tf.clip_by_global_norm(update, workload.CLIP_NORM)
        return tf.nest.map_structure(tf.add, total, clipped)

    return train


def main() -> None:
    given = workload.arguments()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    clients = [tuple(map(tf.constant, client)) for client in workload.load_clients(given.data)]
    models = [workload.keras_model(given.model) for _ in range(workload.CORES)]
    functions = [client_function(model, given.batch) for model in models]
    weights = [tf.identity(variable) for variable in models[0].trainable_variables]

    def run_share(train: Callable[..., Tensors], share: np.ndarray) -> Tensors:
        total = [tf.zeros_like(weight) for weight in weights]
        for client in share:
            total = train(weights, total, *clients[client])
        return total

    rng, stddev = np.random.default_rng(0), workload.NOISE_MULTIPLIER * workload.CLIP_NORM
    with concurrent.futures.ThreadPoolExecutor(workload.CORES) as pool:
        for _ in range(workload.ROUNDS):
            chosen = rng.choice(len(clients), given.cohort, replace=False)
            totals = pool.map(run_share, functions, np.array_split(chosen, workload.CORES))
            weights = [
                weight + (tf.add_n(parts) + tf.random.normal(weight.shape, 0, stddev)) / len(chosen)
                for weight, *parts in zip(weights, *totals, strict=True)
            ]
            workload.end_round()


if __name__ == "__main__":
    main()
