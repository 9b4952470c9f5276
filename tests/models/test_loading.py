import numpy as np
import pytest
import tensorflow as tf

from tff_adaptive.errors import UserError
from tff_adaptive.models import loading
from tff_adaptive.models.settings import FOR_TEXT
from tff_adaptive.tasks.classification import Classification
from tff_adaptive.tasks.next_token import NextToken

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


@pytest.mark.parametrize("spec", FOR_TEXT)
def test_the_built_in_text_models_read_no_later_token(spec):
    names = ("<pad>", "<unk>", "<bos>", "<eos>", "a", "b")
    task = NextToken(names, vocabulary=names)
    model = loading.build(loading.find_builder(spec, task, (4,)), spec, task, (4,), ())
    for weight in model.keras.trainable_weights:
        weight.assign(np.random.default_rng(0).normal(0, 0.1, weight.shape))
    one, other = model(np.float32([[4, 5, 4, 4], [4, 5, 5, 4]])).numpy()
    np.testing.assert_allclose(one[:2], other[:2], atol=1e-5)
    assert not np.allclose(one[2], other[2], atol=1e-5)
