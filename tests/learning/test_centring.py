import numpy as np
import tensorflow as tf

from tff_adaptive.learning import recipes
from tff_adaptive.learning.algorithm import Algorithm
from tff_adaptive.learning.centring import centred
from tff_adaptive.learning.settings import ClientSettings, ServerSettings


def test_only_the_mean_of_each_units_weights_shrinks():
    kernel = np.float32([[1, 0], [3, 0], [5, 1], [7, -1]])
    update = [kernel, kernel.reshape(2, 2, 1, 2), kernel[0], kernel[:1]]
    dense, convolution, bias, single = centred(list(map(tf.constant, update)))
    assert dense.numpy().tolist() == [[-1, 0], [1, 0], [3, 1], [5, -1]]
    assert (convolution.numpy().reshape(4, 2) == dense.numpy()).all()
    assert bias.numpy().tolist() == [1, 0] and single.numpy().tolist() == [[1, 0]]


def test_clients_centre_after_their_own_transform_and_the_server_centres_again():
    own = Algorithm(update_transform=lambda update: [part + 7 for part in update])
    server = ServerSettings(server_optimizer="sgd")
    algorithm = recipes.completed(own, ClientSettings(centre_updates=True), server, rounds=1)
    sent = algorithm.update_transform([tf.ones([4, 1])], None)
    assert sent[0].numpy().ravel().tolist() == [4] * 4
    optimizer = algorithm.server_optimizer
    _, weights = optimizer.next(
        optimizer.initialize([tf.TensorSpec([4, 1])]), [tf.zeros([4, 1])], sent
    )
    assert weights[0].numpy().ravel().tolist() == [-2] * 4
