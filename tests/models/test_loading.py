import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.models import loading
from tff_adaptive.tasks.classification import Classification

TASK = Classification(("a", "b", "c"))


@pytest.mark.parametrize(
    ("shape", "as_image"),
    [((8, 9), lambda x: x[..., None]), ((3, 8, 9), lambda x: np.moveaxis(x, 1, 3))],
)
def test_a_built_in_image_model_takes_matrices_and_channels_first(shape, as_image):
    builder = loading.find_builder("colour_cnn", TASK, shape)
    model = loading.build(builder, "colour_cnn", TASK, shape, ()).keras
    x = np.random.default_rng(0).random((2, *shape))
    np.testing.assert_array_equal(model(x), model.layers[-1](as_image(x)))


def test_a_users_model_is_built_once_for_the_datas_shape():
    shapes = []

    def needs_channels(shape, classes):
        shapes.append(shape)
        return tf.keras.Sequential([tf.keras.Input(shape), tf.keras.layers.Conv2D(classes, 8)])

    with pytest.raises(UserError, match="--model=mine could not be built"):
        loading.build(needs_channels, "mine", TASK, (8, 8), ())
    assert shapes == [(8, 8)]
